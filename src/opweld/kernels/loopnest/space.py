"""An iteration space: split and merge its loop indices to suit the addresses in it.

Splitting an index removes the divisions that reshapes and groups leave in addresses. Merging two
(loop collapsing) gives longer loops, so that a 7x7 image fills vectors as well as a row of 49.
"""

from collections.abc import Iterator, Mapping, Sequence

from opweld.formula.expr import Expr, Load, Position, Reduce, substitute, walk
from opweld.kernels.codegen.plan import Store
from opweld.tensor.dims import Call, Dim, Index, at_most, atoms_of, indices_of, stride_of


class IterationSpace:
    """Stores, and any other expressions, whose indices can be replaced all at once."""

    def __init__(self, stores: Sequence[Store], others: Sequence[Expr] = ()) -> None:
        self._count = len(stores)
        self._roots = [*(s.to for s in stores), *(s.value for s in stores), *others]

    @property
    def stores(self) -> tuple[Store, ...]:
        pairs = zip(self._roots[: self._count], self._roots[self._count :], strict=False)
        return tuple(Store.at(to, value) for to, value in pairs)

    @property
    def others(self) -> list[Expr]:
        return self._roots[2 * self._count :]

    @property
    def loads(self) -> list[Load]:
        """Every access to memory, stores first."""
        return [expr for expr in walk(self._roots) if isinstance(expr, Load)]

    @property
    def reductions(self) -> list[Reduce]:
        return [expr for expr in walk(self._roots) if isinstance(expr, Reduce)]

    def _dims(self) -> Iterator[Dim]:
        for expr in walk(self._roots):
            if isinstance(expr, Load | Position):
                yield expr.offset if isinstance(expr, Load) else expr.value

    def substitute(self, values: Mapping[Index, Dim]) -> None:
        self._roots = substitute(self._roots, values)

    def split(self, loops: Sequence[Index], whole: Sequence[Index] = ()) -> list[Index]:
        """Cut indices, those of reductions too, where they are divided. Returns the new loops."""
        loops = list(loops)
        while found := next((cut for cut in self._cuts() if cut[0] not in whole), None):
            index, size = found
            outer, inner = Index(index.extent // size), Index(size)
            self.substitute({index: outer * size + inner})
            if index in loops:
                loops[loops.index(index) : loops.index(index) + 1] = outer, inner
        return loops

    def _cuts(self) -> Iterator[tuple[Index, Dim]]:
        for atom in (atom for dim in self._dims() for atom in atoms_of(dim)):
            if isinstance(atom, Call) and atom.function == "floor":
                for index in sorted(indices_of(atom.left), key=lambda i: i.key):
                    step = stride_of(atom.left, index)
                    if step and atom.right % step == 0 and not indices_of(step):
                        size = atom.right // step
                        whole = size not in (1, index.extent) and index.extent % size == 0
                        if whole and index.extent != 0 and not at_most(size, 0):
                            yield index, size

    def merge(self, loops: Sequence[Index]) -> list[Index]:
        """Join neighbours that every address steps through as one, and drop extents of 1."""
        if ones := {index: 0 for index in loops if index.extent == 1}:
            self.substitute(ones)
        merged: list[Index] = []
        for index in (index for index in loops if index not in ones):
            if merged and all(_continues(dim, merged[-1], index) for dim in self._dims()):
                outer = merged.pop()
                inner, index = index, Index(outer.extent * index.extent)
                self.substitute({outer: 0, inner: index})
            merged.append(index)
        return merged


def _continues(dim: Dim, outer: Index, inner: Index) -> bool:
    step = stride_of(dim, inner)
    return step is not None and stride_of(dim, outer) == step * inner.extent


def substitute_stores(stores: Sequence[Store], values: Mapping[Index, Dim]) -> tuple[Store, ...]:
    space = IterationSpace(stores)
    space.substitute(values)
    return space.stores
