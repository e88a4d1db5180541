"""The first steps of every command that takes a model: compile it, and gather its inputs."""

import time
from collections.abc import Iterator, Mapping
from contextlib import contextmanager

from rich.console import Console
from rich.progress import Progress

from opweld.cli.arrays import check_input_names, gather_inputs, read_arrays
from opweld.cli.demo import resnet50
from opweld.cli.options import Request
from opweld.compiler import options
from opweld.compiler.program import Program
from opweld.frontends.sources import request_for
from opweld.ir.graph import Key, TensorType
from opweld.partition.registry import select
from opweld.tensor.dtypes import Array


class ModelJob:
    def __init__(self, request: Request) -> None:
        self.request, self.fusions = request, select(without=request.without or ())
        self.source: object = request.model or resnet50()
        self._arrays = read_arrays(request.files or ())
        self._shapes = {given.name: given.shape for given in request.shapes or ()}

    def compile(self) -> tuple[Program, float]:
        """The program, and the seconds that it took to read and compile the model.

        The names of the inputs are checked in between, so that a mistake costs no compile.
        """
        chosen = options.Options.of(
            self.fusions,
            threads=self.request.threads,
            weights=self.request.weights,
            activations=self.request.activations,
            fpmath_mode=self.request.fpmath_mode,
            skip_padding=self.request.skip_padding,
            seed=self.request.seed,
        )
        with _progress_bar() as progress:
            start = time.perf_counter()
            model, loaded = request_for(self.source, {}, chosen)
            free = (key for key in model.source.inputs if key not in model.constants)
            check_input_names([*self._shapes, *self._arrays], free)
            return model.compile(progress, loaded=loaded), time.perf_counter() - start

    def inputs(self, types: Mapping[Key, TensorType]) -> dict[Key, Array]:
        return gather_inputs(types, self._arrays, self._shapes, self.request.seed or 0)


@contextmanager
def _progress_bar() -> Iterator[options.Progress]:
    console = Console(stderr=True)
    if not console.is_terminal:
        yield lambda done, total: None
        return
    with Progress(console=console, transient=True) as bar:
        task = bar.add_task("Compiling", total=None)
        yield lambda done, total: bar.update(task, completed=done, total=total)
