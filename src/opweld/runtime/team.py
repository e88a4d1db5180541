"""The native code that runs a job on several threads.

A job is a table of steps, and a step is a kernel with a number of tasks. Each thread owns a
contiguous share of a step's tasks, which keeps its data in its own cache from step to step, and
takes from the others' shares once its own is gone. A step ends when its tasks are done, not when
every thread has arrived, so a thread that is asleep or descheduled holds nobody up.

All structures are arrays of 64-bit words. Words that threads fight over have a line each.
"""

from collections.abc import Callable
from enum import IntEnum

from opweld.jit.control import Var, loop, repeat, when
from opweld.jit.memory import Pointer
from opweld.jit.system import (
    atomic,
    atomic_load,
    call_address,
    compare_and_swap,
    flushing_denormals,
    pause,
    ticks,
)
from opweld.jit.values import Int, Val, const, select
from opweld.tensor.dtypes import boolean, s64

LINE = 16  # words: two cache lines, since CPUs fetch them in pairs

# Pauses before an idle worker sleeps: 0.2 to 1 ms, which bridges back-to-back runs.
IDLE_SPINS = 20_000
# Pauses between offers of the core to a thread that is needed but not running.
YIELD_SPINS = 256


class Shared(IntEnum):
    """The pool."""

    ACQUIRE, RELEASE, YIELD = 0, 1, 2  # addresses of C functions
    WORKERS = 3  # address of a table with the address of each worker
    OWNED = LINE
    JOB, EPOCH = 2 * LINE, 2 * LINE + 1
    GUESTS = 3 * LINE  # workers that may be reading the job
    WORDS = 4 * LINE


class Worker(IntEnum):
    POOL, NUMBER, LOCK, ASLEEP, WORDS = 0, 1, 2, 3, LINE


class Job(IntEnum):
    STEP_COUNT, STEPS, VALUES, COUNTERS, SCRATCH, SCRATCH_BYTES, THREADS, FLUSH = range(8)
    POOL, JOINED = 8, 9  # for `join`
    TIMES, WORDS = 10, 11  # where to note three times for each step and thread, or 0


class Step(IntEnum):
    """`SLOTS` is the address of a list of positions in the job's values; `TASKS` is one."""

    CODE, SLOTS, TASKS, WORDS = range(4)


def counter_words(steps: int, threads: int) -> int:
    """For each step, the tasks taken from each thread's share, then the tasks finished."""
    return steps * (threads + 1) * LINE


def lead(pool_address: Val, job_address: Val) -> None:
    """Run a job, with the pool's help if no other caller has it."""
    pool, job = _words(pool_address), _words(job_address)
    threads, counters = job[Job.THREADS], _words(job[Job.COUNTERS])
    with loop(0, job[Job.STEP_COUNT] * (threads + 1) * LINE, LINE) as at:
        counters[at] = 0
    helped = Var(const(False, boolean))
    with when(threads > 1):
        helped.value = compare_and_swap(pool + Shared.OWNED, 0, 1)
    with when(helped.value):
        atomic("xchg", pool + Shared.JOB, job_address)
        atomic("add", pool + Shared.EPOCH, 1)
        with loop(1, threads) as number:
            worker = _words(_words(pool[Shared.WORKERS])[number])
            with when(atomic("xchg", worker + Worker.ASLEEP, 0).equals(1)):
                call_address(pool[Shared.RELEASE], worker[Worker.LOCK])
    _work(pool, job, 0)
    with when(helped.value):
        atomic("xchg", pool + Shared.JOB, 0)
        _wait(pool, lambda: atomic_load(pool + Shared.GUESTS).differs(0))
        atomic("xchg", pool + Shared.OWNED, 0)


def join(job_address: Val) -> None:
    """Take part in a job, on a thread of someone else's pool. The counters start at zero."""
    job = _words(job_address)
    number = atomic("add", job + Job.JOINED, 1)
    with when(number < job[Job.THREADS]):
        _work(_words(job[Job.POOL]), job, number)


def serve(worker_address: Val) -> None:
    """A worker's whole life. It never touches Python."""
    worker = _words(worker_address)
    pool, number = _words(worker[Worker.POOL]), worker[Worker.NUMBER]
    seen, idle = Var(0), Var(0)
    with repeat(lambda: const(True, boolean)):
        epoch = atomic_load(pool + Shared.EPOCH)
        with when(epoch.differs(seen.value)):
            seen.value = epoch
            atomic("add", pool + Shared.GUESTS, 1)
            address = atomic_load(pool + Shared.JOB)
            with when(address.differs(0)):
                with when(number < _words(address)[Job.THREADS]):
                    _work(pool, _words(address), number)
                    idle.value = 0
            atomic("add", pool + Shared.GUESTS, -1)
        _relax(pool, idle)
        with when(idle.value > IDLE_SPINS):
            idle.value = 0
            _sleep(pool, worker, epoch)


def _sleep(pool: Pointer, worker: Pointer, epoch: Val) -> None:
    """Whoever clears `ASLEEP` first decides: a leader releases the lock, the worker stays up."""
    atomic("xchg", worker + Worker.ASLEEP, 1)
    sleeps = Var(const(True, boolean))
    with when(atomic_load(pool + Shared.EPOCH).differs(epoch)):
        sleeps.value = atomic("xchg", worker + Worker.ASLEEP, 0).equals(0)
    with when(sleeps.value):
        call_address(pool[Shared.ACQUIRE], worker[Worker.LOCK], 1)


def _work(pool: Pointer, job: Pointer, me: Int) -> None:
    threads, values = job[Job.THREADS], job[Job.VALUES]
    scratch = job[Job.SCRATCH] + job[Job.SCRATCH_BYTES] * me
    with flushing_denormals(job[Job.FLUSH].differs(0)), loop(0, job[Job.STEP_COUNT]) as number:
        step = _words(job[Job.STEPS]) + number * int(Step.WORDS)
        tasks = _words(values)[step[Step.TASKS]]
        taken = _words(job[Job.COUNTERS]) + number * (threads + 1) * LINE
        finished = taken + threads * LINE
        with when(atomic_load(finished) < tasks):
            _note_time(job, number, me, 0)
            mine = Var(0)
            with loop(me, threads + me) as turn:
                owner = select(turn < threads, turn, turn - threads)
                first, last = ((tasks * k + threads - 1) // threads for k in (owner, owner + 1))
                share = taken + owner * LINE
                task = Var(first + atomic_load(share))
                with when(task.value < last), repeat(lambda: task.value + 1 < last):
                    task.value = first + atomic("add", share, 1)
                    with when(task.value < last):
                        call_address(step[Step.CODE], step[Step.SLOTS], values, task.value, scratch)
                        mine.value += 1
            atomic("add", finished, mine.value)
            _note_time(job, number, me, 1)
            _wait(pool, lambda: atomic_load(finished) < tasks)
            _note_time(job, number, me, 2)


def _note_time(job: Pointer, step: Val, me: Int, event: int) -> None:
    with when(job[Job.TIMES].differs(0)):
        _words(job[Job.TIMES])[(step * job[Job.THREADS] + me) * 3 + event] = ticks()


def _wait(pool: Pointer, busy: Callable[[], Val]) -> None:
    with when(busy()):
        spins = Var(0)
        with repeat(busy):
            _relax(pool, spins)


def _relax(pool: Pointer, spins: Var) -> None:
    pause()
    spins.value += 1
    with when((spins.value % YIELD_SPINS).equals(0)):
        call_address(pool[Shared.YIELD])


def _words(address: Val) -> Pointer:
    return Pointer.at(address, s64)
