"""The checks on a step's arguments. A value is checked only where it is on the host, so nothing here synchronises."""

import math
from numbers import Real
from typing import Any

import torch
from torch import Tensor

from fastguide.step.tracing import is_traced
from fastguide_kernels.operands import Convention, Scalar

LATENT_DTYPES = frozenset((torch.float32, torch.bfloat16, torch.float16))

# For each kind of prediction: its convention with the paper's times, and with sigmas.
CONVENTIONS = {
    "velocity": (Convention(), Convention(1.0, -1.0, gain=-1.0)),
    "denoised": (Convention(lean=-1.0, pole=1.0), Convention(1.0, -1.0, lean=-1.0, pole=1.0)),
}


def check_latent(name: str, value: Any, x: Tensor, x_name: str = "x") -> None:
    if not isinstance(value, Tensor):
        raise TypeError(f"{name} must be a tensor, got {type(value).__name__}")
    if value.dtype not in LATENT_DTYPES:
        raise TypeError(f"{name} must be float32, bfloat16 or float16, got {value.dtype}: convert it with .float()")
    if value.ndim == 0:
        raise ValueError(f"{name} must be [B, ...], got a 0-d tensor: add a batch dimension")
    if value.shape != x.shape:
        raise ValueError(f"{name} has shape {tuple(value.shape)} but {x_name} has {tuple(x.shape)}: they must be equal")
    if value.device != x.device:
        raise ValueError(f"{name} is on {value.device} but {x_name} is on {x.device}: move them to one device")


def check_latents(x: Tensor, v_cond: Tensor, v_uncond: Tensor | None) -> None:
    v_uncond = v_cond if v_uncond is None else v_uncond
    if not (  # one expression for the usual case; the loop finds what is wrong
        type(x) is type(v_cond) is type(v_uncond) is Tensor
        and x.ndim
        and x.shape == v_cond.shape == v_uncond.shape
        and x.device == v_cond.device == v_uncond.device
        and x.dtype in LATENT_DTYPES
        and v_cond.dtype in LATENT_DTYPES
        and v_uncond.dtype in LATENT_DTYPES
    ):
        for name, value in (("x", x), ("v_cond", v_cond), ("v_uncond", v_uncond)):
            check_latent(name, value, x)


def check_writable(name: str, value: Tensor, x: Tensor) -> None:
    check_latent(name, value, x)
    strides = value.stride()
    if 0 in strides and any(stride == 0 and size > 1 for size, stride in zip(value.shape, strides, strict=True)):
        raise ValueError(f"{name} is an expanded tensor, whose elements share memory: pass one that is not")


def check_out(out: Tensor, x: Tensor) -> None:
    check_writable("out", out, x)
    if out.dtype != x.dtype:
        raise TypeError(f"out is {out.dtype} but x is {x.dtype}: the result has the dtype of x")


def _scalar(name: str, value: Any, x: Tensor) -> Scalar:
    if not isinstance(value, Tensor):
        if isinstance(value, bool) or not isinstance(value, Real):
            raise TypeError(f"{name} must be a number, a 0-d tensor or a [B] tensor, got {type(value).__name__}")
        return float(value)
    if value.ndim > 1 or (value.ndim and value.shape[0] != x.shape[0]):
        raise ValueError(f"{name} has shape {tuple(value.shape)}: pass one value, or one for each of {len(x)} samples")
    if value.is_complex():
        raise TypeError(f"{name} must be real, got {value.dtype}")
    if value.is_cpu:
        if not (value.ndim or value.requires_grad or is_traced()):  # a number would drop a derivative
            return float(value)
    elif value.device != x.device:
        raise ValueError(f"{name} is on {value.device} but x is on {x.device}: move them to one device")
    return value


def _extremes(value: Scalar) -> tuple[float, ...]:
    """The smallest and largest of the values, if they are on the host."""
    if not isinstance(value, Tensor):
        return (value,)
    if not value.is_cpu or is_traced() or not value.numel():
        return ()
    return tuple(float(extreme) for extreme in torch.aminmax(value.detach().double()))


def _beside(value: Scalar, x: Tensor) -> Scalar:
    if isinstance(value, Tensor) and value.is_cpu and not x.is_cpu:
        return value.to(x.device, torch.float32 if x.is_mps else value.dtype, non_blocking=x.is_cuda)
    return value


def checked_weight(name: str, value: Any, x: Tensor) -> Scalar:
    if type(value) is float and -math.inf < value < math.inf:
        return value
    weight = _scalar(name, value, x)
    for extreme in _extremes(weight):
        if not -math.inf < extreme < math.inf:
            raise ValueError(f"{name} must be finite, got {extreme} (NaN or infinity)")
    return _beside(weight, x)


def _time(name: str, value: Any, x: Tensor, limit: float) -> Scalar:
    dtype = getattr(value, "dtype", None)
    if getattr(dtype, "itemsize", 4) < 4:
        raise TypeError(f"{name} is {dtype}, too coarse for the difference of two times: keep times in float32")
    time = _scalar(name, value, x)
    for extreme in _extremes(time):
        if not 0 <= extreme <= limit or extreme == math.inf:
            raise ValueError(
                f"{name} must lie in [0, {limit:g}], got {extreme}: pass a time or a sigma, not a timestep "
                "(statistics and schedules need a flow's sigmas, which end at 1; fg.Stepper converts larger ones)"
            )
    return time


def checked_times(
    s: Any, t: Any, sigma: Any, sigma_next: Any, prediction: str, x: Tensor, timed: bool, with_stats: bool
) -> tuple[Scalar, Scalar, Convention]:
    """The step's start and end, and their convention. Sigmas may exceed 1 unless the step is `timed` by a schedule."""
    if prediction not in CONVENTIONS:
        raise ValueError(f'prediction must be "velocity" or "denoised", got {prediction!r}')
    if sigma is None and sigma_next is None and s is not None and t is not None:
        if type(s) is type(t) is float and 0 <= s < t <= 1:
            return s, t, CONVENTIONS[prediction][0]
        names, start, end, sigmas = ("s", "t"), s, t, 0
    elif s is None and t is None and sigma is not None and sigma_next is not None:
        if type(sigma) is type(sigma_next) is float and 0 <= sigma_next < sigma <= 1:
            return sigma, sigma_next, CONVENTIONS[prediction][1]
        names, start, end, sigmas = ("sigma", "sigma_next"), sigma, sigma_next, 1
    else:
        raise TypeError("pass exactly one pair of times: s and t (0 is noise), or sigma and sigma_next (1 is noise)")

    convention = CONVENTIONS[prediction][sigmas]
    limit = math.inf if sigmas and not (timed or with_stats) else 1.0
    start, end = _time(names[0], start, x, limit), _time(names[1], end, x, limit)
    if (with_stats or convention.pole) and _extremes(start) and _extremes(end):
        dt = convention.direction * (end - start)
        if with_stats and _extremes(dt)[0] <= 0:
            order = "sigma_next < sigma" if sigmas else "s < t"
            raise ValueError(f"statistics hold log(t - s), so the step must go forward: pass {order}")
        if any(_extremes((convention.time(start) == 1) * dt)):
            raise ValueError("a denoised prediction gives no velocity at the data itself, so no step can start there")
    return _beside(start, x), _beside(end, x), convention


def check_unguided(omega: Any, offset: float) -> None:
    """A step may go without the unconditional output only where the host can see that its weight is zero."""
    extremes = _extremes(omega) if isinstance(omega, (float, Tensor)) else ()
    if not extremes or any(extreme + offset != 0 for extreme in extremes):
        raise ValueError(
            "v_uncond must be a tensor unless the weight is known to be zero: pass it, or pass omega=0 for this step"
        )
