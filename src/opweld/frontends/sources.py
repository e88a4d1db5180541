"""Tell what kind of model a caller has passed, and import it."""

import os
from collections.abc import Mapping
from pathlib import Path

from opweld.compiler.specialize import Template
from opweld.frontends.builder import Graph
from opweld.ir import graph as ir


def as_graph(source: object) -> Graph | None:
    """A `Graph`, or the one in a Graph JSON file. None for any other source."""
    if isinstance(source, str | os.PathLike) and Path(source).suffix.lower() == ".json":
        return Graph.load(source)
    return source if isinstance(source, Graph) else None


def as_model(
    source: object, constants: Mapping[ir.Key, object] | None = None
) -> ir.Graph | Template:
    """A template if some runs may need a graph of their own. `constants` are not bound here."""
    if graph := as_graph(source):
        return graph.to_template() or graph.to_ir(constants)
    from opweld.frontends.onnx import Model  # only now: onnx takes longer to import than opweld

    return Model(source)


def load(source: object) -> ir.Graph:
    """The graph for every shape that the model's inputs may have."""
    model = as_model(source)
    return model if isinstance(model, ir.Graph) else model.graph({}, {})
