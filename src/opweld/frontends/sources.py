"""Tell what kind of model a caller has passed. Each front end is imported when it is first met."""

import os
import sys
from collections.abc import Mapping

from opweld.compiler.options import Options, Progress
from opweld.compiler.program import Program
from opweld.compiler.request import CompileRequest
from opweld.compiler.saving import SUFFIX, read_saved
from opweld.compiler.specialization import Template
from opweld.compiler.specialize import Variant
from opweld.errors import UnsupportedError, require
from opweld.frontends.declaration import Bundle
from opweld.frontends.onnx_source import MAIN, OnnxSource
from opweld.ir.graph import IRGraph, Key
from opweld.support.imports import importing


def program_for(
    source: object,
    constants: Mapping[Key, object],
    options: Options,
    progress: Progress | None = None,
) -> Program:
    request, loaded = request_for(source, constants, options)
    return request.compile(progress, loaded=loaded)


def request_for(
    source: object, constants: Mapping[Key, object], options: Options
) -> tuple[CompileRequest, list[Variant] | None]:
    """With the programs that a saved file holds. Only its name marks one, since it holds code."""
    require(isinstance(constants, Mapping), "constants must be a dict from input names to arrays")
    suffix = os.path.splitext(source)[1].lower() if isinstance(source, str | os.PathLike) else ""
    if suffix == SUFFIX:
        return saved_request(source, constants, options)
    if suffix == ".json" or "opweld.frontends.builder" in sys.modules:
        with importing():
            from opweld.frontends.builder import Graph
        graph = Graph.load(source) if suffix == ".json" else source  # type: ignore[arg-type]
        if isinstance(graph, Graph):
            return CompileRequest.of(*graph.to_source(constants), options), None
    return CompileRequest.of(OnnxSource(source), constants, options), None


def saved_request(
    path: object, constants: Mapping[Key, object], options: Options
) -> tuple[CompileRequest, list[Variant] | None]:
    """Options that are not the defaults replace the file's, which may mean compiling it again."""
    require(isinstance(path, str | os.PathLike), f"give a path, not a {type(path).__name__}")
    assert isinstance(path, str | os.PathLike)
    saved = read_saved(path, options.threads)
    given = {k: v for k, v in options._asdict().items() if v != Options._field_defaults[k]}
    options = saved.options._replace(**given)
    is_same = not constants and options.of_code == saved.options.of_code
    source: Template
    if saved.kind == "onnx":
        source = OnnxSource(Bundle(saved.files.pop(MAIN), saved.files), saved.declaration)
    else:
        with importing():
            from opweld.frontends.builder import source_from_files
        source = source_from_files(saved.kind, saved.files)
    request = CompileRequest.of(source, {**saved.constants, **constants}, options)
    return request, saved.variants if is_same else None


def load(source: object) -> IRGraph:
    """The graph for every shape that the model's inputs may have."""
    graph = request_for(source, {}, Options())[0].source.graph({}, {}, {})
    if not isinstance(graph, IRGraph):
        raise UnsupportedError("it has control flow or computed sizes, so it is not one graph")
    return graph
