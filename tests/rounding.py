"""One bound for every comparison with another implementation: what rounding costs that implementation itself."""

import torch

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
