"""A kernel's arguments while it is traced: pointers to its buffers, and its sizes as values."""

from collections.abc import Mapping
from copy import copy
from typing import Any

from opweld.jit.control import word
from opweld.jit.memory import Pointer
from opweld.jit.trace import at_entry
from opweld.jit.values import Int, Val, larger, select, smaller
from opweld.tensor.dims import Atom, Call, Dim, Index, Sym, at_most
from opweld.tensor.dtypes import DType
from opweld.tensor.evaluation import evaluate
from opweld.tensor.memory import Buffer


class Frame:
    def __init__(
        self, buffers: Mapping[Buffer, Pointer], sizes: Mapping[Atom, Val], scratch: Pointer
    ) -> None:
        self._buffers, self.scratch = buffers, scratch
        self._sizes: dict[Dim, Int] = dict(sizes.items())

    def with_memory(self, buffers: Mapping[Buffer, Pointer], scratch: Pointer) -> "Frame":
        """For a kernel within this one, with some buffers somewhere else."""
        inner = copy(self)
        inner._buffers, inner.scratch = {**self._buffers, **buffers}, scratch
        return inner

    def pointer(self, buffer: Buffer, dtype: DType) -> Pointer:
        return self._buffers[buffer].cast(dtype)

    def value(self, dim: Dim, at: Mapping[Index, Int] | None = None) -> Int:
        """A size or position, given the loop indices in it. It stays an `int` if it can.

        Sizes are computed once, on entry, since LLVM would leave a division inside its loop.
        """
        if isinstance(dim, int):
            return dim
        if dim.indices:
            position: Int = self._evaluate(dim, at or {})
            return position
        if dim not in self._sizes:
            with at_entry():
                self._sizes[dim] = self._evaluate(dim, {})
        return self._sizes[dim]

    def _evaluate(self, dim: Sym, at: Mapping[Index, Int]) -> Any:
        if isinstance(dim, Index):
            return at[dim]
        if isinstance(dim, Call):
            return _called(dim, self.value(dim.left, at), self.value(dim.right, at))
        assert not isinstance(dim, Atom), dim
        return evaluate(dim, lambda atom: self.value(atom, at))


def _called(call: Call, left: Int, right: Int) -> Any:
    """It must agree with `evaluation.resolve` at every size, since that sizes the buffers."""
    if call.function != "floor":
        return (smaller if call.function == "min" else larger)(left, right)
    divisor = larger(right, 1)
    if at_most(0, call.left) or (isinstance(left, int) and isinstance(divisor, int)):
        quotient = left // divisor
    else:
        quotient = select(word(left) < 0, left - divisor + 1, left) / divisor
    if isinstance(right, int):
        return quotient if right > 0 else 0
    return quotient if at_most(1, call.right) else select(right > 0, quotient, 0)
