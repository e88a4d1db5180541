"""Two independent nests that go down the same large tensors, as one kernel.

A norm's gradient has a result for each element and sums down each column. Taking turns, a few rows
at a time, the second finds in the cache what the first has read.
"""

from dataclasses import dataclass

from opweld.jit.control import block, loop
from opweld.jit.target import Target
from opweld.jit.values import Val
from opweld.kernels.nest import Nest
from opweld.runtime.kernel import Frame, Kernel
from opweld.tensor.dims import Dim, maximum
from opweld.tensor.estimates import estimate
from opweld.tensor.memory import Buffer

FEWEST_TASKS = 64


@dataclass(frozen=True)
class Paired(Kernel):
    """A task is one of `sums`, after the same share of the tasks of `rows`."""

    rows: Nest
    sums: Nest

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


def pair(rows: Nest, sums: Nest, target: Target) -> Paired | None:
    """None unless it pays, and leaves as many tasks as a large machine needs."""
    shared = set(rows.buffers) & set(sums.buffers)
    large = sum(estimate(buffer.nbytes) for buffer in shared) > 4 * target.l2_bytes
    counts = [nest.tasks for nest in (rows, sums)]
    known = all(isinstance(count, int) and count >= FEWEST_TASKS for count in counts)
    return Paired(rows, sums) if sums.folds and large and known else None
