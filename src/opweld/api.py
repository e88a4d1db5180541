"""The front door."""

import os
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any, Literal

from opweld.compiler.generate import Progress
from opweld.compiler.program import Program
from opweld.compiler.recipe import Options, Recipe
from opweld.compiler.specialize import Template
from opweld.frontends.sources import as_graph
from opweld.ir.graph import Graph
from opweld.partition.registry import Fusion, chosen


def compile(
    source: object,
    constants: Mapping[Any, object] | None = None,
    threads: int | None = None,
    *,
    fusions: Iterable[Fusion] | None = None,
    weights: Literal["bf16", "int8", "int4"] | None = None,
    progress: Progress | None = None,
) -> Program:
    """Generate machine code for a model, on this CPU.

    `source` is the path of an ONNX file or of oneDNN Graph JSON (`.json`), an `onnx.ModelProto` or
    its bytes, or a `Graph`. `constants` binds inputs now, so that they are packed once. `threads`
    defaults to one for each usable CPU. `fusions` replaces the registered fusion patterns for this
    compile. `weights` stores large matmul weights in fewer bits, which changes the results.
    `progress` is called with the number of kernels compiled, and the number in all.
    """
    options = Options(threads, chosen(fusions), weights)
    constants = {} if constants is None else constants
    model: Graph | Template
    if graph := as_graph(source):
        model = graph.to_template() or graph.to_ir(constants)
    else:
        from opweld.frontends.onnx import Model  # only now: onnx is slow to import

        model = Model(Path(source) if isinstance(source, str | os.PathLike) else source)
    return Recipe.of(model, constants, options).compile(progress)
