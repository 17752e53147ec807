"""What a user could write instead, in diffusers' convention, with sigmas as the 0-d tensors that a scheduler holds."""

import torch
from torch import nn

from fastguide_kernels.reference.network import fourier


def plain(x, cond, uncond, omega, sigma, sigma_next):
    return x + (sigma_next - sigma) * (cond + omega * (cond - uncond))


def _dot(a, b):
    return (a * b).sum(tuple(range(1, a.ndim)), keepdim=True)


def rescale(x, cond, uncond, omega, sigma, sigma_next, phi=0.7):
    guided, dims = cond + omega * (cond - uncond), tuple(range(1, x.ndim))
    ratio = cond.std(dims, keepdim=True) / guided.std(dims, keepdim=True)
    return x + (sigma_next - sigma) * guided * (1 + phi * (ratio - 1))


def zero_star(x, cond, uncond, omega, sigma, sigma_next):
    return plain(x, cond, uncond * (_dot(cond, uncond) / (_dot(uncond, uncond) + 1e-8)), omega, sigma, sigma_next)


def apg(x, cond, uncond, omega, sigma, sigma_next, eta=0.5, threshold=15.0):
    """With all three sums in one pass, which diffusers' guider does not do."""
    delta = cond - uncond
    weight = omega * (threshold / _dot(delta, delta).sqrt()).clamp(max=1)
    along = (eta - 1) * _dot(cond, delta) / _dot(cond, cond)
    return x + (sigma_next - sigma) * (cond + weight * (delta + along * cond))


def _stats(cond_norm, delta_norm, x_norm, x_delta, sigma, sigma_next):
    times = torch.stack([sigma, sigma - sigma_next]).log().expand(len(x_norm), 2)
    state = torch.stack([cond_norm.log(), delta_norm.log(), -x_delta / (x_norm * delta_norm)], dim=1)
    return torch.cat([state, times], dim=1)


def _geometry(x, cond, delta, sigma, sigma_next):
    x, cond, delta = x.flatten(1), cond.flatten(1), delta.flatten(1)
    norms = [torch.linalg.vector_norm(v, dim=1, dtype=torch.float32) for v in (cond, delta, x)]
    return _stats(*norms, (x * delta).sum(1, dtype=torch.float32), sigma, sigma_next)


def with_stats(x, cond, uncond, omega, sigma, sigma_next):
    """The formulas as they are written, in the latents' own dtype, with delta formed once."""
    delta = cond - uncond
    return x + (sigma_next - sigma) * (cond + omega * delta), _geometry(x, cond, delta, sigma, sigma_next)


def with_stats_in_place(x, cond, uncond, omega, sigma, sigma_next):
    """The same, tuned by hand: fused multiply-adds, written over delta."""
    delta = cond - uncond
    stats = _geometry(x, cond, delta, sigma, sigma_next)
    return torch.addcmul(x, torch.add(cond, delta, alpha=omega, out=delta), sigma_next - sigma, out=delta), stats


def checked_forecast(x, cond, uncond, omega, history, keep, mix, forecast):
    """A plan's answer at a step that runs the model, and the squared norms of what its forecast missed, and of x."""
    x32, cond, *history = (v.float() for v in (x, cond, *history))
    guided = cond + omega * (cond - uncond)
    answer = sum(mix[i] * v for i, v in enumerate((x32, guided, *history)))
    miss = sum(forecast[i] * v for i, v in enumerate((x32, *history))) - guided
    keep.copy_(guided)
    return answer.to(x.dtype), torch.stack([_dot(miss, miss).flatten(), _dot(x32, x32).flatten()], 1)


class Learned(nn.Module):
    """The learned step in stock layers, with the text branch computed once for the prompt."""

    def __init__(self, schedule, embedding):
        super().__init__()
        w = schedule.tensors()

        def dense(name):
            layer = nn.Sequential(nn.Linear(*w[f"{name}.weight"].shape[::-1]), nn.LayerNorm(len(w[f"{name}.bias"])))
            parts = {"0.weight": "weight", "0.bias": "bias", "1.weight": "gain", "1.bias": "shift"}
            layer.load_state_dict({key: w[f"{name}.{part}"] for key, part in parts.items()})
            return layer

        self.time, self.stats, self.trunk = (nn.Sequential(dense(n), nn.SiLU()) for n in ("time", "stats", "trunk"))
        self.blocks = nn.ModuleList(
            nn.Sequential(dense(f"block{i}.inner"), nn.SiLU(), dense(f"block{i}.outer")) for i in range(2)
        )
        self.head = nn.Linear(256, 1)
        self.head.load_state_dict({"weight": w["head.weight"], "bias": w["head.bias"]})
        self.register_buffer("text", nn.functional.silu(dense("text")(embedding.cpu())).detach())
        self.register_buffer("per_element", torch.tensor([0.5, 0.5, 0, 0, 0]))
        self.to(embedding.device).requires_grad_(False)

    def forward(self, x, cond, uncond, log_size, sigma, sigma_next):
        delta = cond - uncond
        stats = _geometry(x, cond, delta, sigma, sigma_next) - log_size * self.per_element
        time = self.time(fourier(torch.stack([1 - sigma, 1 - sigma_next, sigma - sigma_next])[None]))
        h = self.trunk(torch.cat([time.expand(len(x), -1), self.text, self.stats(stats)], dim=1))
        for block in self.blocks:
            h = nn.functional.silu(h + block(h))
        omega = nn.functional.softplus(self.head(h)).view(-1, *[1] * (x.ndim - 1)).to(x.dtype)
        return x + (sigma_next - sigma) * (cond + omega * delta)
