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


def test_it_stays_where_the_rest_is_needed_or_rows_differ():
    assert is_left_alone(hoist_slices, lambda x: [last(y := x @ W), y], X)
    assert is_left_alone(hoist_slices, lambda x: last(x @ W + normal(5, 6)), X)
    assert is_left_alone(hoist_slices, lambda x: last(x @ W, 3), X)
