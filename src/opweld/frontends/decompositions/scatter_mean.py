"""A scatter that averages: one that adds, divided by one that counts."""

from opweld import ops
from opweld.errors import require
from opweld.frontends.decompositions.tensors import cast, full
from opweld.ir.graph import Value
from opweld.ir.op import Op
from opweld.tensor.dtypes import boolean, f64, s64
from opweld.tensor.shapes import may_fit

_WORD = 1 << 32
_MOST_UPDATES = 1 << 30  # a sum of this many words, and a carry, fit in 63 bits


def scatter_mean(scatter: Op, src: Value, indices: Value, updates: Value) -> Value:
    """Each element of `src` counts once beside its updates. Integers round down."""
    scatter.infer([src.type, indices.type, updates.type])
    require(src.dtype is not boolean, "booleans have no mean; cast them to numbers")
    add = scatter.replace(reduction="add")
    counts = add(full(src.shape, 1, s64), indices, full(updates.shape, 1, s64))
    if src.dtype.is_float:
        totals = add(cast(src, f64), indices, cast(updates, f64))
        return cast(totals / cast(counts, f64), src.dtype)
    few = may_fit(updates.type.size, _MOST_UPDATES)
    require(few, f"updates are {updates.type}; a mean of integers takes at most {_MOST_UPDATES:,}")
    # A long division in two words, since the whole sum could overflow.
    pairs = zip(_words(src), _words(updates), strict=True)
    high, low = (add(own, indices, added) for own, added in pairs)
    carry = ops.Remainder()(high, counts)
    return cast((high - carry) / counts * _WORD + (carry * _WORD + low) / counts, src.dtype)


def _words(x: Value) -> tuple[Value, Value]:
    """The high and the low 32 bits, as s64. Only the high ones may be negative."""
    x = x if x.dtype.bits == 64 else cast(x, s64)
    low = ops.And()(x, _WORD - 1)
    return cast((x - low) / _WORD, s64), cast(low, s64)
