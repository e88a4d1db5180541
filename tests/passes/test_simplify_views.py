import math

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from opweld import ops
from opweld.passes.simplify_views import simplify_views
from tests.helpers import normal
from tests.passes.rewriting import is_left_alone, kinds, rewritten

X = normal(2, 3, 4, 5)


@pytest.mark.parametrize(
    ("function", "left"),
    [
        (lambda x: x.reshape(6, 20).reshape(2, 60), "Reshape"),
        (lambda x: x.reshape(6, 20).reshape(2, 3, 4, 5), ""),
        (lambda x: x.transpose(0, 2, 3, 1).transpose(0, -1, 1, 2), ""),
        (lambda x: x.transpose(1, 0, 2, 3).transpose(0, 1, 3, 2), "Transpose"),
        (lambda x: x.transpose(0, 1, 2, 3), ""),
        (lambda x: x.reshape(1, 6, 20).transpose(1, 0, 2), "Reshape"),
        (lambda x: ops.Reorder()(ops.Cast()(x, dtype="f32")), ""),
        (lambda x: ops.Concat(axis=1)(ops.Expand(shape=X.shape)(x)), ""),
        (lambda x: ops.Slice(starts=[0] * 4, shape=X.shape, steps=[1] * 4)(x), ""),
        (lambda x: ops.Pad(before=[0] * 4, after=[0] * 4)(x), ""),
    ],
)
def test_runs_shrink(function, left):
    assert kinds(simplify_views, function, X) == left


@pytest.mark.parametrize(
    "function",
    [
        lambda x: x.transpose(0, 2, 1, 3).reshape(2, 4, 15),
        lambda x: ops.Cast()(ops.Cast()(x, dtype="bf16"), dtype="f32"),
        lambda x: ops.Slice(starts=[1, 0, 0, 0], shape=X.shape, steps=[-1, 1, 1, 1])(x),
        lambda x: x.reshape(10, 12),
    ],
)
def test_what_does_something_stays(function):
    assert is_left_alone(simplify_views, function, X)


def test_a_transpose_of_a_square_is_not_mistaken_for_nothing():
    assert kinds(simplify_views, lambda x: x.transpose(1, 0), normal(3, 3)) == "Transpose"


@pytest.mark.parametrize("shape", [(2, 7, 12), (1, 7, 12), (2, 1, 12), ("batch", "length", 12)])
def test_keys_transposed_through_reshapes(shape):
    def keys(x):
        batch, length, _ = x.shape
        heads = x.reshape(batch, length, 3, 4).transpose(0, 2, 1, 3)
        return heads.reshape(batch * 3, length, 4).transpose(0, 2, 1).reshape(batch, 3, 4, length)

    x = normal(*(n if isinstance(n, int) else 5 for n in shape))
    assert kinds(simplify_views, keys, x, shapes=[shape]) in ("Reshape Transpose", "Reshape")


@settings(max_examples=200)
@given(st.data())
def test_any_run_keeps_its_meaning(data):
    def function(x):
        for _ in range(data.draw(st.integers(2, 6))):
            if data.draw(st.booleans()):
                x = x.transpose(*data.draw(st.permutations(range(x.rank))))
            else:
                factors = data.draw(st.permutations([1, 1, 2, 2, 2, 3]))
                cuts = sorted(data.draw(st.sets(st.integers(1, 5), max_size=4)))
                x = x.reshape(*(int(math.prod(part)) for part in np.split(factors, cuts)))
        return x

    rewritten(simplify_views, function, normal(2, 1, 4, 3), tolerance=0)
