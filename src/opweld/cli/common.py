"""What the commands share."""

import time
from pathlib import Path
from typing import Annotated, Any

import typer
from rich.console import Console
from rich.progress import Progress

from opweld.api import compile
from opweld.cli.demo import resnet50
from opweld.compiler.program import Program
from opweld.partition.registry import select

Model = Annotated[
    Path | None, typer.Argument(help="The model's file.", show_default="a built-in ResNet-50")
]
Files = Annotated[
    list[str] | None,
    typer.Option("--input", help="name=file.npy, or file.npz. Other inputs are random."),
]
Shapes = Annotated[
    list[str] | None, typer.Option("--shape", help="A random input's, as name=1x128.")
]
Threads = Annotated[int | None, typer.Option(help="Threads to use.", show_default="one a CPU")]
Seed = Annotated[int, typer.Option(min=0, help="Seed of the random inputs.")]
Without = Annotated[list[str] | None, typer.Option(help="A fusion to leave out, by name.")]
Weights = Annotated[
    str | None, typer.Option(help="Store the weights of products as bf16, int8 or int4.")
]

# Names come from the model, so nothing printed is markup.
console = Console(markup=False, highlight=False, emoji=False, soft_wrap=True)


def source_of(model: Path | None) -> object:
    return model or resnet50()


def compile_model(
    source: object, threads: int | None, without: list[str] | None, weights: Any
) -> tuple[Program, float]:
    """The program and the seconds that it took, with a progress bar meanwhile."""
    fusions, terminal = select(without=without or ()), Console(stderr=True)
    with Progress(console=terminal, transient=True, disable=not terminal.is_terminal) as bar:
        task, start = bar.add_task("Compiling", total=None), time.perf_counter()

        def progress(done: int, total: int) -> None:
            bar.update(task, completed=done, total=total)

        program = compile(
            source, None, threads, fusions=fusions, weights=weights, progress=progress
        )
    return program, time.perf_counter() - start
