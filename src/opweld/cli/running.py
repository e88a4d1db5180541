"""`opweld run` and `opweld bench`."""

import time
from collections.abc import Callable, Mapping
from functools import partial
from pathlib import Path

import numpy as np

from opweld.cli.arrays import save_outputs, tensors_of, without_objects
from opweld.cli.job import ModelJob
from opweld.cli.options import Request
from opweld.cli.report import Report
from opweld.compiler.program import Program
from opweld.compiler.report.explanation import counted
from opweld.compiler.store import wait_for_writers
from opweld.compiler.verify import relative_error
from opweld.errors import require
from opweld.frontends.instance import instance
from opweld.ir.graph import Key
from opweld.jit import cache
from opweld.tensor.dtypes import Array

TIMING_SECONDS, TIMING_RUNS = 1.0, 1000  # whichever ends first: enough for `run`'s one median
MOST_RUNS = 1_000_000  # bounds the memory that the times of a tiny model take
PERCENTILES = {"min": 0, "p50": 50, "p90": 90, "p99": 99, "max": 100}


def run(request: Request, check: bool, output: Path | None) -> Report:
    job = ModelJob(request)
    program, seconds = job.compile()
    inputs = job.inputs(program.inputs)
    outputs = without_objects(program.run(inputs))
    if output:
        save_outputs(output, outputs)
    heading, fusions = program.explanation.heading, program.explanation.fusions()
    lines = [heading, *(f"{count:9} x {title}" for title, count in fusions)]
    report = Report(lines, {"summary": heading, "fusions": dict(fusions)})
    _add_arrays(report, "input", inputs)
    _add_arrays(report, "output", outputs)
    latency = float(np.median(_times(partial(program.run, inputs), TIMING_SECONDS, TIMING_RUNS)))
    report.add("compile", f"{seconds:.2f} s", compile_seconds=seconds)
    report.add("latency", f"{latency * 1e3:.3f} ms", median_seconds=latency)
    if output:
        report.add("saved", str(output), saved=str(output))
    if check:
        _add_check(report, job, inputs, outputs, _rounding(job.request, program))
    return report


def bench(request: Request, seconds: float, runs: int | None, warmup: int) -> Report:
    job, before = ModelJob(request), cache.statistics.copy()
    program, compile_seconds = job.compile()
    kernels = cache.statistics - before
    inputs = job.inputs(program.inputs)
    call = partial(program.run, inputs)
    first, *_ = _times(call, np.inf, 1 + warmup)
    times = _times(call, np.inf, runs) if runs else _times(call, seconds, MOST_RUNS)

    report = Report([program.explanation.heading], {"summary": program.explanation.heading})
    _add_arrays(report, "input", inputs)
    origins = f"functions: {kernels['compiled']} compiled, {kernels['read']} from the cache"
    report.add("compile", f"{compile_seconds:.2f} s ({origins})", compile_seconds=compile_seconds)
    report.data["functions"] = {"compiled": kernels["compiled"], "cached": kernels["read"]}
    report.add("first run", f"{first * 1e3:.3f} ms", first_run_seconds=first)
    latency = {name: float(np.percentile(times, rank)) for name, rank in PERCENTILES.items()}
    latency["mean"] = sum(times) / len(times)
    figures = ", ".join(f"{name} {value * 1e3:.3f}" for name, value in latency.items())
    report.add("latency", f"{figures} ms", latency_seconds=latency)
    rate, count = 1 / latency["mean"], len(times)
    text = f"{rate:,.1f} runs/s, over {counted(count, 'run')}"
    report.add("throughput", text, runs_per_second=rate, runs=count)
    return report


def compile_ahead(request: Request, output: Path | None, isa: str | None) -> Report:
    """Given inputs are run, since they may need a program of their own."""
    require(output or not isa, "--isa is for a saved file; name one with -o")
    job = ModelJob(request)
    program, seconds = job.compile()
    if request.files or request.shapes:
        program.run(job.inputs(program.inputs))
    wait_for_writers()
    report = Report([program.explanation.heading], {"summary": program.explanation.heading})
    report.add("compile", f"{seconds:.2f} s", compile_seconds=seconds)
    if output:
        program.save(output, isa)
        report.add("saved", f"{output}, for {isa or 'this CPU'}", saved=str(output))
    return report


def _times(call: Callable[[], object], seconds: float, most: int) -> list[float]:
    """The time of each call: at least one, and more until either limit is reached."""
    times: list[float] = []
    deadline = time.perf_counter() + seconds
    while not times or (len(times) < most and time.perf_counter() < deadline):
        start = time.perf_counter()
        call()
        times.append(time.perf_counter() - start)
    return times


def _add_arrays(report: Report, side: str, arrays: Mapping[Key, Array]) -> None:
    described = report.data[f"{side}s"] = {}
    for key, array in tensors_of(arrays).items():
        report.add(side, f"{key}: {array.dtype}{list(array.shape)}")
        described[key] = {"dtype": str(array.dtype), "shape": array.shape}


def _error(got: Array, expected: Array) -> float:
    if expected.dtype.kind == "U":
        return 0.0 if np.array_equal(got, expected) else np.inf
    return relative_error(got, expected)


def _rounding(request: Request, program: Program) -> str:
    """What the caller or the model has asked for that changes the results, if anything."""
    if request.weights:
        return f"{request.weights} weights"
    if request.skip_padding:
        return "zeros for the padding"
    if request.fpmath_mode not in (None, "strict"):
        return f"fpmath_mode {request.fpmath_mode}"
    return "integer products" if "CoarseMatMul" in program.explain() else ""


def _add_check(
    report: Report,
    job: ModelJob,
    inputs: Mapping[Key, Array],
    outputs: Mapping[Key, Array],
    rounding: str,
) -> None:
    """Any `rounding` that was asked for changes the results, so a finite error passes."""
    reference = instance(job.source, inputs, job.request.seed or 0)
    got, expected = tensors_of(outputs), tensors_of(without_objects(reference.outputs()))
    errors = (_error(got[key], array) for key, array in expected.items())
    error = max(errors, default=0.0) if got.keys() == expected.keys() else np.inf
    tolerance = np.inf if rounding else reference.tolerance
    report.ok = error <= tolerance and error != np.inf
    if error == np.inf:
        verdict = "FAILED, infinities or NaN differ"
    elif rounding:
        verdict = f"the cost of {rounding}"
    else:
        verdict = "ok" if report.ok else f"FAILED, over {tolerance:g}"
    check = {"ok": report.ok, "error": error, "tolerance": tolerance}
    report.add("error", f"{error:.1e} of the largest output, against NumPy: {verdict}", check=check)
