"""Sixteen floats as one Numba value, so that a loop is vectorised because it is written that way.

LLVM's own vectoriser falls back to scalars when the result overwrites an input, and would need leave to reorder sums.
"""

from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic, models, register_model

LANES = 16
# How a latent is stored. PAIRS is bf16 read as eight 32-bit words, which needs no shuffle but puts the even elements
# before the odd ones, so it serves only where every latent is bf16.
ABSENT, FP32, BF16, FP16, PAIRS = range(5)

_F32, _I32, _I16 = ir.FloatType(), ir.IntType(32), ir.IntType(16)
_HALF = LANES // 2
_STORED = {FP32: (_F32, LANES), BF16: (_I16, LANES), FP16: (ir.HalfType(), LANES), PAIRS: (_I32, _HALF)}


class Vector(types.Type):
    def __init__(self, width: int) -> None:
        self.llvm = ir.VectorType(_F32, width)
        super().__init__(f"fastguide.float32x{width}")


@register_model(Vector)
class _VectorModel(models.PrimitiveModel):
    def __init__(self, manager: Any, kind: Vector) -> None:
        super().__init__(manager, kind, kind.llvm)


# Sums are half as wide, so that four or five of them stay in AVX2's registers.
Lanes, Sums = Vector(LANES), Vector(_HALF)
_WORDS = ir.VectorType(_I32, LANES)


def _pick(builder: Any, indices: range, first: Any, second: Any = None) -> Any:
    return builder.shuffle_vector(first, second or first, ir.VectorType(_I32, len(indices))(list(indices)))


def _halves(builder: Any, value: Any) -> tuple[Any, Any]:
    return _pick(builder, range(_HALF), value), _pick(builder, range(_HALF, LANES), value)


def _splat(builder: Any, value: Any) -> Any:
    one = builder.insert_element(ir.VectorType(value.type, LANES)(None), value, _I32(0))
    return builder.shuffle_vector(one, one, _WORDS(None))


def _pointer(builder: Any, address: Any, index: Any, form: int) -> Any:
    element = builder.inttoptr(address, (_F32 if form == FP32 else _I16).as_pointer())
    return builder.bitcast(builder.gep(element, [index]), ir.VectorType(*_STORED[form]).as_pointer())


def _widen(builder: Any, stored: Any, form: int) -> Any:
    if form == FP16:
        return builder.fpext(stored, Lanes.llvm)
    if form == BF16:
        stored = builder.shl(builder.zext(stored, _WORDS), _WORDS(16))
    elif form == PAIRS:
        even, odd = builder.shl(stored, stored.type(16)), builder.and_(stored, stored.type(-1 << 16))
        stored = _pick(builder, range(LANES), even, odd)
    return builder.bitcast(stored, Lanes.llvm)


def _narrow(builder: Any, value: Any, form: int) -> Any:
    if form in (FP32, FP16):
        return value if form == FP32 else builder.fptrunc(value, ir.VectorType(*_STORED[FP16]))
    # To the nearest bf16, with ties to even. A NaN is left alone, since the carry could turn it into a zero.
    bits = builder.bitcast(value, _WORDS)
    carry = builder.add(builder.and_(builder.lshr(bits, _WORDS(16)), _WORDS(1)), _WORDS(0x7FFF))
    bits = builder.add(bits, builder.select(builder.fcmp_ordered("ord", value, value), carry, _WORDS(0)))
    if form == BF16:
        return builder.trunc(builder.lshr(bits, _WORDS(16)), ir.VectorType(_I16, LANES))
    even, odd = _halves(builder, bits)
    return builder.or_(builder.lshr(even, even.type(16)), builder.and_(odd, odd.type(-1 << 16)))


@intrinsic(prefer_literal=True)
def load(_: Any, address: Any, index: Any, form: Any) -> Any:
    """The elements from `index` on, or zeros for a latent that is absent."""

    def emit(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        if (kind := form.literal_value) == ABSENT:
            return Lanes.llvm(None)
        return _widen(builder, builder.load(_pointer(builder, values[0], values[1], kind), align=2), kind)

    return Lanes(types.int64, types.int64, form), emit


@intrinsic(prefer_literal=True)
def store(_: Any, address: Any, index: Any, form: Any, value: Any) -> Any:
    def emit(context: Any, builder: Any, signature: Any, values: Any) -> None:
        if (kind := form.literal_value) != ABSENT:
            builder.store(_narrow(builder, values[3], kind), _pointer(builder, values[0], values[1], kind), align=2)

    return types.void(types.int64, types.int64, form, Lanes), emit


@intrinsic(prefer_literal=True)
def fill(_: Any, value: Any, count: Any, form: Any) -> Any:
    """`value` in the lanes of the first `count` elements, and zero in the others."""
    order = [*range(0, LANES, 2), *range(1, LANES, 2)] if form.literal_value == PAIRS else list(range(LANES))

    def emit(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        inside = builder.icmp_signed("<", _WORDS(order), _splat(builder, values[1]))
        return builder.select(inside, _splat(builder, values[0]), Lanes.llvm(None))

    return Lanes(types.float32, types.int32, form), emit


def _multiply_add(builder: Any, a: Any, b: Any, c: Any) -> Any:
    kind = ir.FunctionType(c.type, [c.type] * 3)
    return builder.call(
        cgutils.get_or_insert_function(builder.module, kind, f"llvm.fmuladd.v{c.type.count}f32"), [a, b, c]
    )


@intrinsic
def add_scaled(_: Any, a: Any, scale: Any, b: Any) -> Any:
    """a + scale * b, as one instruction where the CPU has it."""
    return Lanes(Lanes, types.float32, Lanes), lambda _, builder, __, v: _multiply_add(
        builder, _splat(builder, v[1]), v[2], v[0]
    )


@intrinsic
def zero_sums(_: Any) -> Any:
    return Sums(), lambda *_: Sums.llvm(None)


@intrinsic
def add_products(_: Any, sums: Any, a: Any, b: Any) -> Any:
    def emit(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        result = values[0]
        for left, right in zip(_halves(builder, values[1]), _halves(builder, values[2]), strict=True):
            result = _multiply_add(builder, left, right, result)
        return result

    return Sums(Sums, Lanes, Lanes), emit


@intrinsic
def total(_: Any, sums: Any) -> Any:
    def emit(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        value = builder.fpext(values[0], ir.VectorType(ir.DoubleType(), _HALF))
        while half := value.type.count // 2:
            value = builder.fadd(_pick(builder, range(half), value), _pick(builder, range(half, 2 * half), value))
        return builder.extract_element(value, _I32(0))

    return types.float64(Sums), emit


@intrinsic
def minus(_: Any, a: Any, b: Any) -> Any:
    return Lanes(Lanes, Lanes), lambda _, builder, __, v: builder.fsub(*v)


@intrinsic
def scaled(_: Any, scale: Any, a: Any) -> Any:
    return Lanes(types.float32, Lanes), lambda _, builder, __, v: builder.fmul(_splat(builder, v[0]), v[1])
