from opweld import ops
from opweld.passes.hoist_slices import hoist_slices
from tests.helpers import normal
from tests.passes.rewriting import is_left_alone, kinds

X, W = normal(2, 5, 4), normal(4, 6)


def last(y, columns=6):
    return ops.Slice(starts=[0, 4, 0], shape=[2, 1, columns], steps=[1, 1, 1])(y)


def test_the_slice_moves_before_the_product():
    found = kinds(hoist_slices, lambda x: last(ops.Tanh()(x @ W + normal(6))), X)
    assert found == "Slice MatMul Add Tanh"


def test_only_the_query_that_is_read_attends():
    def layer(x):
        q, k, v = (x @ normal(4, 6, seed=seed) for seed in range(3))
        weights = ops.SoftMax(axis=-1)(q @ k.transpose(0, 2, 1) + normal(5, 5))
        return last(ops.RMSNorm()(weights @ v + q))

    found = kinds(hoist_slices, layer, X)
    assert found == "Slice MatMul MatMul MatMul Transpose MatMul Add SoftMax MatMul Add RMSNorm"


def test_it_stays_where_the_rest_is_needed_or_rows_mix():
    assert is_left_alone(hoist_slices, lambda x: [last(y := x @ W), y], X)
    assert is_left_alone(hoist_slices, lambda x: last(ops.SoftMax(axis=1)(x @ W)), X)
    assert is_left_alone(hoist_slices, lambda x: last(x @ W, 3), X)
