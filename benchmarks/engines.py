"""The engines in the race, each in a process of its own that is stopped between its turns."""

import itertools
import multiprocessing
import os
import tempfile
import threading
import time
from contextlib import contextmanager
from functools import partial

import numpy as np
import psutil

from benchmarks.models import Growing

os.environ["ORT_DISABLE_TELEMETRY"] = os.environ["OPENVINO_TELEMETRY_OPTOUT"] = "1"

WARM_SECONDS, TURN_SECONDS = 0.1, 0.4
GROWTH = 128  # tokens, after which a growing cache starts again


def with_opweld(grows=False, **options):
    import opweld.api
    import opweld.frontends.onnx  # imports are not timed, for any engine

    def load(path, threads):
        program = opweld.compile(path, threads=threads, **options)
        return lambda feed: next(iter(program.run(feed).values()))

    def load_decoder(path, threads):
        model = opweld.frontends.onnx_source.OnnxSource(path)
        pairs = dict(zip(list(model.inputs)[1:], list(model.outputs)[1:], strict=True))
        program, states = opweld.compile(path, threads=threads, state=pairs, **options), []

        def run(feed):
            (name, ids), *cache = feed.items()
            if not states:
                states.append(program.new_state(dict(cache)))
            if states[0].length == (past := cache[0][1].shape[2]) + GROWTH:
                states[0].truncate(past)
            return next(iter(program.run({name: ids}, state=states[0]).values()))

        return run

    return load_decoder if grows else load


def first_output(outputs_for, grows):
    """If the cache grows, each call feeds the last one's back."""
    cache, calls = {}, itertools.count()

    def step(feed):
        if next(calls) % GROWTH == 0:
            cache.clear()
        first, *others = outputs_for(feed | cache)
        cache.update(zip(list(feed)[1:], others, strict=True))
        return first

    return step if grows else lambda feed: outputs_for(feed)[0]


def with_onnxruntime(grows=False):
    import onnxruntime

    def load(path, threads):
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads, options.log_severity_level = threads, 3
        session = onnxruntime.InferenceSession(path, options, ["CPUExecutionProvider"])
        return first_output(lambda feed: session.run(None, feed), grows)

    return load


def with_openvino(grows=False):
    import openvino

    def load(path, threads):
        options = {"INFERENCE_NUM_THREADS": threads, "INFERENCE_PRECISION_HINT": "f32"}
        model = openvino.Core().compile_model(
            path, "CPU", options | {"PERFORMANCE_HINT": "LATENCY"}
        )
        request = model.create_infer_request()
        infer = partial(request.infer, share_inputs=True, share_outputs=not grows)
        return first_output(lambda feed: infer(feed).to_tuple(), grows)

    return load


ENGINES = {"opweld": with_opweld, "onnxruntime": with_onnxruntime, "openvino": with_openvino}


def times_of(call, seconds):
    times, deadline = [], time.perf_counter() + seconds
    while not times or time.perf_counter() < deadline:
        start = time.perf_counter()
        call()
        times.append(time.perf_counter() - start)
    return times


def peak_memory():
    """Bytes resident at the worst moment. `ru_maxrss` would count the parent's too."""
    try:
        with open("/proc/self/status") as status:
            return 1024 * next(int(line.split()[1]) for line in status if line.startswith("VmHWM"))
    except OSError:
        return psutil.Process().memory_info().rss


def serve(pipe, engine, options, path, feed, threads, cache):
    os.environ["OPWELD_CACHE_DIR"] = cache
    load = ENGINES[engine](**options, grows=isinstance(feed, Growing))
    start = time.perf_counter()
    run = load(path, threads)
    output = np.array(run(feed))
    first = time.perf_counter() - start
    for thread in threading.enumerate():  # the start-up table times the writing of the cache
        if thread.name == "opweld-cache":
            thread.join()
    pipe.send((first, output))
    while pipe.recv():
        times_of(lambda: run(feed), WARM_SECONDS)
        pipe.send((times_of(lambda: run(feed), TURN_SECONDS), peak_memory()))


class Runner:
    """`first` is the seconds from loading to the first result, and `output` that result."""

    def __init__(self, engine, path, feed, threads, cache, **options):
        context = multiprocessing.get_context("spawn")
        self._pipe, theirs = context.Pipe()
        args = (theirs, engine, options, str(path), feed, threads, cache)
        self._process = context.Process(target=serve, args=args, daemon=True)
        self._process.start()
        theirs.close()
        self.first, self.output = self._pipe.recv()
        self.times, self.memory = [], 0
        self._handle = psutil.Process(self._process.pid)
        self._handle.suspend()

    def take_turn(self):
        self._handle.resume()
        self._pipe.send(True)
        times, self.memory = self._pipe.recv()
        self.times += times
        self._handle.suspend()

    @property
    def latency(self):
        return float(np.median(self.times))

    def close(self):
        self._handle.resume()
        self._pipe.send(False)
        self._process.join()


@contextmanager
def runners(path, feed, threads):
    """Yields a function that starts a runner. All share one kernel cache, which starts empty."""
    started = []
    with tempfile.TemporaryDirectory() as cache:

        def start(engine, **options):
            started.append(Runner(engine, path, feed, threads, cache, **options))
            return started[-1]

        try:
            yield start
        finally:
            for runner in started:
                runner.close()


def take_turns(sides, turns):
    for _ in range(turns):
        for side in sides:
            side.take_turn()


def relative_error(got, expected):
    """The largest error over the largest output."""
    return float(np.abs(got - expected).max() / np.abs(expected).max())
