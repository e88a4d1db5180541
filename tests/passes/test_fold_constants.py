import numpy as np

from opweld import ops
from opweld.ir.graph import IRGraph
from opweld.passes.fold_constants import MOST_ELEMENTS, fold_constants
from tests.helpers import normal
from tests.passes.rewriting import is_left_alone, kinds, rewritten

X = normal(4)


def test_small_subgraphs_become_constants():
    assert kinds(fold_constants, lambda x: x + ops.Exp()(ops.Abs()(normal(4))), X) == "Add"


def test_a_large_constant_is_viewed_in_place_and_computed_on_by_kernels():
    big = normal(MOST_ELEMENTS, 4)

    def function(x):
        return x @ ops.Abs()(ops.StaticTranspose(order=(1, 0))(big))

    first, _ = rewritten(fold_constants, function, X).nodes
    assert first.op.kind == "Abs"
    assert np.shares_memory(first.inputs[0].constant, big)


def test_what_numpy_would_need_much_memory_for_is_not_folded():
    pool = ops.MaxPool(kernel=[1], strides=[10**12], pads_begin=[10**12], pads_end=[0])
    repeated = ops.Expand(shape=(2**40, 2))(normal(2))
    for value in (pool(normal(1, 2, 1)), repeated.reshape(-1)):
        assert len(fold_constants(IRGraph({}, {"y": value})).nodes) == 1


def test_symbolic_sizes_are_not_folded():
    def function(x):
        return x + ops.Expand(shape=x.shape)(np.ones(1, np.float32))

    assert is_left_alone(fold_constants, function, X, shapes=[("n",)])


def test_narrow_weights_stay_narrow():
    def function(x):
        decoded = ops.Dequantize(scales=[0.5])(np.ones((4, 4), np.int8))
        return x @ decoded @ ops.Cast()(np.ones((4, 4), np.float16), dtype="f32")

    assert is_left_alone(fold_constants, function, X)
