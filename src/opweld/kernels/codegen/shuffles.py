"""Strided loads as vector loads and a shuffle, in place of a gather.

A stride of 2, a reversal and `i // 2` all read a short run of memory in a fixed pattern.
"""

from collections.abc import Sequence
from functools import lru_cache, reduce

from opweld.jit.convert import widen
from opweld.jit.memory import Pointer
from opweld.jit.values import Val, const, shuffle
from opweld.tensor.dims import Dim, Index, stride_of
from opweld.tensor.dtypes import s32
from opweld.tensor.evaluation import substitute

WIDEST_RUN = 4  # elements of memory for each lane: beyond that, a gather loads less


@lru_cache(maxsize=1024)
def lane_offsets(dim: Dim, index: Index, lanes: int, alignment: int = 1) -> tuple[int, ...] | None:
    """How far each lane is from the first, if that is the same in every vector along `index`.

    The vectors start at multiples of `alignment`.
    """
    if (stride := stride_of(dim, index)) is not None:
        return tuple(stride * lane for lane in range(lanes)) if isinstance(stride, int) else None
    start, offsets = Index(index.extent) * alignment, []
    first = substitute(dim, {index: start})
    for lane in range(lanes):
        offset = substitute(dim, {index: start + lane}) - first
        if not isinstance(offset, int):
            return None
        offsets.append(offset)
    return tuple(offsets)


def run_length(offsets: Sequence[int]) -> int:
    return max(offsets) - min(offsets) + 1


def is_near(offsets: Sequence[int]) -> bool:
    return run_length(offsets) <= WIDEST_RUN * len(offsets)


def load_near(first: Pointer, offsets: Sequence[int], mask: Val | None) -> Val:
    """`first[offset]` for each offset. Nothing outside the run of the wanted lanes is read."""
    low, length = min(offsets), run_length(offsets)
    size = 1 << min(length, len(offsets)).bit_length() - 1
    # The last piece overlaps the one before it, so as to end with the run.
    starts = [min(start, length - size) for start in range(0, length, size)]
    # Which piece each lane comes from, and its position in the pieces laid end to end.
    homes = [(offset - low) // size for offset in offsets]
    places = [k * size + offset - low - starts[k] for k, offset in zip(homes, offsets, strict=True)]
    pieces = [
        (first + (low + start)).load_bits(size, _wanted(mask, places, k * size, size))
        for k, start in enumerate(starts)
    ]
    while len(pieces) > 2:
        pairs = zip(pieces[::2], [*pieces[1::2], pieces[-1]], strict=False)
        pieces = [shuffle(a, b, range(2 * a.lanes)) for a, b in pairs]
    return widen(shuffle(pieces[0], pieces[-1], places), first.dtype)


def _wanted(mask: Val | None, places: Sequence[int], start: int, size: int) -> Val | None:
    """Which elements of a piece are read by a lane of the mask."""
    if mask is None or mask.lanes == 1:
        return mask
    flags, never = -mask.to(s32), const(0, s32, mask.lanes)
    readers = [[lane for lane, p in enumerate(places) if p == start + i] for i in range(size)]
    turns = (
        shuffle(flags, never, [own[turn] if turn < len(own) else mask.lanes for own in readers])
        for turn in range(max(1, *map(len, readers)))
    )
    return reduce(lambda a, b: a | b, turns) < 0
