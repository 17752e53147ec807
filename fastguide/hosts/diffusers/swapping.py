"""Lets one call of a pipeline see stand-ins for its models and its scheduler, which others may share, untouched.

The pipeline's class is swapped for a subclass in which those attributes are properties. They give a stand-in only to
the thread that is inside the call, so neither another thread nor a copy of the pipeline ever meets one.
"""

import contextlib
import functools
from collections.abc import Callable, Iterator
from contextvars import ContextVar
from typing import Any

from fastguide.hosts.standins import real_of

Substitute = Callable[[str, Any], Any]  # from an attribute's name and value to what the call sees
_running: ContextVar[tuple[Any, Substitute] | None] = ContextVar("fastguide_call", default=None)


@contextlib.contextmanager
def substituting(pipe: Any, substitute: Substitute) -> Iterator[None]:
    token = _running.set((pipe, substitute))
    try:
        yield
    finally:
        _running.reset(token)


def _attribute(name: str) -> property:
    def read(pipe: Any) -> Any:
        if name not in pipe.__dict__:
            raise AttributeError(name)
        value, running = pipe.__dict__[name], _running.get()
        return running[1](name, value) if running and running[0] is pipe and value is not None else value

    return property(read, lambda pipe, value: pipe.__dict__.__setitem__(name, real_of(value)))


def stock_class(pipe: Any) -> type:
    return vars(type(pipe)).get("_stock", type(pipe))


def _blank(stock: Any, names: tuple[str, ...], handler: Callable[..., Any]) -> Any:
    return object.__new__(subclass(stock, stock.__call__, names, handler))


@functools.cache
def subclass(stock: Any, stock_call: Any, names: tuple[str, ...], handler: Callable[..., Any]) -> type:
    """`stock` with the attributes `names` open to `substituting`, and calls sent to `handler(pipe, stock, ...)`."""

    @functools.wraps(stock_call)
    def call(pipe: Any, /, *args: Any, **kwargs: Any) -> Any:
        return handler(pipe, stock, args, kwargs)

    members = {"__call__": call, "__module__": stock.__module__, "_stock": stock}
    members["__reduce_ex__"] = lambda pipe, protocol: (_blank, (stock, names, handler), vars(pipe))
    if isinstance(components := getattr(stock, "components", None), property):  # offloading puts hooks on these
        members["components"] = property(lambda pipe: {k: real_of(v) for k, v in components.__get__(pipe).items()})
    return type(stock.__name__, (stock,), members | {name: _attribute(name) for name in names})
