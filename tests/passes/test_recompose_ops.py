import math

import numpy as np
import pytest

from opweld import ops
from opweld.passes.catalogue import PASSES
from opweld.passes.recompose_ops import recompose_ops
from tests.helpers import check, fused, normal
from tests.passes.rewriting import is_left_alone, kinds

X = normal(3, 4, 4)
sqrt, tanh, erf = ops.Sqrt(), ops.Tanh(), ops.Erf()
SLOPE = math.sqrt(2 / math.pi)
SQUARES = [ops.Pow(beta=2), ops.Square(), lambda x: x * x]
DIVISIONS = [
    lambda x, v: x / sqrt(v),
    lambda x, v: x * ops.Reciprocal()(sqrt(v)),
    lambda x, v: (1.0 / sqrt(v)) * x,
    lambda x, v: x * ops.Pow(beta=-0.5)(v),
]


def mean(x, axes=(-1,)):
    return ops.ReduceMean(axes=axes, keep_dims=True)(x)


def layer_norm(x, axes=(-1,), square=SQUARES[0], divide=DIVISIONS[0]):
    centred = x - mean(x, axes)
    return divide(centred, mean(square(centred), axes) + 0.01)


@pytest.mark.parametrize("divide", DIVISIONS)
@pytest.mark.parametrize("square", SQUARES)
def test_norms(square, divide):
    assert kinds(recompose_ops, lambda x: layer_norm(x, (1, 2), square, divide), X) == "LayerNorm"
    assert kinds(recompose_ops, lambda x: divide(x, 0.01 + mean(square(x))), X) == "RMSNorm"


def test_a_norm_that_subtracts_the_mean_twice():
    def function(x):
        return (x - mean(x)) / sqrt(mean(ops.Square()(x - mean(x))) + 0.01)

    def with_squared_difference(x):
        return (x - mean(x)) / sqrt(mean(ops.SquaredDifference()(x, mean(x))) + 0.01)

    assert kinds(PASSES, function, X) == kinds(PASSES, with_squared_difference, X) == "LayerNorm"


def test_a_norm_over_channels_between_convolutions_needs_no_copy():
    window = {"strides": (1, 1), "pads_begin": (0, 0), "pads_end": (0, 0), "dilations": (1, 1)}
    convolve = ops.Convolution(**window, data_format="NCX", weights_format="OIX")

    def function(x):
        y = convolve(x.transpose(0, 3, 1, 2), normal(16, 16, 1, 1))
        y = layer_norm(y, (1,)) * normal(16, 1, 1)
        return convolve(y, normal(16, 16, 2, 2)).transpose(0, 2, 3, 1)

    program = check(function, normal(1, 5, 5, 16))
    assert fused(program) == ["Convolution", "LayerNorm + Multiply", "Convolution"]


def test_means_over_different_axes_are_no_layer_norm():
    def function(x):
        centred = x - mean(x, (1,))
        return centred / sqrt(mean(ops.Square()(centred)) + 0.01)

    assert kinds(recompose_ops, function, X) == "ReduceMean Subtract RMSNorm"


@pytest.mark.parametrize(
    "function",
    [
        lambda x: x * (erf(x / math.sqrt(2)) + 1) * 0.5,
        lambda x: 0.5 * x * (1 + erf(x * math.sqrt(0.5))),
        lambda x: x * (0.5 * (1 + erf(x / math.sqrt(2)))),
        lambda x: x * (1 + erf(x / math.sqrt(2))) / 2,
        lambda x: 0.5 * x * (1 + tanh(SLOPE * (x + 0.044715 * ops.Pow(beta=3)(x)))),
        lambda x: 0.5 * x * (1 + tanh(SLOPE * (x + 0.044715 * (x * x * x)))),
        lambda x: 0.5 * x * (1 + tanh(x * SLOPE * (1 + 0.044715 * x * x))),
    ],
)
def test_gelu(function):
    assert kinds(recompose_ops, function, X) == "GELU"


@pytest.mark.parametrize(
    "function",
    [
        lambda x: x * (erf(x / 1.41) + 1) * 0.5,
        lambda x: x * (erf(math.sqrt(2) / x) + 1) * 0.5,
        lambda x: x * (erf(x / math.sqrt(2)) + 1) * np.full((1, 1, 1, 1), 0.5, np.float32),
        lambda x: x / sqrt(mean(ops.Square()(x)) + -0.01),
        lambda x: sqrt(mean(ops.Square()(x)) + 0.01) / x,
    ],
)
def test_near_misses_stay(function):
    assert is_left_alone(recompose_ops, function, X)
