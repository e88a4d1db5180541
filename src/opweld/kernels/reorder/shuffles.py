"""The ways to turn the rows of a tile into its columns, in registers.

They move bits in the source's type and know nothing of addresses: `load(row, column, count)` gives
the cells of a row from a column on. Each yields vectors in the result's order, together with the
first column that the vector holds.
"""

from collections.abc import Callable, Iterator
from typing import TypeAlias

from opweld.jit.lanes import joined, padded, part, transposed_squares
from opweld.jit.values import Val, const, shuffle
from opweld.kernels.reorder.tiling import HALF, ReorderTile
from opweld.tensor.dtypes import u8, u16, u32, u64

RowLoader: TypeAlias = Callable[[int, int, int], Val]

_WORDS = {8: u8, 16: u16, 32: u32, 64: u64}


def rearranged(
    tile: ReorderTile, load: RowLoader, element_bits: int, register: int
) -> Iterator[tuple[int, Val]]:
    rows, columns, run = tile.shape
    if tile.method == "interleave":
        whole = joined([load(row, 0, columns) for row in range(rows)])
        cells = [row * columns + column for column in range(columns) for row in range(rows)]
        yield 0, _picked(whole, cells, run)
    elif tile.method == "deinterleave":
        whole = load(0, 0, rows * columns)
        for column in range(columns):
            yield column, _picked(whole, list(range(column, rows * columns, columns)), run)
    else:
        side = max(8 * HALF // (run * element_bits), 1) if rows > 1 else 1
        for done, start, count in _windows(columns, side):
            pieces = [load(row, start, count) for row in range(rows)]
            found = [joined(pieces)] if count == 1 else _columns(pieces, run, side, register)
            yield from ((column, found[column - start]) for column in range(done, start + count))


def _picked(vector: Val, cells: list[int], run: int) -> Val:
    return shuffle(vector, None, [cell * run + lane for cell in cells for lane in range(run)])


def _windows(columns: int, most: int) -> Iterator[tuple[int, int, int]]:
    """Cover the columns with powers of two, as (columns done, start, count)."""
    done = 0
    while done < columns:
        count = min(1 << (columns - done - 1).bit_length(), 1 << columns.bit_length() - 1, most)
        yield done, min(done, columns - count), count
        done += count


def _columns(rows: list[Val], run: int, side: int, register: int) -> list[Val]:
    """Transpose rows of at most `side` cells, which is half a register on x86.

    The rows that belong in the upper halves are loaded straight into them, so no shuffle has to
    cross between halves.
    """
    element = rows[0].dtype
    word = _WORDS[run * element.bits]
    cells = [padded(row.bitcast(word), side) for row in rows]
    squares = min(register // HALF, 1 << ((len(rows) - 1) // side).bit_length())
    height = squares * side
    cells += [const(0, word, side)] * (-len(cells) % height)
    bands = [
        transposed_squares([joined(cells[top + k : top + height : side]) for k in range(side)])
        for top in range(0, len(cells), height)
    ]
    columns = (joined(pieces).bitcast(element) for pieces in zip(*bands, strict=True))
    return [part(column, 0, len(rows) * run) for column in columns]
