"""`opweld run`"""

import statistics
import time
from collections.abc import Callable
from typing import Annotated

import numpy as np
import typer

from opweld.cli.common import Files, Model, Seed, Shapes, Threads, compile_model, console
from opweld.cli.inputs import gather_inputs
from opweld.ir.interpreter import run_reference
from opweld.tensor.dtypes import Array

TOLERANCE = 1e-4
TIMING_SECONDS = 1.0


def run(
    model: Model = None,
    files: Files = None,
    shapes: Shapes = None,
    threads: Threads = None,
    seed: Seed = 0,
    check: Annotated[bool, typer.Option(help="Compare with the NumPy reference.")] = False,
) -> None:
    """Compile and run a model. Prints what was fused, the compile time and the latency."""
    graph, program, seconds = compile_model(model, threads)
    inputs = gather_inputs(program.inputs, files or [], shapes or [], seed)
    outputs = program.run(inputs)
    console.print(program.explanation.heading)
    for title, count in program.explanation.fusions():
        console.print(f"{count:6} x {title}")
    for side, arrays in (("input", inputs), ("output", outputs)):
        for key, array in arrays.items():
            console.print(f"{side:9}{key}: {array.dtype}{list(array.shape)}")
    console.print(f"compile  {seconds:.2f} s")
    console.print(f"latency  {median_seconds(lambda: program.run(inputs)) * 1e3:.3f} ms")
    if check:
        expected = run_reference(graph, inputs)
        error = max(relative_error(outputs[key], array) for key, array in expected.items())
        verdict = "ok" if error <= TOLERANCE else f"FAILED, over {TOLERANCE:g}"
        console.print(f"error    {error:.1e} of the largest output, against NumPy: {verdict}")
        if error > TOLERANCE:
            raise typer.Exit(1)


def median_seconds(call: Callable[[], object]) -> float:
    times: list[float] = []
    while sum(times) < TIMING_SECONDS and len(times) < 1000:
        start = time.perf_counter()
        call()
        times.append(time.perf_counter() - start)
    return statistics.median(times)


def relative_error(got: Array, expected: Array) -> float:
    """The largest error over the largest value. Infinities and NaN must match exactly."""
    a, b = got.astype(np.float64), expected.astype(np.float64)
    finite = np.isfinite(a) & np.isfinite(b)
    if not np.array_equal(a[~finite], b[~finite], equal_nan=True):
        return np.inf
    return float(
        np.abs(a[finite] - b[finite]).max(initial=0) / (np.abs(b[finite]).max(initial=0) or 1)
    )
