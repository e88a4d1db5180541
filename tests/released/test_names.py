"""The names that the released manual shows outside its examples keep their meaning."""

import inspect
import re
from functools import reduce
from pathlib import Path
from pkgutil import resolve_name

import pytest

import opweld
from opweld import fusion, ops
from opweld.onednn import LogicalTensor
from tests.released.pages import PAGES, PROSE, TEXT, quoted, table

USE = r"([\w.]*\w)(?:\((.*)\))?"  # a dotted name, and perhaps arguments


def check(owner, use):
    """The name exists, and takes the keywords that are shown."""
    path, arguments = re.match(USE, use.removeprefix(".")).groups("")
    found = reduce(getattr, path.split("."), owner)
    if keywords := re.findall(r"(\w+)=", arguments):
        inspect.signature(found).bind_partial(**dict.fromkeys(keywords))


@pytest.fixture(scope="module")
def owners():
    """The objects that the manual calls by these names."""
    graph, tensor = opweld.Graph(), LogicalTensor(0, "f32", (2,))
    graph.add_op("Abs", [tensor], [LogicalTensor(1, "f32")])
    (partition,) = graph.partitions()
    return {
        "opweld": opweld,
        "fusion": fusion,
        "Graph": opweld.Graph,
        "graph": graph,
        "program": opweld.compile(graph),
        "partition": partition,
        "compiled": partition.compile(),
        "constant_cache": opweld.onednn.constant_cache,
        "a": tensor,
    }


def test_dotted_names_and_imports_resolve():
    names = set(re.findall(r"(?<![\w/])opweld(?:\.\w+)+", TEXT))
    for module, imported in re.findall(r"^from (opweld[\w.]*) import ([\w, ]*\w)", TEXT, re.M):
        names |= {f"{module}.{name}" for name in imported.split(", ")}
    assert len([resolve_name(name) for name in names]) == 55


def test_members_exist_and_take_their_keywords(owners):
    uses = [use.partition(".") for use in set(quoted(PROSE))]
    uses = [(owners[first], rest) for first, _, rest in uses if first in owners and rest]
    for owner, use in uses:
        check(owner, use)
    assert len(uses) == 46


def test_names_in_tables_exist(owners):
    def column(page, header, at=0):
        return [use for row in table(page, header) for use in quoted(row[at])]

    mapping = [" ".join(row) for row in table("graph-api.md", "oneDNN Graph")]
    maths = re.search(r"from `fusion.maths`:(.*?)See", PAGES["fusion.md"], re.S)[1]
    session = re.search(r"A session has(.*?)\.", PAGES["models.md"], re.S)[1]
    backend = re.search(r"`onnx.backend`:(.*?)\.", PAGES["models.md"], re.S)[1]
    groups = [
        (opweld.torch, column("pytorch.md", "Name in")),
        (fusion, [use for use in column("fusion.md", "Pattern") if ">>" not in use]),
        (fusion.having(), column("fusion.md", "Method of")),
        (fusion.maths, quoted(maths)),
        (opweld.onednn, column("graph-api.md", "Cache")),
        (opweld.InferenceSession("model.onnx"), quoted(session)),
        (opweld.backend, quoted(backend)),
        (fusion, [f"define({name}=)" for name in column("fusion.md", "`define` argument")]),
        (opweld, [f"Reorder({name}=)" for name in column("layouts.md", "Argument")]),
        (opweld.onednn, [f"LogicalTensor({name}=)" for name in column("graph-api.md", "Argument")]),
    ]
    rows_of = {"a": "get_data_type|get_layout_id|get_mem_size", "partition": "get_ops|_input_ports"}
    for name, words in (rows_of | {"compiled": "query_logical"}).items():
        uses = quoted(" ".join(row for row in mapping if re.search(words, row)))
        groups.append((owners[name], [use for use in uses if use.startswith(".")]))
    for owner, uses in groups:
        for use in uses:
            check(owner, use)
    assert [len(uses) for _, uses in groups] == [4, 14, 7, 20, 2, 5, 5, 4, 6, 5, 8, 4, 2]


def test_fusions_can_be_left_out_by_name():
    rows = table("fusion.md", "Fusion | One kernel") + table("fusion.md", "Fusion | Groups")
    names = [name for row in rows for name in quoted(row[0])]
    assert len(fusion.select()) - len(fusion.select(without=names)) == len(names) == 17


def test_ops_keep_their_attributes():
    sections = re.findall(r"^### (\w+)\n(.*?)(?=^#|\Z)", PAGES["ops.md"], re.M | re.S)
    shown = {kind: set(re.findall(r"^\| `(\w+)`", text, re.M)) for kind, text in sections}
    for kind, attributes in shown.items():
        assert attributes <= getattr(ops, kind).attributes.keys(), kind
    assert (len(shown), sum(map(len, shown.values()))) == (137, 239)


def test_environment_variables_are_still_read():
    source = "".join(p.read_text("utf-8") for p in Path(opweld.__file__).parent.rglob("*.py"))
    names = set(re.findall(r"OPWELD_\w+", TEXT))
    assert len(names) == 4
    assert [name for name in names if f'"{name}"' not in source] == []
