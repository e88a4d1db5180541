import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from opweld import ops
from opweld.kernels.gemm.kernel import Gemm
from opweld.kernels.microkernel.dots import SATURATING_DOT
from tests.helpers import check

ONE = np.ones(1, np.float32)
isas = st.sampled_from(["avx2", "avx512"])


def integers(x, *zero):
    return ops.DynamicDequantize()(x, ONE, *zero, dtype="s32")


def trained(*shape, outliers=0.008):
    """Small weights, among which a few neighbours along any axis lie at the ends of the range."""
    rng = np.random.default_rng(shape)
    weights = rng.integers(-60, 60, shape)
    for axis in range(len(shape)):
        first = rng.random(shape) < outliers / 4 / len(shape)
        weights[first | np.roll(first, 1, axis)] = rng.choice([-128, 127])
    return weights.astype(np.int8)


def bright(dtype, *shape):
    """Mostly the largest code, with which any two large weights saturate."""
    info, rng = np.iinfo(dtype), np.random.default_rng(shape)
    return np.minimum(rng.integers(info.min, info.max + 600, shape), info.max).astype(dtype)


def format_of(kernels):
    (kernel,) = (k for k in kernels if isinstance(k, Gemm))
    return kernel.format


@given(
    isas,
    st.sampled_from([np.uint8, np.int8]),
    st.sampled_from([(1, 601, 300), (7, 130, 37), ("m", 802, 350), (23, 4300, 20)]),
)
def test_products_stay_exact(linked, isa, dtype, sizes):
    rows, depth, columns = sizes
    a, b = bright(dtype, 9 if rows == "m" else rows, depth), trained(depth, columns)
    zero = np.array([3], dtype)
    check(lambda a: integers(a, zero) @ integers(b), a, shapes=[(rows, depth)], isa=isa)
    assert format_of(linked).dot is SATURATING_DOT and format_of(linked).outliers


@given(isas, st.sampled_from([(1, 8, 19), (3, 14, 19), (2, 12, 32)]), st.sampled_from([7, "w"]))
def test_convolutions_stay_exact(linked, isa, channels, width):
    groups, inputs, outputs = channels
    src, weights = (
        bright(np.uint8, 2, 6, 7, groups * inputs),
        trained(3, 2, inputs, groups * outputs),
    )
    op = ops.Convolution(
        strides=(1, 2), pads_begin=(1, 1), pads_end=(0, 1), dilations=(1, 1), groups=groups
    )
    shapes = [(2, 6, width, groups * inputs)]
    check(lambda x: op(integers(x, np.uint8([9])), integers(weights)), src, shapes=shapes, isa=isa)
    assert format_of(linked).outliers


@pytest.mark.parametrize(
    ("weights", "dot", "outliers"),
    [
        (np.full((64, 16), 64), True, False),
        (np.full((64, 16), -64), True, False),
        (np.pad([[65], [64]], ((0, 62), (0, 15))), True, True),
        (np.pad([[-128], [-1]], ((2, 60), (15, 0))), True, True),
        (np.full((64, 16), 127), False, False),
    ],
)
def test_the_weights_decide(linked, weights, dot, outliers):
    a = np.full((3, 64), 255, np.uint8)
    check(lambda a: integers(a) @ integers(weights.astype(np.int8)), a, isa="avx2")
    found = format_of(linked)
    assert (found.dot is SATURATING_DOT, getattr(found, "outliers", None) is not None) == (
        dot,
        outliers,
    )


@pytest.mark.parametrize("moving", [False, True])
def test_weights_that_are_cut_at_run_time(moving):
    def product(a, ruler):
        (size,) = ruler.shape
        starts, shape = ((0, size), (16, 40)) if moving else ((0, 0), (16, size))
        cut = ops.Slice(starts=starts, shape=shape, steps=(1, 1))
        return integers(a) @ integers(cut(trained(16, 300, outliers=0.02)))

    arrays = bright(np.uint8, 3, 16), np.zeros(200, np.float32)
    check(product, *arrays, shapes=[(3, 16), ("n",)], isa="avx2")
