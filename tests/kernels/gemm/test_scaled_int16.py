"""With `fpmath_mode`, products have an error like tf32's, whatever their operands' sizes."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import opweld
from opweld import OpweldError, ops
from opweld.compiler.options import Options
from opweld.compiler.pipeline import compile_graph
from opweld.jit.target import TARGETS, host
from opweld.onednn import LogicalTensor
from tests.helpers import assert_close, build, fenced, normal
from tests.kernels.gemm.test_formats import ALL

targets = st.sampled_from(["avx2", "avx512", "avxvnni", "avx512vnni"])


def relaxed(function, x, target="avx2", shape=None):
    graph, feed = build(function, x, shapes=[shape or x.shape])
    options, target = Options(fpmath_mode="tf32"), ALL[target].hosted()
    program = compile_graph(graph.to_ir(), threads=2, target=target, options=options)
    assert "s16 x s16" in program.explain()
    with np.errstate(invalid="ignore"):
        return program.run({"x0": fenced(x)})["y0"], graph.reference(feed)["y0"]


@given(targets, st.sampled_from([32, 77, 2101]), st.sampled_from([1, 13]), *[st.booleans()] * 2)
def test_matrices(target, depth, rows, is_flipped, is_free):
    weights = normal(depth, 131)
    op = ops.MatMul(transpose_a=is_flipped, transpose_b=is_flipped)
    x, shape = normal(2, rows, depth), (2, "m" if is_free else rows, depth)
    if is_flipped:
        weights, x, shape = weights.T.copy(), x.mT.copy(), (2, depth, shape[1])
    assert_close(*relaxed(lambda x: op(x, weights, normal(131)), x, target, shape), 1e-3)


@given(
    targets, st.sampled_from([(1, 1, 0), (1, 2, 0), (1, 1, 1), (3, 2, 1), (2, 1, 0)]), st.booleans()
)
def test_convolutions_keep_samples_apart(target, window, is_free):
    size, stride, pad = ([n] * 2 for n in window)
    op = ops.Convolution(strides=stride, pads_begin=pad, pads_end=pad, dilations=(1, 1))
    x, weights = normal(2, 7, 6, 33), normal(*size, 33, 130)
    x[0] *= 1e9
    shape = ("n", "h", "w", 33) if is_free else None
    for got, expected in zip(*relaxed(lambda x: op(x, weights), x, target, shape), strict=True):
        assert_close(got, expected, 1e-3)


def test_awkward_rows_columns_and_channels():
    x, weights = normal(7, 64), normal(64, 128)
    x[:, 3] *= 1e6
    weights[3] *= 1e-6
    weights[9], weights[:, 5], weights[:, 6] = 0, 0, 1e-12 * weights[:, 6]
    x[:2] *= np.float32([[1e25], [1e-25]])
    x[2], x[3, 9], x[4, 1] = 0, np.nan, np.inf
    got, expected = relaxed(lambda x: x @ weights, x)
    for row in (0, 1, 2, 5, 6):
        assert_close(got[row], expected[row], 1e-3)
    assert_close(got[5:, 5:7], expected[5:, 5:7], 1e-3)
    assert np.isnan(got[3]).all()
    np.testing.assert_array_equal(got[4], expected[4])  # infinities, and NaN for a weight of 0


def test_the_largest_numbers_do_not_wrap():
    x, weights = np.full((2, 256), 2e38, np.float32), np.full((256, 128), 1e-10, np.float32)
    assert_close(*relaxed(lambda x: x @ weights, x), 1e-3)


def test_a_pixel_spoils_only_the_windows_that_hold_it():
    op = ops.Convolution(strides=(2, 2), pads_begin=(1, 1), pads_end=(1, 1), dilations=(1, 1))
    x, weights = normal(1, 12, 12, 32), normal(3, 3, 32, 16)
    x[0, 0, 0, 0], x[0, 0, 4, 1], x[0, 0, 8] = np.nan, -np.inf, 1e20
    got, expected = relaxed(lambda x: op(x, weights), x)
    assert_close(got[:, 1:], expected[:, 1:], 1e-3)
    assert_close(got[:, :1], expected[:, :1], 1e-3)


def test_a_weight_that_is_not_finite_spoils_only_its_column():
    weights = normal(64, 128)
    weights[3, 0], weights[4, 1] = np.inf, np.nan
    got, expected = relaxed(lambda x: x @ weights, normal(7, 64))
    assert np.isnan(got[:, :2]).all()
    assert_close(got[:, 2:], expected[:, 2:], 1e-3)


def test_a_graph_has_a_mode_of_its_own():
    graph = opweld.Graph(fpmath_mode="tf32")
    graph.output("y", graph.input("x", (9, 64)) @ normal(64, 128))
    assert ("s16" in opweld.compile(graph).explain()) == (host().isa in ("avx2", "avx512"))
    assert "s16" not in opweld.compile(graph, fpmath_mode="strict").explain()


@pytest.mark.skipif(host().isa not in ("avx2", "avx512"), reason="others stay in f32")
@pytest.mark.parametrize("mode", ["strict", "tf32"])
def test_a_partition_follows_its_graph(mode):
    x, weights, graph = normal(9, 64), normal(64, 128), opweld.Graph(fpmath_mode=mode)
    operands = [
        LogicalTensor(0, "f32", x.shape),
        LogicalTensor(1, "f32", weights.shape, property="constant"),
    ]
    graph.add_op("MatMul", operands, [LogicalTensor(2, "f32", (9, 128))])
    (partition,) = graph.partitions()
    error = np.abs(partition.compile().execute([x, weights])[2] - x @ weights).max()
    assert (1e-4 < error < 2e-2) if mode == "tf32" else error < 1e-4


@pytest.mark.parametrize(("mode", "kind"), [("bf16", "bf16"), ("any", "bf16"), ("f16", "f32")])
def test_two_inputs_are_rounded_to_bf16_if_the_mode_permits(mode, kind):
    graph, feed = build(lambda a, b: a @ b, normal(9, 64), normal(64, 40))
    target, options = TARGETS["avx512"].extended("avx512bf16").hosted(), Options(fpmath_mode=mode)
    program = compile_graph(graph.to_ir(), target=target, options=options)
    assert f"{kind} x {kind}" in program.explain()
    assert_close(program.run(feed)["y0"], graph.reference(feed)["y0"], 1e-2)


@pytest.mark.parametrize("depth", [32, 8192])
def test_parallel_vectors_do_not_overflow(depth):
    x = np.ones((2, depth), np.float32)
    x[1, 1:] = 0
    assert_close(*relaxed(lambda x: x @ np.ones((depth, 128), np.float32), x), 2e-3)


def test_strict_is_the_default():
    graph, _ = build(lambda x: x @ normal(64, 128), normal(9, 64))
    assert "s16" not in opweld.compile(graph).explain()
    with pytest.raises(OpweldError, match=r"'fast'.*tf32"):
        opweld.compile(graph, fpmath_mode="fast")
