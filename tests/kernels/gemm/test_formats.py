import re

import ml_dtypes
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from opweld import ops
from opweld.compiler.pipeline import compile_graph
from opweld.jit.target import TARGETS
from opweld.kernels.gemm.kernel import Gemm
from opweld.lowering.lower import lower
from tests.helpers import assert_close, build, check, fenced, normal, run

EXTENDED = {
    "avxvnni": TARGETS["avx2"].extended("avxvnni"),
    "avx512vnni": TARGETS["avx512"].extended("avx512vnni", "avx512bf16"),
    "dotprod": TARGETS["neon"].extended("dotprod", "bf16"),
    "i8mm": TARGETS["neon"].extended("dotprod", "i8mm"),
}
ALL = TARGETS | EXTENDED
ONE = np.ones(1, np.float32)
signs = st.sampled_from([np.int8, np.uint8])
targets = st.sampled_from(sorted(ALL))


def codes(dtype, *shape, seed=0):
    """Over the whole range, with many at its ends."""
    info = ml_dtypes.iinfo(dtype)
    drawn = np.random.default_rng([seed, *shape]).integers(info.min * 2 - 9, info.max * 2, shape)
    return np.asarray(np.clip(drawn, info.min, info.max)).astype(dtype)


def integers(x, *zero, axis=None):
    kind = {"qtype": "per_tensor"} if axis is None else {"qtype": "per_channel", "axis": axis}
    scales = ONE if axis is None else ops.Expand(shape=zero[0].shape)(ONE)
    return ops.DynamicDequantize(**kind)(x, scales if axis is not None else ONE, *zero, dtype="s32")


def run_on(target, function, *arrays, shapes=None):
    """The program, its result and the reference's."""
    graph, feed = build(function, *arrays, shapes=shapes)
    program = compile_graph(graph.to_ir(), threads=2, target=ALL[target].hosted())
    got = program.run({key: fenced(array) for key, array in feed.items()})
    return program, got["y0"], graph.reference(feed)["y0"]


@pytest.mark.parametrize("a_type", [np.int8, np.uint8])
@pytest.mark.parametrize("b_type", [np.int8, np.uint8])
@pytest.mark.parametrize("target", ["baseline", "avx2", "avx512vnni", "dotprod", "i8mm"])
def test_integer_products_are_exact_for_every_sign(a_type, b_type, target):
    a, b = codes(a_type, 7, 2101), codes(b_type, 2101, 19, seed=1)
    program, got, _ = run_on(target, lambda a, b: integers(a) @ integers(b), a, b)
    np.testing.assert_array_equal(got, a.astype(np.int64) @ b.astype(np.int64))
    assert re.search(r"contraction .* (s16|u8|s8) x (s8|u8)", program.explain())


@given(signs, signs, targets, st.sampled_from([1, 2, 3, 5, 64]), st.booleans())
def test_zero_points_by_row_and_by_column(a_type, b_type, target, depth, symbolic):
    a, b = codes(a_type, 2, 9, depth), codes(b_type, depth, 21, seed=1)
    za, zb = codes(a_type, 9, seed=2), codes(b_type, 21, seed=3)
    shapes = [("b", 9, "k"), ("k", 21)] if symbolic else None
    program, got, _ = run_on(
        target, lambda a, b: integers(a, za, axis=1) @ integers(b, zb, axis=1), a, b, shapes=shapes
    )
    assert "contraction" in program.explain()
    expected = (a.astype(int) - za[:, None]) @ (b.astype(int) - zb)
    np.testing.assert_array_equal(got, expected)


def test_sixteen_bits_never_saturate():
    def product(a, b):
        return run(lambda a, b: integers(a) @ integers(b), a, b).item()

    assert product(np.full((1, 70), 255, np.uint8), np.full((70, 1), -128, np.int8)) == -2284800


WINDOW = {"pads_begin": (1, 2), "pads_end": (2, 0), "dilations": (1, 1), "data_format": "NCX"}


@given(
    signs, signs, targets, st.sampled_from([(1, 3, 20), (2, 5, 4), (12, 1, 1)]), st.integers(1, 2)
)
def test_integer_convolution_pads_with_the_zero_point(a_type, b_type, target, channels, stride):
    groups, inputs, outputs = channels
    src, weights = (
        codes(a_type, 2, groups * inputs, 6, 7),
        codes(b_type, groups * outputs, inputs, 3, 2),
    )
    za, zb = codes(a_type, 1, seed=2), codes(b_type, groups * outputs, seed=3)
    op = ops.Convolution(**WINDOW, strides=(stride, 1), groups=groups, weights_format="OIX")
    program, got, expected = run_on(
        target, lambda x: op(integers(x, za), integers(weights, zb, axis=0)), src
    )
    np.testing.assert_array_equal(got, expected)
    assert ("contraction" in program.explain()) == (inputs > 1)


@pytest.mark.parametrize("target", ["avx2", "dotprod"])
@pytest.mark.parametrize(
    ("kind", "weights_format"), [("Convolution", "OIX"), ("ConvTranspose", "IOX")]
)
@pytest.mark.parametrize(
    ("channels", "stride", "dilation"), [(1, 1, 1), (3, 1, 1), (3, 2, 1), (3, 1, 2), (17, 1, 1)]
)
def test_channels_that_do_not_fill_a_dot(target, kind, weights_format, channels, stride, dilation):
    moves = {"strides": (1, stride), "dilations": (1, dilation), "weights_format": weights_format}
    op = getattr(ops, kind)(**WINDOW | moves)
    src, weights = codes(np.uint8, 1, channels, 5, 7), codes(np.int8, channels, channels, 2, 3)
    pixels, filters = ops.Dequantize(scales=[1], zps=[9]), ops.Dequantize(scales=[1])
    program, got, expected = run_on(target, lambda x: op(pixels(x), filters(weights)), src)
    assert "f32 x" not in program.explain()
    np.testing.assert_array_equal(got, expected)


@pytest.mark.parametrize("groups", [1, 2, 6])
def test_transposed_convolution_takes_integers_too(groups):
    src, weights = codes(np.uint8, 1, 6, 4, 5), codes(np.int8, 6, 6 // groups, 3, 3)
    op = ops.ConvTranspose(**WINDOW, strides=(2, 2), groups=groups, weights_format="IOX")
    scales = np.linspace(0.01, 0.02, 6)  # one for each output channel of every group

    def network(x):
        filters = ops.Dequantize(scales=scales, qtype="per_channel")(weights)
        return op(ops.Dequantize(scales=[0.1], zps=[100])(x), filters)

    assert "f32 x" not in check(network, src).explain()


def test_quantised_attention_multiplies_integers():
    def attention(*operands):
        q, k, v = (ops.Dequantize(scales=[0.01], zps=[3])(x) for x in operands)
        weights = ops.SoftMax(axis=-1)(ops.MatMul(transpose_b=True)(q, k) * 0.25)
        coding = {"scales": [1 / 255]}
        return ops.Dequantize(**coding)(ops.Quantize(**coding)(weights, dtype="u8")) @ v

    program, got, expected = run_on(
        "avx2", attention, *(codes(np.int8, 2, 9, 16, seed=n) for n in range(3))
    )
    assert_close(got, expected)
    assert program.explain().count("s16 x s8") == 2


def test_a_quantised_layer_is_one_integer_kernel():
    weights, bias, scales = codes(np.int8, 40, 24), normal(24), np.linspace(1e-3, 2e-3, 24)

    def layer(x, residual):
        y = ops.Dequantize(scales=[0.05], zps=[120])(x) @ ops.Dequantize(
            scales=scales, qtype="per_channel"
        )(weights)
        y = ops.ReLU()(y + bias + ops.Dequantize(scales=[0.02])(residual))
        return ops.Quantize(scales=[0.04], zps=[3])(y, dtype="u8")

    program, got, expected = run_on(
        "avxvnni", layer, codes(np.uint8, 11, 40), codes(np.int8, 11, 24)
    )
    assert np.abs(got.astype(int) - expected).max() <= 1 and (got != expected).mean() < 0.01
    assert sum(len(entry.kernels) for entry in program.explanation.entries) == 1


@given(
    st.sampled_from([np.int8, np.uint8, ml_dtypes.int4, ml_dtypes.uint4]),
    st.sampled_from([(96, 1), (32, 1), (8, 1), (3, 1), (1, 16), (16, 8)]),
    st.sampled_from([1, 7, 29]),
    st.booleans(),
    st.booleans(),
    st.sampled_from(sorted(TARGETS)),
)
def test_compressed_weights(dtype, group, rows, zero_points, flipped, isa):
    counts, flip = (
        (96 // group[0], 48 // group[1]),
        (lambda x: x.T.copy()) if flipped else (lambda x: x),
    )
    tensors = [
        codes(dtype, 96, 48),
        np.abs(normal(*counts)) + 0.1,
        *[codes(dtype, *counts, seed=1)] * zero_points,
    ]

    def product(x):
        weights = ops.DynamicDequantize(qtype="per_group")(*map(flip, tensors))
        return ops.MatMul(transpose_b=flipped)(x, weights)

    program = check(product, normal(rows, 96), isa=isa)
    packed = ml_dtypes.iinfo(dtype).bits == 8 or group[0] != 3
    assert ("f32 x f32" not in program.explain()) == packed


@pytest.mark.parametrize("dtype", [np.int8, np.uint8, ml_dtypes.int4, ml_dtypes.uint4])
@pytest.mark.parametrize("zero_points", [False, True])
def test_a_lone_row_of_any_stride_multiplies_the_codes(dtype, zero_points):
    parts = [codes(dtype, 64, 21), np.abs(normal(2, 21)) + 0.1, codes(dtype, 2, 21, seed=1)]

    def products(x):
        weights = ops.DynamicDequantize(qtype="per_group")(*parts[: 2 + zero_points])
        rows = (ops.Slice(starts=(0, 1), shape=(1, 64), steps=(1, step))(x) for step in (1, 3))
        return [row @ weights for row in rows]

    check(products, normal(1, 200))


@pytest.mark.parametrize("dtype", [np.int8, np.uint8, ml_dtypes.int4, ml_dtypes.uint4])
@pytest.mark.parametrize("zero", [0, 7])
def test_a_huge_input_on_weights_of_zero_costs_a_lone_row_no_digits(dtype, zero):
    x, weights = normal(1, 256), codes(dtype, 256, 21)
    x[0, 5], weights[5] = 1e7, zero
    parts = [weights, np.abs(normal(2, 21)) + 0.1, *[np.full((2, 21), zero, dtype)] * bool(zero)]
    check(lambda x: x @ ops.DynamicDequantize(qtype="per_group")(*parts), x)


@pytest.mark.parametrize("rows", [1, 9, 17])
@pytest.mark.parametrize("depth", [5, 21, 2500])
def test_four_bit_weights_of_any_depth(depth, rows):
    scales, weights = np.abs(normal(2, 1, 19)) + 0.1, codes(ml_dtypes.int4, 2, depth, 19)
    check(
        lambda x: x @ ops.DynamicDequantize(qtype="per_group")(weights, scales),
        normal(2, rows, depth),
    )


@pytest.mark.parametrize("size", [3, 9])
def test_a_convolution_of_floats_by_codes(size):
    weights, scales = codes(np.int8, 3, 3, 130, 19), np.linspace(0.01, 0.02, 19)
    op = ops.Convolution(strides=(1, 1), dilations=(1, 1), pads_begin=(0, 0), pads_end=(0, 0))
    decode = ops.Dequantize(scales=scales, zps=range(19), qtype="per_channel", axis=3)
    assert (
        "f32 x s8" in check(lambda x: op(x, decode(weights)), normal(1, size, size, 130)).explain()
    )


@pytest.mark.parametrize("dtype", [ml_dtypes.bfloat16, np.float16])
@pytest.mark.parametrize("target", ["baseline", "avx2", "avx512vnni", "dotprod", "i8mm"])
@pytest.mark.parametrize("depth", [33, 64])
def test_half_floats_sum_in_f32(dtype, target, depth):
    a, b = normal(9, depth).astype(dtype), normal(depth, 21, seed=1).astype(dtype)
    _, got, expected = run_on(target, lambda a, b: ops.MatMul()(a, b, dtype="f32"), a, b)
    assert_close(got, expected)


@pytest.mark.parametrize(
    ("target", "dtype", "instruction"),
    [
        ("baseline", np.int8, "pmaddwd"),
        ("avx2", np.int8, "vpmaddwd"),
        ("avx512", np.int8, "vpmaddwd.*zmm"),
        ("avxvnni", np.int8, "vpdpbusd.*ymm"),
        ("avx512vnni", np.int8, "vpdpbusd.*zmm"),
        ("neon", np.int8, "smull"),
        ("dotprod", np.int8, "sdot"),
        ("avx512vnni", ml_dtypes.bfloat16, "vdpbf16ps"),
        ("dotprod", ml_dtypes.bfloat16, "bfdot"),
    ],
)
def test_each_instruction_compiles_for_its_own_cpu(target, dtype, instruction):
    operand = integers if dtype is np.int8 else (lambda x: x)
    graph, _ = build(lambda a, b: operand(a) @ operand(b), *[np.ones((48, 48), dtype)] * 2)
    (kernel,) = (k for k in lower(graph.to_ir(), ALL[target], 1).kernels if isinstance(k, Gemm))
    assert re.search(instruction, kernel.source(ALL[target]).assembly())


def test_sums_of_16_bit_pairs_stay_in_registers():
    weights = np.full((256, 64), 127, np.int8)
    graph, _ = build(lambda x: integers(x) @ integers(weights), codes(np.uint8, 60, 256))
    kernel = lower(graph.to_ir(), TARGETS["avx2"], 1).kernels[-1]
    blocks = re.split(r"\n\.LBB|\tj", kernel.source(TARGETS["avx2"]).assembly())
    inner = max(blocks, key=lambda block: block.count("vpmaddwd"))
    assert inner.count("vpmaddwd") == 40 and not re.search(r"ymm\d+, \S*\(%rsp", inner)
