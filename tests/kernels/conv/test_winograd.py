import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from opweld import ops
from opweld.jit.target import TARGETS
from opweld.kernels.conv import winograd
from tests.helpers import build, check, compile_for, normal
from tests.kernels.gemm.test_formats import codes, integers, run_on
from tests.kernels.gemm.test_int8_saturating import trained


@pytest.mark.parametrize("m", winograd.POINTS)
def test_the_matrices_filter(m):
    to_input, to_filter, to_output = map(np.array, winograd.matrices(m))
    x, w = normal(m + 2).astype(float), normal(3).astype(float)
    np.testing.assert_allclose(
        to_output @ (to_filter @ w * (to_input @ x)), np.correlate(x, w), 1e-9
    )


def convolution(pads=(1, 1, 1, 1), data_format="NCX"):
    ones = {"strides": (1, 1), "dilations": (1, 1), "weights_format": "OIX"}
    return ops.Convolution(**ones, pads_begin=pads[:2], pads_end=pads[2:], data_format=data_format)


@given(st.data(), st.sampled_from([2, 4]), st.sampled_from(sorted(TARGETS)), st.booleans())
def test_any_size_and_padding(data, m, isa, symbolic):
    height, width = data.draw(st.integers(3, 11)), data.draw(st.integers(3, 11))
    op = convolution(data.draw(st.tuples(*[st.integers(0, 2)] * 4)), "NXC")
    weights, bias = normal(19, 13, 3, 3), normal(19)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(winograd, "tile_size", lambda *_: m)
        program = check(
            lambda x: ops.ReLU()(op(x, weights, bias)),
            normal(2, height, width, 13),
            shapes=[("n", "h", "w", 13)] if symbolic else None,
            isa=isa,
        )
    assert "winograd" in program.explain()


@pytest.mark.parametrize("a_type", [np.int8, np.uint8])
@pytest.mark.parametrize("b_type", [np.int8, np.uint8])
@pytest.mark.parametrize("channels", [64, 916])
def test_integers_stay_exact_at_the_ends_of_their_range(a_type, b_type, channels):
    src, weights = codes(a_type, 2, channels, 7, 10), codes(b_type, 70, channels, 3, 3, seed=1)
    src[0], weights[0] = np.iinfo(a_type).max, np.iinfo(b_type).min
    za, zb = a_type([np.iinfo(a_type).min]), b_type([np.iinfo(b_type).max])
    program = check(
        lambda x: convolution()(integers(x, za), integers(weights, zb)), src, isa="avx2"
    )
    assert "4x4 to 2x2" in program.explain()


@pytest.mark.parametrize(("target", "chosen"), [("avx2", True), ("avxvnni", False)])
def test_for_trained_integers_it_beats_every_dot_but_vnni(target, chosen):
    weights = trained(64 * 9, 64, outliers=0).T.reshape(64, 64, 3, 3)
    program, got, expected = run_on(
        target,
        lambda x: convolution()(integers(x), integers(weights)),
        codes(np.uint8, 1, 64, 14, 14),
    )
    np.testing.assert_array_equal(got, expected)
    assert ("winograd" in program.explain()) == chosen


def test_an_image_that_is_all_padding_is_not_read():
    op, weights = convolution((2, 2, 2, 2), "NXC"), normal(64, 64, 3, 3)
    program = check(lambda x: op(x, weights), normal(1, 0, 40, 64), shapes=[("n", "h", "w", 64)])
    assert "winograd" in program.explain()


def test_it_is_chosen_for_wide_layers_and_stays_accurate():
    weights = normal(128, 128, 3, 3)
    graph, feed = build(lambda x: convolution()(x, weights) + x, np.abs(normal(1, 128, 28, 28)))
    program, expected = compile_for(graph), graph.reference(feed)["y0"]
    assert "6x6 to 4x4" in program.explain()
    error = program.run(feed)["y0"] - expected
    assert np.linalg.norm(error) / np.linalg.norm(expected) < 2e-6
