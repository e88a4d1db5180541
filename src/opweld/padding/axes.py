"""Where a tensor's tokens lie, and which ops treat each token alone."""

from typing import NamedTuple

from opweld.analysis.row_wise import SubAxis, operand_parts
from opweld.ir.graph import Node
from opweld.tensor.dims import Dim, Shape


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
