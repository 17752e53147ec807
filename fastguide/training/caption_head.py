"""A reward that is fitted on the user's own pairs: how surely a picture's features pick out its caption.

The head is bilinear in the features and the prompt's embedding, so it needs no labels and no caption need come twice.
"""

from dataclasses import dataclass, replace
from typing import Self

import torch
import torch.nn.functional as F
from torch import Tensor

from fastguide.training.axes import Axes

FEATURE_AXES, PROMPT_AXES = 256, 64
RIVALS = 1024  # the most captions that a picture's own is told from
RIDGES = (3e-2, 3e-3, 3e-4, 3e-5)  # tried in turn, while the pairs that are set aside gain
ITERATIONS = 30
SET_ASIDE = 5  # one pair in this many
SAME = 2e-2  # prompts this close, as a share of their spread, are one caption


def _log_probability(weight: Tensor, pictures: Tensor, prompts: Tensor, rivals: Tensor, same: Tensor) -> Tensor:
    """Of each picture's own prompt among the rivals, leaving out those that are the `same` as it."""
    queries = F.pad(pictures, (0, 1), value=1) @ weight
    own = (queries * prompts).sum(1, keepdim=True)
    return torch.cat([own, (queries @ rivals.T).masked_fill(same, -torch.inf)], 1).log_softmax(1)[:, 0]


@torch.enable_grad()
def _minimise(start: Tensor, ridge: float, *pairs: Tensor) -> Tensor:
    weight = start.clone().requires_grad_()
    solver = torch.optim.LBFGS([weight], max_iter=ITERATIONS, history_size=20, line_search_fn="strong_wolfe")

    def loss() -> Tensor:
        solver.zero_grad()
        value = ridge / 100 * weight.square().sum() - _log_probability(weight, *pairs).mean()
        value.backward()
        return value

    solver.step(loss)
    return weight.detach()


@dataclass(frozen=True)
class CaptionHead:
    picture_axes: Axes
    prompt_axes: Axes
    rivals: Tensor  # [M, K]
    weight: Tensor
    ceiling: float = 0.0  # the log-probability of a typical real pair

    @classmethod
    def fit(cls, features: Tensor, embeddings: Tensor) -> Self:
        """From the [N, D] features and [N, E] prompt embeddings of real pairs, in random order."""
        axes = Axes.of(features, FEATURE_AXES, 0.5), Axes.of(embeddings.float(), PROMPT_AXES, 1.0)
        prompts = axes[1](embeddings[: 4 * RIVALS])
        repeated = (torch.cdist(prompts, prompts) < SAME).tril(-1).any(1)
        head = cls(*axes, prompts[~repeated][:RIVALS], features.new_zeros(axes[0].basis.shape[1] + 1, prompts.shape[1]))
        aside = max(1, len(features) // SET_ASIDE)
        checked, fitted = (
            head._pairs(features[rows], embeddings[rows]) for rows in (slice(-aside, None), slice(-aside))
        )
        best = -torch.inf
        for ridge in RIDGES:
            weight = _minimise(head.weight, ridge, *fitted)
            if (score := float((found := _log_probability(weight, *checked)).mean())) <= best:
                break
            best, head = score, replace(head, weight=weight, ceiling=float(found.median()))
        return head

    def _pairs(self, features: Tensor, embeddings: Tensor) -> tuple[Tensor, ...]:
        prompts = self.prompt_axes(embeddings)
        return F.normalize(self.picture_axes(features)), prompts, self.rivals, torch.cdist(prompts, self.rivals) < SAME

    def __call__(self, features: Tensor, embeddings: Tensor) -> Tensor:
        """[B] rewards of at most zero, which a pair gets once it is as convincing as a typical real one."""
        return (_log_probability(self.weight, *self._pairs(features, embeddings)) - self.ceiling).clamp(max=0)
