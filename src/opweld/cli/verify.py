"""`opweld verify`"""

from typing import Annotated

import typer

from opweld.cli.common import Files, Model, Seed, Shapes, Threads, Without, console, source_of
from opweld.cli.inputs import gather_inputs
from opweld.compiler.verify import verify_graph
from opweld.frontends.instance import input_types, instance
from opweld.partition.registry import select

Tolerance = Annotated[
    float | None,
    typer.Option(
        min=0,
        help="The error allowed, as a share of a tensor's largest value.",
        show_default="1e-4 for f32, more for narrow types",
    ),
]


def verify(
    model: Model = None,
    files: Files = None,
    shapes: Shapes = None,
    threads: Threads = None,
    seed: Seed = 0,
    without: Without = None,
    tolerance: Tolerance = None,
) -> None:
    """Compare the fused program with the op-by-op reference, and name the first op that differs."""
    fusions, source = select(without=without or ()), source_of(model)
    inputs = gather_inputs(input_types(source), files or [], shapes or [], seed)
    verdict = verify_graph(*instance(source, inputs), fusions, tolerance, threads)
    console.print(str(verdict))
    if not verdict:
        raise typer.Exit(1)
