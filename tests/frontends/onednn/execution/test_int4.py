"""4-bit tensors in buffers of `nbytes`, two values to a byte."""

import numpy as np
import pytest

from opweld import Graph, Layout, OpweldError, Reorder, onednn
from opweld.frontends.onednn.execution.int4 import Int4Converter
from opweld.onednn import LogicalTensor
from tests.helpers import assert_close, fenced, normal

SCALE = LogicalTensor(1, "f32", (1,))
ONE = np.ones(1, np.float32)
LAYOUTS = [
    ((3, 5), {}),
    ((70, 37), {"strides": (1, 70)}),
    ((3, 5), {"strides": (7, 1)}),
    ((3, 5), {"layout": "ba"}),
    ((5, 11), {"layout": "aB8b"}),
    ((7,), {}),
    ((1,), {}),
    ((7,), {"strides": (2,)}),
]


def described(id, dtype, shape, options):
    if tag := options.get("layout"):
        options = {"layout": Layout(shape, dtype, tag)}
    return LogicalTensor(id, dtype, shape, **options)


def codes(shape, dtype):
    low = -8 if dtype == "s4" else 0
    return np.random.default_rng(0).integers(low, low + 16, shape).astype(np.float32)


def packed(values, tensor, fill=0):
    """By NumPy alone. Gaps and padding hold `fill`."""
    nibbles = np.full(2 * tensor.nbytes, fill, np.uint8)
    for at in np.ndindex(values.shape):
        nibbles[tensor.layout.locate(at)] = int(values[at]) & 15
    return nibbles[::2] | nibbles[1::2] << 4


def single(kind, src, dst):
    graph = Graph()
    graph.add_op(kind, [src, SCALE], [dst])
    return graph.partitions()[0].compile()


@pytest.mark.parametrize("dtype", ["s4", "u4"])
@pytest.mark.parametrize(("shape", "options"), LAYOUTS)
def test_inputs(dtype, shape, options):
    src, values = described(0, dtype, shape, options), codes(shape, dtype)
    compiled = single("DynamicDequantize", src, LogicalTensor(2, "f32"))
    assert_close(compiled.execute([fenced(packed(values, src, fill=9)), ONE])[2], values, 0)


@pytest.mark.parametrize("dtype", ["s4", "u4"])
@pytest.mark.parametrize(("shape", "options"), LAYOUTS)
def test_outputs(dtype, shape, options):
    dst, values = described(2, dtype, shape, options), codes(shape, dtype)
    compiled = single("DynamicQuantize", LogicalTensor(0, "f32", shape), dst)
    out = fenced(np.full(dst.nbytes, 0x99, np.uint8))
    assert compiled.execute([values, ONE], [out])[2] is out
    is_padded = options.get("layout") == "aB8b"
    assert out.tolist() == packed(values, dst, fill=0 if is_padded else 9).tolist()
    allocated = compiled.execute([values, ONE])[2]
    assert allocated.tolist() == (out if is_padded else values).tolist()


def test_what_is_taken_for_packed():
    src, values = LogicalTensor(0, "u4", (4, 6)), codes((4, 6), "u4")
    compiled = single("DynamicDequantize", src, LogicalTensor(2, "f32"))
    buffer = Reorder(Layout((4, 6), "f32"), src.layout)(values)
    for given in (buffer, buffer.reshape(4, 3), values.astype(np.uint8), values.tolist()):
        assert_close(compiled.execute([given, ONE])[2], values, 0)
    for bad in (buffer[:-1], buffer.repeat(2), buffer.view(np.int8), buffer.repeat(2)[::2]):
        with pytest.raises(OpweldError, match=r"12 contiguous bytes of uint8.*shape \[4, 6\]"):
            compiled.execute([bad, ONE])
    compiled = single("DynamicQuantize", LogicalTensor(0, "f32", (4, 6)), src.replace(id=2))
    with pytest.raises(OpweldError, match=r"is uint8\[4, 6\]; it must be a writable uint4"):
        compiled.execute([values, ONE], [np.empty((4, 6), np.uint8)])


def test_bytes_that_can_be_read_in_two_ways_are_refused():
    src, values = LogicalTensor(0, "u4", (2,), strides=(3,)), np.array([1, 2], np.float32)
    compiled, buffer = (
        single("DynamicDequantize", src, LogicalTensor(2, "f32")),
        packed(values, src),
    )
    with pytest.raises(OpweldError, match=r"could be packed or not.*\[1, 2\]"):
        compiled.execute([buffer, ONE])
    for given in (buffer[None], values):
        assert_close(compiled.execute([given, ONE])[2], values, 0)


def test_values_may_be_tensors_that_numpy_cannot_share():
    torch, values = pytest.importorskip("torch"), codes((4, 6), "s4")
    compiled = single("DynamicDequantize", LogicalTensor(0, "s4", (4, 6)), LogicalTensor(2, "f32"))
    for given in (torch.tensor(values).bfloat16(), torch.tensor(values, requires_grad=True)):
        assert_close(compiled.execute([given, ONE])[2], values, 0)


def test_constant_weights_are_unpacked_once(monkeypatch, request):
    request.addfinalizer(onednn.constant_cache.clear)
    calls, real = [], Int4Converter.unpacked
    monkeypatch.setattr(Int4Converter, "unpacked", lambda *given: calls.append(1) or real(*given))
    weights, wide = LogicalTensor(0, "s4", (64, 48), property="constant"), LogicalTensor(2, "f32")
    graph, x, values = Graph(), normal(3, 64), codes((64, 48), "s4")
    graph.add_op("DynamicDequantize", [weights, SCALE.replace(property="constant")], [wide])
    graph.add_op("MatMul", [LogicalTensor(3, "f32", x.shape), wide], [LogicalTensor(4, "f32")])
    (partition,) = graph.partitions()
    compiled, buffers = partition.compile(), [packed(v, weights) for v in (values, -1 - values)]
    for _ in range(3):
        assert_close(compiled.execute({0: buffers[0], 1: ONE, 3: x})[4], x @ values)
        assert_close(compiled.execute({0: buffers[1], 1: ONE, 3: x})[4], x @ (-1 - values))
    assert len(calls) == 2
