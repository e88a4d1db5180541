"""Faults that users have met in other engines: one test for each kind, with the right value."""

import gc
import mmap
import weakref

import numpy as np
import pytest
import torch

import opweld
from opweld import Layout, OpweldError, Reorder, ops
from opweld.compiler.pipeline import compile_graph
from opweld.onednn import LogicalTensor, constant_cache
from tests.frontends.onnx.writing import one_node
from tests.frontends.torch.common import check as check_torch
from tests.helpers import build, fenced
from tests.kernels.gemm.test_formats import ALL, integers

INF, NAN = np.inf, np.nan
POOL = {"kernel": (2, 2), "strides": (2, 2), "pads_begin": (0, 0), "pads_end": (0, 0)}
max_pool = ops.MaxPool(**POOL, data_format="NCX")


def expect(wanted, function, *arrays, tolerance=1e-6):
    """By the reference, and twice each fused and unfused: between unreadable pages, into a result
    full of NaN, and with the inputs left as they were."""
    arrays = [a if isinstance(a, np.ndarray) else np.float32(a) for a in arrays]
    graph, feed = build(function, *map(fenced, arrays))
    results = [graph.reference(feed)["y0"]]
    for program in [opweld.compile(graph), opweld.compile(graph, fusions=[])] * 2:
        out = fenced(np.empty_like(results[0]))
        out.reshape(-1).view(np.uint8).fill(0xFF)
        results.append(program.run(feed, out={"y0": out})["y0"])
    for got in results:
        assert got.shape == np.shape(wanted)
        np.testing.assert_allclose(got, wanted, rtol=tolerance)
    for array, original in zip(feed.values(), arrays, strict=True):
        np.testing.assert_array_equal(array, original)


def compiled(kind, inputs, output, **attributes):
    """One op of oneDNN Graph, whose tensors may state their layouts."""
    graph = opweld.Graph()
    graph.add_op(kind, inputs, [output], attributes)
    return graph.partitions()[0].compile()


def tensor(id, dtype, shape, tag=None, strides=None, **options):
    return LogicalTensor(id, dtype, shape, Layout(shape, dtype, tag, strides=strides), **options)


def attention(q, k, v, mask=0.0, after=lambda weights: weights, **softmax):
    return after(ops.SoftMax(**softmax)(ops.MatMul(transpose_b=True)(q, k) + mask)) @ v


def layer_norm_by_hand(x):
    mean = ops.ReduceMean(axes=[-1], keep_dims=True)
    centred = x - mean(x)
    return centred / ops.Sqrt()(mean(centred * centred) + 1e-5)


def test_a_pattern_does_not_ignore_an_attribute():
    q, k = np.zeros((4, 4, 2, 8), "f4"), np.zeros((4, 4, 3, 8), "f4")
    expect(np.full(q.shape, 0.75), lambda *x: attention(*x, axis=0), q, k, k + 1)


def test_a_pattern_does_not_ignore_a_permutation():
    matrix = [[1, 2], [3, 4]]
    expect(matrix, lambda x: x.transpose(0, 1) @ np.eye(2, dtype="f4"), matrix)


def test_folding_keeps_what_padding_means():
    pad = ops.Pad(before=(0, 0, 1, 1), after=(0, 0, 1, 1))
    expect(np.zeros((1, 1, 2, 2)), lambda x: max_pool(pad(x)), -np.ones((1, 1, 2, 2), "f4"))


def test_fusion_keeps_a_broadcast_that_enlarges_the_output():
    scale, shift = np.float32([2, 3]), np.float32([5, 7])
    expect([[0, 0]], lambda x: layer_norm_by_hand(x) * scale, [[4]])
    expect([[5, 7]], lambda x: layer_norm_by_hand(x) * scale + shift, [[4]])


def test_reuse_does_not_overwrite_a_live_value():
    ones = (1, 1)
    window = {"strides": ones, "pads_begin": ones, "pads_end": ones, "dilations": ones}
    conv = ops.Convolution(**window, data_format="NCX", weights_format="OIX")
    taps = np.array([2, 3, 3, 3, 3, 3, 3, 2])
    wanted = np.broadcast_to(16 * np.outer(taps, taps) + 1, (1, 16, 8, 8))
    assert (wanted[0, 0, 3, 3], wanted[0, 0, 0, 3], wanted[0, 0, 0, 0]) == (145, 97, 65)
    weights, image = np.ones((16, 16, 3, 3), "f4"), np.ones((1, 16, 8, 8), "f4")
    expect(wanted, lambda x: conv(x, weights) + x, image)
    expect(wanted, lambda x: conv(y := ops.ReLU()(x), weights) + y, image)


def test_a_quantise_pair_with_a_negative_scale_is_not_dropped():
    def pooled(x):
        return ops.Quantize(scales=[-1])(max_pool(ops.Dequantize(scales=[-1])(x)), dtype="s8")

    expect([[[[1]]]], pooled, np.int8([[[[1, 2], [3, 4]]]]))


@pytest.mark.parametrize(
    ("options", "hidden"),
    [
        ({}, NAN),
        ({"mode": "inf_as_zero"}, 0),
        ({"after": lambda weights: ops.Select()(ops.IsNaN()(weights), 0.0, weights)}, 0),
    ],
    ids=["plain", "inf_as_zero", "guard"],
)
def test_masked_attention_rows(options, hidden):
    mask = np.full((2, 700), -INF, "f4")
    mask[1, -2:] = 0
    q, k, v = np.zeros((2, 8), "f4"), np.ones((700, 8), "f4"), np.arange(700, dtype="f4")[:, None]
    expect([[hidden], [698.5]], lambda *x: attention(*x, axis=-1, **options), q, k, v, mask)


@pytest.mark.parametrize(
    "norm", [layer_norm_by_hand, ops.LayerNorm(use_affine=False, keep_stats=False)]
)
def test_variance_does_not_cancel(norm):
    wanted = [[-1.3416, -0.4472, 0.4472, 1.3416]]
    expect(wanted, norm, [[40000, 40001, 40002, 40003]], tolerance=1e-4)


@pytest.mark.parametrize("mode", ["gelu_erf", "gelu_tanh"])
def test_an_activation_at_extremes(mode):
    column, gelu = np.float32([[INF], [5e30], [75], [-75], [-5e30]]), ops.GELU(mode=mode)
    for function in (gelu, lambda x: gelu(x @ np.ones((1, 1), "f4"))):
        expect(np.maximum(column, 0), function, column, tolerance=0)


@pytest.mark.parametrize("fill", [NAN, -INF])
def test_a_maximum_is_not_seeded_with_a_finite_value(fill):
    for function in (max_pool, lambda x: max_pool(x) + 1):
        expect([[[[fill]]]], function, np.full((1, 1, 2, 2), fill, "f4"))


def test_a_zero_beta_ignores_nan_but_a_product_with_zero_does_not():
    torch.compiler.reset()  # so that only this graph is reported on
    a, bias = torch.ones(3, 3), torch.full((3,), NAN)
    assert (check_torch(lambda a, bias: torch.addmm(bias, a, a, beta=0), a, bias) == 3).all()
    expect([[NAN]], lambda x, bias: x @ x + bias * 0, [[1]], [NAN])


def test_any_stride_on_an_axis_of_length_one():
    graph = opweld.Graph()
    codes = tensor(0, "s8", (1, 512), strides=(0, 1)), tensor(1, "s8", (512, 512))
    floats = tensor(2, "f32", (1, 512), strides=(0, 1)), tensor(3, "f32", (512, 512))
    for src, dst in zip(codes, floats, strict=True):
        graph.add_op("Dequantize", [src], [dst], {"scales": [1.0]})
    graph.add_op("MatMul", floats, [tensor(4, "f32", (1, 512), strides=(0, 1))])
    row = np.lib.stride_tricks.as_strided(fenced(np.ones(512, "i1")), (1, 512), (0, 1))
    out = fenced(np.full((1, 512), NAN, "f4"))
    opweld.compile(graph).run({0: row, 1: np.ones((512, 512), "i1")}, out={4: out})
    assert (out == 512).all()


def test_rows_with_gaps():
    ports, arrays = [], []
    for id, (rows, columns, pitch) in enumerate([(20, 36, 64), (36, 108, 112)]):
        ports.append(tensor(id, "f16", (rows, columns), strides=(pitch, 1)))
        arrays.append(fenced(np.full((rows, pitch), NAN, "f2"))[:, :columns])
        arrays[-1][...] = 1
    result = compiled("MatMul", ports, tensor(2, "f16", (20, 108))).execute(arrays)[2]
    assert result.tolist() == [[36] * 108] * 20


@pytest.mark.parametrize("target", ALL)
def test_int8_does_not_saturate_in_16_bits(target):
    """Weights that are known get other instructions than those that are not."""
    a, b = np.uint8([[255, 255]]), np.int8([[127], [127]])
    graph, feed = build(lambda a, x: (integers(a) @ integers(x), integers(a) @ integers(b)), a, b)
    results = compile_graph(graph.to_ir(), target=ALL[target].hosted()).run(feed)
    assert [result.item() for result in results.values()] == [64770, 64770]


def test_a_zero_point_and_an_odd_tail():
    shape = (1, 32, 128, 33)
    codes = np.random.default_rng(0).integers(0, 256, shape, np.uint8)
    reorder = Reorder(Layout(shape, "u8", "adbc"), Layout(shape, "f32"), src_zero_point=1)
    result = reorder(fenced(codes.transpose(0, 3, 1, 2)), out=fenced(np.full(shape, NAN, "f4")))
    np.testing.assert_array_equal(result, codes - np.float32(1))


def test_padding_lanes_of_blocked_tensors_are_zero():
    first, second, joined = (tensor(i, "f32", (1, 1, i + 1, 1), "aBcd8b") for i in range(3))
    blocks = np.pad(np.float32([[1], [2], [3]]), ((0, 0), (0, 7))).ravel()
    concat = compiled("Concat", [first, second], joined, axis=2)
    out = fenced(np.full(24, NAN, "f4"))
    concat.execute([fenced(blocks[:8]), fenced(blocks[8:])], [out])
    np.testing.assert_array_equal(out, blocks)


def test_an_operand_is_not_read_past_its_end():
    a, b, columns = np.ones((2, 4), "f4"), np.ones((4, 17), "f4"), np.arange(17, dtype="f4")
    expect([4 * columns] * 2, lambda a, b, columns: a @ b * columns, a, b, columns)


def test_window_edges():
    def window(op, before, after, stride=2, **attributes):
        edges = {"pads_begin": [before], "pads_end": [after], "strides": [stride]}
        return op(**edges, data_format="NCX", **attributes)

    def summed(before, after, **attributes):
        op = window(ops.Convolution, before, after, dilations=[1], **attributes)
        return lambda x: op(x, np.ones((2, 1, 1), "f4"))

    x, codes = [[[1, 2, 3, 4, 5]]], np.uint8([[[11, 12, 13, 14, 15]]])
    expect([[[1, 2.5, 4.5]]], window(ops.AvgPool, 1, 0, kernel=[2], exclude_pad=True), x)
    expect([[[0.5, 2.5, 4.5]]], window(ops.AvgPool, 1, 0, kernel=[2], exclude_pad=False), x)
    expect([[[-INF, 2, 4]]], window(ops.MaxPool, 2, 0, kernel=[2]), x)
    expect([[[2, 4, 5]]], window(ops.MaxPool, 0, 0, kernel=[2], rounding_type="ceil"), x)
    expect([[[0, 1, 5, 9]]], summed(3, 0), x)
    expect([[[3, 7, 5]]], summed(0, 0, auto_pad="same_upper"), x)
    expect([[[1, 5, 9]]], summed(0, 0, auto_pad="same_lower"), x)
    conv, weights = window(ops.Convolution, 3, 2, dilations=[1]), np.ones((2, 1, 1), "i1")
    expect(
        [[[0, 1, 5, 9, 0]]], lambda x: conv(integers(x, np.uint8([10])), integers(weights)), codes
    )


def test_an_empty_reduction_leaves_the_bias():
    x, weights, bias = np.zeros((2, 0), "f4"), np.zeros((0, 3), "f4"), np.float32([1, 2, 3])
    expect([bias] * 2, lambda x: x @ weights + bias, x)
    expect([bias] * 2, ops.MatMul(), x, weights, bias)


def test_new_weights_are_used_even_if_an_allocator_reuses_addresses():
    ports = [tensor(0, "f32", (1, 32)), tensor(1, "f32", (32, 32), property="constant")]
    product, free = compiled("MatMul", ports, tensor(2, "f32", (1, 32))), []

    def allocated(value):
        """At the address of earlier weights, as soon as nothing refers to those."""
        block = free.pop() if free else bytearray(32 * 32 * 4)
        owner = np.frombuffer(block, "f4")
        weakref.finalize(owner, free.append, block)
        owner.fill(value)
        return owner.reshape(32, 32)

    for value in (1, 2, 3):
        result = product.execute([np.ones((1, 32), "f4"), allocated(value)])[2]
        assert (result == 32 * value).all()
        if value == 2:
            constant_cache.clear()
            gc.collect()
            assert free


def test_offsets_past_32_bits():
    stride = 2**31 + 64
    memory = np.frombuffer(mmap.mmap(-1, stride + 16), np.uint8)
    memory[:16], memory[stride:] = range(16), range(16, 32)
    reorder = Reorder(Layout((2, 16), "u8", strides=(stride, 1)), Layout((2, 16), "u8"))
    assert reorder(memory).tolist() == list(range(32))


def test_rounding_and_range():
    expect([1, 3, 3], ops.Quantize(scales=[1], zps=[1]), [0.5, 1.5, 2.5])
    expect([-128, 127], ops.Quantize(scales=[1]), [-129, INF])


def test_an_index_out_of_range_is_an_error_that_names_the_input():
    graph, table = opweld.Graph(), np.ones((10, 4), "f4")
    graph.output("embedded", ops.Gather()(table, graph.input("token_ids", ["n"], "s64")))
    with pytest.raises(OpweldError, match=r"input 'token_ids'.*out of range"):
        opweld.compile(graph).run({"token_ids": np.int64([3, 10])})


def test_the_models_own_opset_decides():
    def result(op, opset, *inputs, **attributes):
        named = {f"x{i}": array for i, array in enumerate(inputs)}
        model, feed = one_node(op, named, opset=opset, **attributes)
        return opweld.compile(model).run(feed)["y"].ravel().tolist()

    x = np.zeros((1, 2, 2), "f4")
    assert result("Softmax", 11, x) == [0.25] * 4  # over all axes from the second on
    assert result("Softmax", 13, x) == [0.5] * 4  # over the last
    assert result("Clip", 10, x, min=1.0) == result("Clip", 11, x, np.float32(1)) == [1] * 4


def test_fusion_keeps_the_rounding_between_ops():
    def narrowed(x):
        return ops.TypeCast()(ops.TypeCast()(x @ x, dtype="bf16"), dtype="f32") - 288

    expect([[0]], narrowed, [[17]])
