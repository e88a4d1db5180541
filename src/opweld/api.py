"""The front door."""

import os
from collections.abc import Iterable, Mapping
from functools import partial
from pathlib import Path
from typing import Any, Literal

from opweld.compiler.generate import Progress
from opweld.compiler.pipeline import compile_graph
from opweld.compiler.program import Program
from opweld.compiler.specialize import compile_template
from opweld.frontends.sources import as_graph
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
    build = partial(
        compile_graph, threads=threads, progress=progress, fusions=chosen(fusions), weights=weights
    )
    if graph := as_graph(source):
        if template := graph.to_template():
            return compile_template(template, {} if constants is None else constants, build)
        return build(graph.to_ir(constants), constants)
    from opweld.frontends.onnx import Model  # only now: onnx takes longer to import than opweld

    source = Path(source) if isinstance(source, str | os.PathLike) else source
    return compile_template(Model(source), {} if constants is None else constants, build)
