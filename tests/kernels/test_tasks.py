"""The cut into tasks follows the real sizes, whatever was guessed for them."""

import ml_dtypes
import numpy as np
import pytest

import opweld
from opweld import ops
from opweld.compiler.constants import split_constant
from opweld.jit.target import TARGETS
from opweld.lowering.lower import lower
from opweld.tensor.evaluation import resolve
from tests.helpers import assert_close, compile_for, fenced, normal


def dense(k, n, dtype=None):
    if dtype is None:
        return lambda x: x @ normal(k, n)
    codes = np.random.default_rng(0).integers(-8, 8, (k, n)).astype(dtype)
    return lambda x: x @ ops.DynamicDequantize(qtype="per_channel", axis=1)(codes, normal(n))


def convolution(*weights, kind=ops.Convolution, stride=1, groups=1):
    """On images with channels last. `weights` is a shape."""
    ones = (1,) * (len(weights) - 2)
    window = {"pads_begin": ones, "pads_end": ones, "dilations": ones, "data_format": "NXC"}
    order = "OIX" if kind is ops.Convolution else "IOX"
    op = kind(**window, strides=(stride,) * len(ones), groups=groups, weights_format=order)
    return lambda x: op(x, normal(*weights))


def graph_of(function, shape):
    graph = opweld.Graph()
    graph.output("y", function(graph.input("x", shape)))
    return graph


def last_kernel(function, shape, threads):
    lowered = lower(graph_of(function, shape).to_ir(), TARGETS["avx2"], threads)
    return split_constant(lowered.kernels)[1][-1]


def filled(shape, b, n):
    return tuple({"b": b, "n": n}.get(size, size) for size in shape)


def at(dim, b, n):
    return resolve(dim, lambda symbol: {"b": b, "n": n}[symbol.name])


TOKENS = [(1, 1), (1, 7), (1, 128), (32, 512)]
SAMPLES = [(1, 50), (1, 100_000), (3000, 9)]
CASES = {
    "f32": (dense(768, 768), ("b", "n", 768), TOKENS),
    "long k": (dense(3072, 768), ("b", "n", 3072), TOKENS),
    "int8": (dense(768, 768, np.int8), ("b", "n", 768), TOKENS),
    "int4": (dense(768, 768, ml_dtypes.int4), ("b", "n", 768), TOKENS),
    "free k and n": (lambda x: x @ x.transpose(1, 0), ("b", "n"), [(40, 9), (900, 3000)]),
    "convolution": (convolution(32, 32, 7), ("b", "n", 32), SAMPLES),
    "transposed": (
        convolution(32, 32, 4, kind=ops.ConvTranspose, stride=2),
        ("b", "n", 32),
        SAMPLES,
    ),
    "loop nest": (
        lambda x: x - ops.ReduceMax(axes=[2], keep_dims=True)(x),
        ("b", "n", 32),
        SAMPLES,
    ),
    "padding": (
        ops.MaxPool(kernel=(3,), strides=(1,), pads_begin=(1,), pads_end=(1,), data_format="NXC"),
        ("b", "n", 32),
        SAMPLES,
    ),
    "reorder": (lambda x: x.transpose(0, 2, 1), ("b", "n", 768), [(1, 128), (1, 512)]),
}


@pytest.mark.parametrize("case", CASES)
def test_free_sizes_are_cut_nearly_as_fixed_ones(case):
    """They differ where the register tile does: that for one row is up to four times as wide."""
    function, shape, samples = CASES[case]
    free = last_kernel(function, shape, 16)
    for b, n in samples:
        fixed = last_kernel(function, filled(shape, b, n), 16)
        assert 1 / 2 <= at(free.tasks, b, n) / at(fixed.tasks, b, n) <= 4, (b, n)


@pytest.mark.parametrize("case", ["f32", "long k", "int4", "convolution"])
def test_with_the_same_tile_the_cut_and_the_scratch_are_the_same(case):
    function, shape, _ = CASES[case]
    free = last_kernel(function, shape, 8)
    for n in 124, 1204, 120_004:
        fixed = last_kernel(function, filled(shape, 840, n), 8)
        assert at(free.tasks, 840, n) == fixed.tasks
        assert at(free.scratch_bytes, 840, n) == fixed.scratch_bytes


@pytest.mark.parametrize(
    ("function", "channels"),
    [
        (dense(1101, 75), 1101),
        (dense(1104, 75, ml_dtypes.int4), 1104),
        (convolution(21, 19, 3), 19),
        (convolution(19, 1, 3, groups=19), 19),
        (lambda x: ops.Tanh()(x.transpose(0, 2, 1) * normal(19, 1)), 19),
        (lambda x: x.transpose(0, 2, 1), 70),
    ],
    ids=["f32", "int4", "convolution", "depthwise", "loop nest", "reorder"],
)
def test_no_cut_changes_a_bit(function, channels):
    graph = graph_of(function, ("b", "n", channels))
    alone, shared = (compile_for(graph, threads=threads) for threads in (1, 3))
    for b, n in (0, 5), (1, 1), (1, 13), (67, 3), (2, 300_001 // channels):
        feed = {"x": fenced(normal(b, n, channels))}
        got = shared.run(feed)["y"]
        assert_close(got, graph.reference(feed)["y"])
        np.testing.assert_array_equal(got, alone.run(feed)["y"])


def test_a_deep_sum_down_rows_of_unknown_length_is_split():
    graph = graph_of(ops.ReduceSum(axes=[0]), (300, "n"))
    assert len(split_constant(lower(graph.to_ir(), TARGETS["avx2"], 1).kernels)[1]) == 2
    program = compile_for(graph)
    for n in 0, 1, 37, 1100:
        feed = {"x": fenced(normal(300, n))}
        assert_close(program.run(feed)["y"], graph.reference(feed)["y"])
