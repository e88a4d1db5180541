"""Whether an op treats each position along an axis alone, and where that axis is in its operands.

It does if its formula reads each operand only at the result's own position, and does not ask which
position that is, and if it takes any number of positions. So no op is listed by name, but for
those that have no formula.
"""

from collections.abc import Sequence
from functools import lru_cache
from typing import NamedTuple, Self

from opweld.errors import OpweldError
from opweld.formula.expr import Expr, Placeholder, walk
from opweld.formula.field import At, Field
from opweld.ir.graph import Node, TensorType, Value
from opweld.ir.op import Op
from opweld.ops.matmul import MatMul
from opweld.ops.movement import Concat, StaticReshape
from opweld.tensor.dims import Dim, Index, Shape, Symbol, atoms_of, indices_of, product
from opweld.tensor.shapes import assuming


class SubAxis(NamedTuple):
    """A part of an axis that a reshape has merged with others: `coordinate // inner % extent`."""

    axis: int
    extent: Dim
    inner: Dim = 1

    def reshaped(self, old: Shape, new: Shape) -> Self | None:
        """None if the reshape cuts it, or the tensor is empty."""
        if 0 in new:
            return None
        stride = self.inner * product(old[self.axis + 1 :])
        for axis, size in enumerate(new):
            step = product(new[axis + 1 :])
            if stride % step == 0 and size % (stride // step * self.extent) == 0:
                return self._replace(axis=axis, inner=stride // step)
        return None


def operand_parts(node: Node, part: SubAxis) -> Sequence[SubAxis | None] | None:
    """For a part of an axis of the result, that of each operand which varies along it.

    None if the op is not row-wise there.
    """
    if len(node.outputs) > 1:
        return None
    if isinstance(node.op, StaticReshape):
        found = part.reshaped(node.outputs[0].shape, node.inputs[0].shape)
        return found and [found]
    types = tuple(value.type for value in node.inputs)
    sources = _source_axes(node.op, types, node.outputs[0].type, part.axis)
    if sources is None:
        return None
    return [None if axis is None else part._replace(axis=axis) for axis in sources]


def on_rows(node: Node, inputs: Sequence[Value], shape: Shape = ()) -> Value:
    """The node's op on operands with other rows. `shape` is that of the new result."""
    op = _giving(node.op, shape)
    return op.node(inputs, [node.outputs[0].dtype], node.name, node.id).outputs[0]


def _giving(op: Op, shape: Shape) -> Op:
    return op.replace(shape=shape) if "shape" in op.attributes else op


@lru_cache(maxsize=1024)  # layers repeat
def _source_axes(
    op: Op, inputs: tuple[TensorType, ...], output: TensorType, axis: int
) -> list[int | None] | None:
    """The axis of each operand that runs along with this one of the result."""
    at = tuple(map(Index, output.shape))
    if (reads := _reads(op, inputs, output, at, at[axis])) is None:
        return None
    sources: list[int | None] = []
    for tensor, places in zip(inputs, reads, strict=True):
        moving = {
            a
            for place in places
            for a, i in enumerate(place)
            if not isinstance(i, Expr) and at[axis] in indices_of(i)
        }
        in_step = all(place[a] == at[axis] for place in places for a in moving)
        if (
            len(moving) > 1
            or not in_step
            or any(tensor.shape[a] != at[axis].extent for a in moving)
        ):
            return None
        sources.append(next(iter(moving), None))
    return sources if _takes_any_size(op, [*inputs, output], [*sources, axis]) else None


def _takes_any_size(op: Op, tensors: Sequence[TensorType], axes: Sequence[int | None]) -> bool:
    """Whether no attribute or other operand states the size of these axes. The result is last."""
    size = Symbol("any number of rows")
    *inputs, output = (
        TensorType(x.dtype, tuple(size if a == axis else n for a, n in enumerate(x.shape)))
        for x, axis in zip(tensors, axes, strict=True)
    )
    try:
        with assuming(op, passes_on=False) as rules:
            found = _giving(op, output.shape).infer(inputs, [output.dtype])
    except OpweldError:
        return False
    sides = (side for rule in rules for side in (rule.left, rule.right))
    return found == [output] and not any(size in atoms_of(side) for side in sides)


def _reads(
    op: Op, inputs: Sequence[TensorType], output: TensorType, at: At, row: Index
) -> list[list[At]] | None:
    """Where the element `at` reads each operand. None if it also uses `row` as a number."""
    if isinstance(op, Concat):
        return None if at[op.axis] is row else [[at]] * len(inputs)
    if isinstance(op, MatMul):
        if min(tensor.rank for tensor in inputs[:2]) < 2:
            return None
        *batch, m, n = at
        wanted = op.left((*batch, m, 0), 0), op.right((*batch, 0, n), 0), at
        return [[_broadcast(place, x.shape)] for x, place in zip(inputs, wanted, strict=False)]
    if not hasattr(op, "formula"):
        return None
    asked: dict[Expr, tuple[int, At]] = {}

    def probe(port: int, tensor: TensorType) -> Field:
        def element(place: At) -> Expr:
            from_data = tuple(i for i in place if isinstance(i, Expr))
            asked[leaf := Placeholder(tensor.dtype.wide, from_data, str(len(asked)))] = port, place
            return leaf

        return Field(tensor.shape, element)

    result = op.fields(map(probe, range(len(inputs)), inputs), output.dtype)[0][at]
    used = [asked[expr] for expr in walk([result]) if expr in asked]
    reads = [[place for own, place in used if own == port] for port in range(len(inputs))]
    return None if row in result.indices else reads


def _broadcast(at: At, shape: Shape) -> At:
    pairs = zip(at[len(at) - len(shape) :], shape, strict=True)
    return tuple(0 if size == 1 else i for i, size in pairs)
