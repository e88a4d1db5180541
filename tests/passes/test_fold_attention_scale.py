import numpy as np
import pytest

from opweld import ops
from opweld.passes.fold_attention_scale import fold_attention_scale
from tests.helpers import normal
from tests.passes.rewriting import is_left_alone, kinds

Q, K = normal(3, 4), normal(5, 4)
softmax = ops.SoftMax(axis=-1)


def test_both_scales_become_one_on_the_scores():
    def function(q, k):
        return softmax((0.5 * q) @ (k / -3.0).transpose(1, 0) + normal(5))

    assert kinds(fold_attention_scale, function, Q, K) == "Transpose MatMul Multiply Add SoftMax"


@pytest.mark.parametrize(
    "scores",
    [
        lambda q, k: (2.0 / q) @ k,
        lambda q, k: (q * 0.0) @ k,
        lambda q, k: (q * 1e-20) @ k,
        lambda q, k: (q * normal(4)) @ k,
        lambda q, k: (q * np.full((1, 1, 1), 2, np.float32)) @ k,
        lambda q, k: ops.MatMul()(q * 2.0, k, normal(5)),
    ],
)
def test_other_factors_stay(scores):
    assert is_left_alone(fold_attention_scale, lambda q, k: softmax(scores(q, k)), Q, K.T)


def test_a_scale_that_keeps_f16_in_range_stays():
    arrays = Q.astype(np.float16), K.T.astype(np.float16)
    assert is_left_alone(fold_attention_scale, lambda q, k: softmax((q * 0.125) @ k), *arrays)


def test_other_products_keep_their_scales():
    assert is_left_alone(fold_attention_scale, lambda q, k: (q * 0.5) @ k, Q, K.T)
