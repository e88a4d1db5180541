"""Named fusions, in order of priority."""

from collections.abc import Callable
from dataclasses import dataclass
from enum import IntEnum

from opweld.match.patterns import Pattern


class Tier(IntEnum):
    """Higher tiers choose first. Within one, the order of declaration decides."""

    CHAIN = 10  # only pointwise ops
    ANCHORED = 20  # one op and its post-ops
    BLOCK = 30  # several heavy ops


@dataclass(frozen=True)
class Fusion:
    name: str
    priority: int
    kind: str  # of the partitions that it makes
    pattern: Pattern


FUSIONS: dict[str, Fusion] = {}


def fusion(priority: int, kind: str) -> Callable[[Callable[[], Pattern]], Fusion]:
    """Register the pattern that a function returns, under the function's name."""

    def register(make: Callable[[], Pattern]) -> Fusion:
        FUSIONS[make.__name__] = Fusion(make.__name__, priority, kind, make())
        return FUSIONS[make.__name__]

    return register
