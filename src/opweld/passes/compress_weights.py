"""Store the constant right operands of matrix products in fewer bits.

Before: weights are f32.
After:  large ones pass through a narrow type. The narrowing ops read only constants, so they run
        once; the widening op fuses into its product. Results change, so this runs only on request.
"""

from collections.abc import Collection, Mapping, Sequence
from functools import cache
from typing import NamedTuple

import numpy as np

from opweld import ops
from opweld.analysis.dequantization import dequantize_chain
from opweld.errors import require
from opweld.ir.graph import IRGraph, Node, Value
from opweld.ops.indexing import Gather
from opweld.ops.matmul import MatMul
from opweld.tensor.dims import at_most, static
from opweld.tensor.dtypes import bf16, f32, s4, s8, u4

FEWEST_ELEMENTS = 4096  # smaller weights stay in cache, so they would lose accuracy for nothing
GROUP = 32  # weights that share a scale: fewer cost more bytes, and more cost accuracy
WIDENING = 4  # a vocabulary is at least so many times the width of its model
TINY = 1e-30  # the scale of a group of zeros
# The steps that are tried for 4-bit codes, as shares of that which just spans a group. A smaller
# one clips the extremes, and is finer for the rest.
SPANS = np.linspace(1.06, 0.82, 16, dtype=np.float32)


class Codes(NamedTuple):
    """A matrix, with a scale and perhaps a zero point for each group of a column."""

    codes: Value
    scales: Value
    zeros: tuple[Value, ...] = ()

    def dequantized(self) -> Value:
        return ops.DynamicDequantize(qtype="per_group")(self.codes, self.scales, *self.zeros)


def compress_weights(graph: IRGraph, weights: str, on_integers: bool = False) -> IRGraph:
    """`on_integers` says that activations will be quantised, and so summed by group anyway."""
    known = isinstance(weights, str) and weights in ("bf16", "int8", "int4")
    require(known, f"weights is {weights!r}; it must be one of bf16, int8, int4, or None")
    products = {node: _weights(node) for node in graph.nodes if _has_large_weights(node)}
    tied = {node: found for node in graph.nodes if (found := _tied_to(node, products))}
    vocabularies = {*tied.values(), *(products[node] for node in _heads(graph, products))}

    @cache
    def quantized(matrix: Value, flipped: bool) -> Codes:
        """A vocabulary's weights keep 8 bits, since no later layer averages their errors out."""
        upright = matrix.transpose(1, 0) if flipped else matrix
        depth = static(upright.shape[0])
        group = next((size for size in (GROUP, GROUP // 2, GROUP // 4) if depth % size == 0), None)
        if weights == "int4" and group and (matrix, flipped) not in vocabularies:
            return _as_int4(upright, group)
        return _as_int8(upright, group if group and on_integers else depth)

    @cache
    def narrowed(matrix: Value, flipped: bool) -> Value:
        if weights != "bf16":
            return quantized(matrix, flipped).dequantized()
        upright = matrix.transpose(1, 0) if flipped else matrix
        return ops.Cast()(ops.Cast()(upright, dtype=bf16), dtype=f32)

    def rewrite(node: Node, new: Mapping[Value, Value]) -> Sequence[Value] | None:
        if node in tied and on_integers and weights != "bf16":
            return [_looked_up(quantized(*tied[node]), new[node.inputs[1]], node.name)]
        if node not in products:
            return None
        src, _, *bias = (new[value] for value in node.inputs)
        inputs = src, narrowed(*products[node]), *bias
        return node.op.replace(transpose_b=False).node(inputs, None, node.name, node.id).outputs

    return graph.rebuilt(rewrite) if products else graph


def quantize_activations(graph: IRGraph) -> IRGraph:
    """Let every product with a matrix of codes round its activations to int8."""
    products = {
        node
        for node in graph.nodes
        if type(node.op) is MatMul and node.inputs[1].rank == 2 and dequantize_chain(node.inputs[1])
    }

    def rewrite(node: Node, new: Mapping[Value, Value]) -> Sequence[Value] | None:
        if node not in products:
            return None
        inputs, dtypes = [new[value] for value in node.inputs], [node.outputs[0].dtype]
        return ops.CoarseMatMul(**vars(node.op)).node(inputs, dtypes, node.name, node.id).outputs

    return graph.rebuilt(rewrite) if products else graph


def _has_large_weights(node: Node) -> bool:
    if not isinstance(node.op, MatMul):
        return False
    matrix = node.inputs[1]
    large = matrix.constant is not None and matrix.constant.size >= FEWEST_ELEMENTS
    return large and matrix.dtype is f32 and matrix.rank == 2


def _weights(product: Node) -> tuple[Value, bool]:
    assert isinstance(product.op, MatMul)
    return product.inputs[1], product.op.transpose_b


def _heads(graph: IRGraph, products: Collection[Node]) -> list[Node]:
    """The products that no other follows, and that widen their rows as a vocabulary does."""
    feeding: set[Value] = set()
    for node in reversed(graph.nodes):
        if node in products or not feeding.isdisjoint(node.outputs):
            feeding.update(node.inputs)
    last = (node for node in products if node.outputs[0] not in feeding and len(products) > 1)
    return [n for n in last if at_most(WIDENING * n.inputs[0].shape[-1], n.outputs[0].shape[-1])]


def _tied_to(node: Node, products: Mapping[Node, tuple[Value, bool]]) -> tuple[Value, bool] | None:
    """The weights whose columns are the rows that this op looks up, if there are any."""
    if not isinstance(node.op, Gather) or (table := node.inputs[0].constant) is None:
        return None
    if table.ndim == 2 and node.op.axis % 2 == 0 and node.inputs[0].dtype is f32:
        for matrix, flipped in products.values():
            assert matrix.constant is not None
            rows = matrix.constant if flipped else matrix.constant.T
            if rows.__array_interface__ == table.__array_interface__ or np.array_equal(rows, table):
                return matrix, flipped
    return None


def _looked_up(matrix: Codes, ids: Value, name: str) -> Value:
    flat, columns = ids.reshape(ids.type.size), ops.Gather(axis=1)
    codes = columns(ops.InPanels()(matrix.codes), flat, name=name)
    rows = Codes(codes, columns(matrix.scales, flat, name=name)).dequantized().transpose(1, 0)
    return rows.reshape(*ids.shape, matrix.codes.shape[0])


def _as_int8(matrix: Value, group: int) -> Codes:
    """The weight of greatest magnitude in each group gets the lowest code, which is the largest."""
    depth, columns = matrix.shape
    groups = matrix.reshape(depth // group, group, columns)
    low, high = ops.ReduceMin(axes=[1])(groups), ops.ReduceMax(axes=[1])(groups)
    peak = ops.Select()(ops.GreaterEqual()(high + low, 0), ops.Maximum()(high, TINY), low)
    scales = peak / s8.limits[0]
    return Codes(ops.DynamicQuantize(qtype="per_group")(matrix, scales, dtype=s8), scales)


def _as_int4(matrix: Value, group: int) -> Codes:
    """Each group gets that of `SPANS` which leaves the least squared error."""
    (depth, columns), most = matrix.shape, u4.limits[1]
    groups = matrix.reshape(depth // group, 1, group, columns)
    low = ops.Minimum()(ops.ReduceMin(axes=[2], keep_dims=True)(groups), 0)
    high = ops.Maximum()(ops.ReduceMax(axes=[2], keep_dims=True)(groups), 0)

    def grid(spans: object) -> tuple[Value, Value]:
        """A step, and the code of zero that centres the grid on the group."""
        step = ops.Maximum()((high - low) / most * spans, TINY)
        return step, ops.Clamp(min=0, max=most)(ops.Round()((most - (high + low) / step) / 2))

    steps, zeros = grid(SPANS.reshape(-1, 1, 1))
    codes = ops.Clamp(min=0, max=most)(ops.Round()(groups * (1 / steps)) + zeros)
    errors = ops.ReduceSum(axes=[2], keep_dims=True)(ops.Square()((codes - zeros) * steps - groups))
    best = grid(ops.Gather()(SPANS, ops.ArgMin(axis=1, keep_dims=True)(errors)))
    scales, zero = (x.reshape(depth // group, columns) for x in best)
    zero = ops.Cast()(zero + s4.limits[0], dtype=s8)
    codes = ops.DynamicQuantize(qtype="per_group")(matrix, scales, zero, dtype=s4)
    return Codes(codes, scales, (zero,))
