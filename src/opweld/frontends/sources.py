"""Tell what kind of model a caller has passed. Each front end is imported when it is first met."""

import os
import re
import sys
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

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
    if suffix == ".json" and _is_onnx_json(source):
        suffix = ""
    if suffix == ".json" or "opweld.frontends.builder" in sys.modules:
        with importing():
            from opweld.frontends.builder import Graph
        graph = Graph.load(source) if suffix == ".json" else source  # type: ignore[arg-type]
        if isinstance(graph, Graph):
            options = options._replace(fpmath_mode=options.fpmath_mode or graph.fpmath_mode)
            return CompileRequest.of(*graph.to_source(constants, options.outputs), options), None
    return CompileRequest.of(OnnxSource(source, options.outputs), constants, options), None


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
        declaration = saved.declaration if options.outputs == saved.options.outputs else None
        source = OnnxSource(
            Bundle(saved.files.pop(MAIN), saved.files), options.outputs, declaration
        )
    else:
        require(options.outputs == saved.options.outputs, "a saved graph keeps its outputs")
        with importing():
            from opweld.frontends.builder import source_from_files
        source = source_from_files(saved.kind, saved.files, options.outputs)
    request = CompileRequest.of(source, {**saved.constants, **constants}, options)
    return request, saved.variants if is_same else None


def _is_onnx_json(path: Any) -> bool:
    """Both ONNX and oneDNN Graph have a JSON form. onnx writes this key first."""
    with suppress(OSError):
        if os.path.isfile(path):
            with open(path, "rb") as file:
                return re.search(rb'"ir_?[vV]ersion"', file.read(200)) is not None
    return False


def load(source: object) -> IRGraph:
    """The graph for every shape that the model's inputs may have."""
    graph = request_for(source, {}, Options())[0].source.graph({}, {}, {})
    if not isinstance(graph, IRGraph):
        raise UnsupportedError("it has control flow or computed sizes, so it is not one graph")
    return graph
