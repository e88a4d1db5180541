"""`opweld profile`"""

from pathlib import Path
from typing import Annotated

import typer

from opweld.cli import common
from opweld.cli.inputs import gather_inputs


def profile(
    model: common.Model = None,
    files: common.Files = None,
    shapes: common.Shapes = None,
    threads: common.Threads = None,
    seed: common.Seed = 0,
    without: common.Without = None,
    weights: common.Weights = None,
    trace: Annotated[Path | None, typer.Option(help="Write a Chrome trace here.")] = None,
) -> None:
    """Print each kernel's time, and its speed against this machine's peaks."""
    program, _ = common.compile_model(common.source_of(model), threads, without, weights)
    result = program.profile(gather_inputs(program.inputs, files or [], shapes or [], seed))
    common.console.print(str(result))
    if trace:
        result.save_trace(trace)
