"""Lets one call of a pipeline see stand-ins for its models and its scheduler, which others may share, untouched.

The pipeline's class is swapped for a subclass in which those attributes are properties. They give a stand-in only to
the thread that is inside the call, so neither another thread nor a copy of the pipeline ever meets one.
"""

import contextlib
import functools
from collections.abc import Callable, Iterator
from contextvars import ContextVar
from typing import Any

Substitute = Callable[[str, Any], Any]  # from an attribute's name and value to what the call sees
_running: ContextVar[tuple[Any, Substitute] | None] = ContextVar("fastguide_call", default=None)


class StandIn:
    """Behaves as `real`, even to `isinstance`, but for the methods given."""

    def __init__(self, real: Any, **methods: Callable[..., Any]) -> None:
        object.__setattr__(self, "parts", (real, methods))

    def __getattribute__(self, name: str) -> Any:
        real, methods = object.__getattribute__(self, "parts")
        return methods[name] if name in methods else getattr(real, name)

    def __setattr__(self, name: str, value: Any) -> None:
        setattr(real_of(self), name, value)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self.__call__(*args, **kwargs)


def real_of(value: Any) -> Any:
    return object.__getattribute__(value, "parts")[0] if type(value) is StandIn else value


@contextlib.contextmanager
def substituting(pipe: Any, substitute: Substitute) -> Iterator[None]:
    token = _running.set((pipe, substitute))
    try:
        yield
    finally:
        _running.reset(token)


def _attribute(name: str) -> property:
    def read(pipe: Any) -> Any:
        value, running = pipe.__dict__[name], _running.get()
        return running[1](name, value) if running and running[0] is pipe and value is not None else value

    return property(read, lambda pipe, value: pipe.__dict__.__setitem__(name, real_of(value)))


@functools.cache
def subclass(stock: Any, stock_call: Any, names: tuple[str, ...], handler: Callable[..., Any]) -> type:
    """`stock` with the attributes `names` open to `substituting`, and calls sent to `handler(pipe, stock, ...)`."""

    @functools.wraps(stock_call)
    def call(pipe: Any, /, *args: Any, **kwargs: Any) -> Any:
        return handler(pipe, stock, args, kwargs)

    members = {"__call__": call, "__module__": stock.__module__} | {name: _attribute(name) for name in names}
    if isinstance(components := getattr(stock, "components", None), property):  # offloading puts hooks on these
        members["components"] = property(lambda pipe: {k: real_of(v) for k, v in components.__get__(pipe).items()})
    return type(stock.__name__, (stock,), members)
