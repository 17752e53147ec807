"""The step with memory, which samplers are built from: any combination of x, the guided velocity and earlier ones."""

from collections.abc import Sequence
from typing import NamedTuple

from torch import Tensor

from fastguide.schedules import BoundSchedule
from fastguide.step import backends
from fastguide.step.arguments import check_latent, check_latents, check_unguided, check_writable
from fastguide.step.rules import GuidanceRule, lowered
from fastguide.step.table import choose
from fastguide.step.tracing import is_traced
from fastguide.step.weights import Weight, step_weight
from fastguide_kernels.operands import MAX_HISTORY, Convention, Memory, Mix, Operands

__all__ = ["MAX_HISTORY", "Mix", "Prediction", "linear_stats", "linear_step"]


class Prediction(NamedTuple):
    """A model's output p stands for the velocity `state * x + output * p`, which points to the data."""

    state: float = 0.0
    output: float = 1.0

    def convention(self) -> Convention:
        return Convention(0.0, 1.0, float(self.output), float(self.state / self.output))


VELOCITY = Prediction()


def linear_step(
    x: Tensor,
    cond: Tensor,
    uncond: Tensor | None,
    *,
    omega: Weight,
    s: float,
    t: float,
    mix: Mix | None = None,
    prediction: Prediction = VELOCITY,
    rule: GuidanceRule | None = None,
    history: Sequence[Tensor] = (),
    keep: Tensor | None = None,
    forecast: Sequence[float] = (),
    with_stats: bool = False,
    backend: str = "auto",
) -> tuple[Tensor, Tensor | None]:
    """`mix.state * x + mix.velocity * g + sum(mix.history[i] * history[i])` in one pass, and the statistics if asked.

    g is the guided velocity. It is also written to `keep`, which may be one of `history`. `s` and `t` are the paper's
    times, for schedules and statistics, and without a `mix` this is the Euler step between them.

    `forecast` holds the weights of x and of `history` in a forecast of g. The second result is then [B, 2]: each
    sample's squared norms of what that forecast missed, and of x.
    """
    check_latents(x, cond, uncond)
    memory = None
    if mix is not None or history or keep is not None or forecast:
        state, velocity, weights = mix or Mix(1.0, t - s)
        if len(weights) != len(history) or len(history) > MAX_HISTORY:
            raise ValueError(f"history needs a weight for each of at most {MAX_HISTORY} velocities")
        if forecast and (len(forecast) != 1 + len(history) or with_stats or rule or type(omega) is BoundSchedule):
            raise ValueError("a forecast needs a weight for x and each of history, and a plain step with a given omega")
        for earlier in history:
            check_latent("an earlier velocity", earlier, x)
        if keep is not None:
            check_writable("keep", keep, x)
            if not is_traced() and any(backends.clobbers(keep, source) for source in (x, cond, uncond, *history)):
                raise ValueError("keep shares memory with part of an input: it must be a whole input, or apart")
        mix = Mix(float(state), float(velocity), tuple(map(float, weights)))
        memory = Memory(mix, tuple(history), keep, tuple(map(float, forecast)))
    convention, s, t = prediction.convention(), float(s), float(t)
    weight, _ = step_weight(omega, None, x, s, t, convention)
    if uncond is None:
        check_unguided(weight, 0.0)
        rule = None
    operands = Operands(x, cond, uncond, weight, 0.0, s, t, convention, lowered(rule), with_stats, None, memory)
    return backends.step(choose(backend, x), operands)


def linear_stats(
    x: Tensor, cond: Tensor, uncond: Tensor, s: float, t: float, prediction: Prediction, backend: str
) -> Tensor:
    """`geometric_stats`, for outputs of any kind."""
    check_latents(x, cond, uncond)
    return backends.stats(choose(backend, x), Operands(x, cond, uncond, 0.0, 0.0, s, t, prediction.convention()))
