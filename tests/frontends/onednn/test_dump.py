"""Graphs and partitions that are written on request."""

import json

import pytest

import opweld
from opweld import Graph, OpweldError, onednn
from opweld.onednn import LogicalTensor
from tests.helpers import assert_close, normal


def t(id, shape=None, layout="strided"):
    return LogicalTensor(id, "f32", shape, layout)


@pytest.fixture(autouse=True)
def in_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    yield
    onednn.set_dump_mode(None)


@pytest.fixture
def graph():
    graph = Graph(fpmath_mode="tf32", fpmath_on_integers=True)
    graph.add_op("MatMul", [t(0), t(1)], [t(2)])
    graph.add_op("ReLU", [t(2)], [t(3)])
    graph.add_op("Wildcard", [t(3)], [t(4)])
    return graph


def run(graph, rows=(2,), layout="strided"):
    partition = graph.partitions()[0]
    return [partition.compile([t(0, (n, 4)), t(1, (4, 5))], [t(3, None, layout)]) for n in rows]


@pytest.mark.parametrize(
    ("modes", "graphs", "parts"),
    [("", 0, 0), ("graph", 2, 0), ("subgraph", 0, 2), ("graph, Subgraph", 2, 2)],
)
def test_the_variable_chooses_what_is_written(graph, modes, graphs, parts, tmp_path, monkeypatch):
    monkeypatch.setenv("OPWELD_GRAPH_DUMP", modes)
    run(graph, rows=(2, 3, 2))
    names = [path.name.split("-")[0] for path in tmp_path.iterdir()]
    assert sorted(names) == ["graph"] * graphs + ["partition"] * parts


def test_a_graph_loads_again_and_its_partitions_are_listed(graph, tmp_path):
    (folder := tmp_path / "dumps").mkdir()
    onednn.set_dump_mode("graph", folder)
    first, second = graph.partitions()
    listing, whole = sorted(folder.iterdir())
    assert Graph.load(whole) == graph and listing.name == f"{whole.stem}-partitions.json"
    assert [list(entry.values()) for entry in json.loads(listing.read_text())] == [
        [first.id, first.kind, True, [0, 1], [0, 1], [3]],
        [second.id, "undef", False, [2], [3], [4]],
    ]


@pytest.mark.parametrize("layout", ["strided", "any"])
def test_a_partition_runs_by_itself_at_the_compiled_shapes(graph, layout, tmp_path):
    onednn.set_dump_mode("subgraph")
    (compiled,), feed = run(graph, layout=layout), {0: normal(2, 4), 1: normal(4, 5)}
    (path,) = tmp_path.iterdir()
    loaded = Graph.load(path)
    assert [op.outputs[0].shape for op in loaded.ops] == [(2, 5), (2, 5)]
    assert (loaded.fpmath_mode, loaded.fpmath_on_integers) == ("tf32", True)
    assert_close(opweld.compile(path).run(feed)[3], compiled.execute(feed)[3])


def test_an_output_that_the_partition_also_reads_stays_an_output(tmp_path):
    graph = Graph()
    graph.add_op("Exp", [t(0, (3,))], [t(1)])
    graph.add_op("Abs", [t(1)], [t(2)])
    graph.add_op("End", [t(1)], [])
    onednn.set_dump_mode("subgraph")
    for partition in graph.partitions():
        partition.compile([port.replace(shape=(3,)) for port in partition.inputs])
        (path,) = tmp_path.glob(f"partition-*-{partition.id}-*.json")
        if partition.outputs:
            assert set(opweld.compile(path).outputs) == {port.id for port in partition.outputs}


def test_a_partition_that_fails_to_compile_is_written(graph, tmp_path):
    onednn.set_dump_mode("subgraph")
    with pytest.raises(OpweldError, match="MatMul"):
        graph.partitions()[0].compile([t(0, (2, 3)), t(1, (4, 5))])
    assert len(list(tmp_path.iterdir())) == 1


def test_the_function_overrides_the_variable(graph, tmp_path, monkeypatch):
    monkeypatch.setenv("OPWELD_GRAPH_DUMP", "everything")
    onednn.set_dump_mode("")
    run(graph)
    assert not list(tmp_path.iterdir())
    onednn.set_dump_mode(None)
    with pytest.raises(OpweldError, match=r"OPWELD_GRAPH_DUMP is 'everything'; it must be 'graph'"):
        graph.partitions()


@pytest.mark.parametrize("arguments", [("pattern",), (1,), ("graph", "missing"), ("graph", None)])
def test_bad_requests_are_refused(arguments):
    with pytest.raises(OpweldError, match="it must be"):
        onednn.set_dump_mode(*arguments)
