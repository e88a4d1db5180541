"""From before the import to the first result, in new processes: `python -m benchmarks.startup`.

NumPy and the inputs are loaded before the clock starts. The files are in the page cache.
"""

import argparse
import compileall
import json
import os
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import psutil

import opweld
from benchmarks.applications import APPLICATIONS
from benchmarks.models import MODELS

NAMES = ("magika", "vad", "ocr-det", "ocr-rec", "minilm", "resnet50", "bert")
WORKERS, COLD_TURNS = 8, 3
PROCESS = """
import sys, time, numpy
engine, path, inputs = sys.argv[1:]
feed, start = dict(numpy.load(inputs)), time.perf_counter()
if engine == "onnxruntime":
    import onnxruntime
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = 2, 3
    (kept := onnxruntime.InferenceSession(path, options)).run(None, feed)
else:
    import opweld
    (kept := opweld.compile(path, threads=2)).run(feed)
seconds = time.perf_counter() - start
peak = next(int(line.split()[1]) for line in open("/proc/self/status") if "VmHWM" in line)
print([seconds, peak * 1024], flush=True)
sys.stdin.read()
"""
HEADING = """\
| Model | ONNX Runtime, s | opweld, warm | Saved file | Cold | Its exit | Peak MB: theirs, warm |
|---|--:|--:|--:|--:|--:|--:|"""


def started(engine, path, inputs, cache):
    """The process, which stays until its input is closed, with its seconds and its peak bytes."""
    environment = os.environ | {"OPWELD_CACHE_DIR": str(cache), "ORT_DISABLE_TELEMETRY": "1"}
    command = [sys.executable, "-c", PROCESS, engine, path, inputs]
    process = subprocess.Popen(command, stdin=-1, stdout=-1, env=environment)
    return process, *json.loads(process.stdout.readline())


def once(*arguments):
    """The last figure is how long it takes to exit, which includes filling the cache."""
    process, seconds, peak = started(*arguments)
    start = time.perf_counter()
    process.communicate()
    return seconds, peak, time.perf_counter() - start


def race(name, folder, turns):
    model, inputs, saved = (MODELS | APPLICATIONS)[name], folder / "inputs.npz", folder / "m.opweld"
    path, cache = model.path(), folder / "cache"
    np.savez(inputs, **model.inputs())
    once("onnxruntime", path, inputs, cache)
    colds = []
    for _ in range(COLD_TURNS):
        shutil.rmtree(cache, ignore_errors=True)
        colds.append(once("opweld", path, inputs, cache))
    cold, _, leaving = np.median(colds, axis=0)
    command = [sys.executable, "-m", "opweld", "compile", path, "--threads", "2", "-o", saved]
    environment = os.environ | {"OPWELD_CACHE_DIR": str(cache)}
    subprocess.run([*command, "--input", inputs], env=environment, check=True, capture_output=True)
    sides = ("onnxruntime", path), ("opweld", path), ("opweld", saved)
    runs = [[once(*side, inputs, cache) for side in sides] for _ in range(turns)]
    (theirs, their_peak, _), (warm, peak, _), (shipped, _, _) = np.median(runs, axis=0)
    times = (f"{seconds:.3f} ({seconds / theirs:.2f}x)" for seconds in (warm, shipped))
    cells = [name, f"{theirs:.3f}", *times, f"{cold:.2f} ({cold / theirs:.1f}x)", f"{leaving:.2f}"]
    print(f"| {' | '.join(cells)} | {their_peak / 1e6:.0f}, {peak / 1e6:.0f} |", flush=True)
    return warm / theirs, cold / theirs, peak / their_peak


def shared_memory(name, folder):
    """The proportional memory of one worker alone, and of all."""
    arguments = "opweld", MODELS[name].path(), folder / "inputs.npz", folder / "cache"
    workers, totals = [], []
    for _ in range(WORKERS):
        workers.append(started(*arguments)[0])
        totals.append(sum(psutil.Process(worker.pid).memory_full_info().pss for worker in workers))
    for worker in workers:
        worker.communicate()
    one, all = totals[0] / 1e6, totals[-1] / 1e6
    print(f"\n{name}: one worker {one:.0f} MB (PSS), {WORKERS} hold {all:.0f} ({all / one:.2f}x)")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="*", default=NAMES)
    parser.add_argument("--turns", type=int, default=5)
    args, ratios = parser.parse_args(), []
    compileall.compile_dir(Path(opweld.__file__).parent, quiet=1)  # as pip does, unless editable
    print(HEADING)
    for name in args.models:
        with tempfile.TemporaryDirectory() as folder:
            ratios.append(race(name, Path(folder), args.turns))
            if name == "bert":
                shared_memory(name, Path(folder))
    means = map(statistics.geometric_mean, zip(*ratios, strict=True))
    print("\nGeometric means: warm {:.2f}x, cold {:.1f}x, peak memory {:.2f}x".format(*means))
