"""Adding ops, finalising and partitioning."""

import itertools

import numpy as np
import pytest

import opweld
from opweld import Graph, OpweldError, ops
from opweld.onednn import LogicalTensor
from tests.helpers import assert_close, normal

WINDOW = {"strides": [1, 1], "pads_begin": [0, 0], "pads_end": [0, 0], "data_format": "NCX"}


def t(id, shape=None, dtype="f32", **options):
    return LogicalTensor(id, dtype, shape, **options)


def graph_of(*entries):
    graph = Graph()
    for id, entry in enumerate(entries):
        graph.add_op(*entry, id=id)
    return graph


def grouped(graph, **options):
    return [[op.kind for op in part.ops] for part in graph.partitions(**options)]


def test_ops_may_come_in_any_order():
    entries = [
        ("MatMul", [t(0, (2, 3)), t(1, (4, 3))], [t(2)], {"transpose_b": True}),
        (ops.Add(), [t(2), t(3, (4,))], [t(4)]),
        ("ReLU", [t(4)], [t(5)]),
    ]
    for order in itertools.permutations(range(3)):
        graph = Graph()
        for id in order:
            graph.add_op(*entries[id], id=id)
        assert graph == graph_of(*entries)
    assert grouped(graph) == [["MatMul", "Add", "ReLU"]]
    assert grouped(graph, policy="debug") == [["MatMul"], ["Add"], ["ReLU"]]
    x, w, b = normal(2, 3), normal(4, 3), normal(4)
    assert_close(opweld.compile(graph, {1: w}).run({0: x, 3: b})[5], np.maximum(x @ w.T + b, 0))


@pytest.mark.parametrize(
    ("entry", "message"),
    [
        (("ReLU", [t(0), t(1)], [t(2)]), "got 2 inputs; it takes 1"),
        (("ReLU", [t(0)], []), "got 0 outputs"),
        (("Elu", [t(0)], [t(1)]), "alpha is required"),
        (("ReLU", [t(0)], [t(1)], {"alpha": 1}), "no attribute 'alpha'"),
        (("SoftMax", [t(0)], [t(1)], {"axis": "x"}), "axis is 'x'"),
        (("SoftMax", [t(0, (None, None))], [t(1)], {"axis": 2}), "not an axis"),
        (("Concat", [t(0, (2, 3)), t(1)], [t(2)], {"axis": 2}), "not an axis"),
        (("TypeCast", [t(0)], [t(1)]), "f32"),
        (("MatMul", [t(0, (2, 3)), t(1, (4, 5))], [t(2)]), "3 columns do not meet 4 rows"),
        (("MatMul", [t(0, ()), t(1, (4, 5))], [t(2)]), "scalar"),
        (("ReLU", [t(0, (2, 3))], [t(1, (3, None))]), r"declared as f32\[3, \?\]"),
        (("ReduceSum", [t(0), t(1, (1,), "s32")], [t(2)], {"axes": [0]}), "exactly one"),
        (("End", [t(0)], [t(1)]), "got 1 outputs"),
        (("Relu", [t(0)], [t(1)]), "did you mean ReLU"),
        (("ReLU", t(0), [t(1)]), "inputs must be a list"),
    ],
)
def test_rules_are_checked_on_adding(entry, message):
    graph = Graph()
    with pytest.raises(OpweldError, match=rf"^{entry[0]} 'culprit' \(id 41\): .*{message}"):
        graph.add_op(*entry, id=41, name="culprit")
    assert graph.ops == ()


def test_a_deferred_rule_is_checked_once_shapes_are_known():
    graph = graph_of(("ReLU", [t(0, (2, 3))], [t(1)]), ("SoftMax", [t(1)], [t(2)], {"axis": 2}))
    for step in (graph.partitions, lambda: opweld.compile(graph)):
        with pytest.raises(OpweldError, match=r"SoftMax \(id 1\): axis has 2"):
            step()


@pytest.mark.parametrize(
    ("entries", "message"),
    [
        ([("ReLU", [t(0)], [t(0)])], r"cycle: ReLU \(id 0\) feeds ReLU \(id 0\)$"),
        (
            [
                ("Abs", [t(1)], [t(9)]),
                *(
                    (kind, [t(i)], [t((i + 1) % 3)])
                    for i, kind in enumerate(["Exp", "Log", "Tanh"])
                ),
            ],
            "cycle: Exp .* feeds Log .* feeds Tanh .* feeds Exp",
        ),
        ([("ReLU", [t(0)], [t(1)]), ("Abs", [t(0)], [t(1)])], "tensor 1 has two producers"),
        ([("ReLU", [t(0, (2,))], [t(1)]), ("Abs", [t(0, (3,))], [t(2)])], "tensor 0 .* two ways"),
        ([("ReLU", [t(0)], [t(1)]), ("End", [t(1, dtype="f16")], [])], "tensor 1 .* two ways"),
        ([("Add", [t(0, (2, 2)), t(0, (2, 2), strides=(1, 2))], [t(1)])], "two ways"),
    ],
)
def test_finalising_refuses(entries, message):
    with pytest.raises(OpweldError, match=message):
        graph_of(*entries).finalize()


def test_one_description_may_complete_another():
    graph = graph_of(("Add", [t(0, (2, None)), t(0, (None, 3), property="constant")], [t(1)]))
    assert graph.partitions()[0].inputs == (t(0, (2, 3), property="constant"),)


def test_misuse():
    graph = graph_of(("ReLU", [t(0)], [t(1)]))
    for step, message in [
        (lambda: graph.add_op("Abs", [t(1)], [t(2)], id=0), "already has that id"),
        (lambda: graph.input("x", (1,)), "not with both"),
        (lambda: graph.partitions("best"), "policy is 'best'"),
        (lambda: opweld.compile(graph), "input 0 .* its rank"),
        (lambda: Graph().input("x", "batch"), "use a tuple of sizes"),
        (lambda: Graph("gpu"), "no GPU engine"),
        (lambda: Graph(fpmath_mode="fast"), "fpmath_mode is 'fast'"),
        (lambda: (graph.finalize(), graph.add_op("Abs", [t(1)], [t(2)])), "finalised"),
    ]:
        with pytest.raises(OpweldError, match=message):
            step()


def test_end_keeps_an_inner_tensor():
    graph = graph_of(("Abs", [t(0, (5,))], [t(1)]), ("Sqrt", [t(1)], [t(2)]), ("End", [t(1)], []))
    assert 1 in [port.id for part in graph.partitions() for port in part.outputs]
    assert graph.partitions()[-1].compile([t(1, (5,))]).execute([normal(5)]) == {}
    results = opweld.compile(graph).run({0: np.full(5, -4, np.float32)})
    assert {id: array[0] for id, array in results.items()} == {1: 4, 2: 2}


def test_nothing_fuses_around_a_wildcard():
    graph = graph_of(
        ("MatMul", [t(0, (2, 2)), t(0, (2, 2))], [t(1)]),
        ("Wildcard", [t(1)], [t(2, (2, 2)), t(3, None, "s8")], {"anything": 1}),
        ("Add", [t(1), t(2)], [t(4)]),
        ("Wildcard", [], []),
    )
    parts = graph.partitions()
    assert grouped(graph) == [["MatMul"], ["Wildcard"], ["Add"], ["Wildcard"]]
    assert [part.supported for part in parts] == [True, False, True, False]
    for step in (parts[1].compile, lambda: opweld.compile(graph)):
        with pytest.raises(OpweldError, match=r"Wildcard \(id 1\)"):
            step()


@pytest.mark.parametrize("shape", [None, (None,) * 4])
def test_unknown_shapes_still_fuse(shape):
    convolution = (
        "Convolution",
        [t(0, shape), t(1, shape)],
        [t(2)],
        WINDOW | {"dilations": [1, 1]},
    )
    graph = graph_of(convolution, ("Add", [t(2), t(3, shape)], [t(4)]))
    assert grouped(graph) == [["Convolution", "Add"]]
    feed = {0: normal(1, 2, 3, 3), 1: normal(2, 2, 2, 4), 3: normal(5, 4, 2, 2)}  # it enlarges
    compiled = graph.partitions()[0].compile([t(id, array.shape) for id, array in feed.items()])
    assert_close(compiled.execute(feed)[4], graph.reference(feed)[4])


def test_unknown_sizes_are_chosen_by_each_run():
    program = opweld.compile(graph_of(("MatMul", [t(0, (None, 3)), t(1, (3, 4))], [t(2)])))
    for rows in (1, 7):
        x, w = normal(rows, 3), normal(3, 4)
        assert_close(program.run({0: x, 1: w})[2], x @ w)


def test_an_op_that_needs_its_sizes_waits_for_them():
    attrs = {"mode": "linear", "scales": [5 / 3]}
    graph, x = graph_of(("Interpolate", [t(0, (1, None, 2))], [t(1)], attrs)), normal(1, 6, 2)
    assert grouped(graph) == [["Interpolate"]]
    assert_close(opweld.compile(graph).run({0: x})[1], graph.reference({0: x})[1])


def test_outputs_have_their_stated_strides():
    x = normal(3, 4)
    graph = graph_of(("Abs", [t(0, (3, 4))], [t(1, (3, 4), strides=(1, 8))]))
    y = opweld.compile(graph).run({0: x})[1]
    assert y.strides == (4, 32)
    assert_close(y, abs(x))
    hinted = graph_of(("Abs", [t(0, (3, 4))], [t(1, (None, None), strides=(1, None))]))
    assert opweld.compile(hinted).run({0: x})[1].strides == (4, 12)
    assert hinted.partitions()[0].compile().query(1).strides == (1, 3)
    with pytest.raises(OpweldError, match="cannot share memory"):
        opweld.compile(graph_of(("Abs", [t(0, (3, 4))], [t(1, (3, 4), strides=(2, 1))])))


def test_a_broadcast_input_must_be_one():
    program = opweld.compile(graph_of(("Abs", [t(0, (3, 4), strides=(0, 1))], [t(1)])))
    x = np.broadcast_to(normal(4), (3, 4))
    assert_close(program.run({0: x})[1], abs(x))
    with pytest.raises(OpweldError, match="strides"):
        program.run({0: normal(3, 4)})


def test_axes_from_a_constant_or_from_each_run():
    graph = graph_of(("ReduceSum", [t(0, (3, 3)), t(1, (1,), "s32")], [t(2)]))
    program, x = opweld.compile(graph), normal(3, 3)
    for axis in (0, 1):
        axes = np.array([axis], np.int32)
        assert_close(program.run({0: x, 1: axes})[2], x.sum(axis))
        assert_close(opweld.compile(graph, {1: axes}).run({0: x})[2], x.sum(axis))


def test_an_unknown_size_may_prove_to_be_1_and_broadcast():
    program = opweld.compile(graph_of(("Add", [t(0, (None,)), t(1, (None,))], [t(2)])))
    for x, y in ((normal(5), normal(5)), (normal(1), normal(5))):
        assert_close(program.run({0: x, 1: y})[2], x + y)


@pytest.mark.parametrize(
    ("kind", "shapes", "attrs", "given", "result"),
    [
        ("Interpolate", [(1, 2, 2, 3)], {"mode": "nearest"}, (4, 6), (1, 4, 6, 3)),
        (
            "AvgPoolBackward",
            [(1, 2, 2, 2)],
            WINDOW | {"kernel": [2, 2], "exclude_pad": 0},
            (1, 2, 3, 3),
            (1, 2, 3, 3),
        ),
        (
            "ConvolutionBackwardData",
            [(1, 2, 2, 2), (2, 2, 3, 2)],
            WINDOW | {"dilations": [1, 1]},
            (1, 3, 3, 3),
            (1, 3, 3, 3),
        ),
        (
            "ConvolutionBackwardWeights",
            [(1, 3, 3, 3), (1, 2, 2, 2)],
            WINDOW | {"dilations": [1, 1]},
            (2, 2, 3, 2),
            (2, 2, 3, 2),
        ),
    ],
)
def test_a_shape_input_means_what_the_attribute_does(kind, shapes, attrs, given, result):
    feed = {id: normal(*shape) for id, shape in enumerate(shapes)}
    inputs = [t(id, shape) for id, shape in enumerate(shapes)]
    (name,) = getattr(ops, kind).attribute_inputs.values()
    expected = graph_of((kind, inputs, [t(9)], attrs | {name: given})).reference(feed)[9]
    graph = graph_of((kind, [*inputs, t(8, (len(given),), "s32")], [t(9, result)], attrs))
    assert_close(opweld.compile(graph).run(feed | {8: np.array(given, np.int32)})[9], expected)


def test_a_graph_of_values_can_be_partitioned_and_saved():
    graph, w = Graph(), normal(3, 4)
    hidden = graph.input("x", ("batch", 3)) @ w
    graph.output("hidden", hidden)
    graph.output("y", ops.ReLU()(hidden))
    assert sorted(itertools.chain(*grouped(graph))) == ["End", "MatMul", "ReLU"]
    loaded, x = Graph.loads(graph.dumps()), normal(5, 3)
    assert loaded == graph
    results = opweld.compile(loaded, {1: w}).run({0: x})
    assert_close(results[2], x @ w)
    assert_close(results[3], np.maximum(x @ w, 0))
