"""Typed pointers."""

from __future__ import annotations

from dataclasses import dataclass

from llvmlite import ir

from opweld.jit.bounds import Bounds
from opweld.jit.control import word
from opweld.jit.convert import carrier, narrow, widen
from opweld.jit.trace import POINTER, VOID, WORD, at_entry, builder, call, current, mangle, once
from opweld.jit.values import Int, Val, const, gather_lanes, llvm_type, select, word_constant
from opweld.tensor.dtypes import DType, s32, s64, u8

LINE_BYTES = 64  # of a cache
_ZEROS = 1024  # bytes: more than the widest vector that a kernel loads


@dataclass(frozen=True)
class Pointer:
    """Offsets count elements. `load` and `store` convert from and to the wide type.

    With a `mask`, a scalar or one flag a lane, memory is touched only where it is true, and other
    lanes load as zero. Any number of lanes is allowed, and exactly those elements are touched.
    """

    base: ir.Value
    dtype: DType
    shift: int = 0  # bytes, kept apart as in a `Val`
    bounds: Bounds | None = None  # in the checking mode, every access is tested against these

    @property
    def ir(self) -> ir.Value:
        if not self.shift:
            return self.base
        return builder().gep(self.base, [word_constant(self.shift)], source_etype=llvm_type(u8))

    @classmethod
    def at(cls, address: Val, dtype: DType, bounds: Bounds | None = None) -> Pointer:
        return cls(builder().inttoptr(address.ir, POINTER), dtype, 0, bounds)

    @property
    def address(self) -> Val:
        return Val(builder().ptrtoint(self.ir, WORD), s64)

    def __add__(self, offset: Int) -> Pointer:
        element, base = carrier(self.dtype), self.base
        if isinstance(offset, Val):
            if not offset.is_constant:
                base = once("gep", base, [offset.base], source_etype=llvm_type(element))
            offset = offset.shift
        return Pointer(base, self.dtype, self.shift + offset * (element.bits // 8), self.bounds)

    def __getitem__(self, offset: Int) -> Val:
        return (self + offset).load()

    def __setitem__(self, offset: Int, value: Int) -> None:
        (self + offset).store(word(value))

    def cast(self, dtype: DType) -> Pointer:
        return Pointer(self.base, dtype, self.shift, self.bounds)

    def check(self, raw: DType, lanes: int, mask: Val | None, is_store: bool) -> None:
        """Emit the bounds check of an access, in the checking mode."""
        if self.bounds:
            self.bounds.check(self.address, raw.bits // 8, lanes, mask, is_store)

    def load(self, lanes: int = 1, mask: Val | None = None) -> Val:
        return widen(self.load_bits(lanes, mask), self.dtype)

    def store(self, value: Val, mask: Val | None = None) -> None:
        self.store_bits(narrow(value, self.dtype), mask)

    def load_bits(self, lanes: int = 1, mask: Val | None = None) -> Val:
        raw = carrier(self.dtype)
        kind, align = llvm_type(raw, lanes), raw.bits // 8
        self.check(raw, lanes, mask, is_store=False)
        if mask is not None and mask.lanes > 1:
            args = self.ir, const(align, s32).ir, mask.ir, const(0, raw, lanes).ir
            return Val(call(f"llvm.masked.load.{mangle(kind)}.p0", kind, *args), raw)
        source = self.ir if mask is None else builder().select(mask.ir, self.ir, _zeros())
        return Val(builder().load(source, align=align, typ=kind), raw)

    def store_bits(self, raw: Val, mask: Val | None = None) -> None:
        align = raw.dtype.bits // 8
        self.check(raw.dtype, raw.lanes, mask, is_store=True)
        if mask is None and (raw.lanes, align) == (3, 1) and current().target.is_arm:
            for lane in range(3):  # as one vector, narrowed from 64 bits, these abort LLVM
                (self.cast(u8) + lane).store_bits(raw.lane(lane))
        elif mask is None:
            builder().store(raw.ir, self.ir, align=align)
        else:
            args = raw.ir, self.ir, const(align, s32).ir, mask.splat(raw.lanes).ir
            call(f"llvm.masked.store.{mangle(raw.ir.type)}.p0", VOID, *args)

    def gather(self, offsets: list[Int], mask: Val | None = None) -> Val:
        """One element a lane. Lane by lane is as fast as gather instructions on most CPUs."""
        flags = [None if mask is None else mask.lane(i) for i in range(len(offsets))]
        lanes = [(self + at).load_bits(1, flag) for at, flag in zip(offsets, flags, strict=True)]
        return widen(gather_lanes(lanes), self.dtype)

    def scatter(self, offsets: list[Int], value: Val, mask: Val | None = None) -> None:
        raw = narrow(value, self.dtype)
        for lane, offset in enumerate(offsets):
            pointer = self + offset
            if mask is not None:
                pointer.check(raw.dtype, 1, mask.lane(lane), is_store=True)
                address = select(mask.lane(lane), pointer.address, stack(8).address)
                pointer = Pointer.at(address, self.dtype)
            pointer.store_bits(raw.lane(lane))

    def prefetch(self, level: int = 1) -> None:
        """Start loading this line into the cache of that level. Any address is safe."""
        read, locality, data = (const(number, s32).ir for number in (0, 4 - level, 1))
        call("llvm.prefetch.p0", VOID, self.ir, read, locality, data)


def stack(nbytes: int) -> Pointer:
    """A few bytes in the function's frame."""
    with at_entry():
        slot = builder().alloca(WORD, -(-nbytes // 8))
    slot.type = POINTER
    return Pointer(slot, u8)


def _zeros() -> ir.Value:
    module = current().module
    if "zeros" not in module.globals:
        kind = ir.ArrayType(ir.IntType(8), _ZEROS)
        zeros = ir.GlobalVariable(module, kind, "zeros")
        zeros.initializer, zeros.linkage = ir.Constant(kind, None), "private"
        zeros.global_constant, zeros.align, zeros.type = True, 64, POINTER
    return module.globals["zeros"]
