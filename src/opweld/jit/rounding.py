"""From floats to the nearest integers."""

from opweld.jit.trace import call, mangle
from opweld.jit.values import Val, llvm_type
from opweld.tensor.dtypes import s32


def nearest_integer(value: Val) -> Val:
    """Ties go to even, in one instruction on x86. A value out of range gives any s32."""
    kind = llvm_type(s32, value.lanes)
    return Val(call(f"llvm.lrint.{mangle(kind)}.{mangle(value.ir.type)}", kind, value.ir), s32)
