"""Compute only the rows that are wanted, such as the last position's logits or the class token.

Before: a Slice may take some rows of what products and other row-wise ops have computed.
After:  it takes them as early as it can: where other readers need other rows, or rows mix.
"""

from collections.abc import Collection, Mapping, Sequence
from typing import NamedTuple

from opweld.analysis.constants import is_constant
from opweld.analysis.row_wise import SubAxis, on_rows, operand_parts
from opweld.ir.graph import IRGraph, Key, Node, Value
from opweld.ops.matmul import MatMul
from opweld.ops.movement import Slice
from opweld.passes.simplify_views import viewed
from opweld.tensor.dims import Dim, Shape


class RowRange(NamedTuple):
    axis: int
    start: Dim
    size: Dim
    step: int

    def shape_of(self, whole: Shape) -> Shape:
        return (*whole[: self.axis], self.size, *whole[self.axis + 1 :])

    def taken(self, value: Value) -> Value:
        starts: list[Dim] = [0] * value.rank
        steps = [1] * value.rank
        starts[self.axis], steps[self.axis] = self.start, self.step
        op = Slice(starts=tuple(starts), shape=self.shape_of(value.shape), steps=tuple(steps))
        return viewed(op, value)


def hoist_slices(graph: IRGraph) -> IRGraph:
    reads, cuts = _wanted_rows(graph)
    narrowed: dict[Value, RowRange] = {}  # only what leads from a product is worth changing
    for node in graph.nodes:
        if (rows := cuts.get(node)) and (
            isinstance(node.op, MatMul) or not narrowed.keys().isdisjoint(node.inputs)
        ):
            narrowed[node.outputs[0]] = rows

    def rewrite(node: Node, new: Mapping[Value, Value]) -> Sequence[Value] | None:
        if rows := narrowed.get(node.outputs[0]):
            pairs = zip(node.inputs, reads[node], strict=True)
            inputs = [
                own.taken(new[x]) if own and x not in narrowed else new[x] for x, own in pairs
            ]
            return [on_rows(node, inputs, rows.shape_of(node.outputs[0].shape))]
        return [new[node.inputs[0]]] if node.inputs and node.inputs[0] in narrowed else None

    return graph.rebuilt(rewrite) if narrowed else graph


def _wanted_rows(graph: IRGraph) -> tuple[dict[Node, list[RowRange | None]], dict[Node, RowRange]]:
    """The rows that ops need of each operand, and those that row-wise ops have to compute."""
    reads, cuts = dict[Node, list[RowRange | None]](), dict[Node, RowRange]()
    for node in reversed(graph.nodes):
        value = node.outputs[0]
        wanted = {
            reads[reader][port] if reader in reads else None
            for reader in graph.readers[value]
            for port, operand in enumerate(reader.inputs)
            if operand is value
        }
        rows = wanted.pop() if len(wanted) == 1 and value not in graph.results else None
        if rows and not is_constant(value) and (found := _operand_rows(node, rows)):
            reads[node], cuts[node] = found, rows
        elif rows := _sliced_rows(node):
            reads[node] = [rows]
    return reads, cuts


def _operand_rows(node: Node, rows: RowRange) -> list[RowRange | None] | None:
    """Weights are left whole, since they may be packed for other readers."""
    parts = operand_parts(node, SubAxis(rows.axis, node.outputs[0].shape[rows.axis])) or ()
    if not any(parts) or (isinstance(node.op, MatMul) and parts[1]):
        return None
    if any(
        part and x.shape[part.axis] != part.extent
        for x, part in zip(node.inputs, parts, strict=True)
    ):
        return None
    return [part and rows._replace(axis=part.axis) for part in parts]


def _sliced_rows(node: Node) -> RowRange | None:
    """If the op is a slice along one axis."""
    if not isinstance(op := node.op, Slice):
        return None
    ranges = map(RowRange, range(len(op.shape)), op.starts, op.shape, op.steps)
    cut = [rows for rows in ranges if rows[1:] != (0, node.inputs[0].shape[rows.axis], 1)]
    return cut[0] if len(cut) == 1 else None


def with_last_rows(graph: IRGraph, keys: Collection[Key]) -> IRGraph:
    """Those outputs keep only the last position of their second last axis."""

    def last(value: Value) -> Value:
        *outer, rows, columns = value.shape
        starts = (*[0] * len(outer), rows - 1, 0)
        return Slice(starts=starts, shape=(*outer, 1, columns), steps=(1,) * value.rank)(value)

    outputs = {key: last(x) if key in keys else x for key, x in graph.outputs.items()}
    return IRGraph(graph.inputs, outputs, graph.layouts, graph.assumptions)
