"""Tell what kind of model a caller has passed, and import it."""

import os
from collections.abc import Mapping
from pathlib import Path

from opweld.errors import InvalidError
from opweld.frontends.builder import Graph
from opweld.ir import graph as ir


def as_graph(source: object) -> Graph | None:
    """A `Graph`, or the one in a Graph JSON file. None for any other source."""
    if isinstance(source, str | os.PathLike) and Path(source).suffix.lower() == ".json":
        return Graph.load(source)
    return source if isinstance(source, Graph) else None


def load(source: object, constants: Mapping[ir.Key, object] | None = None) -> ir.Graph:
    """`constants` are not bound here, but shapes and attributes may depend on them."""
    if graph := as_graph(source):
        return graph.to_ir(constants)
    import onnx  # only now: it takes longer to import than all of opweld

    from opweld.frontends.onnx import import_model

    if isinstance(source, str | os.PathLike):
        return import_model(Path(source))
    if isinstance(source, onnx.ModelProto):
        return import_model(source)
    kind = type(source).__name__
    raise InvalidError(
        f"cannot compile a {kind}; give a path, an onnx.ModelProto or an opweld.Graph"
    )
