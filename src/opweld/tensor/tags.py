"""Format tags such as `acdb`, `ABcd4b16a4b` or `nChw16c`.

Letters name the axes from the outermost in memory to the innermost. An axis in capitals is also
cut into blocks, which follow as a size and a letter each. The usual names differ from `abcd` only
in their alphabet: the letters that a tag uses, in the alphabet's order, are the logical axes.
"""

import re
from collections.abc import Sequence
from string import ascii_lowercase
from typing import NoReturn

from opweld.errors import InvalidError, require
from opweld.tensor.shapes import brief

# Activations, weights, recurrent states and weights, and a plain vector.
_ALPHABETS = ("tncdhw", "goidhw", "ldigonc", "x")
_BLOCK = re.compile(r"([0-9]*)(.?)", re.DOTALL)
_MOST_DIGITS = 18  # what a 64-bit size holds
_LONGEST = 256  # characters; oneDNN's longest tags have about 20


def parse_tag(tag: str, rank: int) -> tuple[list[int], list[tuple[int, int]]]:
    """The order of the axes, and the inner blocks as (size, axis)."""
    if not isinstance(tag, str):
        raise InvalidError(f"{brief(tag)} is not a format tag such as 'acdb' or 'nChw8c'")
    require(len(tag) <= _LONGEST, f"a format tag has {len(tag)} characters; the most is {_LONGEST}")
    outer = re.split("[0-9]", tag)[0]
    axes = _axes(tag, outer, rank)
    blocks: list[tuple[int, int]] = []
    for block in _BLOCK.finditer(tag, len(outer)):
        size, letter = block.groups()
        if not block[0]:
            break
        if not size or size[0] == "0" or len(size) > _MOST_DIGITS:
            _refuse(tag, block.start(), "expected the size of a block, such as 8")
        if letter not in axes:
            _refuse(tag, block.start(2), f"expected the block's axis, one of {', '.join(axes)}")
        if letter in outer:
            _refuse(tag, outer.index(letter), "an axis that has blocks is written in capitals")
        blocks.append((int(size), axes[letter]))
    for at, letter in enumerate(outer):
        if letter.isupper() and all(axis != axes[letter.lower()] for _, axis in blocks):
            _refuse(tag, at, f"an axis in capitals needs a block, such as 8{letter.lower()}")
    return [axes[letter] for letter in outer.lower()], blocks


def spell_tag(order: Sequence[int], blocks: Sequence[tuple[int, int]]) -> str:
    """The tag, in plain letters, that `parse_tag` reads as this."""
    blocked = {axis for _, axis in blocks}
    outer = (ascii_lowercase[a].upper() if a in blocked else ascii_lowercase[a] for a in order)
    return "".join(outer) + "".join(f"{size}{ascii_lowercase[axis]}" for size, axis in blocks)


def _axes(tag: str, outer: str, rank: int) -> dict[str, int]:
    """The logical axis that each letter stands for."""
    letters = [letter.lower() if letter.isascii() else letter for letter in outer]
    alphabets = (ascii_lowercase[:rank], *_ALPHABETS)
    alphabet = max(alphabets, key=lambda known: len(set(known) & set(letters)))
    for at, letter in enumerate(letters):
        if at == rank:
            _refuse(tag, at, f"too many axes for a shape of rank {rank}")
        if letter not in alphabet:
            _refuse(tag, at, f"expected an axis, one of {', '.join(alphabet)}")
        if letter in letters[:at]:
            _refuse(tag, at, "this axis is named twice")
    if len(letters) < rank:
        _refuse(tag, len(letters), f"too few axes for a shape of rank {rank}")
    return {letter: axis for axis, letter in enumerate(sorted(letters, key=alphabet.index))}


def _refuse(tag: str, at: int, rule: str) -> NoReturn:
    raise InvalidError(f"format tag {tag!r}, character {at + 1}: {rule}\n  {tag}\n  {' ' * at}^")
