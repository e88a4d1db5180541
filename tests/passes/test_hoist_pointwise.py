import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from opweld import ops
from opweld.passes.hoist_pointwise import hoist_pointwise
from tests.helpers import check, fused, normal
from tests.passes.rewriting import is_left_alone, kinds, rewritten

W = normal(4, 6)


def linear(x):
    batch, length, _ = x.shape
    return (x.reshape(batch * length, 4) @ W).reshape(batch, length, 6)


@pytest.mark.parametrize("shapes", [None, [("b", "n", 4), ("b", "n", 6)]])
def test_an_epilogue_crosses_reshapes(shapes):
    def function(x, residual):
        y = linear(x) + normal(6)
        return y * ops.Sigmoid()(y) + residual

    program = check(function, normal(2, 3, 4), normal(2, 3, 6), shapes=shapes)
    assert fused(program) == ["MatMul + Add + Sigmoid + Multiply + Add"]


def test_an_epilogue_crosses_transposes():
    def function(x):
        return ops.ReLU()((x @ W).transpose(1, 0) * normal(5))

    assert kinds(hoist_pointwise, function, normal(5, 4)).startswith("MatMul Multiply ReLU")


@pytest.mark.parametrize(
    "after",
    [
        lambda y: ops.GenIndex(axis=0)(y),
        lambda y: ops.BiasAdd(data_format="NCX")(y, normal(6)),
        lambda y: ops.Quantize(qtype="per_channel", axis=0, scales=range(1, 7))(y, dtype="s8"),
        lambda y: ops.Dropout()(y, np.int64(1), np.int64(2), np.float32(0.5)),
        lambda y: y + normal(2, 6, 6),
    ],
)
def test_an_op_that_minds_positions_or_enlarges_stays(after):
    assert is_left_alone(hoist_pointwise, lambda x: after((x @ W).transpose(1, 0)), normal(6, 4))


def test_dequantization_stays_with_its_reader():
    def function(x):
        codes = ops.Quantize(scales=[0.1])(x, dtype="s8")
        return ops.Dequantize(scales=[0.1])(codes.reshape(6, 4)) @ W

    assert is_left_alone(hoist_pointwise, function, normal(2, 3, 4))


def test_an_op_is_not_taken_from_its_own_product():
    def function(x, bias):
        return ops.Exp()(x) @ W + ops.Exp()(bias).transpose(1, 0)

    assert is_left_alone(hoist_pointwise, function, normal(5, 4), normal(6, 5))


@settings(max_examples=150)
@given(st.data())
def test_any_views_and_broadcasts_keep_their_meaning(data):
    shapes = st.sampled_from([(24,), (4, 6), (6, 4), (2, 2, 6), (2, 1, 3, 4), (2, 2, 2, 3)])

    def function(x):
        y = ops.Tanh()(x)
        for seed in range(data.draw(st.integers(1, 5))):
            step = data.draw(st.sampled_from(["reshape", "transpose", "subtract", "subtract"]))
            if step == "reshape":
                y = y.reshape(*data.draw(shapes))
            elif step == "transpose":
                y = y.transpose(*data.draw(st.permutations(range(y.rank))))
            else:
                shape = [data.draw(st.sampled_from([1, size])) for size in (1, *y.shape)]
                y = normal(*shape[data.draw(st.integers(0, len(shape))) :], seed=seed) - y
        return y

    rewritten(hoist_pointwise, function, normal(*data.draw(shapes)), tolerance=0)
