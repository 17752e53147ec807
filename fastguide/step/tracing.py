"""Whether something is following the step's arithmetic, which a kernel would hide from it."""

import torch
from torch.autograd import forward_ad
from torch.compiler import is_compiling


def is_transformed() -> bool:
    """Inside forward-mode autograd, a `torch.func` transform or `torch.jit.trace`."""
    return forward_ad._current_level >= 0 or torch._C._are_functorch_transforms_active() or torch.jit.is_tracing()


def is_traced() -> bool:
    return is_compiling() or is_transformed()
