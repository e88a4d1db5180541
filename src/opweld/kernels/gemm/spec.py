"""A contraction, described by the indices at which its operands are read."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Self

from opweld.formula import expr
from opweld.formula.expr import Expr, Reduce
from opweld.formula.field import At
from opweld.tensor.dims import Dim, Index, indices_of, stride_of
from opweld.tensor.evaluation import substitute
from opweld.tensor.memory import TensorView


@dataclass(frozen=True, kw_only=True)
class ContractionSpec:
    """result[*outer, column] = the sum over `summed` of a[a_at] * b[b_at]

    For a batched matmul, `outer` is (batch, m), `summed` is (k,) and `column` is n. Only B varies
    with `column`.
    """

    outer: tuple[Index, ...]
    summed: tuple[Index, ...]
    column: Index
    a_at: At
    b_at: At
    a_order: Sequence[int]  # the axes of A in a copy of it, outermost first
    # Whether A is worth copying when it is not consecutive along the last axis of `a_order`.
    prefers_contiguous_a: bool = False
    # The axes along which `a_at` leaves A, which is zero there, each with the range that is read.
    borders: Mapping[int, tuple[Dim, Dim]] = field(default_factory=dict)

    @property
    def is_k_contiguous(self) -> bool:
        """Whether the innermost sum reads consecutive elements of a copy of A."""
        return stride_of(self.a_at[self.a_order[-1]], self.summed[-1]) == 1

    @property
    def has_many_rows(self) -> bool:
        """Whether a number of rows that is unknown can be expected to be in the hundreds."""
        return False

    def merges_inner_sums(self, depth: int) -> bool:
        """Whether the last two indices of the sum should be run as one, for a dot-product
        instruction that takes `depth` elements at once."""
        return False

    def b_order(self, *last: Index) -> list[int]:
        """The axes of B, ending with those that these indices run along."""
        used = list(map(indices_of, self.b_at))
        return sorted(range(len(used)), key=lambda axis: [i in used[axis] for i in last[::-1]])

    def sum_of(self, term: Expr) -> Expr:
        over = tuple(index for index in self.summed if index.extent != 1)
        (term,) = expr.substitute([term], dict.fromkeys(set(self.summed) - set(over), 0))
        return Reduce(term.dtype, (term,), "add", over) if over else term

    def renamed(self, indices: Mapping[Index, Dim]) -> Self:
        """With some indices replaced in the operands' coordinates."""
        a_at, b_at = (tuple(substitute(i, indices) for i in at) for at in (self.a_at, self.b_at))
        return replace(self, a_at=a_at, b_at=b_at)

    def a_view(self, a: TensorView) -> TensorView:
        """A with the axes (*outer, *summed)."""
        return _with_axes(a, self.a_at, (*self.outer, *self.summed))

    def b_view(self, b: TensorView) -> TensorView:
        """B with the axes (*outer, *summed, column)."""
        return _with_axes(b, self.b_at, (*self.outer, *self.summed, self.column))

    def b_matrices(self, b: TensorView) -> TensorView:
        """B with the axes (*summed, column), after those of `outer` that it varies with."""
        used = frozenset().union(*map(indices_of, self.b_at))
        batch = (index for index in self.outer if index in used)
        return _with_axes(b, self.b_at, (*batch, *self.summed, self.column))


def _with_axes(view: TensorView, at: At, axes: Sequence[Index]) -> TensorView:
    """The elements `view[at]`, as a strided tensor with one axis for each index."""
    position = view.layout.locate(at)
    strides = [stride_of(position, index) or 0 for index in axes]
    start = substitute(position, dict.fromkeys(axes, 0)) - view.layout.offset
    return view.viewed(view.layout.restrided([index.extent for index in axes], strides, start))
