"""The thread count never changes an answer, and the CPU changes only the last bits of floats."""

import numpy as np
import pytest

from opweld import ops
from opweld.compiler.pipeline import compile_graph
from opweld.jit.target import host
from tests.helpers import assert_close, build, compile_for, normal
from tests.kernels.gemm.test_formats import ALL, codes
from tests.kernels.gemm.test_int8_saturating import trained

WINDOW = {"strides": (1, 1), "dilations": (1, 1), "pads_begin": (1, 1), "pads_end": (1, 1)}


def network(x):
    """Winograd, depthwise, a norm, a product and attention, each of several tasks."""
    x = ops.ReLU()(ops.Convolution(**WINDOW)(x, normal(3, 3, 32, 64) / 16))
    x = ops.Convolution(**WINDOW, groups=64)(x, normal(3, 3, 1, 64) / 3).reshape(-1, 64)
    x = ops.LayerNorm(use_affine=False)(x) @ (normal(64, 40) / 16)
    return ops.SoftMax(axis=-1)(ops.MatMul(transpose_b=True)(x, x)) @ x


@pytest.fixture(scope="module")
def floats():
    graph, feed = build(network, normal(1, 20, 21, 32))
    return graph, feed, compile_for(graph, threads=1).run(feed)["y0"]


@pytest.mark.parametrize("threads", [2, 7])
def test_a_network_has_the_same_bits_on_any_number_of_threads(floats, threads):
    graph, feed, expected = floats
    assert compile_for(graph, threads=threads).run(feed)["y0"].tobytes() == expected.tobytes()


def test_without_wide_vectors_or_fma_floats_differ_only_by_rounding(floats, monkeypatch):
    graph, feed, expected = floats
    monkeypatch.setenv("OPWELD_MAX_ISA", "baseline")
    assert_close(compile_for(graph).run(feed)["y0"], expected)


def test_a_quantised_layer_has_the_same_codes_on_every_cpu(monkeypatch):
    def layer(x):
        weights = ops.Dequantize(scales=[0.003])(trained(70, 19, outliers=0.02))
        y = ops.Dequantize(scales=[0.02], zps=[120])(x) @ weights + normal(19)
        return ops.Quantize(scales=[0.05], zps=[128])(y, dtype="u8")

    graph, feed = build(layer, codes(np.uint8, 3, 70))
    targets = [target.hosted() for target in ALL.values()]
    monkeypatch.setenv("OPWELD_MAX_ISA", "baseline")
    programs = [compile_graph(graph.to_ir(), target=target) for target in (*targets, host())]
    first, *others = (program.run(feed)["y0"].tolist() for program in programs)
    assert others == [first] * len(others)
