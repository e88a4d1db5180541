"""No kernel reads or writes outside its buffers, or lets what it has not written reach a result.

A stray access ends the test run with a segmentation fault, and pytest names the case.
"""

import faulthandler
import os
import signal
from collections.abc import Callable
from dataclasses import dataclass, field, replace

import ml_dtypes
import numpy as np
import pytest

from opweld import Layout, Reorder, ops
from opweld.compiler.options import Options
from opweld.compiler.pipeline import compile_graph
from opweld.jit.target import TARGETS, host
from opweld.kernels.attention.flash import AttentionMerge, FlashAttention
from opweld.kernels.chain import KernelChain
from opweld.kernels.conditional import Conditional
from opweld.kernels.conv import winograd
from opweld.kernels.conv.depthwise import Depthwise
from opweld.kernels.conv.winograd_transform import WinogradTransform
from opweld.kernels.fft.stockham import StockhamFFT
from opweld.kernels.gemm.formats.grouped_int8 import GroupedInt4Format, GroupedInt8Format
from opweld.kernels.gemm.formats.scaled_int16 import ScaledInt16Format, WindowedInt16Format
from opweld.kernels.gemm.formats.weight_only import WeightOnlyFormat
from opweld.kernels.gemm.kernel import Gemm
from opweld.kernels.gemm.quantize_a import QuantizeGroups
from opweld.kernels.loopnest.interleave import InterleavedNests
from opweld.kernels.loopnest.kernel import LoopNest
from opweld.kernels.microkernel.dots import BF16_DOT, SATURATING_DOT, Int8Dot, Int16Dot
from opweld.kernels.reorder.int4 import Int4Repack
from opweld.kernels.reorder.kernel import MoveBox, MoveBoxes
from opweld.kernels.reorder.plan import plan_reorder
from opweld.kernels.sequential.binary_search import BinarySearch
from opweld.kernels.sequential.cache import CacheWriter
from opweld.kernels.sequential.coupling import CoordinateDescent
from opweld.kernels.sequential.cumulative import RowScan
from opweld.kernels.sequential.determinant import GaussianElimination
from opweld.kernels.sequential.kernel import SequentialNest
from opweld.kernels.sequential.merge_sort import MergeSort
from opweld.kernels.sequential.nonzero import Compaction
from opweld.kernels.sequential.rnn import RecurrentLayer
from opweld.kernels.sequential.roi_align import BoxPooling
from opweld.kernels.sequential.suppression import GreedySuppression
from opweld.kernels.sequential.top_k import FilteredTopK
from opweld.kernels.sequential.trees import TreeWalk
from opweld.runtime.kernel import Kernel
from opweld.runtime.schedule import Schedule
from opweld.tensor.memory import TensorView
from tests.helpers import assert_close, build, normal, posix_only
from tests.kernels.attention.test_attention import attention, causal
from tests.kernels.gemm import test_grouped_int8 as grouped
from tests.kernels.gemm.test_formats import ALL, codes, integers
from tests.kernels.gemm.test_int8_saturating import bright, trained
from tests.kernels.guards import both_ends
from tests.kernels.reorder import model
from tests.ops.cases import coupled_pairs, random_forest
from tests.test_reorder import packed

BF16, S4, U4 = ml_dtypes.bfloat16, ml_dtypes.int4, ml_dtypes.uint4
EVERYWHERE = ("avx2", "avx512", "neon")
SMALL_CACHE = 4096  # an L2 of this size gives small tensors the plans of large ones


@dataclass
class Case:
    """One program. Some kernel of it must be a `kind` that `is_meant`, or the case is stale."""

    kind: type
    function: Callable
    shapes: list  # a name in them takes each of its `sizes` in turn
    is_meant: Callable = lambda kernel: True
    sizes: dict = field(default_factory=dict)
    draws: tuple = ()  # what makes each input from its shape. The rest are normal f32.
    on: tuple = ("avx2",)
    l2_bytes: int = TARGETS["avx2"].l2_bytes
    tolerance: float = 1e-5
    options: Options = field(default_factory=Options)

    def feeds(self):
        for sizes in zip(*self.sizes.values(), strict=True) if self.sizes else [()]:
            named = dict(zip(self.sizes, sizes, strict=True))
            shapes = [[named.get(size, size) for size in shape] for shape in self.shapes]
            yield {
                f"x{i}": self.draws[i](*shape) if i < len(self.draws) else normal(*shape, seed=i)
                for i, shape in enumerate(shapes)
            }


def check(case, isa):
    feeds, target = list(case.feeds()), replace(ALL[isa].hosted(), l2_bytes=case.l2_bytes)
    graph, _ = build(case.function, *feeds[0].values(), shapes=case.shapes)
    references, results = [graph.reference(feed) for feed in feeds], []
    for guards in both_ends():
        with guards.installed():
            program = compile_graph(graph.to_ir(), threads=3, target=target, options=case.options)
            results.append([])
            for feed, expected in zip(feeds, references, strict=True):
                out = {key: guards.blank(array) for key, array in expected.items()}
                program.run({key: guards.copy(array) for key, array in feed.items()}, out=out)
                for key, array in expected.items():
                    assert_close(out[key], array, case.tolerance)
                    results[-1].append(out[key].tobytes())
    assert results[0] == results[1], "the poison or the order of tasks has changed some bits"
    meant = [k for k in guards.kernels if case.kind in kinds_of(k) and case.is_meant(k)]
    assert meant, [kernel.describe() for kernel in guards.kernels]


def kinds_of(kernel):
    if isinstance(kernel, Conditional):
        return {Conditional, *kinds_of(kernel.kernel)}
    if isinstance(kernel, KernelChain):
        return {KernelChain}.union(*(kinds_of(stage.kernel) for stage in kernel.stages))
    return {type(kernel), type(kernel.format)} if isinstance(kernel, Gemm) else {type(kernel)}


def floats(dtype):
    return lambda *shape: normal(*shape).astype(dtype)


def coded(dtype):
    return lambda *shape: codes(dtype, *shape)


def positions(size):
    """Both ends of the range are among them."""
    return lambda *shape: np.resize([size - 1, -size, 0, -1, size // 2], shape)


def times(weights):
    return lambda x: x @ weights


def exactly_times(weights):
    return lambda x: with_zero_point(x) @ integers(weights)


def times_dequantized(dtype, depth, columns, groups):
    parts = codes(dtype, depth, columns), abs(normal(*groups)) + 0.1, codes(dtype, *groups, seed=1)
    return lambda x: x @ ops.DynamicDequantize(qtype="per_group")(*parts)


def convolved(weights, op=ops.Convolution, operand=lambda x: x, **attributes):
    window = {"strides": (1, 1), "dilations": (1, 1), "pads_begin": (1, 2), "pads_end": (2, 0)}
    return lambda x: op(**window | attributes)(operand(x), operand(weights))


def with_zero_point(x):
    return integers(x, np.ones(1, x.dtype if isinstance(x, np.ndarray) else x.dtype.numpy))


def says(text):
    return lambda kernel: text in kernel.describe()


def with_cache_dequantized(q, k, v, scales):
    decode = ops.DynamicDequantize(qtype="per_group", group_shape=(1, 8))
    return attention(q, *(decode(x, scales / 16, dtype="f32") for x in (k, v)))


def normalised(x):
    return ops.SoftMax(axis=-1)(x), *ops.LayerNorm(use_affine=False).node([x]).outputs


def pooled(x):
    window = {"kernel": (3, 2), "strides": (2, 2), "pads_begin": (1, 1), "pads_end": (1, 0)}
    window |= {"data_format": "NCX", "rounding_type": "ceil"}
    return ops.MaxPool(**window)(x), ops.AvgPool(**window, exclude_pad=True)(x)


def sliced(x):
    cuts = ((0, 3), (36, -3), (0, 1), (36, -1))
    return [ops.Abs()(ops.Slice(starts=(0, a), shape=(2, 13), steps=(1, s))(x)) for a, s in cuts]


def recurrent(x):
    op = ops.Recurrence(cell="lstm", activations=["sigmoid", "tanh", "tanh"])
    batch = x.shape[2]
    initial, active = normal(2, 2, batch, 11), np.ones((2, 5, batch), bool)
    return op(x, normal(2, 4, 11, 11) / 4, normal(2, 4, 11), initial, active)


U8, S8 = coded(np.uint8), coded(np.int8)
ROWS = {"m": (1, 2, 7, 0, 20)}
IMAGES = {"n": (1, 2, 1), "h": (1, 5, 8), "w": (1, 7, 19)}
QKV = [(2, "q", 13), (2, "k", 13), (2, "k", 21)]


def norm_gradients(x, diff, mean, gamma):
    return ops.LayerNormBackward().node([x, diff, mean, mean * mean + 1, gamma]).outputs


CASES = {
    "paired": Case(
        InterleavedNests,
        norm_gradients,
        [(771, 1021), (771, 1021), (771,), (1021,)],
        l2_bytes=SMALL_CACHE,
    ),
    "f32 product with post-ops": Case(
        Gemm,
        lambda a, b, bias, residual: ops.ReLU()(a @ b + bias + residual),
        [(7, 5), (5, 19), (19,), (7, 19)],
        on=EVERYWHERE,
    ),
    "product of any sizes": Case(
        Gemm,
        lambda a, b, bias: a @ b + bias,
        [("b", "m", "k"), ("b", "k", "n"), ("n",)],
        sizes={"b": (1, 2, 2, 1), "m": (1, 7, 14, 4), "k": (1, 5, 1030, 0), "n": (1, 17, 41, 3)},
    ),
    "transposed operands": Case(
        Gemm, ops.MatMul(transpose_a=True, transpose_b=True), [(13, 11), (37, 13)]
    ),
    "sums that wait in scratch": Case(
        Gemm, times(normal(1031, 19)), [(13, 1031)], lambda k: k.scratch_bytes
    ),
    "a last tile that overlaps": Case(
        Gemm, times(normal(3, 15)), [(197, 3)], lambda k: k.space.blocking.overlaps(k.space.m)
    ),
    "streams, one row": Case(
        Gemm,
        times(normal(37, 83)),
        [(1, 37)],
        lambda k: k.space.blocking.streams > 1,
        on=EVERYWHERE,
        l2_bytes=SMALL_CACHE,
    ),
    "streams, any rows and several K blocks": Case(
        Gemm,
        times(normal(1028, 19)),
        [("m", 1028)],
        lambda k: k.space.blocking.streams > 1 and k.scratch_bytes,
        sizes=ROWS,
        l2_bytes=SMALL_CACHE,
    ),
    "bf16 widened": Case(
        Gemm,
        lambda a, b: ops.MatMul()(a, b, dtype="f32"),
        [(5, 7), (7, 19)],
        lambda k: k.b.dtype.bits == 16,
        draws=(floats(BF16), floats(BF16)),
    ),
    "bf16 in pairs": Case(
        Gemm,
        lambda a: ops.MatMul()(a, floats(BF16)(10, 19), dtype="f32"),
        [(3, 10)],
        lambda k: k.format.dot is BF16_DOT,
        draws=(floats(BF16),),
        on=("avx512vnni", "dotprod"),
    ),
    "int8 in pairs": Case(
        Gemm,
        lambda a, b: with_zero_point(a) @ with_zero_point(b),
        [(5, "k"), ("k", 19)],
        lambda k: isinstance(k.format.dot, Int16Dot),
        sizes={"k": (1, 2, 7)},
        draws=(U8, S8),
        on=("avx2", "neon"),
    ),
    "int8 in quads": Case(
        Gemm,
        exactly_times(S8(13, 19)),
        [(3, 13)],
        lambda k: isinstance(k.format.dot, Int8Dot),
        draws=(U8,),
        on=("avxvnni", "dotprod"),
    ),
    "int8 without a surplus": Case(
        Gemm,
        exactly_times(S8(13, 19) // 4),
        [(5, 13)],
        lambda k: k.format.dot is SATURATING_DOT and not k.format.outliers,
        draws=(U8,),
    ),
    "int8 with outliers in its last step and column": Case(
        Gemm,
        exactly_times(np.pad(np.full((3, 1), 127, np.int8), ((40, 0), (18, 0)), constant_values=1)),
        [(3, 43)],
        lambda k: k.format.outliers,
        draws=(U8,),
        on=("avx2", "avx512"),
    ),
    "int8 with outliers, in streams": Case(
        Gemm,
        exactly_times(trained(130, 37)),
        [("m", 130)],
        lambda k: k.format.outliers and k.space.blocking.streams > 1,
        sizes=ROWS,
        draws=(lambda *shape: bright(np.int8, *shape),),
        l2_bytes=SMALL_CACHE,
    ),
    "int8 dequantized, in streams": Case(
        WeightOnlyFormat,
        times_dequantized(np.int8, 66, 43, (1, 43)),
        [(1, 66)],
        lambda k: k.space.blocking.streams > 1,
        l2_bytes=SMALL_CACHE,
    ),
    "int4 dequantized by groups": Case(
        WeightOnlyFormat,
        times_dequantized(U4, 48, 19, (3, 19)),
        [("m", 48)],
        sizes={"m": [0, 1, 2, 5, 12, 13, 31]},
        on=EVERYWHERE,
    ),
    **{
        f"{kind.bits}-bit weights by groups of int8": Case(
            kind,
            grouped.product(codes(dtype, 96, 37), 3, "own"),
            [("m", 96)],
            sizes={"m": [0, 1, 2, 5, 13]},
            draws=(lambda *shape: grouped.rounded(normal(1, 96)).repeat(shape[0], 0),),
            on=EVERYWHERE,
        )
        for kind, dtype in ((GroupedInt4Format, U4), (GroupedInt8Format, np.int8))
    },
    "activations quantised by group": Case(
        QuantizeGroups,
        grouped.product(codes(S4, 32, 5), 1),
        [(2, 3, 32)],
        draws=(lambda *shape: grouped.rounded(normal(*shape)),),
    ),
    "f32 on pairs of int16": Case(
        ScaledInt16Format,
        lambda x: x @ normal(37, 131),
        [("m", 37)],
        sizes={"m": [0, 1, 5, 13]},
        on=("avx2", "avx512vnni"),
        tolerance=1e-3,
        options=Options(fpmath_mode="tf32"),
    ),
    "a write to a cache": Case(
        CacheWriter,
        lambda first, cache, new: ops.WriteCache(slots=cache.shape[2] + new.shape[2] + 1)(
            cache, new, first
        ),
        [(3,), (3, 2, "p", 11), (3, 2, "n", 11)],
        sizes={"p": [0, 5, 3, 9], "n": [4, 1, 0, 70]},
        draws=(lambda count: np.int64([-2, 3, 99]),),
        on=EVERYWHERE,
    ),
    "attention to a cache that tasks split": Case(
        AttentionMerge,
        attention,
        [(1, 2, "m", 21), (1, 2, "n", 21), (1, 2, "n", 21)],
        sizes={"m": [1, 3, 5, 23, 24, 1], "n": [1100, 513, 600, 700, 600, 7]},
        on=EVERYWHERE,
    ),
    "int4 of an odd depth": Case(
        WeightOnlyFormat,
        times_dequantized(S4, 21, 11, (1, 11)),
        [("m", 21)],
        sizes={"m": [1, 3, 14]},
    ),
    "int8 dequantized into the cache, in K blocks": Case(
        WeightOnlyFormat,
        times_dequantized(np.uint8, 1061, 35, (1, 35)),
        [(19, 1061)],
        lambda k: k.scratch_bytes > k.space.partial_sum_bytes > 0,
    ),
    "convolution": Case(
        Gemm,
        convolved(normal(3, 2, 3, 19), strides=(2, 1), dilations=(1, 2)),
        [("n", "h", "w", 3)],
        lambda k: k.space.taps,
        sizes=IMAGES,
    ),
    "grouped convolution, channels first": Case(
        Gemm,
        convolved(normal(3, 3, 3, 10), groups=2, data_format="NCX"),
        [(1, 6, 5, 7)],
        lambda k: k.space.batch,
    ),
    "int8 convolution of three channels": Case(
        Gemm,
        convolved(S8(3, 3, 3, 11), operand=with_zero_point),
        [(1, 5, 7, 3)],
        lambda k: k.format.dot.depth > 1,
        draws=(U8,),
        on=("avx2", "avxvnni"),
    ),
    "int8 convolution with outliers": Case(
        Gemm,
        convolved(trained(3, 2, 14, 57), operand=with_zero_point, groups=3),
        [(1, 3, 3, 42)],
        lambda k: k.format.outliers,
        draws=(U8,),
    ),
    "transposed convolution": Case(
        Gemm,
        convolved(normal(3, 3, 5, 3), ops.ConvTranspose, strides=(2, 1)),
        [(1, 3, 5, 3)],
    ),
    "gradient of the weights": Case(
        Gemm,
        ops.ConvolutionBackwardWeights(
            strides=(2,), dilations=(1,), pads_begin=(1,), pads_end=(1,), weights_shape=(3, 5, 11)
        ),
        [(2, 7, 5), (2, 4, 11)],
    ),
    "winograd": Case(
        WinogradTransform,
        convolved(normal(3, 3, 13, 19)),
        [("n", "h", "w", 13)],
        says("6x6"),
        sizes=IMAGES,
        on=("avx2", "neon"),
    ),
    "winograd of integers": Case(
        WinogradTransform,
        convolved(S8(3, 3, 6, 11), operand=with_zero_point),
        [(1, 4, 5, 6)],
        says("4x4"),
        draws=(U8,),
    ),
    "depthwise": Case(
        Depthwise, convolved(normal(3, 3, 1, 19), groups=19), [(2, 4, 9, 19)], on=EVERYWHERE
    ),
    "depthwise int8, strided": Case(
        Depthwise,
        convolved(S8(3, 3, 1, 11), operand=with_zero_point, groups=11, strides=(2, 2)),
        [("n", "h", 7, 11)],
        sizes={"n": (1, 2), "h": (1, 6)},
        draws=(U8,),
    ),
    "attention by panels": Case(
        FlashAttention,
        attention,
        [(7, 13), (37, 13), (37, 21), (7, 37)],
        says("tile"),
        on=EVERYWHERE,
    ),
    "attention by rows": Case(
        FlashAttention,
        attention,
        [(2, 13), (37, 13), (37, 21)],
        says("row by row"),
        on=("avx2", "neon"),
    ),
    "causal attention of any length": Case(
        FlashAttention,
        causal,
        QKV,
        lambda k: k.mask is not None,
        sizes={"q": (1, 3, 5, 101, 4), "k": (1, 531, 17, 600, 0)},
    ),
    "attention with keys and values transposed": Case(
        FlashAttention,
        lambda q, k, v: attention(q, k.transpose(1, 0), v.transpose(1, 0)),
        [("q", 5), (5, 19), (11, 19)],
        sizes={"q": (1, 7)},
    ),
    "attention to a 4-bit cache": Case(
        FlashAttention,
        with_cache_dequantized,
        [("q", 24), (19, 24), (19, 24), (19, 3)],
        sizes={"q": (1, 7)},
        draws=(normal, coded(S4), coded(S4)),
    ),
    "pointwise, with a broadcast and a gather of lanes": Case(
        LoopNest,
        lambda a, b, c: a.transpose(1, 0) * b + c,
        [("n", "m"), ("m", "n"), ("m", 1)],
        sizes={"m": (1, 3, 37), "n": (1, 35, 9)},
        on=EVERYWHERE,
    ),
    "narrow tails": Case(
        LoopNest,
        lambda a, b: ops.Cast()(
            ops.Cast()(a, dtype="f32") + ops.Cast()(b, dtype="f32"), dtype="s8"
        ),
        [("n",), ("n",)],
        sizes={"n": (1, 7, 45)},
        draws=(U8, floats(np.float16)),
    ),
    "strided and reversed loads": Case(LoopNest, sliced, [(2, 37)], draws=(floats(BF16),)),
    "rows that are kept in scratch": Case(
        LoopNest,
        normalised,
        [("m", "n")],
        lambda k: k.scratch_bytes != 0,
        sizes={"m": (1, 3, 2), "n": (1, 45, 7)},
        on=("avx2", "avx512"),
    ),
    "rows that fetch the next": Case(
        LoopNest, normalised, [(31, 45)], lambda k: k.prefetches, l2_bytes=SMALL_CACHE
    ),
    "a reduction in pieces": Case(
        LoopNest,
        ops.ReduceMax(axes=[0]),
        [("n",)],
        lambda k: k.reductions and k.tasks != 1,
        sizes={"n": (5, 70_001)},
    ),
    "pooling": Case(LoopNest, pooled, [(1, 2, 5, 71)], lambda k: k.interior),
    "padding and resizing": Case(
        LoopNest,
        lambda x: ops.Interpolate(mode="linear", scales=[1.7], data_format="NCX")(
            ops.Pad(before=(0, 0, 3), after=(0, 1, 2))(x)
        ),
        [(1, 2, 11)],
    ),
    "gathers": Case(
        LoopNest,
        lambda i: [ops.Gather(axis=axis)(normal(11, 11), i) for axis in (0, 1)],
        [("n",)],
        sizes={"n": (1, 19)},
        draws=(positions(11),),
    ),
    "transpose": Case(
        MoveBox, lambda x: x.transpose(1, 0), [(67, 45)], says("transpose"), on=EVERYWHERE
    ),
    "three channels of bytes": Case(
        MoveBox, lambda x: x.transpose(1, 0), [(131, 3)], says("deinterleave"), draws=(U8,)
    ),
    "transpose of any size": Case(
        MoveBoxes,
        lambda x: x.transpose(1, 0),
        [("m", "n")],
        sizes={"m": (1, 3, 37), "n": (1, 35, 19)},
    ),
    "running sum": Case(
        SequentialNest, ops.Cumulative(axis=0), [("m", "n")], sizes={"m": (1, 5), "n": (1, 19)}
    ),
    "scatter": Case(
        SequentialNest,
        lambda i, x, updates: ops.ScatterND(reduction="add")(x, i, updates),
        [(5, 1), (7, 19), (5, 19)],
        draws=(positions(7),),
    ),
    "recurrence": Case(RecurrentLayer, recurrent, [(2, 5, 3, 4, 11)], on=EVERYWHERE),
    "recurrence of several tiles": Case(RecurrentLayer, recurrent, [(2, 5, 11, 4, 11)]),
    "top-k": Case(
        FilteredTopK,
        lambda x: ops.TopK(k=3, axis=1).node([x]).outputs,
        [(2, "n")],
        sizes={"n": (3, 4, 19, 77)},
    ),
    "top-k by sorting": Case(
        FilteredTopK,
        lambda x: ops.TopK(k=70).node([x]).outputs,
        [(2, "n")],
        sizes={"n": (70, 141, 500)},
        on=("avx2", "avx512"),
    ),
    "scans of rows": Case(RowScan, ops.Cumulative(axis=1), [(2, "n")], sizes={"n": (0, 1, 19)}),
    "borders": Case(
        LoopNest,
        ops.Pad(before=(0, 9, 2), after=(1, 0, 21), mode="reflect"),
        [("n", "h", "w")],
        sizes=IMAGES,
    ),
    "products that may be thin": Case(
        Conditional,
        lambda a, b: ops.ReLU()(a @ b),
        [("m", 37), (37, "n")],
        sizes={"m": (1, 1, 7, 7, 0), "n": (1, 21, 1, 21, 1)},
        on=EVERYWHERE,
    ),
    "a product in f64": Case(
        Gemm, times(normal(1100, 19).astype(float)), [(7, 1100)], draws=(floats(float),)
    ),
    "a chain of winograd's kernels": Case(
        KernelChain,
        convolved(normal(3, 3, 17, 19)),
        [("n", "h", "w", 17)],
        sizes=IMAGES,
        on=("avx2", "avx512"),
    ),
    "narrow groups, at any width": Case(
        Depthwise,
        convolved(normal(3, 3, 4, 22), groups=11, strides=(1, 2)),
        [("n", "h", "w", 44)],
        sizes={"n": (1, 2, 1), "h": (1, 5, 3), "w": (1, 7, 53)},
        on=("avx2", "avx512"),
    ),
    "windows on pairs of int16": Case(
        WindowedInt16Format,
        convolved(normal(2, 3, 33, 24), strides=(2, 1)),
        [("n", "h", "w", 33)],
        sizes=IMAGES,
        on=("avx2", "avx512vnni"),
        tolerance=1e-3,
        options=Options(fpmath_mode="tf32"),
    ),
    "boxes": Case(
        BoxPooling,
        lambda x, boxes: ops.RoiAlign(height=2, width=3, scale=9.0)(x, boxes, np.arange(8) % 2),
        [(2, "c", 5, 7), (8, 4)],
        sizes={"c": (1, 43)},
    ),
    "determinants": Case(GaussianElimination, ops.Det(), [(2, "n", "n")], sizes={"n": (1, 11)}),
    "fft of rows": Case(StockhamFFT, ops.DFT(length=30), [("m", 29, 2)], sizes={"m": (1, 19)}),
    "fft in four steps": Case(StockhamFFT, ops.DFT(length=1500, onesided=True), [(1, 1500, 1)]),
    "fft of a prime length": Case(StockhamFFT, ops.DFT(length=67, inverse=True), [(3, 67, 2)]),
    "nonzero": Case(Compaction, ops.NonZero(count=9), [(2, "n")], sizes={"n": (1, 32, 37)}),
    "merge sort": Case(
        MergeSort,
        lambda x: ops.SortRows().node([x]).outputs,
        [("m", "n")],
        sizes={"m": (1, 5, 8, 19), "n": (1, 0, 2, 3)},
        draws=(lambda *shape: normal(*shape).round(),),
    ),
    "suppression": Case(
        GreedySuppression,
        lambda *x: (
            ops.NonMaxSuppression(limit=11).node([*x, np.int64(99), np.float32(0.3)]).outputs
        ),
        [(2, "n", 4), (2, 3, "n")],
        sizes={"n": (1, 2, 11, 67)},
    ),
    "trees in flight": Case(
        TreeWalk,
        ops.TreeEnsemble(forest=random_forest(np.random.default_rng(0), 11, 5, 13, 11)),
        [("m", 5)],
        sizes={"m": (1, 0, 131)},
        on=EVERYWHERE,
    ),
    "rows in flight through one tree": Case(
        TreeWalk,
        ops.TreeEnsemble(forest=random_forest(np.random.default_rng(0), 1, 5, 3, 3)),
        [("m", 5)],
        sizes={"m": (1, 7, 67)},
    ),
    "pairwise coupling": Case(
        CoordinateDescent,
        ops.PairwiseCoupling(),
        [("m", "n", "n")],
        sizes={"m": (1, 3), "n": (2, 5)},
        draws=(coupled_pairs,),
    ),
    "binary search": Case(
        BinarySearch,
        ops.SearchSorted(),
        [(2, "n"), (2, "m")],
        sizes={"n": (1, 4, 19), "m": (3, 257, 1)},
        draws=(lambda *shape: np.sort(normal(*shape)),),
    ),
}


@pytest.mark.parametrize(
    ("name", "isa"), [(n, isa) for n, case in CASES.items() for isa in case.on]
)
def test_programs(name, isa, monkeypatch):
    if CASES[name].kind is WinogradTransform:  # it is chosen only for layers that are slow to check
        monkeypatch.setattr(winograd, "tile_size", lambda spec, a, *_: 2 if a.quantized else 4)
    check(CASES[name], isa)


REORDERS = [
    (MoveBox, (3, 131), "u8 ab", "u8 ba", None),
    (MoveBox, (2, 11, 7), "f32 abc", "bf16 aBc8b", None),
    (MoveBox, (2, 11, 7), "f32 aBc8b", "s8 acb", np.exp2(np.arange(11) % 3)[:, None]),
    (MoveBox, (19, 5), "s8 Ab3a", "s8 Ab8a", None),  # through a temporary
    (Int4Repack, (7, 37), "s4 ab", "s8 ba", None),
    (Int4Repack, (7, 37), "s8 ab", "u4 Ba8b", None),
]


@pytest.mark.parametrize(("kind", "shape", "src", "dst", "scales"), REORDERS)
def test_reorders(kind, shape, src, dst, scales):
    rng, (src, dst) = np.random.default_rng(0), (Layout(shape, *x.split()) for x in (src, dst))
    source, before = (model.draw_values(rng, layout) for layout in (src, dst))
    values = source[model.positions(src, shape)].astype(np.float32)
    values = values if scales is None else values * scales
    expected = packed(model.placed(model.rounded(values, dst.dtype), dst, before))
    for guards in both_ends():
        with guards.installed():
            reorder = Reorder(src, dst, src_scales=scales)
            result = reorder(guards.copy(packed(source)), out=guards.copy(packed(before)))
        model.assert_same_bits(result, expected)
        assert kind in map(type, guards.kernels)


def test_every_kind_of_kernel_has_a_case():
    def kinds(base):
        return {kind for child in base.__subclasses__() for kind in (child, *kinds(child))}

    ours = {kind for kind in kinds(Kernel) if kind.__module__.startswith("opweld.kernels.")}
    tested = {case.kind for case in CASES.values()} | {kind for kind, *_ in REORDERS}
    formats = {WeightOnlyFormat, GroupedInt4Format, GroupedInt8Format}
    formats |= {ScaledInt16Format, WindowedInt16Format}
    assert ours | formats == tested


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
@pytest.mark.parametrize(("end", "offset"), [(0, 1), (1, -1)])
@posix_only
def test_the_guards_catch_a_read_one_byte_outside(end, offset):
    import resource

    inside = TensorView.temporary(Layout([8], "u8"))
    astray = inside.viewed(Layout([8], "u8", strides=[1], offset=offset))
    kernel = plan_reorder(astray, TensorView.temporary(inside.layout), host())
    if not (child := os.fork()):
        try:
            faulthandler.disable()
            resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
            with both_ends()[end].installed():
                Schedule([kernel], [], replace(host(), checks_bounds=False), 1).run([], {})
        finally:
            os._exit(0)
    assert -os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) in (signal.SIGSEGV, signal.SIGBUS)
