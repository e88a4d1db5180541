"""What threads need: atomic operations, calls through addresses, and the floating-point mode."""

from collections.abc import Iterator
from contextlib import contextmanager

from llvmlite import ir

from opweld.jit.control import word
from opweld.jit.memory import Pointer, stack
from opweld.jit.trace import VOID, WORD, builder, call, current
from opweld.jit.values import Int, Val, const, select
from opweld.tensor.dtypes import boolean, s32, s64

_X86_FLUSH, _ARM_FLUSH = 0x8040, 1 << 24  # MXCSR's FTZ and DAZ bits; FPCR's FZ bit


def atomic_load(cell: Pointer) -> Val:
    return Val(builder().load_atomic(cell.ir, "seq_cst", 8, typ=WORD), s64)


def atomic(operation: str, cell: Pointer, value: Int) -> Val:
    """Apply "add" or "xchg" to a word, and return what it held."""
    return Val(builder().atomic_rmw(operation, cell.ir, word(value).ir, "seq_cst"), s64)


def compare_and_swap(cell: Pointer, old: Int, new: Int) -> Val:
    """Whether the word held `old`, and so now holds `new`."""
    pair = builder().cmpxchg(cell.ir, word(old).ir, word(new).ir, "seq_cst")
    return Val(builder().extract_value(pair, 1), boolean)


def ticks() -> Val:
    """A counter that runs at a steady rate, the same on every core."""
    return Val(call("llvm.readcyclecounter", WORD), s64)


def pause() -> None:
    """Tell the core that this is a spin loop."""
    if current().target.is_x86:
        call("llvm.x86.sse2.pause", VOID)
    elif current().target.is_arm:
        call("llvm.aarch64.isb", VOID, const(15, s32).ir)


def call_address(address: Int, *args: Int) -> None:
    """Call a C function whose arguments are words, and ignore its result."""
    kind = ir.FunctionType(VOID, [WORD] * len(args))
    callee = builder().inttoptr(word(address).ir, ir.PointerType(kind))
    builder().call(callee, [word(arg).ir for arg in args])


@contextmanager
def flushing_denormals(enabled: Val) -> Iterator[None]:
    """Treat denormals as zero in the block, where they would cost a hundred cycles each."""
    target = current().target
    if target.is_x86:
        saved, changed = stack(4).cast(s32), stack(4).cast(s32)
        call("llvm.x86.sse.stmxcsr", VOID, saved.ir)
        changed.store(select(enabled, saved.load() | _X86_FLUSH, saved.load()))
        call("llvm.x86.sse.ldmxcsr", VOID, changed.ir)
        yield
        call("llvm.x86.sse.ldmxcsr", VOID, saved.ir)
    elif target.is_arm:
        mode = Val(call("llvm.aarch64.get.fpcr", WORD), s64)
        call("llvm.aarch64.set.fpcr", VOID, select(enabled, mode | _ARM_FLUSH, mode).ir)
        yield
        call("llvm.aarch64.set.fpcr", VOID, mode.ir)
    else:
        yield
