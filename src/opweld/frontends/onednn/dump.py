"""Write graphs and partitions as Graph JSON on request, to read or to run elsewhere."""

import itertools
import json
import os
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from pathlib import Path

from opweld.errors import InvalidError, OpweldError, blaming, require
from opweld.frontends.onednn import json as graph_json
from opweld.frontends.onednn.execution import ports
from opweld.frontends.onednn.importer import import_op_list
from opweld.frontends.onednn.op_list import OpList
from opweld.frontends.onednn.operation import Operation
from opweld.ops.markers import End
from opweld.support.digests import digest
from opweld.support.files import checked_path, writing
from opweld.support.log import log

MODES = ("graph", "subgraph")
VARIABLE = "OPWELD_GRAPH_DUMP"

_numbers = itertools.count()
_request: tuple[frozenset[str], Path] | None = None  # it overrides the variable


def set_dump_mode(modes: str | None, folder: str | os.PathLike[str] = ".") -> None:
    """From now on, write each "graph" that is partitioned and each "subgraph" that is compiled.

    `modes` is as for `OPWELD_GRAPH_DUMP`: "graph,subgraph", one of them, or "" for neither. With
    None, that variable decides again.
    """
    global _request
    is_path = isinstance(folder, str | os.PathLike)
    require(is_path and checked_path(folder).is_dir(), f"folder is {folder!r}; it must be a folder")
    _request = None if modes is None else (_parsed("modes", modes), Path(folder).absolute())


def _parsed(name: str, text: object) -> frozenset[str]:
    if isinstance(text, str):
        words = frozenset(word.strip() for word in text.lower().split(",")) - {""}
        if words.issubset(MODES):
            return words
    raise InvalidError(f"{name} is {text!r}; it must be 'graph', 'subgraph' or 'graph,subgraph'")


def _folder_for(mode: str) -> Path | None:
    modes, folder = _request or (_parsed(VARIABLE, os.environ.get(VARIABLE, "")), Path())
    return folder if mode in modes else None


def dump_graph(
    op_list: OpList, partitions: Iterable[Mapping[str, object]], fpmath: tuple[str, bool]
) -> None:
    """The graph, and a second file with these descriptions of its partitions."""
    if folder := _folder_for("graph"):
        stem = f"graph-{os.getpid()}-{next(_numbers)}"
        _write_ops(folder / f"{stem}.json", op_list, fpmath)
        _write(folder / f"{stem}-partitions.json", json.dumps([*partitions], indent=2) + "\n")


def dump_subgraph(
    id: int,
    ops: Sequence[Operation],
    inputs: ports.Ports,
    outputs: ports.Ports,
    fpmath: tuple[str, bool],
) -> None:
    """A partition as a graph of its own, with one file for each description of its ports."""
    if folder := _folder_for("subgraph"):
        body = ports.body(ops, inputs, outputs)
        with suppress(OpweldError):  # a shape may depend on data, or be what fails to compile
            body = ports.body(ops, inputs, _with_shapes(body))
        read_inside = (body.tensors[port] for port in outputs if port in body.readers)
        numbered = enumerate(read_inside, max(op.id for op in ops) + 1)
        ends = [Operation(number, "", End(), (tensor,), ()) for number, tensor in numbered]
        described = [vars(tensor) for tensor in (inputs | outputs).values()]
        name = f"partition-{os.getpid()}-{id}-{digest(repr(described))[:8]}.json"
        _write_ops(folder / name, OpList([*body.ops, *ends]), fpmath)


def _with_shapes(body: OpList) -> ports.Ports:
    """Every tensor that the ops make, as it is inferred."""
    graph = import_op_list(OpList(body.ops, body.producers), {})
    found = {id: body.tensors[id] for id in body.producers}
    return {
        id: tensor.replace(shape=graph.outputs[id].shape, dtype=graph.outputs[id].dtype)
        if tensor.layout_type == "any"
        else ports.resolved(tensor, graph)
        for id, tensor in found.items()
    }


def _write_ops(path: Path, op_list: OpList, fpmath: tuple[str, bool]) -> None:
    with blaming(f"{path}: cannot dump it"):
        text = graph_json.write(op_list, *fpmath)
    _write(path, text)


def _write(path: Path, text: str) -> None:
    with writing(path) as file:
        file.write(text.encode())
    log.info("dumped %s", path)
