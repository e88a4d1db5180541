"""`opweld run`"""

import statistics
import time
from collections.abc import Callable
from typing import Annotated

import typer

from opweld.cli.common import (
    Files,
    Model,
    Seed,
    Shapes,
    Threads,
    Weights,
    Without,
    compile_model,
    console,
    source_of,
)
from opweld.cli.inputs import gather_inputs
from opweld.compiler.verify import relative_error, tolerance_for
from opweld.frontends.instance import instance
from opweld.ir.interpreter import run_reference

TIMING_SECONDS = 1.0


def run(
    model: Model = None,
    files: Files = None,
    shapes: Shapes = None,
    threads: Threads = None,
    seed: Seed = 0,
    without: Without = None,
    weights: Weights = None,
    check: Annotated[bool, typer.Option(help="Compare with the NumPy reference.")] = False,
) -> None:
    """Compile and run a model. Prints what was fused, the compile time and the latency."""
    source = source_of(model)
    program, seconds = compile_model(source, threads, without, weights)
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
        graph, fed = instance(source, inputs)
        expected, tolerance = run_reference(graph, fed), tolerance_for(graph)
        error = max(relative_error(outputs[key], array) for key, array in expected.items())
        verdict = "ok" if error <= tolerance else f"FAILED, over {tolerance:g}"
        verdict = f"the cost of {weights} weights" if weights else verdict
        console.print(f"error    {error:.1e} of the largest output, against NumPy: {verdict}")
        if error > tolerance and not weights:
            raise typer.Exit(1)


def median_seconds(call: Callable[[], object]) -> float:
    times: list[float] = []
    while sum(times) < TIMING_SECONDS and len(times) < 1000:
        start = time.perf_counter()
        call()
        times.append(time.perf_counter() - start)
    return statistics.median(times)
