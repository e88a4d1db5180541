"""The entry point."""

import sys

import typer

from opweld.cli.common import Model, Threads, Weights, Without, compile_model, console, source_of
from opweld.cli.profile import profile
from opweld.cli.run import run
from opweld.cli.verify import verify
from opweld.errors import OpweldError

app = typer.Typer(
    help="Compile deep-learning graphs to machine code for this CPU.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
)
app.command()(run)
app.command()(profile)
app.command()(verify)


@app.command()
def explain(
    model: Model = None, threads: Threads = None, without: Without = None, weights: Weights = None
) -> None:
    """Print a model's partitions, kernels and layouts, and what could not be fused."""
    console.print(compile_model(source_of(model), threads, without, weights)[0].explain())


def main() -> None:
    try:
        app(prog_name="opweld")
    except OpweldError as error:
        sys.exit(f"opweld: error: {error}")
