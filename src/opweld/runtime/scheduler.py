"""The native scheduler: work stealing within a step, and a barrier between steps.

    each thread of a job:
        for each step that has a task for it:
            barrier: wait until all tasks of the earlier steps are finished
            run tasks from its own share of the step         contiguous, for cache affinity
            steal from the shares of a few neighbours, and then of those that a common cursor names

Tasks are numbered through the whole job, so each counter only grows, and one set serves all steps.
The threads together touch O(T) counters in a step, and a run clears O(T) of them.

The barrier counts finished tasks, not arriving threads, so a thread that is asleep or descheduled
holds up no step. Only the end of the job waits for the workers that have joined it to leave.

A job has a thread number for each thread that it wants. The caller is number 0, and assigns idle
workers to the others. Every caller takes up a core too: as more callers arrive, the last workers
leave their jobs, so the pool never adds threads to cores that are all busy.
"""

from collections.abc import Callable
from functools import lru_cache

from opweld.jit import cache
from opweld.jit.code import Code
from opweld.jit.control import Var, block, loop, repeat, when, word
from opweld.jit.machine import Source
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
from opweld.jit.target import Target
from opweld.jit.values import Int, Val, const, larger, select, smaller
from opweld.runtime.structures import (
    BUSY,
    FREE,
    PADDED_WORDS,
    Job,
    PoolState,
    Progress,
    SchedulerCode,
    StepRow,
    Worker,
)
from opweld.tensor.dtypes import boolean, s64

# Pauses before an idle worker sleeps: 0.2 to 1 ms, which bridges back-to-back runs.
IDLE_SPINS = 20_000
# Pauses between yields of the core, for a thread that is needed but not running.
YIELD_SPINS = 256
NEIGHBOURS = 3  # shares that a thread visits unasked, its own included
# Threads that a shared cursor then sends to each share, so that none is left to one that is away.
THIEVES = 2


@lru_cache
def scheduler_code(target: Target) -> SchedulerCode:
    def compiled(body: Callable[[Val], None]) -> Code:
        return cache.compiled(body.__name__, target, lambda: Source(body, 1, target))

    return SchedulerCode(*map(compiled, (run_job, join_job, worker_loop)))


def run_job(job_address: Val) -> None:
    """Run a job, with the help of whatever workers are free."""
    job = _words(job_address)
    pool, threads, counters = _words(job[Job.POOL]), job[Job.THREADS], _words(job[Job.COUNTERS])
    with loop(0, threads * PADDED_WORDS + int(Progress.SHARES), PADDED_WORDS) as at:
        counters[at] = 0
    atomic("add", pool + PoolState.CALLERS, 1)
    _assign_workers(pool, job, threads)  # they wake while the first steps run
    _run_steps(job, 0, lambda wanted: _assign_workers(pool, job, wanted))
    with loop(1, threads) as number:
        _release_worker(pool, job, _words(job[Job.MEMBERS]) + number)
    atomic("add", pool + PoolState.CALLERS, -1)


def join_job(job_address: Val) -> None:
    """Take part in a job, on a thread of someone else's pool. The counters start at zero."""
    job = _words(job_address)
    number = atomic("add", job + Job.JOINED, 1)
    with when(number < job[Job.THREADS]):
        _run_steps(job, number, lambda wanted: True)


def worker_loop(worker_address: Val) -> None:
    """A worker's whole life. It never touches Python."""
    worker = _words(worker_address)
    pool, idle = _words(worker[Worker.POOL]), Var(0)

    def has_a_core() -> Val:
        return worker[Worker.NUMBER] < _spare_cores(pool)

    with repeat(lambda: const(True, boolean)):
        assigned = atomic_load(worker + Worker.JOB)
        with when(assigned > BUSY), when(compare_and_swap(worker + Worker.JOB, assigned, BUSY)):
            job, thread = _words(assigned), worker[Worker.THREAD]
            _run_steps(job, thread, lambda wanted: has_a_core())
            atomic("xchg", _words(job[Job.MEMBERS]) + thread, 0)  # from now on the job may be gone
            atomic("xchg", worker + Worker.JOB, FREE)
            idle.value = select(has_a_core(), const(0, s64), IDLE_SPINS)
        _spin_once(pool, idle)
        with when(idle.value > IDLE_SPINS):
            idle.value = 0
            _sleep(pool, worker)


def _spare_cores(pool: Pointer) -> Val:
    return pool[PoolState.CORES] - atomic_load(pool + PoolState.CALLERS)


def _assign_workers(pool: Pointer, job: Pointer, wanted: Val) -> bool:
    """Assign idle workers to the unfilled thread numbers below `wanted`. The caller goes on."""
    tried = Var(0)
    with loop(1, wanted) as number:
        member = _words(job[Job.MEMBERS]) + number

        def searching() -> Val:
            usable: Val = smaller(atomic_load(pool + PoolState.STARTED), _spare_cores(pool))
            return atomic_load(member).equals(0) & (tried.value < usable)

        with when(searching()), repeat(searching):
            worker = _words(_words(pool[PoolState.WORKERS])[tried.value])
            tried.value += 1
            with when(compare_and_swap(worker + Worker.JOB, FREE, BUSY)):
                worker[Worker.THREAD], member[0] = number, worker.address
                atomic("xchg", worker + Worker.JOB, job.address)
                with when(atomic("xchg", worker + Worker.ASLEEP, 0).equals(1)):
                    call_address(pool[PoolState.RELEASE], worker[Worker.LOCK])
    return True


def _release_worker(pool: Pointer, job: Pointer, member: Pointer) -> None:
    """Cancel an assignment that the worker has not begun, or else wait for it to leave."""
    worker = atomic_load(member)
    with when(worker.differs(0)):
        with when(compare_and_swap(_words(worker) + Worker.JOB, job.address, FREE)):
            member[0] = 0
        _spin_while(pool, lambda: atomic_load(member).differs(0))


def _sleep(pool: Pointer, worker: Pointer) -> None:
    """Whoever clears `ASLEEP` first decides: a caller releases the lock, the worker stays up."""
    atomic("xchg", worker + Worker.ASLEEP, 1)
    sleeps = Var(const(True, boolean))
    with when(atomic_load(worker + Worker.JOB).differs(FREE)):
        sleeps.value = atomic("xchg", worker + Worker.ASLEEP, 0).equals(0)
    with when(sleeps.value):
        call_address(pool[PoolState.ACQUIRE], worker[Worker.LOCK], 1)


def _run_steps(job: Pointer, me: Int, goes_on: Callable[[Val], Val | bool]) -> None:
    """Take part in each unfinished step, for as long as `goes_on(its threads)` holds before it."""
    pool, count, counters = _words(job[Job.POOL]), job[Job.STEP_COUNT], _words(job[Job.COUNTERS])

    def barrier(tasks: Val) -> None:
        _spin_while(pool, lambda: atomic_load(counters + Progress.PASSED) < tasks)

    with flushing_denormals(job[Job.FLUSH].differs(0)), when(count > 0):
        number, earlier, staying = Var(0), Var(0), Var(const(True, boolean))
        with repeat(lambda: staying.value & (number.value < count)):
            step = _words(job[Job.STEPS]) + number.value * int(StepRow.WORDS)
            tasks = larger(_words(job[Job.VALUES])[step[StepRow.TASKS]], 0)
            threads, end = smaller(job[Job.THREADS], tasks), earlier.value + tasks
            with when(word(me) < threads), when(atomic_load(counters + Progress.PASSED) < end):
                barrier(earlier.value)
                staying.value = goes_on(threads)
                with when(staying.value):
                    _note_time(job, number.value, me, 0)
                    mine = _run_tasks(job, step, me, threads, (earlier.value, end))
                    # Waiters read another word, which is written once, by the last to finish.
                    with when(mine > 0):
                        finished = atomic("add", counters + Progress.FINISHED, mine) + mine
                        with when(finished.equals(end)):
                            atomic("xchg", counters + Progress.PASSED, end)
                    _note_time(job, number.value, me, 1)
                    barrier(end)
                    _note_time(job, number.value, me, 2)
            number.value, earlier.value = number.value + 1, end


def _run_tasks(job: Pointer, step: Pointer, me: Int, threads: Val, tasks: tuple[Val, Val]) -> Val:
    """Run tasks of this thread's share, then steal from the others', and say how many it ran."""
    counters, (start, end) = _words(job[Job.COUNTERS]), tasks
    mine, owner, visits = Var(0), Var(me), Var(0)
    values, scratch = job[Job.VALUES], job[Job.SCRATCH] + job[Job.SCRATCH_BYTES] * me
    with repeat(lambda: owner.value >= 0):
        share = counters + Progress.SHARES + owner.value * PADDED_WORDS
        bounds = (
            ((end - start) * k + threads - 1) // threads for k in (owner.value, owner.value + 1)
        )
        first, last = (start + bound for bound in bounds)
        task = Var(0)
        with repeat(lambda: task.value < last):
            task.value = _claim(share, first, last)
            with when(task.value < last):
                with when(atomic_load(_words(job[Job.STOP])).equals(0)):
                    own = task.value - start
                    call_address(step[StepRow.CODE], step[StepRow.SLOTS], values, own, scratch)
                mine.value += 1
        visits.value += 1
        owner.value = _next_share(counters, me, visits.value, threads, start)
    return mine.value


def _next_share(counters: Pointer, me: Int, visits: Val, threads: Val, start: Val) -> Val:
    """Whose share to steal from after that many visits, or -1. `start` is the step's first task."""
    owner = Var(select(visits < smaller(threads, NEIGHBOURS), visits + me, -1))
    with when((owner.value < 0) & (threads > NEIGHBOURS)):
        # A step has no more threads than tasks, so no other step's turns have these numbers.
        first, last = THIEVES * start, THIEVES * (start + threads)
        turn = _claim(counters + Progress.VICTIM, first, last)
        owner.value = select(turn < last, turn - first, -1)
    return select(owner.value < threads, owner.value, owner.value - threads)


def _claim(counter: Pointer, first: Val, last: Val) -> Val:
    """The next number from `first` on that no thread has had. From `last` on, none is claimed."""
    with block():
        number, is_settled = Var(0), Var(const(False, boolean))
        with repeat(lambda: ~is_settled.value):
            seen = atomic_load(counter)
            number.value, is_settled.value = larger(seen, first), True
            with when(number.value < last):
                is_settled.value = compare_and_swap(counter, seen, number.value + 1)
        claimed: Val = number.value
        return claimed


def _note_time(job: Pointer, step: Val, me: Int, event: int) -> None:
    with when(job[Job.TIMES].differs(0)):
        _words(job[Job.TIMES])[(step * job[Job.THREADS] + me) * 3 + event] = ticks()


def _spin_while(pool: Pointer, busy: Callable[[], Val]) -> None:
    with when(busy()):
        spins = Var(0)
        with repeat(busy):
            _spin_once(pool, spins)


def _spin_once(pool: Pointer, spins: Var) -> None:
    pause()
    spins.value += 1
    with when((spins.value % YIELD_SPINS).equals(0)):
        call_address(pool[PoolState.YIELD])


def _words(address: Val) -> Pointer:
    return Pointer.at(address, s64)
