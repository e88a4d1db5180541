import numpy as np
import pytest

from opweld import ops
from opweld.passes.eliminate_qdq import eliminate_qdq
from tests.helpers import check
from tests.passes.rewriting import is_left_alone, kinds

X = np.arange(-128, 128).astype(np.int8).reshape(1, 4, 8, 8)
pool = ops.MaxPool(
    kernel=(2, 2), strides=(2, 2), pads_begin=(2, 1), pads_end=(0, 0), data_format="NCX"
)


def between(function, scale=0.37, zero=5, last_scale=None, last_zero=None, dtype="s8"):
    decode = ops.Dequantize(scales=[scale], zps=[zero])
    encode = ops.Quantize(scales=[last_scale or scale], zps=[last_zero or zero])
    return lambda x: encode(function(decode(x)), dtype=dtype)


@pytest.mark.parametrize(
    ("function", "left"),
    [
        (lambda x: x, ""),
        (lambda x: x.transpose(0, 2, 3, 1).reshape(8, 32), "Transpose Reshape"),
        (lambda x: pool(ops.Concat(axis=1)(x, x)), "Concat MaxPool"),
    ],
)
def test_codes_that_would_come_back_unchanged_stay_codes(function, left):
    assert kinds(eliminate_qdq, between(function), X) == left
    check(between(function), X)


def test_parameters_may_be_constant_inputs():
    scale, zero = np.float32([0.1]), np.int8([-3])

    def function(x):
        real = pool(ops.DynamicDequantize()(x, scale, zero))
        return ops.DynamicQuantize()(real, scale, zero, dtype="s8")

    assert kinds(eliminate_qdq, function, X) == "MaxPool"


@pytest.mark.parametrize(
    "function",
    [
        between(pool, scale=-1.0),
        between(pool, last_scale=0.5),
        between(pool, last_zero=6),
        between(pool, dtype="u8"),
        between(pool, scale=1e37),
        between(lambda x: ops.Concat(axis=1)(x, x * 2)),
        between(ops.ReLU()),
    ],
)
def test_anything_else_stays(function):
    assert is_left_alone(eliminate_qdq, function, X)
