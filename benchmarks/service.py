"""How opweld holds up in a service: `python -m benchmarks.service [CHECK...]`.

soak       10,000 runs of mixed shapes from 4 threads, and 500 compiles of new code that is dropped
crowding   latency with more threads than cores, busy neighbours and several callers
idle       CPU time that the pool uses after a run
denormals  latency with denormal weights
"""

import multiprocessing
import os
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import numpy as np
import psutil

import opweld
from benchmarks.engines import relative_error, times_of
from benchmarks.models import MODELS, sentences
from opweld import ops
from opweld.runtime.limits import usable_cpus

RUNS, CALLERS, SHAPES, COMPILES, MARKS = 10_000, 4, 200, 500, 5


def resident():
    return round(psutil.Process().memory_info().rss / 1e6)


def soak():
    soak_runs()
    with tempfile.TemporaryDirectory() as os.environ["OPWELD_CACHE_DIR"]:
        soak_compiles()
    del os.environ["OPWELD_CACHE_DIR"]


def soak_runs():
    """Every result must have the bits of a run on one thread, which ONNX Runtime has checked."""
    import onnxruntime

    path, rng = MODELS["minilm"].path(), np.random.default_rng(0)
    feeds = [sentences(rng.integers(1, 4), rng.integers(1, 49)) for _ in range(SHAPES)]
    alone, peer = opweld.compile(path, threads=1), onnxruntime.InferenceSession(path)
    expected = [alone.run(feed)["last_hidden_state"].copy() for feed in feeds]
    pairs = zip(expected, feeds, strict=True)
    error = max(relative_error(ours, peer.run(None, feed)[0]) for ours, feed in pairs)
    del alone, peer
    program, wrong, marks = opweld.compile(path), 0, []

    def is_wrong(number):
        return not np.array_equal(program.run(feeds[number])["last_hidden_state"], expected[number])

    with ThreadPoolExecutor(CALLERS) as callers:
        for _ in range(MARKS):
            wrong += sum(callers.map(is_wrong, rng.integers(0, SHAPES, RUNS // MARKS)))
            marks.append(resident())
    print(f"{RUNS} runs: {wrong} wrong, error {error:.0e}, resident MB along the way {marks}")


def soak_compiles():
    """Each program has 4 MB of weights, and code that no earlier one had."""
    rng, wrong, marks = np.random.default_rng(0), 0, []
    x = rng.standard_normal((7, 1024), np.float32)
    for number in range(1, COMPILES + 1):
        graph, weights = opweld.Graph(), rng.standard_normal((1024, 1024), np.float32)
        graph.output("y", ops.ReLU()(graph.input("x", x.shape) @ weights + number))
        got = opweld.compile(graph).run({"x": x})["y"]
        wrong += relative_error(got, np.maximum(x @ weights + number, 0)) > 1e-5
        marks += [resident()] * (number % (COMPILES // MARKS) == 0)
    print(f"{COMPILES} compiles: {wrong} wrong, resident MB along the way {marks}")


def spin():
    while True:
        pass


@contextmanager
def neighbours(count):
    spinning = [multiprocessing.get_context("spawn").Process(target=spin) for _ in range(count)]
    for process in spinning:
        process.start()
    try:
        yield
    finally:
        for process in spinning:
            process.terminate()


def crowding():
    """More threads come last, since asking for them enlarges the pool for good."""
    path, feed, cores = MODELS["minilm"].path(), sentences(), usable_cpus()

    def latency(program, callers=1):
        with ThreadPoolExecutor(callers) as pool:
            runs = [pool.submit(times_of, lambda: program.run(feed), 3) for _ in range(callers)]
        return np.mean([seconds for run in runs for seconds in run.result()])

    program = opweld.compile(path)
    usual = latency(program)
    print(f"{cores} threads: {usual * 1e3:.1f} ms")
    print(f"{2 * cores} callers: {latency(program, 2 * cores) / usual:.2f}x as long")
    for count in (cores // 2, cores):
        with neighbours(count):
            print(f"{count} busy neighbours: {latency(program) / usual:.2f}x")
    for threads in (2 * cores, 16 * cores):
        print(f"{threads} threads: {latency(opweld.compile(path, threads=threads)) / usual:.2f}x")


def idle():
    program, feed, used = opweld.compile(MODELS["minilm"].path()), sentences(), []
    for _ in range(10):
        program.run(feed)
        marks = [time.process_time()]
        for pause in (0.01, 0.2):
            time.sleep(pause)
            marks.append(time.process_time())
        used.append(np.diff(marks) * 1e3)
    print(
        "CPU ms in the 10 ms after a run {:.2f}, in the next 200 {:.2f}".format(*np.median(used, 0))
    )


def denormals():
    def latency(weight):
        graph, x = opweld.Graph(), np.ones((256, 1024), np.float32)
        graph.output("y", graph.input("x", x.shape) @ np.full((1024, 1024), weight, np.float32))
        program = opweld.compile(graph)
        return np.median(times_of(lambda: program.run({"x": x}), 1))

    print(f"denormal weights take {latency(1e-40) / latency(1):.2f}x as long as ones")


if __name__ == "__main__":
    checks = {check.__name__: check for check in (soak, idle, denormals, crowding)}
    if set(sys.argv[1:]) - checks.keys():
        sys.exit(__doc__)
    for name in sys.argv[1:] or checks:
        checks[name]()
