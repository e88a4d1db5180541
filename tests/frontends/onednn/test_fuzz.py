"""Spoilt Graph JSON is refused with an OpweldError, or else computes what it says."""

import json

import pytest

import opweld
from opweld.onednn import LogicalTensor
from tests.frontends.fuzzing import accepted, damaged, is_small, plan, run_against_reference
from tests.frontends.onednn.mutants import mutant, seeds


def planned(text):
    graph = opweld.Graph.loads(text)
    assert opweld.Graph.loads(graph.dumps()) == graph
    for policy in "fusion", "debug":
        found = [op.id for part in graph.partitions(policy) for op in part.ops]
        assert sorted(found) == sorted(op.id for op in graph.ops)
    plan(graph.to_ir())


def test_damaged_bytes():
    assert accepted(lambda rng: planned(damaged(rng.choice(seeds()).encode(), rng)), 1000) > 20


def test_mutants():
    assert accepted(lambda rng: planned(mutant(rng)), 600) > 80


def test_mutants_that_are_accepted_compute_the_reference():
    def attempt(rng):
        graph = opweld.Graph.loads(mutant(rng))
        # The coupling is undefined on a random matrix.
        is_defined = all(op.kind != "PairwiseCoupling" for op in graph.ops)
        if is_small(whole := graph.to_ir()) and is_defined:
            run_against_reference(whole)
        for part in graph.partitions():
            part.compile(threads=1)

    assert accepted(attempt, 80) > 8


def relu(src):
    graph = opweld.Graph()
    graph.add_op("ReLU", [src], [LogicalTensor(1, "f32")])
    return graph


@pytest.mark.parametrize(
    ("src", "needed"),
    [
        (LogicalTensor(0, "f32", [2**31] * 2), 2**64),
        (LogicalTensor(0, "f32", [0, 2**31, 2**31]), 2**64),
        (LogicalTensor(0, "f32", [2], strides=[2**62 - 1]), 2**64),
    ],
)
def test_a_tensor_beyond_any_memory_is_refused_with_its_size(src, needed):
    graph = opweld.Graph.loads(relu(src).dumps())
    for compile in graph.partitions()[0].compile, lambda: opweld.compile(graph):
        with pytest.raises(opweld.OpweldError, match=f"needs {needed:,} bytes"):
            compile()


def test_a_block_beyond_any_memory_is_refused_with_its_size():
    src = LogicalTensor(0, "f32", None, opweld.Layout([2], "f32", f"A{2**50}a"))
    with pytest.raises(opweld.OpweldError, match=f"needs {2**52:,} bytes"):
        relu(src).partitions()[0].compile()


def test_an_op_without_outputs_and_a_number_beyond_any_float():
    a, b = LogicalTensor(0, "f32", [2]), LogicalTensor(1, "bf16", [2])
    with pytest.raises(opweld.OpweldError, match="got 0 outputs"):
        opweld.Graph().add_op("Multiply", [a, b], [])
    with pytest.raises(opweld.OpweldError, match="attribute alpha"):
        opweld.Graph().add_op("Elu", [a], [LogicalTensor(2, "f32")], {"alpha": 10**400})


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-be", "utf-32"])
def test_the_encoding_and_the_line_ends_do_not_matter(encoding):
    text = json.dumps(json.loads(seeds()[0]), indent=2, ensure_ascii=False)
    again = opweld.Graph.loads(text.replace("\n", "\r\n").encode(encoding))
    assert again == opweld.Graph.loads(seeds()[0])
