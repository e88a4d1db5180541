"""What runs: machine code, and the tables that say how to call it. It is plain data, and pickles.

Every argument of every kernel is a *slot* in one table of 64-bit values. A slot holds a buffer's
address, or a size. The caller's buffers come first, and are all that a run has to fill in.
"""

from dataclasses import dataclass
from typing import NamedTuple

from opweld.jit.code import Code
from opweld.runtime.size_program import SizeProgram
from opweld.runtime.structures import SchedulerCode
from opweld.support.deferred import Deferred
from opweld.tensor.dims import Dim, Symbol
from opweld.tensor.dtypes import Array

THREADS = Symbol("the most threads of a run")  # an input of an executable's sizes


class Launch(NamedTuple):
    """One kernel. All its tasks finish before any task of the next starts."""

    code: Code
    slots: tuple[int, ...]  # of its arguments
    tasks: int  # the slot of their number


class Step(NamedTuple):
    """What profiles and error messages say about a launch."""

    kind: str
    description: str  # a `SizedText` if it has unknown sizes
    operations: Dim
    buffers: tuple[tuple[str, Dim], ...]  # the role and the bytes of each
    scratch_bytes: Dim


class MemoryPlan(NamedTuple):
    """A workspace holds the barrier's counters, each thread's scratch memory, and the arena."""

    threads: int
    counter_bytes: int
    scratch_bytes: int  # for each thread
    nbytes: int


@dataclass(frozen=True, kw_only=True)
class Executable:
    launches: tuple[Launch, ...]
    steps: Deferred[tuple[Step, ...]]
    scheduler: SchedulerCode
    slot_count: int
    external_count: int
    # Gives a `MemoryPlan`, then the value of each of `size_slots`, then for each of `arena_slots`
    # the offset of that temporary in the workspace.
    sizes: SizeProgram
    size_slots: tuple[int, ...]
    arena_slots: tuple[int, ...]
    constants: dict[int, Array]  # by slot, as is the next
    faults: dict[int, str]  # a kernel sets the byte at that address to raise this message
    violation_report: int | None  # in the checking mode, the slot of the report's address
    threads: int  # that its tasks are cut for; any number can run them
    flush_denormals: bool
