"""The error bounds that the f64 maths states, with and without FMA, and the ops that use it."""

import math

import numpy as np
import pytest

import opweld
from opweld import ops
from tests.helpers import check, run
from tests.jit.test_maths import ERF, ERFC, SPECIAL, compute  # noqa: F401 - a fixture


def samples(count=20_000):
    """Every exponent, and more densely where the functions bend."""
    rng = np.random.default_rng(0)
    anywhere = rng.integers(0, 2**64, count, np.uint64).view(np.float64)
    near = [rng.uniform(-reach, reach, count) for reach in (1, 5, 30, 750)]
    return np.concatenate([anywhere, *near, SPECIAL, [5e-324, 709.78, 709.79]])


X = samples()


@pytest.mark.parametrize(
    ("function", "bound"),
    [("exp", 2), ("expm1", 3), ("log", 2), ("log1p", 4), ("tanh", 4), ("erf", 3), ("erfc", 8)],
)
def test_error_bound(compute, function, bound):  # noqa: F811
    """The C library's own error counts against the bound too."""
    exact = ({"erf": ERF, "erfc": ERFC}.get(function) or getattr(np, function))(X)
    got, finite = compute(function, X), np.isfinite(exact)
    np.testing.assert_array_equal(got[~finite], exact[~finite])
    assert np.max(abs(got - exact)[finite] / np.spacing(abs(exact[finite]))) <= bound


def test_remainders_are_exact(compute):  # noqa: F811
    left, right = (x.ravel() for x in np.meshgrid(SPECIAL, SPECIAL))
    a, b = np.concatenate([left, X[::9]]), np.concatenate([right, np.roll(X, 1)[::9]])
    normal = ~(abs(b) < np.finfo(float).tiny) | (b == 0)
    np.testing.assert_array_equal(compute("fmod", a, b)[normal], np.fmod(a, b)[normal])


def test_ops_keep_the_precision():
    def several(x):
        unary = ops.GELU(), ops.Mish(), ops.Sigmoid(), ops.Asinh(), ops.Pow(beta=-3)
        rows = ops.SoftMax(axis=1), ops.LogSoftmax()
        return [*(op(x) for op in (*unary, *rows)), ops.Remainder()(x, 0.3)]

    x = np.random.default_rng(0).standard_normal((3, 19)) * 3
    check(several, x, shapes=[("m", "n")], tolerance=1e-14)


def test_attention_keeps_the_precision():
    def attention(q, k, v):
        return ops.SoftMax(axis=-1)(q @ k) @ v

    check(attention, *np.random.default_rng(0).standard_normal((3, 1, 2, 9, 9)), tolerance=1e-14)


def test_a_gelu_with_rounded_constants_keeps_them():
    x, root = np.linspace(-2, 2, 9), float(np.float32(math.sqrt(2)))
    got = run(lambda x: x * (ops.Erf()(x / root) + 1) * 0.5, x)
    np.testing.assert_allclose(got, x * (ERF(x / root) + 1) * 0.5, rtol=1e-14)


@pytest.mark.parametrize("op", [ops.Sin(), ops.Pow(beta=1.3)])
def test_what_f64_lacks_is_refused(op):
    with pytest.raises(opweld.OpweldError, match="f64"):
        run(op, np.ones(3))
