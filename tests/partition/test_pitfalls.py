"""Ways in which fusion has changed the answer in other engines, each with the right value."""

import numpy as np
import pytest

import opweld
from opweld import ops
from tests.helpers import build

INF, NAN = np.inf, np.nan
POOL = {"kernel": (2, 2), "strides": (2, 2), "pads_begin": (0, 0), "pads_end": (0, 0)}
max_pool = ops.MaxPool(**POOL, data_format="NCX")


def expect(wanted, function, *arrays, tolerance=1e-6):
    """Fused, unfused and by the reference; twice each, and with the inputs left as they were."""
    arrays = [a if isinstance(a, np.ndarray) else np.float32(a) for a in arrays]
    graph, feed = build(function, *(array.copy() for array in arrays))
    for run in (opweld.compile(graph).run, opweld.compile(graph, fusions=[]).run, graph.reference):
        for _ in range(2):
            got = run(feed)["y0"]
            assert got.shape == np.shape(wanted)
            np.testing.assert_allclose(got, wanted, rtol=tolerance)
    for array, original in zip(feed.values(), arrays, strict=True):
        np.testing.assert_array_equal(array, original)


def attention(q, k, v, mask=0.0, **softmax):
    return ops.SoftMax(**softmax)(ops.MatMul(transpose_b=True)(q, k) + mask) @ v


def test_attention_does_not_ignore_the_axis_of_its_softmax():
    q, k = np.zeros((4, 4, 2, 8), "f4"), np.zeros((4, 4, 3, 8), "f4")
    expect(np.full(q.shape, 0.75), lambda *x: attention(*x, axis=0), q, k, k + 1)


def test_a_transpose_before_a_product_may_be_the_identity():
    matrix = [[1, 2], [3, 4]]
    expect(matrix, lambda x: x.transpose(0, 1) @ np.eye(2, dtype="f4"), matrix)


def test_zero_padding_is_not_the_padding_of_a_maximum():
    pad = ops.Pad(before=(0, 0, 1, 1), after=(0, 0, 1, 1))
    expect(np.zeros((1, 1, 2, 2)), lambda x: max_pool(pad(x)), -np.ones((1, 1, 2, 2), "f4"))


def layer_norm_by_hand(x):
    mean = ops.ReduceMean(axes=[-1], keep_dims=True)
    centred = x - mean(x)
    return centred / ops.Sqrt()(mean(centred * centred) + 1e-5)


def test_a_broadcast_that_enlarges_the_output_is_kept():
    scale, shift = np.float32([2, 3]), np.float32([5, 7])
    expect([[5, 7]], lambda x: layer_norm_by_hand(x) * scale + shift, [[4]])


def test_a_sum_does_not_overwrite_the_input_that_the_convolution_reads():
    ones = (1, 1)
    window = {"strides": ones, "pads_begin": ones, "pads_end": ones, "dilations": ones}
    conv = ops.Convolution(**window, data_format="NCX", weights_format="OIX")
    taps = np.array([2, 3, 3, 3, 3, 3, 3, 2])
    wanted = np.broadcast_to(16 * np.outer(taps, taps) + 1, (1, 16, 8, 8))
    assert (wanted[0, 0, 3, 3], wanted[0, 0, 0, 3], wanted[0, 0, 0, 0]) == (145, 97, 65)
    weights, image = np.ones((16, 16, 3, 3), "f4"), np.ones((1, 16, 8, 8), "f4")
    expect(wanted, lambda x: conv(x, weights) + x, image)
    expect(wanted, lambda x: conv(y := ops.ReLU()(x), weights) + y, image)


def test_a_quantisation_pair_with_a_negative_scale_is_not_dropped():
    def pooled(x):
        return ops.Quantize(scales=[-1])(max_pool(ops.Dequantize(scales=[-1])(x)), dtype="s8")

    expect([[[[1]]]], pooled, np.int8([[[[1, 2], [3, 4]]]]))


@pytest.mark.parametrize(("mode", "hidden"), [("none", NAN), ("inf_as_zero", 0)])
def test_masked_rows(mode, hidden):
    mask = np.full((2, 700), -INF, "f4")
    mask[1, -2:] = 0
    q, k, v = np.zeros((2, 8), "f4"), np.ones((700, 8), "f4"), np.arange(700, dtype="f4")[:, None]
    expect([[hidden], [698.5]], lambda *x: attention(*x, axis=-1, mode=mode), q, k, v, mask)


@pytest.mark.parametrize(
    "norm", [layer_norm_by_hand, ops.LayerNorm(use_affine=False, keep_stats=False)]
)
def test_variance_does_not_cancel(norm):
    wanted = [[-1.3416, -0.4472, 0.4472, 1.3416]]
    expect(wanted, lambda x: norm(x + 40000), [[0, 1, 2, 3]], tolerance=1e-4)


@pytest.mark.parametrize("mode", ["gelu_erf", "gelu_tanh"])
def test_an_activation_at_extremes_as_a_post_op(mode):
    column = [[INF], [5e30], [75]]
    expect(column, lambda x: ops.GELU(mode=mode)(x @ np.ones((1, 1), "f4")), column)


@pytest.mark.parametrize("fill", [NAN, -INF])
def test_a_fused_maximum_is_not_seeded_with_a_finite_value(fill):
    expect([[[[fill]]]], lambda x: max_pool(x) + 1, np.full((1, 1, 2, 2), fill, "f4"))


def test_a_zero_factor_is_not_dropped_from_a_post_op():
    expect([[NAN]], lambda x, bias: x @ x + bias * 0, [[1]], [NAN])


def test_an_empty_sum_still_gets_its_post_ops():
    x, weights = np.zeros((2, 0), "f4"), np.zeros((0, 3), "f4")
    expect([[1, 2, 3]] * 2, lambda x: x @ weights + np.float32([1, 2, 3]), x)


def test_fusion_keeps_the_rounding_between_ops():
    def narrowed(x):
        return ops.TypeCast()(ops.TypeCast()(x @ x, dtype="bf16"), dtype="f32") - 288

    expect([[0]], narrowed, [[17]])
