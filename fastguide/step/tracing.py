"""Whether a kernel may take a tensor's memory as it lies, or would hide the step from something that follows it."""

import functools

from torch import Tensor
from torch._C import DispatchKey, DispatchKeySet, _dispatch_keys
from torch._C import _are_functorch_transforms_active as _in_functorch
from torch._C import _dispatch_tls_is_dispatch_key_included as _includes
from torch._C import _get_tracing_state as _jit_trace
from torch._C import _is_torch_function_mode_enabled as _in_function_mode
from torch._C import _len_torch_dispatch_stack as _dispatch_modes
from torch.autograd import forward_ad
from torch.compiler import is_compiling
from torch.nn import Parameter

_DENSE = "CPU", "CUDA", "AutogradCPU", "AutogradCUDA", "AutocastCPU", "AutocastCUDA", "ADInplaceOrView"
_OTHER_KEYS = ~functools.reduce(int.__or__, (DispatchKeySet(getattr(DispatchKey, key)).raw_repr() for key in _DENSE))


def is_transformed() -> bool:
    """Inside forward-mode autograd, a `torch.func` transform or `torch.jit.trace`."""
    return forward_ad._current_level >= 0 or _in_functorch() or _jit_trace() is not None


def is_watched() -> bool:
    """Under a dispatch mode, such as that of `make_fx` or of fake tensors. Not to be asked in compiled code."""
    return _dispatch_modes() > 0 or (_in_function_mode() and _includes(DispatchKey.PreDispatch))


def is_traced() -> bool:
    return is_compiling() or is_transformed() or is_watched()


def are_plain(values: tuple[object, ...], compiling: bool) -> bool:
    """Whether each tensor among them is its memory and no more: no subclass, lazy negation or zeros without storage.

    Compiled code calls an operator, for which the dispatcher makes all but subclasses plain.
    """
    for value in values:
        kind = type(value)
        if kind is Tensor or kind is Parameter:
            if not compiling and _dispatch_keys(value).raw_repr() & _OTHER_KEYS:  # type: ignore[arg-type]
                return False
        elif value is not None and kind is not float and isinstance(value, Tensor):
            return False
    return True
