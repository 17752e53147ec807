"""What a recorder needs to see of a pipeline's step: its conditional output, and what a nudged state would give.

A pipeline may reshape, cut, negate and combine its model's outputs in any way before its scheduler gets them. So the
weight of each pass in the prediction is found by regression, and a probe repeats only the step's calls of the model.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves

from fastguide.hosts.diffusers.model_call import ModelCall, map_tensors, overlap, stacked
from fastguide.hosts.diffusers.step_state import Run
from fastguide.plans.recorder import Sighting
from fastguide.sampling.trajectory import Look

REGRESSED = 4096  # elements of each sample, at least


def _by_pass(value: Any, x: Tensor) -> Tensor | None:
    """A view of a model's input or output as [passes, *x.shape], if it holds latents of that shape."""
    if not isinstance(value, Tensor) or not value.ndim or len(value) % len(x):
        return None
    view, _ = overlap(value, x[:1].expand(len(value), *x.shape[1:])) or (None, None)
    return view.unflatten(0, (-1, len(x))) if view is not None and view.shape[1:] == x.shape[1:] else None


def _passes(outputs: Sequence[Any], x: Tensor) -> Tensor | None:
    firsts = (tree_leaves(output, is_leaf=lambda value: isinstance(value, list))[0] for output in outputs)
    views = [_by_pass(stacked(first), x) for first in firsts]
    return None if not views or any(view is None for view in views) else torch.cat(views).float()  # type: ignore[arg-type]


def _weights(passes: Tensor, prediction: Tensor) -> Tensor:
    """[P, B]. Passes are nearly alike, so the regression is on their differences, in doubles on the CPU."""
    stride = max(prediction[0].numel() // REGRESSED, 1) | 1
    terms, target = (v.flatten(2)[..., ::stride].cpu().double().nan_to_num() for v in (passes, prediction[None]))
    terms = torch.cat([terms[:1], terms[1:] - terms[:1]]).permute(1, 2, 0)
    weights = (torch.linalg.pinv(terms, rtol=1e-7) @ target.permute(1, 2, 0))[..., 0].T
    weights[0] -= weights[1:].sum(0)
    return weights.float()


def sight(
    calls: Sequence[tuple[ModelCall, Run]], outputs: Sequence[Any], x: Tensor, prediction: Tensor
) -> tuple[Sighting, Look]:
    """For the step that made these calls of the denoiser. Outputs that hold no latents like `x` cannot be probed."""
    if (passes := _passes(outputs, x)) is None:
        return Sighting(x, prediction, prediction), lambda nudged: None
    weights = _weights(passes, prediction)
    cond, sign = int(weights.abs().sum(1).argmax()), 1.0 if weights.sum() > 0 else -1.0
    weights = weights.to(x.device).view(*weights.shape, *[1] * (x.ndim - 1))

    def look(nudged: Tensor) -> Sighting | None:
        again: list[Any] = []
        for call, run in calls:
            latents = map_tensors(Tensor.clone, stacked(call.latents))
            if (view := _by_pass(latents, x)) is None:
                return None
            before = view[0].to(torch.float32, copy=True)
            scale = (before * x).sum() / x.float().square().sum()  # as the scheduler scales the model's input
            view += scale * (nudged.float() - x)
            state = x + (view[0] - before) / scale  # which is `nudged`, rounded as the model got it
            again.append(run(call.with_latents(list(latents) if call.listed else latents), again[0] if again else None))
        moved = _passes(again, x)
        assert moved is not None
        return Sighting(state, sign * moved[cond], prediction + (weights * (moved - passes)).sum(0))

    return Sighting(x, sign * passes[cond], prediction), look
