"""Finds the line where a pipeline combines its two passes, by watching what it does to the model's outputs.

The outputs are handed over as `Watched` tensors. Every operation on them runs at once, as it would without us. The
watcher only notes which pass each result came from, and the factors of sums and multiples. So `u + g * (c - u)`,
however it is spelt, shows which pass is the conditional one and what the pipeline's weight is. Where another weight or
rule is wanted, the result of that one line is replaced. No value is inspected, so nothing waits for the device.
"""

import itertools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from numbers import Real
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fastguide.hosts.diffusers.model_call import map_tensors
from fastguide.hosts.diffusers.request import Refusal
from fastguide.step.backends import extent

_QUERIES = {"shape", "size", "dim", "ndim", "len", "numel", "dtype", "device", "is_floating_point", "is_cuda", "is_cpu"}
_CASTS = {"to", "type", "float", "half", "bfloat16"}
_AUGMENTED = {"iadd": "add_", "isub": "sub_", "imul": "mul_", "itruediv": "div_", "idiv": "div_", "setitem": "setitem_"}
GUIDED = -1


class Source(NamedTuple):
    """The samples from `start` to `stop`, as shares of the batch, of a step's first or second call of the model."""

    call: int  # or GUIDED
    start: float = 0.0
    stop: float = 1.0

    def covers(self, other: "Source") -> bool:
        return self.call == other.call and self.start <= other.start and other.stop <= self.stop


@dataclass(eq=False, slots=True)
class Base:
    """A value that was made of one source in any way."""

    source: Source
    value: Tensor
    sign: float = 1.0  # of a guided value, against the passes that it was made of


class Line(NamedTuple):
    """The pipeline is computing `sign * (cond + weight * (cond - uncond))`."""

    cond: Base
    uncond: Base
    weight: float
    sign: float


class Watched(Tensor):
    """It equals the sum of its `terms`: a multiple of one base, or of one from each pass."""

    watcher: "Watcher"
    terms: dict[Base, float]

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None) -> Any:
        name, kwargs = (func.__self__ if func.__name__ == "__get__" else func).__name__, kwargs or {}
        name = name[2:-2] if name.startswith("__") else name
        with torch._C.DisableTorchFunctionSubclass():
            if name in _QUERIES or not (operands := _watched((*args, *kwargs.values()))):
                return func(*args, **kwargs)
            return operands[0].watcher.follow(func, _AUGMENTED.get(name, name), args, kwargs, operands)


class Watcher:
    """Of one step. `guide` gives the result for a line, without its sign, or None to leave the pipeline's own."""

    def __init__(self, guide: Callable[[Line], Tensor | None], strict: bool) -> None:
        """Unless it is `strict`, it only stops watching where it would refuse."""
        self.guide: Callable[[Line], Tensor | None] | None = guide
        self.strict, self.mixed = strict, False  # whether the two passes have met
        self.conds: list[Source] = []  # one for each line, of which there are several if each sample has its own
        self.handed: list[Watched] = []

    def close(self) -> None:
        """Also drops what refers back to the step, so that its tensors do not wait for the garbage collector."""
        self.guide, self.handed = None, []

    def watch(self, output: Any, call: int) -> Any:
        def mark(value: Any) -> Any:
            if isinstance(value, Tensor):
                return self._based(value, Source(call))
            shares = itertools.pairwise(i / len(value) for i in range(len(value) + 1))
            return [self._based(item, Source(call, *share)) for share, item in zip(shares, value, strict=True)]

        return map_tensors(mark, output, (Tensor, list))

    def _marked(self, value: Tensor, terms: dict[Base, float]) -> Watched:
        tensor = value if type(value) is Watched else value.as_subclass(Watched)
        tensor.watcher, tensor.terms = self, terms
        return tensor

    def _based(self, value: Tensor, source: Source, sign: float = 1.0) -> Watched:
        plain = value.as_subclass(Tensor) if type(value) is Watched else value
        tensor = self._marked(value, {Base(source, plain, sign): 1.0})
        if source.call != GUIDED:
            self.handed.append(tensor)
        return tensor

    def origin(self, tensor: Watched) -> tuple[Source, float]:
        """The one source of a tensor that is used for more than sums, and its sign."""
        if len(tensor.terms) > 1:
            raise Refusal("it combines its passes in another way than uncond + scale * (cond - uncond)")
        ((base, factor),) = tensor.terms.items()
        return base.source, math.copysign(base.sign, factor * base.sign)

    def check(self, source: Source) -> None:
        """Once the passes have met, only the conditional one may be used again, since the other may not have run."""
        if self.conds and source.call != GUIDED and not any(cond.covers(source) for cond in self.conds):
            raise Refusal("it uses the unconditional pass for more than guidance")

    def follow(self, func: Any, name: str, args: Sequence[Any], kwargs: dict[str, Any], operands: list[Watched]) -> Any:
        target = kwargs.get("out", args[0] if name.endswith("_") else None)
        try:
            terms, source = _terms(name.removesuffix("_"), args, kwargs), None
            if terms is None:
                source, sign = self._source(name, operands, escapes=target is not None and type(target) is not Watched)
            elif len(terms) == 2:
                self.mixed = True
                if line := self._line(terms):
                    assert self.guide is not None
                    source, sign, terms = Source(GUIDED), line.sign, None
                    if (guided := self.guide(line)) is not None:
                        dtype = torch.promote_types(operands[0].dtype, operands[-1].dtype)
                        guided = (-guided if sign < 0 else guided).to(dtype, copy=_overlap(guided, line.cond.value))
                        return self._based(guided if target is None else target.copy_(guided), source, sign)
        except Refusal:
            if self.strict:
                raise
            self.close()
            return func(*args, **kwargs)

        if isinstance(target, Tensor):
            self._before_write(target)
        result = func(*args, **kwargs)
        if terms is not None:
            return self._marked(result, terms)
        assert source is not None
        if result is None and type(target) is Watched:  # an assignment to some of its elements
            self._based(target, source, sign)
        whole = operands[0]
        return map_tensors(lambda value: self._based(value, _narrowed(source, value, whole), sign), result)

    def _line(self, terms: dict[Base, float]) -> Line | None:
        (uncond, small), (cond, large) = sorted(terms.items(), key=lambda term: abs(term[1]))
        if not math.isclose(abs(total := small + large), 1, rel_tol=1e-6) or cond.value.shape != uncond.value.shape:
            return None
        if any(found.covers(cond.source) for found in self.conds):
            raise Refusal("it guides more than one prediction in a step")
        self.conds.append(cond.source)
        return Line(cond, uncond, -small / total, math.copysign(1, total))

    def _source(self, name: str, operands: list[Watched], escapes: bool) -> tuple[Source, float]:
        """That of a result that is no sum. If it `escapes`, it goes into a tensor that we do not follow."""
        origins = [self.origin(tensor) for tensor in operands]
        sources = [source for source, _ in origins]
        if name in ("stack", "cat") and all(
            (a.call, a.stop) == (b.call, b.start) for a, b in itertools.pairwise(sources)
        ):
            return sources[0]._replace(stop=sources[-1].stop), 1.0
        if len(set(sources)) > 1 and not self.conds:
            raise Refusal(f"it mixes its passes in {name}() before it guides")
        for source in sources if escapes or len(set(sources)) > 1 else ():
            self.check(source)
        return min(origins, key=lambda origin: origin[0].call)

    def _before_write(self, target: Tensor) -> None:
        """Sums that are under way keep the old value of what is overwritten, and its views stand for the new one."""
        for tensor in [tensor for tensor in self.handed if _overlap(tensor, target)]:
            for base in tensor.terms:
                if _overlap(base.value, target):
                    base.value = base.value.clone()
            if tensor is not target and len(tensor.terms) == 1:
                tensor.terms = {Base(base.source, tensor.as_subclass(Tensor)): 1.0}


def plain(value: Any) -> Any:
    """The ordinary tensor, for a value that leaves the step."""
    if type(value) is not Watched:
        return value
    if value.watcher.guide is not None and value.watcher.strict:
        value.watcher.check(value.watcher.origin(value)[0])
    with torch._C.DisableTorchFunctionSubclass():
        return value.as_subclass(Tensor)


def _watched(values: Sequence[Any]) -> list[Watched]:
    found: list[Watched] = []
    for value in values:
        if type(value) is Watched:
            found += [value] * (value.watcher.guide is not None)
        elif type(value) in (list, tuple):
            found += _watched(value)
    return found


def _number(value: Any) -> float | None:
    on_host = type(value) is Tensor and value.ndim == 0 and value.is_cpu
    return float(value) if type(value) is float or on_host or isinstance(value, Real) else None


def _summands(name: str, args: Sequence[Any], alpha: float | None) -> list[tuple[Any, float | None]]:
    """The operands of a linear operation, each with its factor."""
    match name, args:
        case "add" | "radd", (left, right):
            return [(left, 1.0), (right, alpha)]
        case "sub", (left, right):
            return [(left, 1.0), (right, alpha and -alpha)]
        case "mul" | "rmul", (left, right):
            return [(left, _number(right)) if type(left) is Watched else (right, _number(left))]
        case "neg", (only,):
            return [(only, -1.0)]
        case "lerp", (left, right, share) if (weight := _number(share)) is not None:
            return [(left, 1 - weight), (right, weight)]
        case _, (Watched() as mixture, *others) if len(mixture.terms) > 1:  # of one pass, these make a new base
            divisor = _number(others[0]) if name in ("div", "truediv") and others else None
            return [(mixture, 1.0)] if name in _CASTS or name == "clone" else [(mixture, divisor and 1 / divisor)]
    return []


def _terms(name: str, args: Sequence[Any], kwargs: dict[str, Any]) -> dict[Base, float] | None:
    """Those of the result, if it is a multiple of one base, or a sum of multiples of one from each pass."""
    terms: dict[Base, float] = {}
    given = (*args, kwargs["weight"]) if "weight" in kwargs else args
    for tensor, factor in _summands(name, given, _number(kwargs.get("alpha", 1.0))):
        if type(tensor) is not Watched or factor is None or tensor.watcher.guide is None:
            return None
        for base, own in tensor.terms.items():
            terms[base] = terms.get(base, 0.0) + factor * own
    if len(terms) == 2:
        first, second = (base.source for base in terms)
        return terms if first != second and GUIDED not in (first.call, second.call) else None
    return terms if len(terms) == 1 else None


def _overlap(a: Tensor, b: Tensor) -> bool:
    (start, end), (other_start, other_end) = ((t.data_ptr(), t.data_ptr() + extent(t)) for t in (a, b))
    return start < other_end and other_start < end


def _narrowed(source: Source, result: Tensor, whole: Tensor) -> Source:
    """`source`, or the part of it that `result` is a view of."""
    if source.call == GUIDED or not whole.ndim or result.numel() >= whole.numel():
        return source
    if result.untyped_storage().data_ptr() != whole.untyped_storage().data_ptr():
        return source
    if result.ndim == whole.ndim and (len(result) == 1 or result.stride(0) == whole.stride(0)):
        count = len(result)
    elif result.shape == whole.shape[1:] and result.stride() == whole.stride()[1:]:
        count = 1
    else:
        return source
    if count == len(whole):
        return source
    first = int(result.storage_offset() - whole.storage_offset()) // max(whole.stride(0), 1)
    start, stop = (source.start + (source.stop - source.start) * i / len(whole) for i in (first, first + count))
    return Source(source.call, start, stop)
