"""Where a tensor's tokens lie, and which ops treat each token alone.

An op is row-wise if its formula reads each operand only at the result's own token, and does not ask
which token that is. So no op is listed by name, but for those that have no formula.
"""

from collections.abc import Sequence
from functools import lru_cache
from typing import NamedTuple, Self

from opweld.formula.expr import Expr, Placeholder, walk
from opweld.formula.field import At, Field
from opweld.ir.graph import Node, TensorType
from opweld.ir.op import Op
from opweld.ops.matmul import MatMul
from opweld.ops.movement import Concat, StaticReshape
from opweld.tensor.dims import Dim, Index, Shape, indices_of, product


class SubAxis(NamedTuple):
    """A part of an axis that a reshape has merged with others: `coordinate // inner % extent`."""

    axis: int
    extent: Dim
    inner: Dim = 1

    def reshaped(self, old: Shape, new: Shape) -> Self | None:
        """None if the reshape cuts it."""
        stride = self.inner * product(old[self.axis + 1 :])
        for axis, size in enumerate(new):
            step = product(new[axis + 1 :])
            if stride % step == 0 and size % (stride // step * self.extent) == 0:
                return self._replace(axis=axis, inner=stride // step)
        return None


class TokenAxes(NamedTuple):
    """`batch` is None where a tensor is the same for all sequences, or there is only one."""

    batch: SubAxis | None
    position: SubAxis

    @property
    def parts(self) -> list[SubAxis]:
        return [part for part in self if part]

    def packed_shape(self, shape: Shape, tokens: Dim) -> Shape:
        """The shape with one sequence, of that many tokens."""
        sizes = list(shape)
        for part in self.parts:
            sizes[part.axis] //= part.extent
        sizes[self.position.axis] *= tokens
        return tuple(sizes)


def operand_axes(node: Node, axes: TokenAxes) -> list[TokenAxes | None] | None:
    """The token axes of each operand that has any, or None if the op is not row-wise."""
    batches = operand_parts(node, axes.batch) if axes.batch else [None] * len(node.inputs)
    positions = operand_parts(node, axes.position)
    if batches is None or positions is None or not any(positions):
        return None
    pairs = list(zip(batches, positions, strict=True))
    if any(batch and not position for batch, position in pairs):
        return None
    return [position and TokenAxes(batch, position) for batch, position in pairs]


def operand_parts(node: Node, part: SubAxis) -> Sequence[SubAxis | None] | None:
    """The same for one part of an axis of the result."""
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
    return sources


def _reads(
    op: Op, inputs: Sequence[TensorType], output: TensorType, at: At, token: Index
) -> list[list[At]] | None:
    """Where the element `at` reads each operand. None if it also uses `token` as a number."""
    if isinstance(op, Concat):
        return None if at[op.axis] is token else [[at]] * len(inputs)
    if isinstance(op, MatMul):
        if min(tensor.rank for tensor in inputs[:2]) < 2:
            return None
        *batch, row, column = at
        wanted = op.left((*batch, row, 0), 0), op.right((*batch, 0, column), 0), at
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
    return None if token in result.indices else reads


def _broadcast(at: At, shape: Shape) -> At:
    pairs = zip(at[len(at) - len(shape) :], shape, strict=True)
    return tuple(0 if size == 1 else i for i, size in pairs)
