"""What a run's data and callables do, in a few numbers, so that a resume can tell whether they are still the same.

Code cannot be hashed: a closure hides its weights, and a new comment changes nothing. So the checkpoint keeps short
sketches of the data and of what each callable returns for a few samples, and a resume compares them within rounding.
"""

import itertools
import math
from collections.abc import Callable, Iterable
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from fastguide.sampling.flow import Cond, take
from fastguide.training import batches
from fastguide.training.objective import Task, Tensors
from fastguide.training.rewards import judge

WIDTH = 8  # numbers in a sample's sketch
TRIED = 16  # samples that the callables see
MOST_ITEMS, MOST_ELEMENTS = 8192, 1 << 24  # of a data set: beyond either, a random part stands for the whole
# The largest change in a sample's sketch that counts as rounding, as a share of the sketches' size. fp32 kernels
# differ by 1e-3 at most, with TF32. Half precision, or another kind of machine that may use it, drifts by percents.
TOLERANCE, LOOSE_TOLERANCE = 0.01, 0.1
FURTHER_LOOKS = 3  # a single one can come out close by chance, which would refuse a sound resume


def _values(cond: Cond) -> list[Tensor]:
    return [cond[name] for name in sorted(cond)] if isinstance(cond, dict) else [cond]


def _sketch(tensors: Iterable[Tensor]) -> Tensor:
    """[B, K, WIDTH]: for each of K [B, ...] tensors, sums of its elements under fixed random signs."""
    sketches = []
    for tensor in tensors:
        flat = tensor.detach().reshape(len(tensor), 1, -1).float().nan_to_num(0, 0, 0)
        signs = np.random.default_rng(0).integers(2, size=flat.shape[2], dtype=np.int8) * 2 - 1
        sketches.append(F.adaptive_avg_pool1d((flat * torch.from_numpy(signs).to(flat)).cpu(), WIDTH))
    return torch.cat(sketches, 1)


def _data(dataset: Any) -> Tensor:
    cpu = torch.device("cpu")
    latents, cond = next(batches.load(dataset, [[0]], cpu))
    limit = min(MOST_ITEMS, max(TRIED, MOST_ELEMENTS // sum(value.numel() for value in (latents, *_values(cond)))))
    return torch.cat([_sketch([x, *_values(c)]) for x, c in batches.subset(dataset, 128, cpu, limit)])


def _machine(device: torch.device) -> str:
    name = torch.cuda.get_device_name(device) if device.type == "cuda" else torch.backends.cpu.get_cpu_capability()
    return f"{device.type} {name} {torch.__version__}"


@torch.no_grad()
def observe(task: Task, held_out: Any, reward_batch_size: int) -> tuple[Tensors, str]:
    """Sketches by name, each after those that it depends on, and the machine that repeats them closely ("" if none)."""
    flow, rng = task.flow, np.random.default_rng(0)
    latents, cond = next(batches.subset(task.dataset, TRIED, task.device, TRIED))
    s = torch.linspace(0.95, 0.05, len(latents)).to(latents)
    noise = torch.from_numpy(rng.standard_normal(latents.shape, dtype=np.float32)).to(latents)
    x = noise.lerp(latents, s.view(-1, *[1] * (latents.ndim - 1)))

    seen = {"data": _data(task.dataset), "negative": _sketch(value[None] for value in _values(flow.negative))}
    if held_out is not None:
        seen["held-out data"] = _data(held_out)
    seen["embed"] = _sketch([flow.embedding(cond)])
    pairs = [slice(first, first + 2) for first in range(0, len(x), 2)]  # no more at once than the smallest batch
    velocities = [flow.both(x[rows], s[rows], take(cond, rows)) for rows in pairs]
    v_cond, v_uncond = (torch.cat(column) for column in zip(*velocities, strict=True))
    seen["model"] = _sketch([v_cond, v_uncond])
    if flow.adjust is not None:
        seen["adjust"] = _sketch([flow.adjusted(v_cond, v_uncond, torch.ones_like(s))])
    rewards, *features = judge(task, x, cond, min(2, reward_batch_size), task.features is not None)
    seen["reward"] = _sketch([rewards])
    if features:
        seen["features"] = _sketch(features)
    halves = any(value.dtype in (torch.float16, torch.bfloat16) for value in (v_cond, *_values(cond)))
    return seen, "" if halves else _machine(task.device)


def _gap(first: Tensor | None, second: Tensor | None) -> float:
    """The largest difference in one sample's sketch of one tensor, over the usual size of that tensor's sketches."""
    if first is None or second is None or first.shape != second.shape:
        return math.inf
    size = torch.cat([first, second]).square().mean((0, 2)).sqrt()
    return float(((first - second).square().mean(2).sqrt() / size.clamp(min=1e-30)).max())


def first_change(before: Tensors, now: Tensors, same_machine: bool, again: Callable[[], Tensors]) -> str | None:
    """The name of what differs, if anything does.

    Random crops or dropout make any two looks differ. So a difference counts only if it is well beyond those among
    `now` and some further looks, `again()`.
    """
    tolerance = TOLERANCE if same_machine else LOOSE_TOLERANCE
    gaps = {name: _gap(before.get(name), now.get(name)) for name in itertools.chain(now, before)}
    if max(gaps.values()) <= tolerance:
        return None
    looks = [now, *(again() for _ in range(FURTHER_LOOKS))]
    scatter = {name: max(_gap(a[name], b[name]) for a, b in itertools.combinations(looks, 2)) for name in now}
    return next((name for name, gap in gaps.items() if gap > max(tolerance, 3 * scatter.get(name, 0))), None)
