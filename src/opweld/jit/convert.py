"""Conversions between number types, as `tensor.dtypes.convert` defines them.

Narrow floats travel as unsigned integers of their size, so that they need nothing of the CPU.
"""

from typing import NamedTuple

import numpy as np

from opweld.jit.trace import call, current, mangle
from opweld.jit.values import Val, const, larger, llvm_type, select, smaller
from opweld.tensor import dtypes as t
from opweld.tensor.dtypes import DType, boolean, f32, s32, u32


class _Format(NamedTuple):
    mantissa: int  # bits
    bias: int
    overflow: int  # the code of the first magnitude that is not finite
    nan: int


_FORMATS = {
    t.f16: _Format(10, 15, 0x7C00, 0x7E00),
    t.f8_e5m2: _Format(2, 15, 0x7C, 0x7E),
    t.f8_e4m3: _Format(3, 7, 0x7F, 0x7F),  # has no infinity
}
_CARRIERS = {t.bf16: t.u16, t.f16: t.u16, t.f8_e4m3: t.u8, t.f8_e5m2: t.u8, boolean: t.u8}
_CARRIERS |= {t.s4: t.u8, t.u4: t.u8}  # one to a byte, in the low bits, as ml_dtypes has them


def carrier(dtype: DType) -> DType:
    """The type that moves elements of `dtype` between memory and registers."""
    return _CARRIERS.get(dtype, dtype)


def widen(raw: Val, dtype: DType) -> Val:
    """From the bits of a `dtype` to its wide type."""
    if dtype is t.bf16:
        return (raw.to(u32) << 16).bitcast(f32)
    if dtype is t.f16 and _converts_halves():
        return raw.bitcast(t.f16).to(f32)
    if dtype in _FORMATS:
        return _widen_float(raw.to(s32), dtype)
    if dtype.bits == 4:
        return (raw.to(s32) << 28) >> 28 if dtype is t.s4 else raw.to(s32) & 15
    return raw.to(dtype.wide)


def narrow(value: Val, dtype: DType) -> Val:
    """From any wide type to the bits of a `dtype`."""
    if dtype.is_integer:
        whole = _saturate(value, dtype) if value.dtype.is_float else value
        return whole.to(t.u8) & 15 if dtype.bits == 4 else whole.to(dtype)
    value = value.to(dtype.wide)
    if dtype is t.bf16:
        bits = value.bitcast(u32)
        rounded = bits + 0x7FFF + ((bits >> 16) & 1)
        return (select(value.differs(value), bits | 0x400000, rounded) >> 16).to(t.u16)
    if dtype is t.f16 and _converts_halves():
        return value.to(t.f16).bitcast(t.u16)
    return (_narrow_float(value, dtype) if dtype in _FORMATS else value).to(carrier(dtype))


def cast(value: Val, dtype: DType) -> Val:
    """The value after a trip through `dtype`."""
    if dtype is boolean or (dtype.is_float and dtype is dtype.wide):
        return value.to(dtype)
    if value.dtype.is_float and dtype.is_integer:
        return _saturate(value, dtype)
    return widen(narrow(value, dtype), dtype)


def nearest_integer(value: Val) -> Val:
    """Ties go to even, in one instruction on x86. A value out of range gives any s32."""
    kind = llvm_type(s32, value.lanes)
    return Val(call(f"llvm.lrint.{mangle(kind)}.{mangle(value.ir.type)}", kind, value.ir), s32)


def _converts_halves() -> bool:
    return current().target.has("f16c") or current().target.is_arm


def _saturate(value: Val, dtype: DType) -> Val:
    low, high = dtype.limits
    real = value.dtype.numpy.type
    top = real(high) if int(real(high)) <= high else np.nextafter(real(high), real(0))
    inside = smaller(larger(value, float(low)), float(top))
    if low != 0:  # `larger` turned NaN into the lower limit
        inside = select(value.differs(value), 0, inside)
    whole: Val = inside.to(dtype.wide)
    return whole if int(top) == high else select(value > float(top), high, whole)


def _widen_float(bits: Val, dtype: DType) -> Val:
    form, sign = _FORMATS[dtype], 1 << dtype.bits - 1
    size = bits & sign - 1
    normal = (size << 23 - form.mantissa) + (127 - form.bias << 23)
    tiny = (size.to(f32) * 2.0 ** (1 - form.bias - form.mantissa)).bitcast(s32)
    result = select(size < 1 << form.mantissa, tiny, normal)
    result = select(size >= form.overflow, 0x7FC00000, result)
    if form.overflow != form.nan:
        result = select(size.equals(form.overflow), 0x7F800000, result)
    return (result | (bits & sign) << 32 - dtype.bits).bitcast(f32)


def _narrow_float(value: Val, dtype: DType) -> Val:
    form, dropped = _FORMATS[dtype], 23 - _FORMATS[dtype].mantissa
    size = abs(value).bitcast(s32)
    to_even = (1 << dropped - 1) - 1 + ((size >> dropped) & 1)
    normal = (size - (127 - form.bias << 23) + to_even) >> dropped
    # Adding this leaves the subnormal's code, rounded by the FPU, in the last bits.
    anchor = const(2.0 ** (dropped + 1 - form.bias), f32)
    tiny = (abs(value) + anchor).bitcast(s32) - anchor.bitcast(s32)
    code = select(size < 128 - form.bias << 23, tiny, smaller(normal, form.overflow))
    sign = (value.bitcast(s32) >> 32 - dtype.bits) & (1 << dtype.bits - 1)
    return select(size > 0x7F800000, form.nan, code) | sign
