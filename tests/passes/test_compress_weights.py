import re

import numpy as np
import pytest

import opweld
from opweld import OpweldError, ops
from tests.helpers import build, normal


@pytest.mark.parametrize(
    ("weights", "stored", "error"),
    [("bf16", "bf16", 0.002), ("int8", "s8", 0.01), ("int4", "s4", 0.09)],
)
@pytest.mark.parametrize("flipped", [False, True])
def test_weights_stay_narrow_and_the_error_is_that_of_rounding(weights, stored, error, flipped):
    matrix = normal(96, 100)
    matrix[:, 7] = 0
    op, matrix = ops.MatMul(transpose_b=flipped), matrix.T.copy() if flipped else matrix
    graph, feed = build(lambda x: op(x, matrix) + op(ops.ReLU()(x), matrix), normal(9, 96))
    program, expected = opweld.compile(graph, weights=weights), graph.reference(feed)["y0"]
    got = program.run(feed)["y0"]
    assert error / 5 < np.linalg.norm(got - expected) / np.linalg.norm(expected) < error
    assert not got[:, 7].any()
    assert program.explain().count(f"f32 x {stored}") == 2


def test_an_unknown_form_lists_the_choices():
    with pytest.raises(OpweldError, match=r"'int2'.*bf16, int8, int4"):
        opweld.compile(build(ops.ReLU(), normal(1))[0], weights="int2")


def test_a_vocabulary_keeps_eight_bits():
    graph, _ = build(
        lambda x: x @ normal(64, 256, seed=1) @ normal(256, 64) @ normal(64, 256), normal(1, 64)
    )
    kinds = re.findall(r"f32 x (s\d)", opweld.compile(graph, weights="int4").explain())
    assert kinds == ["s4", "s4", "s8"]


@pytest.mark.parametrize("weights", ["int8", "int4"])
def test_activations_are_rounded_only_on_request(weights):
    graph, feed = build(lambda x: x @ normal(96, 100), normal(9, 96))
    plain, coarse = (opweld.compile(graph, weights=weights, activations=x) for x in (None, "int8"))
    got, expected = (program.run(feed)["y0"] for program in (coarse, plain))
    assert 0.002 < np.linalg.norm(got - expected) / np.linalg.norm(expected) < 0.015
    assert "s8 x " in coarse.explain() and "s8 x " not in plain.explain()
