"""Horizontal fusion: two independent loop nests that go down the same large tensors, as one kernel.

A norm's gradient has a result for each element, and sums down each column:

    parallel for each task of the column sums:
        run the matching slice of the row kernel's tasks
        run that task of the column sums, which finds its rows in the cache
"""

from dataclasses import dataclass

from opweld.jit.control import block, loop
from opweld.jit.target import Target
from opweld.jit.values import Val
from opweld.kernels.loopnest.kernel import LoopNest
from opweld.runtime.frame import Frame
from opweld.runtime.kernel import Kernel
from opweld.tensor.dims import Dim, maximum
from opweld.tensor.estimates import estimate
from opweld.tensor.memory import Buffer

FEWEST_TASKS = 64


@dataclass(frozen=True, kw_only=True)
class InterleavedNests(Kernel):
    rows: LoopNest
    sums: LoopNest

    @property
    def tasks(self) -> Dim:
        return self.sums.tasks

    @property
    def scratch_bytes(self) -> Dim:
        return maximum(self.rows.scratch_bytes, self.sums.scratch_bytes)

    @property
    def writes(self) -> tuple[Buffer, ...]:
        return (*self.rows.writes, *self.sums.writes)

    def describe(self) -> str:
        return f"{self.rows.describe()}, in turns with {self.sums.describe()}"

    def emit(self, frame: Frame, task: Val) -> None:
        many, few = frame.value(self.rows.tasks), frame.value(self.tasks)
        with loop(task * many // few, (task + 1) * many // few) as own:
            self.rows.emit(frame, own)
        with block():
            self.sums.emit(frame, task)


def plan_interleaved(rows: LoopNest, sums: LoopNest, target: Target) -> InterleavedNests | None:
    """None unless it pays, and leaves as many tasks as a large machine needs."""
    shared = set(rows.buffers) & set(sums.buffers)
    large = sum(estimate(buffer.nbytes) for buffer in shared) > 4 * target.l2_bytes
    counts = [nest.tasks for nest in (rows, sums)]
    known = all(isinstance(count, int) and count >= FEWEST_TASKS for count in counts)
    return InterleavedNests(rows=rows, sums=sums) if sums.reductions and large and known else None
