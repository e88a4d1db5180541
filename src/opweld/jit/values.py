"""Traced scalars and vectors, with Python's operators.

A scalar beside a vector is spread over its lanes, and a Python number takes the type of the value
beside it. Floating-point operations are exact IEEE ones: only `fma` fuses.

A 64-bit integer keeps the constants that are added to it apart, through sums and products. The
addresses of neighbouring rows thus come out as one register and several displacements.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import cache, lru_cache
from typing import Any, TypeAlias

from llvmlite import ir

from opweld.errors import InternalError
from opweld.jit.trace import WORD, builder, call, mangle, once
from opweld.tensor.dtypes import DType, bf16, boolean, f16, f32, f64, s64


class _BrainFloat(ir.Type):  # type: ignore[misc]
    """Only intrinsics take it. llvmlite has no class for it."""

    def _to_string(self) -> str:
        return "bfloat"


_FLOAT_TYPES = {bf16: _BrainFloat(), f16: ir.HalfType(), f32: ir.FloatType(), f64: ir.DoubleType()}
_NOTHING = ir.Constant(WORD, 0)  # what a constant word is added to
_NEAR = 1 << 31  # displacements are smaller


@cache
def llvm_type(dtype: DType, lanes: int = 1) -> ir.Type:
    element = _FLOAT_TYPES.get(dtype) or ir.IntType(1 if dtype is boolean else dtype.bits)
    return element if lanes == 1 else ir.VectorType(element, lanes)


@lru_cache(1024)
def word_constant(number: int) -> ir.Constant:
    """An instance remembers its own text."""
    return ir.Constant(WORD, number)


def _arithmetic(
    real: str, signed: str, unsigned: str = "", neutral: int | None = None, reflected: bool = False
) -> Callable[[Val, Operand], Val]:
    def method(self: Val, other: Operand) -> Val:
        if type(other) is int and other == neutral and not self.dtype.is_float:
            return self
        a, b = align(other, self) if reflected else align(self, other)
        name = real if a.dtype.is_float else signed if a.dtype.kind == "signed" else unsigned
        return Val(getattr(builder(), name or signed)(a.ir, b.ir), a.dtype)

    return method


def _comparison(symbol: str) -> Callable[[Val, Operand], Val]:
    def method(self: Val, other: Operand) -> Val:
        a, b = align(self, other)
        real = "fcmp_unordered" if symbol == "!=" else "fcmp_ordered"
        whole = "icmp_signed" if a.dtype.kind == "signed" else "icmp_unsigned"
        compare = getattr(builder(), real if a.dtype.is_float else whole)
        return Val(compare(symbol, a.ir, b.ir), boolean)

    return method


_add, _subtract = _arithmetic("fadd", "add", neutral=0), _arithmetic("fsub", "sub", neutral=0)
_multiply = _arithmetic("fmul", "mul", neutral=1)


class Val:
    __slots__ = ("base", "dtype", "lanes", "shift")

    def __init__(self, value: ir.Value, dtype: DType, shift: int = 0) -> None:
        self.base, self.dtype, self.shift = value, dtype, shift
        self.lanes: int = getattr(value.type, "count", 1)

    @property
    def ir(self) -> ir.Value:
        if not self.shift:
            return self.base
        shift = word_constant(self.shift)
        return shift if self.base is _NOTHING else once("add", self.base, shift)

    @property
    def is_word(self) -> bool:
        return self.dtype is s64 and self.lanes == 1

    @property
    def is_constant(self) -> bool:
        return self.base is _NOTHING

    def settled(self) -> Val:
        """The same value, with nothing left to add."""
        return Val(self.ir, self.dtype) if self.shift else self

    def __add__(self, other: Operand) -> Val:
        if self.is_word and type(other) is int and abs(self.shift + other) < _NEAR:
            return Val(self.base, s64, self.shift + other)
        if not (self.is_word and isinstance(other, Val) and other.is_word):
            return _add(self, other)
        if self.is_constant or other.is_constant:
            return other + self.shift if self.is_constant else self + other.shift
        return Val(once("add", self.base, other.base), s64, self.shift) + other.shift

    def __sub__(self, other: Operand) -> Val:
        return self + -other if self.is_word and type(other) is int else _subtract(self, other)

    def __mul__(self, other: Operand) -> Val:
        if not (self.is_word and type(other) is int and abs(self.shift * other) < _NEAR):
            return _multiply(self, other)
        if other in (0, 1) or self.is_constant:
            return self if other == 1 else const(self.shift * other, s64)
        return Val(once("mul", self.base, word_constant(other)), s64, self.shift * other)

    __radd__, __rmul__, __rsub__ = __add__, __mul__, _arithmetic("fsub", "sub", reflected=True)
    __truediv__, __rtruediv__ = (
        _arithmetic("fdiv", "sdiv", "udiv"),
        _arithmetic("fdiv", "sdiv", "udiv", reflected=True),
    )
    # For counts and positions: neither side may be negative, nor the divisor zero.
    __floordiv__ = _arithmetic("", "udiv", neutral=1)
    __rfloordiv__ = _arithmetic("", "udiv", reflected=True)
    __mod__ = _arithmetic("", "urem")
    __and__ = __rand__ = _arithmetic("", "and_")
    __or__ = __ror__ = _arithmetic("", "or_", neutral=0)
    __xor__ = _arithmetic("", "xor")
    __lshift__ = _arithmetic("", "shl", neutral=0)
    __rshift__ = _arithmetic("", "ashr", "lshr", neutral=0)
    __lt__, __le__, __gt__, __ge__ = (_comparison(symbol) for symbol in ("<", "<=", ">", ">="))
    equals, differs = _comparison("=="), _comparison("!=")

    def __bool__(self) -> bool:
        raise InternalError("a traced value has no truth yet; use when() or select()")

    def __neg__(self) -> Val:
        return Val(builder().fneg(self.ir), self.dtype) if self.dtype.is_float else 0 - self

    def __invert__(self) -> Val:
        return self ^ -1

    def __abs__(self) -> Val:
        return intrinsic("fabs", self) if self.dtype.is_float else select(self < 0, -self, self)

    def to(self, dtype: DType) -> Val:
        """Convert the value. A float must be within the range of an integer type."""
        source = self.dtype
        if dtype is source:
            return self
        if dtype is boolean:
            return self.differs(0)
        if source.is_float and dtype.is_float:
            name = "fpext" if dtype.bits > source.bits else "fptrunc"
        elif source.is_float:
            name = "fptosi" if dtype.kind == "signed" else "fptoui"
        elif dtype.is_float:
            name = "sitofp" if source.kind == "signed" else "uitofp"
        elif dtype.bits < source.bits:
            name = "trunc"
        else:
            name = "sext" if source.kind == "signed" else "zext"
        return Val(getattr(builder(), name)(self.ir, llvm_type(dtype, self.lanes)), dtype)

    def bitcast(self, dtype: DType) -> Val:
        """The same bits as another type, in as many lanes as they fill."""
        lanes = self.lanes * self.dtype.bits // dtype.bits
        return Val(builder().bitcast(self.ir, llvm_type(dtype, lanes)), dtype)

    def splat(self, lanes: int) -> Val:
        if self.lanes == lanes:
            return self
        if isinstance(self.ir, ir.Constant):
            return _spelled(f"splat ({self.ir})", self.dtype, lanes)
        return shuffle(gather_lanes([self], 2), None, [0] * lanes)

    def lane(self, number: int) -> Val:
        if self.lanes == 1:
            return self
        return Val(builder().extract_element(self.ir, _lane_number(number)), self.dtype)


Operand: TypeAlias = Val | float
Int: TypeAlias = Val | int


def const(value: float, dtype: DType, lanes: int = 1) -> Val:
    if dtype is s64 and lanes == 1 and abs(value) < _NEAR:
        return Val(_NOTHING, s64, int(value))
    number = float(value) if dtype.is_float else bool(value) if dtype is boolean else int(value)
    return Val(ir.Constant(llvm_type(dtype), number), dtype).splat(lanes)


def const_vector(values: Sequence[float], dtype: DType) -> Val:
    if len(values) == 1:
        return const(values[0], dtype)
    text = f"<{', '.join(str(const(value, dtype).ir) for value in values)}>"
    return _spelled(text, dtype, len(values))


def _spelled(text: str, dtype: DType, lanes: int) -> Val:
    """llvmlite would otherwise make and print one constant for each lane."""
    vector = ir.FormattedConstant(llvm_type(dtype), text)
    vector.type = llvm_type(dtype, lanes)
    return Val(vector, dtype)


def align(*operands: Operand) -> list[Val]:
    """The operands with one type and one number of lanes."""
    first: Any = operands[0]
    for x in operands:  # most already agree, and this runs for every instruction
        if type(x) is not Val or x.dtype is not first.dtype or x.lanes != first.lanes:
            break
    else:
        return list(operands)  # type: ignore[arg-type]
    traced = [x for x in operands if isinstance(x, Val)]
    dtype, lanes = traced[0].dtype, max(x.lanes for x in traced)
    if any(x.dtype is not dtype or x.lanes not in (1, lanes) for x in traced):
        raise InternalError(f"operands differ: {[(x.dtype, x.lanes) for x in traced]}")
    return [x.splat(lanes) if isinstance(x, Val) else const(x, dtype, lanes) for x in operands]


def select(condition: Val, a: Operand, b: Operand) -> Val:
    """At least one of `a` and `b` is traced."""
    x, y = align(a, b)
    lanes = max(x.lanes, condition.lanes)
    return Val(builder().select(condition.ir, x.splat(lanes).ir, y.splat(lanes).ir), x.dtype)


def intrinsic(name: str, *operands: Operand) -> Val:
    """An LLVM intrinsic whose operands and result all have one type."""
    values = align(*operands)
    dtype, lanes = values[0].dtype, values[0].lanes
    full_name = _overload(name, dtype, lanes)
    return Val(call(full_name, llvm_type(dtype, lanes), *[value.ir for value in values]), dtype)


@cache
def _overload(name: str, dtype: DType, lanes: int) -> str:
    return f"llvm.{name}.{mangle(llvm_type(dtype, lanes))}"


def with_overflow(name: str, a: Val, b: Val) -> tuple[Val, Val]:
    """The result of "sadd", "ssub" or "smul" on two words, and whether it overflowed."""
    kind = ir.LiteralStructType([WORD, llvm_type(boolean)])
    pair = call(f"llvm.{name}.with.overflow.i64", kind, a.ir, b.ir)
    return Val(builder().extract_value(pair, 0), s64), Val(
        builder().extract_value(pair, 1), boolean
    )


def pinned(vector: Val) -> Val:
    """The same x86 register. LLVM can neither reassociate through it nor put off computing it."""
    signature = ir.FunctionType(vector.ir.type, [vector.ir.type])
    return Val(builder().asm(signature, "", "=v,0", [vector.ir], side_effect=True), vector.dtype)


def fma(a: Operand, b: Operand, c: Operand) -> Val:
    """`a * b + c`, in one rounding where the CPU can."""
    x, y, z = align(a, b, c)
    return intrinsic("fmuladd", x, y, z) if x.dtype.is_float else x * y + z


def larger(a: Any, b: Any) -> Any:
    """`a` if it is greater, otherwise `b`, even where either is NaN. One instruction."""
    return select(a > b, a, b) if isinstance(a, Val) or isinstance(b, Val) else max(a, b)


def smaller(a: Any, b: Any) -> Any:
    """`a` if it is less, otherwise `b`, even where either is NaN. One instruction."""
    return select(a < b, a, b) if isinstance(a, Val) or isinstance(b, Val) else min(a, b)


def shuffle(a: Val, b: Val | None, lanes: Sequence[int]) -> Val:
    """Pick lanes by number from `a` followed by `b`."""
    if a.lanes == 1:
        return gather_lanes([a if lane == 0 or b is None else b for lane in lanes])
    if len(lanes) == 1:
        return (a if b is None or lanes[0] < a.lanes else b).lane(lanes[0] % a.lanes)
    other = ir.Constant(a.ir.type, ir.Undefined) if b is None else b.ir
    return Val(builder().shuffle_vector(a.ir, other, _shuffle_mask(tuple(lanes))), a.dtype)


def gather_lanes(scalars: Sequence[Val], lanes: int = 0) -> Val:
    """A vector of these scalars. Any further lanes are undefined."""
    dtype, lanes = scalars[0].dtype, lanes or len(scalars)
    if lanes == 1:
        return scalars[0]
    vector = ir.Constant(llvm_type(dtype, lanes), ir.Undefined)
    for number, scalar in enumerate(scalars):
        vector = builder().insert_element(vector, scalar.ir, _lane_number(number))
    return Val(vector, dtype)


@cache
def _lane_number(number: int) -> ir.Constant:
    return ir.Constant(ir.IntType(32), number)


@cache
def _shuffle_mask(lanes: tuple[int, ...]) -> ir.Constant:
    return ir.Constant(ir.VectorType(ir.IntType(32), len(lanes)), list(map(_lane_number, lanes)))
