"""Simulate many cores: `python -m benchmarks.cores [MODEL...]`.

Each model is compiled for so many threads, and one core times every task. Those times are replayed
under the scheduler's rules. Efficiency is the time of the program for one thread, over the
simulated time times the cores. The model has no shared memory bandwidth, NUMA or slower clocks.
"""

import argparse
import ctypes
import heapq
import os
import time
from functools import cache, partial
from unittest import mock

import numpy as np

import opweld
from benchmarks.applications import APPLICATIONS
from benchmarks.models import MODELS
from benchmarks.tables import parse_spec
from opweld.frontends.onnx_source import OnnxSource
from opweld.jit.control import Var, loop
from opweld.jit.elf import link
from opweld.jit.machine import Source
from opweld.jit.memory import Pointer
from opweld.jit.system import call_address, flushing_denormals, ticks
from opweld.jit.target import host
from opweld.runtime.executor import Workspace
from opweld.runtime.scheduler import NEIGHBOURS, THIEVES
from opweld.runtime.structures import Job, StepRow
from opweld.tensor.dtypes import s64

NAMES = "bert", "resnet50", "ocr-det", "distilgpt2-decode", "smollm2-int4"
BARRIER = {16: 1e-6, 64: 2e-6}  # seconds, after each step
CLAIM, VISIT = 2e-8, 1e-7  # to take a task, and to turn to another thread's share
RUNS = 9


def run_and_time(job_address, times_address):
    """Run all tasks in turn, and note the ticks that each takes."""
    job, times, number = Pointer.at(job_address, s64), Pointer.at(times_address, s64), Var(0)
    with flushing_denormals(job[Job.FLUSH].differs(0)), loop(0, job[Job.STEP_COUNT]) as at:
        step, values = Pointer.at(job[Job.STEPS], s64) + at * int(StepRow.WORDS), job[Job.VALUES]
        last = Var(ticks())
        with loop(0, Pointer.at(values, s64)[step[StepRow.TASKS]]) as task:
            call_address(step[StepRow.CODE], step[StepRow.SLOTS], values, task, job[Job.SCRATCH])
            now = ticks()
            times[number.value], last.value, number.value = now - last.value, now, number.value + 1


@cache
def timing_code():
    return link(Source(run_and_time, 2, host()).object_code())


def runner(path, feed, threads):
    """A decoder keeps its cache in a state, and each run is the same token."""
    if not (cache := {name: x for name, x in feed.items() if name.startswith("past")}):
        return partial(opweld.compile(path, threads=threads).run, feed)
    model = OnnxSource(path)
    pasts = (name for name in model.inputs if name in cache)
    pairs = dict(zip(pasts, list(model.outputs)[1:], strict=True))
    program = opweld.compile(path, threads=threads, state=pairs)
    state, length = program.new_state(cache), next(iter(cache.values())).shape[2]

    def run():
        state.truncate(length)
        program.run({name: x for name, x in feed.items() if name not in cache}, state=state)

    return run


def task_times(path, feed, threads):
    """For each step of a run, the seconds of its tasks. Each is the least of several runs."""
    steps, runs = [], []

    def timed(workspace, parallel):
        table = ctypes.c_int64 * (StepRow.WORDS * workspace.job[Job.STEP_COUNT])
        rows = table.from_address(workspace.job[Job.STEPS])
        counts = [workspace.values[slot] for slot in rows[StepRow.TASKS :: StepRow.WORDS]]
        times, start = np.zeros(sum(counts), np.int64), time.perf_counter()
        call = ctypes.CFUNCTYPE(None, ctypes.c_void_p, ctypes.c_void_p)(timing_code().address)
        call(ctypes.addressof(workspace.job), times.ctypes.data)
        seconds = times * (time.perf_counter() - start) / times.sum()
        steps.extend(np.split(seconds, np.cumsum(counts)[:-1]))

    run, _ = runner(path, feed, threads), timing_code()
    with mock.patch.object(Workspace, "run", timed):
        for _ in range(RUNS):
            run()
            runs.append(steps.copy())
            steps.clear()
    return [np.min(each, axis=0) for each in zip(*runs, strict=True)]


def replay(tasks, cores):
    """The seconds of one step."""
    if not (threads := min(cores, len(tasks))):
        return 0.0
    bounds = [-(-len(tasks) * k // threads) for k in range(threads + 1)]
    shares = [iter(tasks[bounds[k] : bounds[k + 1]]) for k in range(threads)]
    cursor = iter([*range(threads)] * (THIEVES if threads > NEIGHBOURS else 0))
    waiting, end = [(0.0, me, me, 1) for me in range(threads)], 0.0
    while waiting:
        now, me, owner, visits = heapq.heappop(waiting)
        if (task := next(shares[owner], None)) is not None:
            heapq.heappush(waiting, (now + CLAIM + task, me, owner, visits))
            continue
        end = max(end, now)
        owner = (me + visits) % threads if visits < min(threads, NEIGHBOURS) else next(cursor, None)
        if owner is not None:
            heapq.heappush(waiting, (now + VISIT, me, owner, visits + 1))
    return end + BARRIER[cores]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="*", default=NAMES)
    os.environ["OPWELD_CACHE_SIZE"] = "0"  # a thread would write the cache meanwhile
    headings = (f"{cores} cores, ms | Efficiency" for cores in BARRIER)
    print(f"| Model | 1 core, ms | {' | '.join(headings)} |\n|---|--:|--:|--:|--:|--:|")
    for spec in parser.parse_args().models:
        name, arguments = parse_spec(spec)
        model = (MODELS | APPLICATIONS)[name]
        path, feed = model.path(), model.inputs(*arguments)
        alone = sum(tasks.sum() for tasks in task_times(path, feed, 1))
        cells = [spec, f"{alone * 1e3:.1f}"]
        for cores in BARRIER:
            total = sum(replay(tasks, cores) for tasks in task_times(path, feed, cores))
            cells += [f"{total * 1e3:.2f}", f"{alone / (total * cores):.0%}"]
        print(f"| {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    main()
