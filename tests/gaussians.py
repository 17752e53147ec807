"""A problem with a known answer: Gaussian classes, and a model whose class means are too small by 1 / (1 + w).

The flow of a Gaussian has a closed form that is linear in its mean, so omega = w restores each class exactly.
"""

import torch
from torch.utils.data import TensorDataset

import fastguide as fg


class Gaussians:
    def __init__(self, answers=(0.3, 1.0, 2.0, 4.0), shape=(2, 8, 8), std=0.5, scale=1.0, count=4096, seed=0):
        generator = torch.Generator().manual_seed(seed)
        self.answers, self.std, self.shape = torch.tensor(answers), std, shape
        self.means = scale * torch.randn(len(answers), *shape, generator=generator)
        labels = torch.arange(count) % len(answers)
        self.classes, self.negative = torch.eye(len(answers)), torch.zeros(len(answers))
        latents = self.means[labels] + std * torch.randn(count, *shape, generator=generator)
        self.dataset = TensorDataset(latents, self.classes[labels])

    def mean(self, cond):
        return (cond @ self.means.flatten(1).to(cond)).view(-1, *self.shape)

    def velocity(self, x, s, cond):
        mean, s = self.mean(cond / (1 + self.answers.to(cond))), s.view(-1, *[1] * len(self.shape))
        return mean + (s * self.std**2 - (1 - s)) / ((1 - s) ** 2 + (s * self.std) ** 2) * (x - s * mean)

    def reward(self, x1, cond):
        return (x1 * self.mean(cond)).flatten(1).mean(1)

    def train(self, **options):
        return fg.train(self.velocity, self.dataset, **{"negative": self.negative, "progress": False} | options)

    def errors(self, omega, **options):
        """How far each class's sample mean is from the true one, relative to its length."""
        noise = torch.randn(64, *self.shape, generator=torch.Generator().manual_seed(1))
        noise = torch.cat([noise, -noise]).repeat(len(self.classes), *[1] * len(self.shape))
        cond = self.classes.repeat_interleave(128, 0)
        samples = fg.sample(self.velocity, noise, cond, negative=self.negative, omega=omega, **options)
        found = samples.unflatten(0, (-1, 128)).mean(1)
        return (found - self.means).flatten(1).norm(dim=1) / self.means.flatten(1).norm(dim=1)
