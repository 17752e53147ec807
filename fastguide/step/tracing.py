"""Whether something is following the step's arithmetic, which a kernel would hide from it."""

from torch._C import _are_functorch_transforms_active as _in_functorch
from torch._C import _get_tracing_state as _jit_trace
from torch.autograd import forward_ad
from torch.compiler import is_compiling


def is_transformed() -> bool:
    """Inside forward-mode autograd, a `torch.func` transform or `torch.jit.trace`."""
    return forward_ad._current_level >= 0 or _in_functorch() or _jit_trace() is not None


def is_traced() -> bool:
    return is_compiling() or is_transformed()
