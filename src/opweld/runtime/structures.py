"""What Python shares with the native scheduler.

All structures are arrays of 64-bit words. Words that threads contend for have a cache line each.
"""

from enum import IntEnum
from typing import NamedTuple

from opweld.jit.code import Code
from opweld.tensor.dims import Dim

PADDED_WORDS = 16  # two cache lines, since CPUs fetch them in pairs
FREE, BUSY = 0, 1  # what a worker's `JOB` holds when it is not the address of a job


class SchedulerCode(NamedTuple):
    """The functions of `scheduler.py`. Each executable carries them, so that it needs no LLVM."""

    run_job: Code
    join_job: Code
    worker_loop: Code


class PoolState(IntEnum):
    ACQUIRE, RELEASE, YIELD = 0, 1, 2  # addresses of C functions
    WORKERS, STARTED = 3, 4  # a table with the address of each worker, and its length
    CORES = 5  # threads that may work at once
    CALLERS, WORDS = PADDED_WORDS, 2 * PADDED_WORDS


class Worker(IntEnum):
    POOL, NUMBER, LOCK, ASLEEP, JOB, THREAD = range(6)
    WORDS = PADDED_WORDS


class Job(IntEnum):
    STEP_COUNT, STEPS, VALUES, COUNTERS, SCRATCH, SCRATCH_BYTES, THREADS, FLUSH = range(8)
    POOL = 8
    MEMBERS = 9  # a table with the address of the worker for each thread number, or 0
    JOINED = 10  # for `join_job`
    STOP = 11  # the address of a word that is not 0 once the remaining tasks are to be skipped
    TIMES, WORDS = 12, 13  # where to note three times for each step and thread, or 0


class StepRow(IntEnum):
    """`SLOTS` is the address of a list of positions in the job's values; `TASKS` is one."""

    CODE, SLOTS, TASKS, WORDS = range(4)


class Progress(IntEnum):
    """A job's counters. Tasks are numbered through all its steps."""

    FINISHED = 0  # tasks
    PASSED = PADDED_WORDS  # the tasks of all steps that are finished
    VICTIM = 2 * PADDED_WORDS  # the next turn to steal
    SHARES = 3 * PADDED_WORDS  # for each thread, the next task of its share


def counter_words(threads: Dim) -> Dim:
    return int(Progress.SHARES) + threads * PADDED_WORDS
