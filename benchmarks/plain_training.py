"""The four objectives as a user would write them: stock layers, eager formulas and autograd, with no checks or log."""

import itertools

import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader

from fastguide.schedules.convnet import ConvNet
from fastguide_kernels.reference.network import fourier


def dense(inputs, outputs, *after):
    return nn.Sequential(nn.Linear(inputs, outputs), nn.LayerNorm(outputs), *after)


class Network(nn.Module):
    def __init__(self, embedding_dim):
        super().__init__()
        sizes = (768, 256), (embedding_dim, 256), (5, 64), (576, 256)
        self.time, self.text, self.stats, self.trunk = (dense(*size, nn.SiLU()) for size in sizes)
        self.blocks = nn.ModuleList(dense(256, 256, nn.SiLU(), dense(256, 256)) for _ in range(2))
        self.head = nn.Linear(256, 1)

    def forward(self, x, v_cond, delta, s, t, cond):
        x, v_cond, delta = x.detach().flatten(1), v_cond.flatten(1), delta.flatten(1)
        stats = v_cond.norm(dim=1).log(), delta.norm(dim=1).log(), F.cosine_similarity(x, delta), (1 - s).log()
        stats = torch.stack([*stats, (t - s).log()], 1)
        time = self.time(fourier(torch.stack([s, t, t - s], 1)))
        h = self.trunk(torch.cat([time, self.text(cond), self.stats(stats)], 1))
        for block in self.blocks:
            h = F.silu(h + block(h))
        return F.softplus(self.head(h))[:, 0]


def wide(values):
    return values.view(-1, 1, 1, 1)


def descend(adam, loss):
    adam.zero_grad()
    loss.backward()
    adam.step()


def energy(ours, real, exponent=1):
    return 2 * torch.cdist(ours, real).pow(exponent).mean() - torch.cdist(ours, ours).pow(exponent).mean()


def train(velocity, dataset, reward, features, objective, settings, fused):
    latent, cond = dataset[0]
    network = Network(len(cond)).to(cond.device)
    adam = torch.optim.Adam(network.parameters(), 1e-5, fused=fused)
    if objective == "gan":
        critic = ConvNet(latent.shape, len(cond)).to(cond.device)
        critic_adam = torch.optim.Adam(critic.parameters(), 1e-5, fused=fused)
    size, group = settings.batch_size, getattr(settings, "particles", 1)
    loader = DataLoader(dataset, size // group if objective == "mmd-sc" else size, shuffle=True, drop_last=True)
    batches = itertools.chain.from_iterable(itertools.repeat(loader))

    def guided(x, s, t, cond):
        with torch.no_grad():
            v_cond, v_uncond = velocity(torch.cat([x, x]), s.repeat(2), torch.cat([cond, 0 * cond])).chunk(2)
        delta = v_cond - v_uncond
        return v_cond + wide(network(x, v_cond, delta, s, t, cond)) * delta

    def rollout_step(step, data, cond):
        x, count = torch.randn_like(data), settings.sampling_steps
        inside = round(settings.window * count) + 1  # as many steps as our window touches
        for i, s in enumerate(torch.arange(count, device=x.device)[:, None].expand(-1, size) / count):
            if 0 <= i - (count - inside) // 2 < inside:
                x = x + guided(x, s, s + 1 / count, cond) / count
            else:
                x = x + velocity(x.detach(), s, cond) / count
        descend(adam, energy(features(x), references) - reward(x, cond).mean())

    def one_step(step, data, cond):
        if objective == "mmd-sc":
            data, cond = data.repeat_interleave(group, 0), cond.repeat_interleave(group, 0)
        real, real_cond = (data, cond) if objective == "mmd-sc" else next(batches)
        s = 0.7 * torch.rand(size // group, device=data.device).repeat_interleave(group)
        t = s + 0.2
        x, real = torch.randn_like(data).lerp(data, wide(s)), torch.randn_like(real).lerp(real, wide(t))
        v = guided(x, s, t, cond)
        fake, loss = x + wide(t - s) * v, -0.25 * reward(x + wide(1 - s) * v, cond).mean()
        if objective != "gan":
            clouds = (each.view(size // group, group, -1) for each in (fake, real))
            return descend(adam, loss + energy(*clouds, settings.exponent))
        critic.power_iteration()
        on_real = critic(real.requires_grad_(step % settings.r1_every == 0), s, t, real_cond)
        critic_loss = (F.softplus(-on_real) + F.softplus(critic(fake.detach(), s, t, cond))).mean()
        if real.requires_grad:
            critic_loss = critic_loss + torch.autograd.grad(on_real.sum(), real, create_graph=True)[0].square().mean()
        descend(critic_adam, critic_loss)
        return descend(adam, loss - critic(fake, s, t, cond).mean())

    references = features(dataset[: settings.reference_size][0]) if objective == "rollout" else None
    for step in range(settings.steps):
        (rollout_step if objective == "rollout" else one_step)(step, *next(batches))
    return network
