"""Format tags such as `acdb` or `ABcd4b16a4b`.

Letters name the axes from the outermost in memory to the innermost. An axis in capitals is also
cut into blocks, which follow as a size and a letter each.
"""

import re

from opweld.errors import require


def parse_tag(tag: str, rank: int) -> tuple[list[int], list[tuple[int, int]]]:
    """The order of the axes, and the inner blocks as (size, axis)."""
    found = re.fullmatch(r"([a-zA-Z]*)((?:[1-9]\d*[a-z])*)", tag)
    require(found, f"{tag!r} is not a format tag such as 'acdb' or 'aBcd8b'")
    assert found
    order = [ord(letter) - ord("a") for letter in found[1].lower()]
    blocks = [(int(n), ord(x) - ord("a")) for n, x in re.findall(r"(\d+)([a-z])", found[2])]
    require(sorted(order) == list(range(rank)), f"tag {tag!r} must name each of {rank} axes once")
    blocked = {axis for axis, letter in zip(order, found[1], strict=True) if letter.isupper()}
    require(
        blocked == {axis for _, axis in blocks},
        f"in tag {tag!r}, the axes in capitals must be those that have blocks",
    )
    return order, blocks
