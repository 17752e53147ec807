"""A labelled image set with a flow model, a reward and a judge trained on it."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.utils.data import TensorDataset
from tqdm.auto import trange

from fastguide.demo.models import Classifier, plain_classifier, residual_classifier
from fastguide.evaluation.frechet import frechet_distance, moments
from fastguide.sampling.euler import sample
from fastguide.sampling.flow import Velocity
from fastguide.schedules import NetworkSchedule
from fastguide.step.calls import Weight
from fastguide.training.loop import train


class Images(NamedTuple):
    pixels: Tensor  # [N, C, H, W] in [-1, 1]
    cond: Tensor  # [N, classes], one-hot


class Assessment(NamedTuple):
    accuracy: float
    distance: float
    rows: float  # through the backbone, as a share of constant guidance's


@dataclass
class CountedRows:
    """A velocity that counts the samples that go through it."""

    velocity: Velocity
    rows: int = 0

    def __call__(self, x: Tensor, s: Tensor, cond: Any) -> Tensor:
        self.rows += len(x)
        return self.velocity(x, s, cond)


def load_digits(device: torch.device) -> tuple[Images, Images]:
    """scikit-learn's 8x8 digits: two thirds for training, and a third held out."""
    from sklearn import datasets

    digits = datasets.load_digits()
    pixels = torch.tensor(digits.images, dtype=torch.float32, device=device)[:, None] / 8 - 1
    cond = F.one_hot(torch.tensor(digits.target, device=device)).float()
    held_out = torch.arange(len(pixels), device=device) % 3 == 0
    return Images(pixels[~held_out], cond[~held_out]), Images(pixels[held_out], cond[held_out])


def classifier_loss(model: nn.Module, pixels: Tensor, cond: Tensor) -> Tensor:
    return F.cross_entropy(model(pixels + 0.1 * torch.randn_like(pixels)), cond)


def flow_loss(model: nn.Module, pixels: Tensor, cond: Tensor) -> Tensor:
    s, noise = torch.rand(len(pixels), device=pixels.device), torch.randn_like(pixels)
    cond = cond * (torch.rand_like(cond[:, :1]) > 0.15)  # dropped conditions train the unconditional model
    return F.mse_loss(model(noise.lerp(pixels, s.view(-1, 1, 1, 1)), s, cond), pixels - noise)  # Eq. 2


def fit[Model: nn.Module](
    model: Model, loss: Callable[[Model, Tensor, Tensor], Tensor], data: Images, steps: int, name: str
) -> Model:
    """Trains `model` on batches of 128, and returns it frozen."""
    adam = torch.optim.AdamW(model.to(data.pixels.device).parameters(), fused=True)
    rates = torch.optim.lr_scheduler.OneCycleLR(adam, 2e-3, total_steps=steps, pct_start=0.15)
    for _ in trange(steps, desc=name, mininterval=1):
        rows = torch.randint(len(data.pixels), (128,), device=data.pixels.device)
        adam.zero_grad()
        loss(model, data.pixels[rows], data.cond[rows]).backward()
        adam.step()
        rates.step()
    return model.eval().requires_grad_(False)


@dataclass(frozen=True)
class Testbed:
    data: Images
    held_out: Images
    flow: nn.Module
    reward: Classifier
    judge: Classifier

    @staticmethod
    def build(data: Images, held_out: Images, flow: nn.Module, flow_steps: int, classifier_steps: int) -> "Testbed":
        shape, classes = tuple(data.pixels.shape[1:]), data.cond.shape[1]
        reward = fit(plain_classifier(shape, classes), classifier_loss, data, classifier_steps, "reward")
        judge = fit(residual_classifier(shape, classes), classifier_loss, data, classifier_steps, "judge")
        return Testbed(data, held_out, fit(flow, flow_loss, data, flow_steps, "flow model"), reward, judge)

    @property
    def negative(self) -> Tensor:
        return torch.zeros_like(self.data.cond[0])

    def learn(self, **options: Any) -> NetworkSchedule:
        models: dict[str, Any] = {"reward": self.reward.log_probability, "features": self.reward.features}
        return train(self.flow, TensorDataset(*self.data), negative=self.negative, **models | options)

    def noise(self, count: int) -> Tensor:
        noise = torch.randn(count, *self.data.pixels.shape[1:], generator=torch.Generator().manual_seed(0))
        return noise.to(self.data.pixels.device)

    @torch.no_grad()
    def assess(self, omega: Weight, count: int = 3000, steps: int = 32, **options: Any) -> Assessment:
        """Samples the held-out labels, and asks the judge for their accuracy and their Frechet distance to the data."""
        counted = CountedRows(self.flow)
        cond = self.held_out.cond[torch.arange(count) % len(self.held_out.cond)]
        parts = zip(self.noise(count).split(250), cond.split(250), strict=True)
        samples = [
            sample(counted, *part, negative=self.negative, omega=omega, steps=steps, **options) for part in parts
        ]
        ours, real = (
            torch.cat([self.judge.features(part) for part in pixels.split(500)])
            for pixels in (torch.cat(samples), self.held_out.pixels)
        )
        accuracy = (self.judge.head(ours).argmax(1) == cond.argmax(1)).float().mean()
        rows = counted.rows / (2 * count * steps)
        return Assessment(float(accuracy), float(frechet_distance(moments(ours), moments(real))), rows)
