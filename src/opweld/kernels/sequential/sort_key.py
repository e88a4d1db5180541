"""Integers that order as numbers of any type do, so that one comparison ranks two elements."""

from opweld.jit.values import Val, const, select
from opweld.tensor.dtypes import boolean, s32, s64, u64


def sort_key(x: Val) -> Val:
    """A signed integer of the value's width. The two zeros tie, and so do all NaNs, at the top."""
    signed = s64 if x.dtype.bits == 64 else s32
    least, most = signed.limits
    if x.dtype.is_float:
        bits = x.bitcast(signed)
        return select(x.differs(x), most, select(bits < 0, -(bits & most), bits))
    if x.dtype is u64:
        return x.bitcast(s64) + const(least, s64)
    return x.to(s32) if x.dtype is boolean else x
