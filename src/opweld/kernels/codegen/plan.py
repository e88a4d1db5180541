"""The parts that kernels' plans are made of: stores, loops, and the loops of reductions."""

from dataclasses import dataclass
from typing import Self

from opweld.formula.expr import Convert, Expr, Load, Reduce, as_load
from opweld.tensor.dims import Index


@dataclass(frozen=True)
class Store:
    """Write `value` where `to` would read."""

    to: Load
    value: Expr

    @classmethod
    def at(cls, element: Expr, value: Expr) -> Self:
        """`element` is one of a field in memory."""
        return cls(as_load(element), value)

    @property
    def unconverted(self) -> Expr:
        """The value without a last conversion that storing makes anyway."""
        value = self.value
        return (
            value.operand
            if isinstance(value, Convert) and value.stored is self.to.stored
            else value
        )


@dataclass(frozen=True)
class Loop:
    """How an index is stepped through: `width` elements at a time, or unrolled."""

    index: Index
    width: int = 1
    tail: int = 1  # lanes of the masked steps that finish an extent of unknown size
    unrolled: bool = False
    alignment: int = 1  # every vector starts at a multiple of this

    @property
    def step_widths(self) -> list[int]:
        """The number of lanes of each kind of step: whole ones, and those of the tail."""
        extent = self.index.extent
        if not isinstance(extent, int):
            return list(dict.fromkeys([self.width, self.tail]))
        whole = [self.width] if extent >= self.width else []
        return [*whole, extent % self.width] if extent % self.width else whole


@dataclass(frozen=True)
class ReductionLoops:
    """The loops of a reduction, outermost first.

    In a vertical reduction each lane has a result of its own. A horizontal one has a single result,
    and its innermost loop runs across the lanes.
    """

    loops: tuple[Loop, ...]
    is_vertical: bool

    def serves(self, reduction: Reduce, is_vertical: bool) -> bool:
        indices = {loop.index for loop in self.loops}
        return is_vertical == self.is_vertical and indices == set(reduction.over)
