"""Tell what kind of model a caller has passed, and import it."""

import os
from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING

from opweld.compiler.specialize import Template
from opweld.errors import UnsupportedError
from opweld.frontends.builder import Graph
from opweld.ir.graph import IRGraph, Key
from opweld.support.imports import importing

if TYPE_CHECKING:
    from opweld.frontends.onnx import Model


def as_model(source: object, constants: Mapping[Key, object] | None = None) -> IRGraph | Template:
    """A template if some runs may need a graph of their own. `constants` are not bound here."""
    if isinstance(source, str | os.PathLike) and Path(source).suffix.lower() == ".json":
        source = Graph.load(source)
    if isinstance(source, Graph):
        return source.to_template() or source.to_ir(constants)
    return onnx_model(source)


def onnx_model(source: object) -> "Model":
    with importing():
        from opweld.frontends.onnx import Model  # only now: onnx takes long to import
    return Model(source)


def load(source: object) -> IRGraph:
    """The graph for every shape that the model's inputs may have."""
    model = as_model(source)
    graph = model if isinstance(model, IRGraph) else model.graph({}, {}, {})
    if not isinstance(graph, IRGraph):
        raise UnsupportedError("it has control flow or computed sizes, so it is not one graph")
    return graph
