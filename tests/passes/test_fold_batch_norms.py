import numpy as np
import pytest

from opweld import ops
from opweld.passes.fold_batch_norms import fold_batch_norms
from opweld.passes.fold_constants import fold_constants
from tests.helpers import normal
from tests.passes.rewriting import is_left_alone, kinds

PASSES = fold_batch_norms, fold_constants
WINDOW = {"strides": (1, 1), "pads_begin": (1, 1), "pads_end": (1, 1), "dilations": (1, 1)}


def norm(x, data_format="NXC", variance=None, epsilon=0.1):
    gamma, beta, mean, spread = (normal(4, seed=seed) for seed in range(4))
    op = ops.BatchNormInference(epsilon=epsilon, data_format=data_format)
    return op(x, gamma, beta, mean, abs(spread) if variance is None else variance)


@pytest.mark.parametrize("bias", [(), (normal(4, seed=9),)])
@pytest.mark.parametrize("weights_format", ["OIX", "XIO"])
@pytest.mark.parametrize("data_format", ["NCX", "NXC"])
def test_into_a_convolution(data_format, weights_format, bias):
    formats = {"data_format": data_format, "weights_format": weights_format}
    weights = normal(4, 2, 3, 3) if weights_format == "OIX" else normal(3, 3, 2, 4)

    def function(x):
        return norm(ops.Convolution(**WINDOW, **formats, groups=2)(x, weights, *bias), data_format)

    assert kinds(PASSES, function, normal(2, 4, 4, 4)) == "Convolution"


@pytest.mark.parametrize("bias", [(), (normal(4, 1),)])
@pytest.mark.parametrize("transposed", [False, True])
def test_into_a_matrix_product(transposed, bias):
    def function(x):
        return norm(ops.MatMul(transpose_b=transposed)(x, normal(4, 4), *bias))

    assert kinds(PASSES, function, normal(2, 4, 4, seed=1)) == "MatMul"


@pytest.mark.parametrize(
    "function",
    [
        lambda x: norm(x @ normal(4, 4), "NCX"),
        lambda x: norm(ops.Convolution(**WINDOW)(x, normal(3, 3, 4, 4)), "NCX"),
        lambda x: norm(x @ x),
        lambda x: norm(x @ normal(4, 4), variance=np.zeros(4, np.float32), epsilon=1e-90),
        lambda x: (y := x @ normal(4, 4), norm(y)),
    ],
)
def test_what_cannot_be_folded_stays(function):
    assert is_left_alone(fold_batch_norms, function, normal(4, 4, 4, 4))
