"""The ops beyond oneDNN's that are one NumPy function each."""

import numpy as np
import pytest

from opweld import ops
from tests.helpers import check, normal, run

SIZES = np.array([0, 1e-20, 1e-3, 0.3, 0.999, 1, 1.001, 7, 89, 1e9, 3e38, np.inf, np.nan])
REALS = np.concatenate([SIZES, -SIZES], dtype=np.float32)
NAMES = "sin cos tan asin acos atan sinh cosh asinh acosh atanh sign floor ceil expm1 log1p"


@pytest.mark.parametrize("name", NAMES.split())
def test_over_the_whole_range(name):
    with np.errstate(all="ignore"):
        expected = getattr(np, name)(REALS.astype(np.float64)).astype(np.float32)
    np.testing.assert_allclose(run(getattr(ops, name.capitalize())(), REALS), expected, rtol=2e-6)


@pytest.mark.parametrize("dtype", [np.int8, np.uint8, np.int64, np.uint64, np.float32])
def test_remainders(dtype):
    a, b = (x.ravel().astype(dtype) for x in np.meshgrid([-128, -7, 0, 7, 127], [-3, -1, 0, 2, 5]))
    with np.errstate(all="ignore"):
        np.testing.assert_array_equal(run(ops.Remainder(), a, b), np.mod(a, b))
        np.testing.assert_array_equal(run(ops.Remainder(truncated=True), a, b), np.fmod(a, b))


def test_infinite_powers():
    x = np.float32([1, -1, 2, -2, 0.5, 0])
    for beta in (np.inf, -np.inf):
        with np.errstate(all="ignore"):
            np.testing.assert_array_equal(run(ops.Pow(beta=beta), x), x**beta)


def test_means_and_norms_of_integers_keep_their_digits():
    assert run(ops.ReduceMean(axes=[0]), np.int64([2**40 + 1] * 19)) == 2**40 + 1
    assert run(ops.ReduceMean(axes=[0]), np.int32([2**31 - 1] * 19)) == 2**31 - 1
    assert run(ops.ReduceL2(axes=[0]), np.int32([3, 4]) * (2**23 + 1)) == 5 * (2**23 + 1)


def test_integer_powers():
    a, b = np.array([3, -2, 0, 0, -1, 5]), np.array([39, 63, 0, 64, -3, -1])
    assert run(ops.Power(), a, b).tolist() == [3**39, -(2**63), 1, 0, -1, 0]


@pytest.mark.parametrize("mode", ["constant", "edge", "reflect", "wrap"])
@pytest.mark.parametrize("shapes", [None, [("a", "b", "c")]])
def test_pads_longer_than_the_tensor(mode, shapes):
    x, op = normal(1, 3, 4), ops.Pad(before=(2, 0, 9), after=(1, 7, 3), mode=mode)
    result = check(op, x, shapes=shapes).run({"x0": x})["y0"]
    np.testing.assert_array_equal(result, np.pad(x, [(2, 1), (0, 7), (9, 3)], mode))
