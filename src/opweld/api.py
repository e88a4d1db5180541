"""The front door."""

from collections.abc import Iterable, Mapping
from typing import Any

from opweld.compiler.pipeline import compile_graph
from opweld.compiler.program import Program
from opweld.frontends.sources import load
from opweld.partition.registry import Fusion


def compile(
    source: object,
    constants: Mapping[Any, object] | None = None,
    threads: int | None = None,
    *,
    fusions: Iterable[Fusion] | None = None,
) -> Program:
    """Generate machine code for a model, on this CPU.

    `source` is the path of an ONNX file, an `onnx.ModelProto` or a `Graph`. `constants` binds
    inputs now, so that they are packed once. `threads` defaults to one for each usable CPU.
    `fusions` replaces the registered fusion patterns for this compile.
    """
    return compile_graph(load(source), constants, threads, fusions=fusions)
