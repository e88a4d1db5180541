"""Choose the sizes of the FFTs that make up a transform.

A length is smooth if it is a product of the radices. Any other needs Bluestein's algorithm, and a
smooth size to convolve in. A symbolic length gets a plan for each case, and the sizes of the plan
that does not apply come out as 0, so that its kernels have no tasks.
"""

import math
from dataclasses import dataclass
from itertools import count

from opweld.tensor.dims import Argument, Dim, ceil_div, maximum, minimum, static

RADICES = (4, 2, 3, 5, 7, 11, 13)  # the code of a butterfly grows with the square of its radix
# A symbolic length counts as smooth if it divides this, as those that are usual in audio do.
_SMOOTH = 2**31 * 3**2 * 5**4 * 7**2
_MOST_DOUBLINGS = 16  # of one side, which reaches twice the longest transform


@dataclass(frozen=True)
class Factors:
    """A smooth size as `height * width`, both products of the `radices`."""

    height: Dim
    width: Dim
    radices: tuple[int, ...]

    @property
    def size(self) -> Dim:
        return self.height * self.width


def exact_factors(length: Dim, lanes: int) -> Factors | None:
    """Of the length itself, unless it is known not to be smooth."""
    if isinstance(length, int):
        return _squarest(length, lanes) if _is_smooth(length) else None
    # The height doubles while it divides the length and is below its square root.
    steps = (2**k * _divides(2 ** (k + 1), length) * _exceeds(length, 4**k) for k in range(10))
    height = Argument(_divides(length, _SMOOTH) * Argument(1 + sum(steps)))
    return Factors(height, Argument(maximum(length, 0) // height), (4, 2, 3, 5, 7))


def convolution_factors(length: Dim, least: Dim, lanes: int) -> Factors | None:
    """Of a size of at least `least`, unless the length is known to be smooth."""
    if isinstance(length, int) and isinstance(least, int):
        if _is_smooth(length):
            return None
        unit = 2 ** (least.bit_length() // 2)  # few sizes are tried, and they fill whole vectors
        sizes = count(-(-least // unit) * unit, unit)
        return _squarest(next(size for size in sizes if _is_smooth(size, (2, 3, 5))), lanes)
    # The sides double in turn, up to the first power of two that is large enough.
    is_needed = 1 - _divides(length, _SMOOTH)
    height, width = (
        Argument(1 + sum(2**k * _exceeds(least, turn * 4**k) for k in range(_MOST_DOUBLINGS)))
        for turn in (1, 2)
    )
    height, width = (Argument(maximum(is_needed, 0) * side) for side in (height, width))
    return Factors(height, width, (4, 2))


def _is_smooth(size: int, radices: tuple[int, ...] = RADICES) -> bool:
    return pow(math.prod(radices), size.bit_length(), size) == 0


def _squarest(size: int, lanes: int) -> Factors:
    """Short sides stay in the cache, and those that fill their vectors waste no lanes."""

    def cost(height: int) -> Dim:
        width = size // height
        return (ceil_div(width, lanes) + 1) * height + (ceil_div(height, lanes) + 1) * width

    heights = (n for n in range(1, math.isqrt(size) + 1) if size % n == 0)
    height = min(heights, key=lambda n: static(cost(n)))
    return Factors(height, size // height, RADICES)


def _exceeds(size: Dim, bound: int) -> Dim:
    """1 or 0."""
    return minimum(maximum(size - bound, 0), 1)


def _divides(divisor: Dim, size: Dim) -> Dim:
    """1 or 0."""
    return maximum(1 - size % divisor, 0)
