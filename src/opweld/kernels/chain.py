"""Fusion through the cache: several kernels run block by block, as one.

    parallel for each block:                                             a task
        for each stage:
            run its task for this block, or all its tasks

What one stage hands to the next lies in the task's scratch memory, so it never leaves the core's
cache.
"""

from dataclasses import dataclass
from functools import reduce
from itertools import accumulate
from typing import NamedTuple

from opweld.jit.control import block, loop
from opweld.jit.memory import LINE_BYTES
from opweld.jit.values import Val
from opweld.runtime.frame import Frame
from opweld.runtime.kernel import Kernel
from opweld.tensor.dims import Dim, maximum
from opweld.tensor.memory import Buffer


class ChainStage(NamedTuple):
    kernel: Kernel
    # Whether it works only on scratch memory, and is planned for one block. Otherwise it is planned
    # for the whole tensor, with one task for each block.
    is_local: bool = False


@dataclass(frozen=True, kw_only=True)
class KernelChain(Kernel):
    stages: tuple[ChainStage, ...]  # the first is not local
    private: tuple[Buffer, ...]  # temporaries that hold one block
    sizes: tuple[int, ...]  # their bytes

    @property
    def tasks(self) -> Dim:
        return self.stages[0].kernel.tasks

    @property
    def _starts(self) -> list[int]:
        """Of each private buffer in the scratch memory, and then of the stages' own."""
        return list(accumulate((-(-n // LINE_BYTES) * LINE_BYTES for n in self.sizes), initial=0))

    @property
    def scratch_bytes(self) -> Dim:
        return self._starts[-1] + reduce(maximum, (s.kernel.scratch_bytes for s in self.stages))

    @property
    def writes(self) -> tuple[Buffer, ...]:
        return tuple(buffer for stage in self.stages for buffer in stage.kernel.writes)

    @property
    def operations(self) -> Dim:
        return sum(k.operations * (self.tasks if is_local else 1) for k, is_local in self.stages)

    def describe(self) -> str:
        return "block by block: " + "; ".join(stage.kernel.describe() for stage in self.stages)

    def emit(self, frame: Frame, task: Val) -> None:
        *places, rest = (frame.scratch + start for start in self._starts)
        inner = frame.with_memory(dict(zip(self.private, places, strict=True)), scratch=rest)
        for kernel, is_local in self.stages:
            with loop(0, frame.value(kernel.tasks)) if is_local else block() as number:
                kernel.emit(inner, task if number is None else number)
