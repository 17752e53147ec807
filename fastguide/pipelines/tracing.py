"""Finds the line where a pipeline combines its two passes, by watching what it does to the model's outputs.

The outputs are handed over as `Traced` tensors, which know the pass that they came from. Sums and multiples of them are
not computed but kept as terms, so `u + g * (c - u)`, however it is spelt, ends as two terms whose factors tell which
pass is the conditional one. Their value is ours to give when the pipeline first needs it. All else is computed as
usual. No value is ever inspected, so the check costs no wait for the device and runs at every step.
"""

import functools
import itertools
import math
from collections.abc import Callable, Sequence
from numbers import Real
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves

from fastguide.pipelines.batches import map_tensors
from fastguide.pipelines.request import Refusal

_SHAPE_QUERIES = {"shape", "size", "dim", "ndim", "len", "numel", "device", "is_floating_point", "is_cuda", "is_cpu"}
_SELECTIONS = {"chunk", "split", "getitem", "squeeze"}  # which commute with guidance if they keep every sample
_CASTS = {"float": torch.float32, "half": torch.float16, "bfloat16": torch.bfloat16}
GUIDED = -1


class Source(NamedTuple):
    """The samples from `start` to `stop`, as shares of the batch, of a step's first or second call of the model."""

    call: int  # or GUIDED
    start: float = 0.0
    stop: float = 1.0
    sign: float = 1.0  # of a guided value, against the passes that it was made of


class Term(NamedTuple):
    source: Source
    value: Tensor
    factor: float = 1.0


class Guidance(NamedTuple):
    """The pipeline wants `factor * (cond + weight * (cond - uncond))`."""

    cond: Term
    uncond: Term
    weight: float
    factor: float


class Trace:
    """What one step has done with its outputs. `guide` gives the guided prediction, without its factor."""

    def __init__(self, guide: Callable[[Guidance], Tensor]) -> None:
        self.guide = guide
        self.mixed = False  # whether the two passes have met
        self.over = False
        self.found: dict[Source, Guidance] = {}  # more than one only where each sample is combined by itself
        self.values: dict[Source, Tensor] = {}

    def watch(self, output: Any, call: int) -> Any:
        def mark(value: Any) -> Any:
            if isinstance(value, Tensor):
                return self.traced([Term(Source(call), value)])
            shares = itertools.pairwise(i / len(value) for i in range(len(value) + 1))
            return [self.traced([Term(Source(call, *share), item)]) for share, item in zip(shares, value, strict=True)]

        return map_tensors(mark, output, (Tensor, list))

    def traced(self, terms: Sequence[Term], dtype: torch.dtype | None = None) -> "Traced":
        tensor = terms[0].value.as_subclass(Traced)
        tensor.owner, tensor.terms, tensor.cast = self, terms, dtype or terms[0].value.dtype
        return tensor

    def guidance(self, terms: Sequence[Term]) -> Guidance:
        cond, uncond = sorted(terms, key=lambda term: -abs(term.factor))
        total = cond.factor + uncond.factor
        if not math.isclose(abs(total), 1, rel_tol=1e-6) or cond.value.shape != uncond.value.shape:
            raise Refusal("it combines its passes in another way than uncond + scale * (cond - uncond)")
        guidance = Guidance(cond, uncond, -uncond.factor / total, math.copysign(1, total))
        if self.found.setdefault(cond.source, guidance).cond.value is not cond.value:
            raise Refusal("it guides more than one prediction in a step")
        return guidance

    def check(self, source: Source) -> None:
        """Once the passes have met, only the conditional one may be used again, since the other may not have run."""
        if self.found and source.call != GUIDED and not any(_covers(cond, source) for cond in self.found):
            raise Refusal("it uses the unconditional pass for more than guidance")

    def evaluate(self, tensor: "Traced") -> Term:
        if len(tensor.terms) == 1:
            source, value, factor = tensor.terms[0]
        else:
            guidance = self.guidance(tensor.terms)
            if (key := guidance.cond.source) not in self.values:
                self.values[key] = self.guide(guidance)
            source, value, factor = Source(GUIDED), self.values[key], guidance.factor
        if factor < 0 and source.call == GUIDED:
            source = source._replace(sign=-source.sign)
        value = value if value.dtype == tensor.cast else value.to(tensor.cast)
        tensor.terms = [Term(source, value if factor == 1 else value * factor)]
        return tensor.terms[0]


def plain(value: Any) -> Any:
    """The ordinary tensor that `value` stands for, as it leaves the step."""
    if not isinstance(value, Traced):
        return value
    term = value.owner.evaluate(value)
    value.owner.check(term.source)
    return term.value


class Traced(Tensor):
    """The sum of its `terms`: one, or one from each pass."""

    owner: Trace
    terms: Sequence[Term]
    cast: torch.dtype

    @property
    def dtype(self) -> torch.dtype:  # type: ignore[override]
        return self.cast

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None) -> Any:
        name = (func.__self__ if func.__name__ == "__get__" else func).__name__.removeprefix("__").removesuffix("__")
        first, kwargs = args[0] if args else None, kwargs or {}
        if name in _SHAPE_QUERIES and isinstance(first, Traced):
            return func(first.terms[0].value, *args[1:], **kwargs)
        deferred = _defer(func, name, args, kwargs) if args else None
        return _compute(func, name, args, kwargs) if deferred is None else deferred


def _covers(outer: Source, inner: Source) -> bool:
    return outer.call == inner.call and outer.start <= inner.start and inner.stop <= outer.stop


def _number(value: Any) -> float | None:
    on_host = type(value) is Tensor and value.ndim == 0 and value.is_cpu
    return float(value) if on_host or isinstance(value, Real) else None


def _summands(name: str, args: Sequence[Any]) -> list[tuple[Any, float | None]]:
    """The operands of a linear operation, each with its factor."""
    match name, args:
        case "add" | "radd" | "sub", (left, right):
            return [(left, 1.0), (right, -1.0 if name == "sub" else 1.0)]
        case "mul" | "rmul", (left, right):
            return [(left, _number(right)) if isinstance(left, Traced) else (right, _number(left))]
        case "neg", (only,):
            return [(only, -1.0)]
        case "lerp", (left, right, share) if (weight := _number(share)) is not None:
            return [(left, 1 - weight), (right, weight)]
    return []


def _is_guided(value: Any) -> bool:
    """Whether the combination is complete, so that any more arithmetic is on top of guidance."""
    if not isinstance(value, Traced) or len(value.terms) != 2:
        return False
    return math.isclose(abs(value.terms[0].factor + value.terms[1].factor), 1, rel_tol=1e-6)


def _sum(summands: list[tuple[Any, Any]]) -> Traced | None:
    terms: dict[tuple[Source, int], Term] = {}
    for tensor, factor in summands:
        if not isinstance(tensor, Traced) or factor is None or tensor.owner.over:
            return None
        for term in tensor.terms:
            before = terms[key].factor if (key := (term.source, id(term.value))) in terms else 0.0
            terms[key] = Term(term.source, term.value, before + factor * term.factor)
    sources = {term.source for term in terms.values()}
    if len(terms) > 1 and (len(terms) > 2 or len(sources) < 2 or any(source.call == GUIDED for source in sources)):
        return None
    tensor.owner.mixed |= len(terms) == 2
    return tensor.owner.traced(
        list(terms.values()), functools.reduce(torch.promote_types, (t.cast for t, _ in summands))
    )


def _defer(func: Any, name: str, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    """The result, if the operation can wait until the guided prediction is needed."""
    first = args[0]
    if not kwargs and (summands := _summands(name, args)):
        return _sum(summands) if name == "neg" or not any(_is_guided(value) for value in args) else None
    if name == "stack" and not any((*args[1:], *kwargs.values())):
        return _stack(first)
    if not isinstance(first, Traced) or first.owner.over:
        return None
    options = [*args[1:], *kwargs.values()]
    if name in _CASTS or (name == "to" and len(options) == 1 and isinstance(options[0], torch.dtype)):
        return first.owner.traced(first.terms, _CASTS.get(name) or options[0])
    if name in _SELECTIONS and len(first.terms) == 2 and not any(isinstance(v, Tensor) for v in tree_leaves(options)):
        results = [func(term.value, *args[1:], **kwargs) for term in first.terms]
        pairs = [results] if name in ("getitem", "squeeze") else list(zip(*results, strict=True))
        if all(pair[0].shape[:1] == first.shape[:1] for pair in pairs):
            parts = [[t._replace(value=v) for t, v in zip(first.terms, pair, strict=True)] for pair in pairs]
            picked = tuple(first.owner.traced(terms, first.cast) for terms in parts)
            return picked[0] if name in ("getitem", "squeeze") else picked
    return None


def _stack(items: Sequence[Any]) -> Traced | None:
    """Samples that were treated alike one by one, as a batch again."""
    if not all(isinstance(item, Traced) and len(item.terms) == len(items[0].terms) for item in items):
        return None
    terms = []
    for column in zip(*(item.terms for item in items), strict=True):
        for a, b in itertools.pairwise(column):
            if (a.source.call, a.source.stop, a.factor) != (b.source.call, b.source.start, b.factor):
                return None
        source = column[0].source._replace(stop=column[-1].source.stop)
        terms.append(Term(source, torch.stack([term.value for term in column]), column[0].factor))
    return items[0].owner.traced(terms, items[0].cast)


def _compute(func: Any, name: str, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    used: list[tuple[Trace, Term]] = []

    def value_of(tensor: Traced) -> Tensor:
        if tensor.owner.over:
            return plain(tensor)
        used.append((tensor.owner, tensor.owner.evaluate(tensor)))
        return used[-1][1].value

    args, kwargs = map_tensors(value_of, (args, kwargs), Traced)
    result = func(*args, **kwargs)
    if not used:
        return result
    trace, term = min(used, key=lambda entry: entry[1].source.call)
    sources = {term.source for _, term in used}
    if len(sources) > 1 and not trace.found:
        raise Refusal(f"it mixes its passes in {name}() before it guides")
    if len(sources) > 1 or result is None:  # the latter writes into a tensor that we do not follow
        for source in sources:
            trace.check(source)
    return map_tensors(lambda value: trace.traced([Term(_source_of(value, term), value)]), result)


def _source_of(result: Tensor, term: Term) -> Source:
    """The source of `term`, narrowed if `result` is a view of only some of its samples."""
    source, whole, _ = term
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
