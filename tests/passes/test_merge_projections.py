import numpy as np

from opweld import ops
from opweld.passes.merge_projections import merge_projections
from tests.helpers import normal
from tests.passes.rewriting import is_left_alone, kinds


def quantized(columns):
    codes = (9 * normal(columns, 8)).astype(np.int8)
    return ops.DynamicDequantize(qtype="per_group")(codes, normal(columns, 2), codes[:, :2])


def test_float_and_quantised_projections_each_become_one_product():
    def function(x):
        floats = [x @ normal(8, 3), ops.MatMul()(x, normal(8, 5), normal(5))]
        return floats + [ops.MatMul(transpose_b=True)(x, quantized(n)) for n in (4, 2, 6)]

    assert kinds(merge_projections, function, normal(2, 8)).count("MatMul") == 2


def test_other_inputs_and_weights_that_vary_stay_apart():
    x, w = normal(2, 8), normal(8, 3)
    assert is_left_alone(merge_projections, lambda x, y: [x @ w, y @ w], x, x)
    assert is_left_alone(merge_projections, lambda x, y: [x @ w, x @ y], x, w)
