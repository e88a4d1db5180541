"""The native code that runs a job on several threads.

A job is a table of steps, and a step is a kernel with a number of tasks. Each thread owns a
contiguous share of a step's tasks, which keeps its data in its own cache from step to step, and
takes from the others' shares once its own is gone. A step ends when its tasks are done, not when
every thread has arrived, so a thread that is asleep or descheduled holds up no step. Only the end
of the run waits for the workers that have joined it to leave.

Each run has a seat for each thread that it wants, and its caller offers the empty ones to free
workers. Every caller takes up a core too: as callers arrive, the last workers leave their seats, so
the pool never adds threads to cores that are all busy.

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
from opweld.jit.values import Int, Val, const, select, smaller
from opweld.tensor.dtypes import boolean, s64

LINE = 16  # words: two cache lines, since CPUs fetch them in pairs

# Pauses before an idle worker sleeps: 0.2 to 1 ms, which bridges back-to-back runs.
IDLE_SPINS = 20_000
# Pauses between offers of the core to a thread that is needed but not running.
YIELD_SPINS = 256


FREE, BUSY = 0, 1  # what a worker's `OFFER` holds when it is not the address of a job


class Shared(IntEnum):
    """The pool."""

    ACQUIRE, RELEASE, YIELD = 0, 1, 2  # addresses of C functions
    WORKERS, STARTED = 3, 4  # a table with the address of each worker, and its length
    CORES = 5  # threads that may work at once
    CALLERS, WORDS = LINE, 2 * LINE


class Worker(IntEnum):
    POOL, NUMBER, LOCK, ASLEEP, OFFER, SEAT = range(6)
    WORDS = LINE


class Job(IntEnum):
    STEP_COUNT, STEPS, VALUES, COUNTERS, SCRATCH, SCRATCH_BYTES, THREADS, FLUSH = range(8)
    POOL = 8
    SEATS = 9  # a table with the address of the worker in each seat, or 0
    JOINED = 10  # for `join`
    TIMES, WORDS = 11, 12  # where to note three times for each step and thread, or 0


class Step(IntEnum):
    """`SLOTS` is the address of a list of positions in the job's values; `TASKS` is one."""

    CODE, SLOTS, TASKS, WORDS = range(4)


def counter_words(steps: int, threads: int) -> int:
    """For each step, the tasks taken from each thread's share, then the tasks finished."""
    return steps * (threads + 1) * LINE


def lead(job_address: Val) -> None:
    """Run a job, with the help of whatever workers are free."""
    job = _words(job_address)
    pool, threads, counters = _words(job[Job.POOL]), job[Job.THREADS], _words(job[Job.COUNTERS])
    with loop(0, job[Job.STEP_COUNT] * (threads + 1) * LINE, LINE) as at:
        counters[at] = 0
    atomic("add", pool + Shared.CALLERS, 1)
    _work(job, 0, lambda: _recruit(pool, job))
    with loop(1, threads) as number:
        _dismiss(pool, job, _words(job[Job.SEATS]) + number)
    atomic("add", pool + Shared.CALLERS, -1)


def join(job_address: Val) -> None:
    """Take part in a job, on a thread of someone else's pool. The counters start at zero."""
    job = _words(job_address)
    number = atomic("add", job + Job.JOINED, 1)
    with when(number < job[Job.THREADS]):
        _work(job, number, lambda: True)


def serve(worker_address: Val) -> None:
    """A worker's whole life. It never touches Python."""
    worker = _words(worker_address)
    pool, idle = _words(worker[Worker.POOL]), Var(0)

    def has_a_core() -> Val:
        return worker[Worker.NUMBER] < _spare_cores(pool)

    with repeat(lambda: const(True, boolean)):
        offer = atomic_load(worker + Worker.OFFER)
        with when(offer > BUSY), when(compare_and_swap(worker + Worker.OFFER, offer, BUSY)):
            job, seat = _words(offer), worker[Worker.SEAT]
            _work(job, seat, has_a_core)
            atomic("xchg", _words(job[Job.SEATS]) + seat, 0)  # from now on the job may be gone
            atomic("xchg", worker + Worker.OFFER, FREE)
            idle.value = select(has_a_core(), const(0, s64), IDLE_SPINS)
        _relax(pool, idle)
        with when(idle.value > IDLE_SPINS):
            idle.value = 0
            _sleep(pool, worker)


def _spare_cores(pool: Pointer) -> Val:
    return pool[Shared.CORES] - atomic_load(pool + Shared.CALLERS)


def _recruit(pool: Pointer, job: Pointer) -> bool:
    """Offer each empty seat to the next free worker. The caller itself always goes on."""
    tried = Var(0)
    with loop(1, job[Job.THREADS]) as number:
        seat = _words(job[Job.SEATS]) + number

        def searching() -> Val:
            usable: Val = smaller(atomic_load(pool + Shared.STARTED), _spare_cores(pool))
            return atomic_load(seat).equals(0) & (tried.value < usable)

        with when(searching()), repeat(searching):
            worker = _words(_words(pool[Shared.WORKERS])[tried.value])
            tried.value += 1
            with when(compare_and_swap(worker + Worker.OFFER, FREE, BUSY)):
                worker[Worker.SEAT], seat[0] = number, worker.address
                atomic("xchg", worker + Worker.OFFER, job.address)
                with when(atomic("xchg", worker + Worker.ASLEEP, 0).equals(1)):
                    call_address(pool[Shared.RELEASE], worker[Worker.LOCK])
    return True


def _dismiss(pool: Pointer, job: Pointer, seat: Pointer) -> None:
    """Withdraw an offer that was not taken up, or wait for the worker to leave."""
    worker = atomic_load(seat)
    with when(worker.differs(0)):
        with when(compare_and_swap(_words(worker) + Worker.OFFER, job.address, FREE)):
            seat[0] = 0
        _wait(pool, lambda: atomic_load(seat).differs(0))


def _sleep(pool: Pointer, worker: Pointer) -> None:
    """Whoever clears `ASLEEP` first decides: a leader releases the lock, the worker stays up."""
    atomic("xchg", worker + Worker.ASLEEP, 1)
    sleeps = Var(const(True, boolean))
    with when(atomic_load(worker + Worker.OFFER).differs(FREE)):
        sleeps.value = atomic("xchg", worker + Worker.ASLEEP, 0).equals(0)
    with when(sleeps.value):
        call_address(pool[Shared.ACQUIRE], worker[Worker.LOCK], 1)


def _work(job: Pointer, me: Int, goes_on: Callable[[], Val | bool]) -> None:
    """Take part in each unfinished step, for as long as `goes_on()` holds before it."""
    pool, threads, count = _words(job[Job.POOL]), job[Job.THREADS], job[Job.STEP_COUNT]
    with flushing_denormals(job[Job.FLUSH].differs(0)), when(count > 0):
        number, staying = Var(0), Var(const(True, boolean))
        with repeat(lambda: staying.value & (number.value < count)):
            step = _words(job[Job.STEPS]) + number.value * int(Step.WORDS)
            tasks = _words(job[Job.VALUES])[step[Step.TASKS]]
            taken = _words(job[Job.COUNTERS]) + number.value * (threads + 1) * LINE
            finished = taken + threads * LINE
            with when(atomic_load(finished) < tasks):
                staying.value = goes_on()
                with when(staying.value):
                    _note_time(job, number.value, me, 0)
                    atomic("add", finished, _take_tasks(job, step, me, tasks, taken))
                    _note_time(job, number.value, me, 1)
                    _wait(pool, lambda: atomic_load(finished) < tasks)
                    _note_time(job, number.value, me, 2)
            number.value += 1


def _take_tasks(job: Pointer, step: Pointer, me: Int, tasks: Val, taken: Pointer) -> Val:
    """Run tasks of this thread's share and then of the others', and say how many."""
    threads, values, mine = job[Job.THREADS], job[Job.VALUES], Var(0)
    scratch = job[Job.SCRATCH] + job[Job.SCRATCH_BYTES] * me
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
    return mine.value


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
