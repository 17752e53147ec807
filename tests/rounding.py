"""One bound for every comparison with another implementation: what rounding costs that implementation itself."""

import torch
from torch.overrides import TorchFunctionMode

# Two orders of the same arithmetic err by like amounts, and the largest of a few thousand errors varies by less than
# this factor between them. A wrong weight, sign or time errs by thousands of times more.
MARGIN = 8


def assert_within_rounding(ours, stock, exact):
    """`ours` is about as close to `exact`, the stock computation in float64, as `stock` is in its own precision."""
    assert (ours.shape, ours.dtype) == (stock.shape, stock.dtype)
    assert exact.isfinite().all()
    ours_off, stock_off = ((result.double() - exact).abs() for result in (ours, stock))
    unit = torch.finfo(ours.dtype).eps / 2 * exact.abs()  # storing the result costs this much
    margin = MARGIN if ours.dtype == torch.float32 else 2  # in half precision, a wider one would let faults through
    assert ours_off.max() <= 2 * margin * stock_off.max().maximum(unit.max())
    assert ours_off.norm() <= margin * stock_off.norm().maximum(unit.norm())


class InFloat64(TorchFunctionMode):
    """Runs code in float64 that names a narrower type. Random numbers are still drawn in that type, so they repeat."""

    def __torch_function__(self, func, types, args=(), kwargs=None):
        def widen(value):
            if isinstance(value, torch.dtype):
                return torch.float64 if value.is_floating_point else value
            return value.double() if isinstance(value, torch.Tensor) and value.is_floating_point() else value

        if func in (torch.randn, torch.rand):
            return func(*args, **(kwargs or {}) | {"dtype": self.drawn}).double()
        if func in (torch.Tensor.float, torch.Tensor.bfloat16):
            return args[0].double()
        if func == torch.Tensor.dtype.__get__ and func(*args) == torch.float64:  # for code that asserts its dtype
            return self.drawn
        result = func(*map(widen, args), **{name: widen(value) for name, value in (kwargs or {}).items()})
        return widen(result) if isinstance(result, torch.Tensor) else result

    def __init__(self, drawn=torch.float32):
        super().__init__()
        self.drawn = drawn


def assert_like_stock(ours, run_stock, dtype=torch.float32):
    """`run_stock()` must give the same result each time. It is run as it is, and again in float64."""
    stock = run_stock()
    with InFloat64(dtype):
        exact = run_stock()
    assert exact.dtype == torch.float64
    assert_within_rounding(ours, stock, exact)
