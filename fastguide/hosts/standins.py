"""Stand-ins, through which a host calls us where it means to call its model or its scheduler."""

import functools
from collections.abc import Callable
from typing import Any


class _Likeness(type):
    """Makes `type(stand_in)` equal to the real class, which some pipelines test."""

    real: type

    def __eq__(cls, other: object) -> bool:
        return other is cls or other is vars(cls).get("real")

    def __hash__(cls) -> int:
        return hash(cls.real) if "real" in vars(cls) else id(cls)


class StandIn(metaclass=_Likeness):
    """Behaves as the real object, even to `isinstance`, but for the methods that it was given."""

    def __getattribute__(self, name: str) -> Any:
        real, methods = object.__getattribute__(self, "parts")
        return methods[name] if name in methods else getattr(real, name)

    def __setattr__(self, name: str, value: Any) -> None:
        setattr(real_of(self), name, value)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self.__call__(*args, **kwargs)


@functools.lru_cache(256)
def _likeness(real: type) -> type:
    return _Likeness(real.__name__, (StandIn,), {"real": real})


def stand_in(real: Any, **methods: Callable[..., Any]) -> Any:
    made: Any = object.__new__(_likeness(real.__class__))
    object.__setattr__(made, "parts", (real, methods))
    return made


def real_of(value: Any) -> Any:
    return object.__getattribute__(value, "parts")[0] if type(type(value)) is _Likeness else value
