"""Non-temporal stores, which bypass the caches and so spare reading each line that they fill."""

from llvmlite import ir

from opweld.jit.memory import Pointer
from opweld.jit.trace import VOID, builder, call, current
from opweld.jit.values import Val


def store_nontemporal(pointer: Pointer, raw: Val) -> None:
    """The address must be a multiple of the vector's size, or of 64 if that is less."""
    pointer.check(raw.dtype, raw.lanes, None, is_store=True)
    store = builder().store(raw.ir, pointer.ir, align=min(raw.lanes * raw.dtype.bits // 8, 64))
    store.set_metadata("nontemporal", current().module.add_metadata([ir.IntType(32)(1)]))


def fence_nontemporal() -> None:
    """Make non-temporal stores visible to other threads before any later store is."""
    if current().target.is_x86:
        call("llvm.x86.sse.sfence", VOID)
    else:
        builder().fence("release")
