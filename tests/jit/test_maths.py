"""The error bounds that the vector maths states, with and without FMA."""

import math

import numpy as np
import pytest

from opweld.formula.field import stored
from opweld.formula.operators import call
from opweld.jit.target import host
from opweld.kernels.loopnest.kernel import plan_fields
from opweld.runtime.schedule import Schedule
from opweld.tensor.layout import Layout
from opweld.tensor.memory import Buffer, TensorView

SPECIAL = [0.0, -0.0, 1.0, -1.0, 0.5, -0.5, 1.5, 2.0, 2.5, -2.0, 3.0, -3.0, np.inf, -np.inf, np.nan]
ERF, ERFC = (np.vectorize(f, otypes=[float]) for f in (math.erf, math.erfc))


def samples(count=60_000):
    """Every exponent, and more densely where the functions bend."""
    rng = np.random.default_rng(0)
    anywhere = rng.integers(0, 2**32, count, np.uint32).view(np.float32)
    near = [rng.uniform(-reach, reach, count) for reach in (1, 5, 10, 105)]
    zeros = np.arange(count // 10) * (np.pi / 2)
    return np.concatenate(
        [x.astype(np.float32) for x in (anywhere, *near, zeros, np.array(SPECIAL))]
    )


X = samples()


@pytest.fixture(params=["this CPU", "baseline"])
def compute(request, monkeypatch):
    if request.param == "baseline":
        monkeypatch.setenv("OPWELD_MAX_ISA", "baseline")
    target = host()
    assert request.param != "baseline" or not target.has("fma")

    def compute(function, *arrays):
        result = np.empty_like(arrays[0])
        *sources, dst = (
            TensorView(Buffer("external"), Layout(result.shape, result.dtype)) for _ in (*arrays, 0)
        )
        kernel = plan_fields([(dst, call(function, *map(stored, sources)))], target)
        buffers = [place.buffer for place in (*sources, dst)]
        schedule = Schedule([kernel], buffers, target, 1, flush_denormals=False)
        schedule.run([array.ctypes.data for array in (*arrays, result)], {})
        return result

    with np.errstate(all="ignore"):
        yield compute


def ulps(got, exact):
    """The largest error. Where the exact value rounds to no finite f32, `got` must be the same."""
    rounded = exact.astype(np.float32)
    finite = np.isfinite(rounded)
    np.testing.assert_array_equal(got[~finite], rounded[~finite])
    unit = np.exp2(np.maximum(np.frexp(exact[finite])[1] - 24, -149))
    return np.max(np.abs(got[finite] - exact[finite]) / np.where(exact[finite], unit, 2.0**-149))


@pytest.mark.parametrize(
    ("function", "bound"),
    [
        *[("exp", 2), ("expm1", 3), ("log", 2), ("log1p", 4), ("erf", 8), ("tanh", 8)],
        *[("sin", 1), ("cos", 1), ("arctan", 1), ("rint", 0), ("floor", 0), ("ceil", 0)],
    ],
)
def test_error_bound(compute, function, bound):
    exact = (ERF if function == "erf" else getattr(np, function))(X.astype(np.float64))
    assert ulps(compute(function, X), exact) <= bound


def test_limits_are_exact(compute):
    assert (compute("erf", X[X >= 4]) == 1).all() and (compute("tanh", X[X <= -9]) == -1).all()
    assert not compute("exp_of_nonpositive", X[X < -88]).any()


def test_the_short_exp(compute):
    x = X[(X >= -87) & (X <= 0)]
    assert ulps(compute("exp_of_nonpositive", x), np.exp(x.astype(np.float64))) <= 2


def test_erfc_keeps_its_tail(compute):
    got, exact = compute("erfc", X), ERFC(X)
    np.testing.assert_allclose(got, exact, rtol=0, atol=3e-7)
    np.testing.assert_allclose(got[X <= 3.4], exact[X <= 3.4], rtol=3e-5)
    assert not got[X > 20].any()


@pytest.mark.parametrize(("function", "bound"), [("power", 1), ("fmod", 0)])
def test_functions_of_two(compute, function, bound):
    left, right = (x.ravel() for x in np.meshgrid(SPECIAL, SPECIAL))
    a = np.concatenate([left, X, X, X], dtype=np.float32)
    b = np.concatenate([right, np.roll(X, 1), X[::-1], np.roll(X, 7).round()], dtype=np.float32)
    exact = getattr(np, function)(a.astype(np.float64), b.astype(np.float64))
    assert ulps(compute(function, a, b), exact) <= bound


def test_whole_powers_are_exact(compute):
    a, b = (x.ravel().astype(np.float32) for x in np.meshgrid(range(-15, 16), range(7)))
    assert (compute("power", a, b) == a.astype(int) ** b.astype(int)).all()
