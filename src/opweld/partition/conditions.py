"""When an op is worth fusing. A near miss quotes the first line of the condition that failed."""

from opweld.analysis.constants import is_constant
from opweld.ir.graph import Node, Value
from opweld.ir.op import Pointwise
from opweld.match.state import MatchState
from opweld.ops.cast import Cast
from opweld.ops.convolution import Convolution
from opweld.ops.indexing import Gather
from opweld.ops.quantization import DequantizeOp
from opweld.ops.reduction import Reduction
from opweld.tensor.dtypes import f32
from opweld.tensor.estimates import estimate

SHORT_ROW = 8192  # elements: a single row up to this long is not worth sharing among threads


def is_source(value: Value) -> bool:
    return value.producer is None


def _from_match(node: Node, match: MatchState) -> list[Value]:
    return [value for value in node.inputs if value.producer in match.nodes]


def keeps_shape(node: Node, match: MatchState) -> bool:
    """Broadcasting a result would repeat the work before it."""
    return all(value.shape == node.outputs[0].shape for value in _from_match(node, match))


def broadcasts_against_inputs(node: Node, match: MatchState) -> bool:
    """Where another op computes the larger operand, this op is better as a post-op of that one."""
    outside = (v.producer for v in node.inputs if v.producer and v.producer not in match.nodes)
    return not keeps_shape(node, match) and all(isinstance(n.op, DequantizeOp) for n in outside)


def runs_as_often(node: Node, match: MatchState) -> bool:
    """Work on constants is done once, so it does not join work that every run does."""
    return is_constant(node.outputs[0]) == is_constant(match.nodes[0].outputs[0])


def leaves_dequantize_to_products(node: Node, match: MatchState) -> bool:
    """A dequantisation is a post-op only if no reader could use the quantised values itself."""
    readers = match.graph.readers[node.outputs[0]] if isinstance(node.op, DequantizeOp) else []
    return all(isinstance(r.op, Pointwise) and not isinstance(r.op, Cast) for r in readers)


def leaves_rows_whole(node: Node) -> bool:
    """Only a gather of whole rows is cheap enough to repeat in each task that reads them."""
    op = node.op
    return not isinstance(op, Gather) or (op.axis == 0 and node.inputs[0].rank > 2)


def is_not_dequantized(value: Value) -> bool:
    return not (value.producer and isinstance(value.producer.op, DequantizeOp))


def reads_nothing_new(node: Node, match: MatchState) -> bool:
    """An op that waits for another kernel is better as a post-op of that one."""
    return all(value.producer in match.nodes or is_constant(value) for value in node.inputs)


def is_unshared(node: Node, match: MatchState) -> bool:
    """Nothing else may read an operand that is converted on the way in."""
    (value,), graph = node.outputs, match.graph
    return value not in graph.results and all(r in match.nodes for r in graph.readers[value])


def is_read_in_step(node: Node, match: MatchState) -> bool:
    """A producer that its reader broadcasts would be computed many times over.

    Gathers and dequantisation are little more than a load, so they may be. What they read is
    compact, and stays in memory.
    """
    value = node.outputs[0]
    for reader in match.graph.readers[value]:
        if isinstance(reader.op, DequantizeOp | Gather):
            return _gather_axes_differ(node, reader) and len(match.graph.readers[value]) == 1
        whole = reader.outputs[0] if isinstance(reader.op, Pointwise) else reader.inputs[0]
        if whole.shape != value.shape and not isinstance(node.op, Gather | DequantizeOp):
            return False
    return True


def _gather_axes_differ(first: Node, second: Node) -> bool:
    """As in a nearest resize. Together they still load each element once."""
    if not (isinstance(first.op, Gather) and isinstance(second.op, Gather)):
        return False
    return second.inputs[0].producer is first and first.op.axis != second.op.axis


def stays_in_rows(node: Node, match: MatchState) -> bool:
    """Only ops on the rows that were reduced, or on their results, share the loops."""
    first = match.nodes[0]
    rows, results = first.inputs[0].shape, first.outputs[0].shape
    if isinstance(node.op, Reduction):
        return (node.inputs[0].shape, node.outputs[0].shape) == (rows, results)
    return node.outputs[0].shape in (rows, results)


def reduces_rows(node: Node) -> bool:
    """A task can own a row only if the last axis is reduced and kept, and a lone row is short."""
    src, results = node.inputs[0], node.outputs[0].shape
    kept = src.rank == len(results) > 0 and results[-1] == 1 != src.shape[-1]
    return kept and (any(size != 1 for size in results) or estimate(src.type.size) <= SHORT_ROW)


def has_formula(node: Node) -> bool:
    """An op with a kernel of its own takes no post-ops."""
    return hasattr(node.op, "formula")


def widens(node: Node) -> bool:
    """Only a cast from a narrower float is left to a product."""
    return node.inputs[0].dtype.is_float and node.outputs[0].dtype is f32


def is_grouped(node: Node) -> bool:
    """The second convolution must be depthwise or grouped."""
    return isinstance(node.op, Convolution) and node.op.groups > 1
