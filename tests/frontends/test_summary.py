from pathlib import Path

import opweld
from opweld import ops
from opweld.onednn import LogicalTensor
from tests.compiler.report.pages import parsed, rows
from tests.helpers import build, normal


def test_a_graph_of_values():
    graph, _ = build(
        lambda x: ops.SoftMax(axis=0)(x @ normal(8, 2)), normal(1, 8), shapes=[("n", 8)]
    )
    assert repr(graph) == "<opweld.Graph: 2 ops, (x0: f32[n, 8]) -> (y0: f32[n, 2])>"
    shown = dict(rows(parsed(graph._repr_html_())))
    assert list(shown) == ["x0", "MatMul", "SoftMax", "y0"]
    assert shown["MatMul"]["operands"] == ["x0: f32[n, 8]", "f32[8, 2] constant"]
    assert (shown["SoftMax"]["op"], shown["SoftMax"]["reads"]) == (
        ["SoftMax(axis=0)"],
        ["0 MatMul"],
    )


def test_a_graph_from_json():
    graph = opweld.Graph.load(Path(__file__).parent / "onednn/saved.json")
    steps = [title for title, details in rows(parsed(graph._repr_html_())) if "op" in details]
    assert steps == [op.kind for op in graph.ops] and f"{len(steps)} ops" in repr(graph)


def test_an_unfinished_or_wrong_graph_can_be_shown():
    graph = opweld.Graph()
    assert repr(graph) == "<opweld.Graph: 0 ops, () -> ()>"
    for name in "abcde":
        graph.input(name, ())
    assert "5 inputs -> ()" in repr(graph) and len(rows(parsed(graph._repr_html_()))) == 5

    cycle, (a, b) = opweld.Graph(), (LogicalTensor(id, "f32", [2]) for id in (0, 1))
    cycle.add_op("ReLU", [a], [b])
    cycle.add_op("ReLU", [b], [a])
    assert "has a cycle" in repr(cycle) and "has a cycle" in cycle._repr_html_()
