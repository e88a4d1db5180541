"""Move tokens between the three forms of a batch, by gathers through a few small tables.

padded     a b . .      c . d .      [sequences, positions]
packed     a b c d                   [1, count]
ragged     a b          c d          [sequences, longest]: each sequence's tokens come first
"""

from opweld import ops
from opweld.analysis.row_wise import SubAxis
from opweld.ir.graph import Value
from opweld.padding.axes import TokenAxes
from opweld.passes.simplify_views import viewed
from opweld.tensor.dims import Computed, Dim, Shape, minimum, product
from opweld.tensor.dtypes import s64

COUNT, LONGEST = Computed("tokens"), Computed("longest")


class TokenTables:
    """`sizes` holds `COUNT` and `LONGEST`, which are never 0 unless the padded batch is empty."""

    def __init__(self, kept: Value) -> None:
        """`kept` is [sequences, positions]."""
        self.kept, (self.batch, self.length) = kept, kept.shape
        flags = ops.Cast()(kept, dtype=s64)
        self.lengths = lengths = ops.ReduceSum(axes=[1], keep_dims=True)(flags)
        ends = ops.Cumulative(axis=0)(lengths)
        starts = ends - lengths
        sizes = (kind(axes=[0])(lengths) for kind in (ops.ReduceSum, ops.ReduceMax))
        least = ops.Sizes(values=(minimum(kept.type.size, 1),))(dtype=s64)
        self.sizes = ops.Maximum()(ops.Concat(axis=0)(*sizes), least)

        # Where each packed token lies in the other two forms, and the reverse.
        self._in_padded = ops.NonZero(count=COUNT)(kept).transpose(1, 0)
        sequence, position = (
            ops.Slice(starts=(0, at), shape=(COUNT, 1), steps=(1, 1))(self._in_padded)
            for at in (0, 1)
        )
        rank = ops.Iota(count=COUNT)(dtype=s64).reshape(COUNT, 1) - ops.GatherND()(starts, sequence)
        self._in_ragged = ops.Concat(axis=1)(sequence, rank)
        self._of_padded = ops.Maximum()(starts + ops.Cumulative(axis=1)(flags) - 1, 0)
        slots = ops.Minimum()(starts + ops.Iota(count=LONGEST)(dtype=s64), ends - 1)
        self._of_ragged = ops.Maximum()(slots, 0)
        self._positions = ops.Gather()(position.reshape(COUNT), self._of_ragged)

    def packed(self, padded: Value, axes: TokenAxes) -> Value:
        return self._packed(padded, axes, self._in_padded)

    def packed_from_ragged(self, ragged: Value, axes: TokenAxes) -> Value:
        longest = axes._replace(position=axes.position._replace(extent=LONGEST))
        return self._packed(ragged, longest, self._in_ragged)

    def padded(self, packed: Value, axes: TokenAxes, shape: Shape, wanted: Value) -> Value:
        """`shape` is the padded one. Tokens that are not `wanted` are zeros."""
        split = _SplitShape(shape, axes)
        rows = ops.Gather()(split.rows_of(packed), self._of_padded)
        flags = wanted.reshape(*wanted.shape, *[1] * len(split.rest))
        return split.joined(ops.Select()(flags, rows, Value.rounded(0, rows.dtype)))

    def ragged(self, packed: Value, axes: TokenAxes, shape: Shape) -> Value:
        """After a sequence's end, its last token repeats."""
        split = _SplitShape(shape, axes)
        return split.joined(ops.Gather()(split.rows_of(packed), self._of_ragged))

    def ragged_matrices(self, x: Value, scores: Shape, batch: SubAxis | None) -> Value:
        """An operand that broadcasts against the scores, such as their mask."""
        positions = self.by_sequence(self._positions, scores, batch)
        for axis in (-1, -2)[: x.rank]:
            if x.shape[axis] != 1:
                along = _reshaped(positions, (*positions.shape[:-2], LONGEST, 1))
                sizes = (1,) * (len(scores) - x.rank) + x.shape
                outer = [n if m == 1 else m for m, n in zip(sizes[:-2], along.shape, strict=False)]
                whole = [*outer, *sizes[-2:]]
                x, whole[axis] = viewed(ops.Expand(shape=whole), x), LONGEST
                indices = viewed(ops.Expand(shape=whole), along if axis == -2 else positions)
                x = ops.GatherElements(axis=axis)(x, indices)
        return x

    def by_sequence(self, table: Value, scores: Shape, batch: SubAxis | None) -> Value:
        """A table [sequences, n] as [..., 1, n], to broadcast against the scores."""
        shape: list[Dim] = [*[1] * (len(scores) - 1), table.shape[1]]
        if batch:
            shape[batch.axis] = size = scores[batch.axis]
            copies = size // (batch.extent * batch.inner), batch.extent, batch.inner, shape[-1]
            table = viewed(ops.Expand(shape=copies), table.reshape(self.batch, 1, shape[-1]))
        return _reshaped(table, tuple(shape))

    def _packed(self, x: Value, axes: TokenAxes, places: Value) -> Value:
        split = _SplitShape(x.shape, axes)
        whole = (self.batch, axes.position.extent, *split.rest)
        rows = ops.GatherND()(viewed(ops.Expand(shape=whole), split.tokens_first(x)), places)
        return split.joined(_reshaped(rows, (1, *rows.shape)))


class _SplitShape:
    """A shape with the batch and the position cut out as axes of their own, at the front."""

    def __init__(self, shape: Shape, axes: TokenAxes) -> None:
        self._sizes: list[Dim] = [] if axes.batch else [1]
        self._groups, places = list[range](), {}
        for axis, size in enumerate(shape):
            first = len(self._sizes)
            own = [part for part in axes.parts if part.axis == axis]
            for part in own[::-1] if len(own) > 1 and not _encloses(*own) else own:
                self._sizes += [size // (part.inner * part.extent), part.extent]
                places[part], size = len(self._sizes) - 1, part.inner
            self._sizes.append(size)
            self._groups.append(range(first, len(self._sizes)))
        self._front = [places[axes.batch] if axes.batch else 0, places[axes.position]]
        others = (at for at in range(len(self._sizes)) if at not in self._front)
        self._real = [at for at in others if self._sizes[at] != 1]
        self.rest = tuple(self._sizes[at] for at in self._real)

    def tokens_first(self, x: Value, tokens: Shape = ()) -> Value:
        """As [sequences, positions, *rest]. `tokens` are those two sizes, if they have changed."""
        sizes = self._with(tokens)
        order = [*self._front, *self._real]
        split = _reshaped(x, tuple(sizes[at] for at in sorted(order)))
        return viewed(ops.StaticTranspose(order=tuple(map(sorted(order).index, order))), split)

    def rows_of(self, packed: Value) -> Value:
        return _reshaped(self.tokens_first(packed, (1, COUNT)), (COUNT, *self.rest))

    def joined(self, x: Value) -> Value:
        """The reverse of `tokens_first`."""
        sizes, order = self._with(x.shape[:2]), [*self._front, *self._real]
        split = viewed(ops.StaticTranspose(order=tuple(map(order.index, sorted(order)))), x)
        return _reshaped(split, tuple(product(sizes[at] for at in group) for group in self._groups))

    def _with(self, tokens: Shape) -> list[Dim]:
        changed = dict(zip(self._front, tokens, strict=False))
        return [changed.get(at, size) for at, size in enumerate(self._sizes)]


def _encloses(outer: SubAxis, inner: SubAxis) -> bool:
    return outer.inner % (inner.inner * inner.extent) == 0


def _reshaped(x: Value, shape: Shape) -> Value:
    return viewed(ops.StaticReshape(shape=shape, special_zero=False), x)
