"""Route the edges of a graph whose nodes stand in one column, producers above their readers.

An edge to the next row goes straight down. All other edges from one row share a lane beside the
column, which branches into each reader. Short edges get the inner lanes, so that nested blocks
look nested. Each row draws its own slice of the lanes, so rows may grow without any new layout.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from xml.etree.ElementTree import Element

from opweld.display.markup import tag

MOST_LANES = 12  # more cannot be followed by eye. The longest edges go without, and end in stubs
MARGIN, PITCH = 14, 8  # pixels from the dots to the first lane, and from one lane to the next
MIDDLE, BEND = 14, 7  # pixels from a row's top to its dot, and the radius of a corner
BOTTOM = 99999  # below any row, which cuts its lines off at its own height


@dataclass
class RowEdges:
    """What one row shows of the edges. Each stroke is an SVG path and the row that it comes from.

    The dot is at x = 0, and lanes lie to its left.
    """

    strokes: list[tuple[str, int]] = field(default_factory=list)
    stubs: list[str] = field(default_factory=list)

    def draw(self, lanes: int) -> Element:
        lines = (tag("path", d=path, data_source=str(source)) for path, source in self.strokes)
        stubs = (tag("path.ow-stub", d=path) for path in dict.fromkeys(self.stubs))
        dot = tag("circle", cy=str(MIDDLE), r="4")
        group = tag("g", *lines, *stubs, dot, transform=f"translate({width(lanes) - PITCH})")
        return tag("svg", group, width=str(width(lanes)), aria_hidden="true")


def width(lanes: int) -> int:
    return MARGIN + (lanes + 1) * PITCH


def route(readers: Sequence[Sequence[int]]) -> tuple[list[RowEdges], int]:
    """Each row's slice and the number of lanes, given the rows that read each row, in order."""
    slices = [RowEdges() for _ in readers]
    far = {row: [r for r in found if r > row + 1] for row, found in enumerate(readers)}
    lanes = assign_lanes({row: found[-1] for row, found in far.items() if found})
    for row, found in enumerate(readers):
        if row + 1 in found:
            slices[row].strokes.append((f"M0 {MIDDLE}V{BOTTOM}", row))
            slices[row + 1].strokes.append((f"M0 0V{MIDDLE}", row))
        if row in lanes:
            for at, path in _lane(row, far[row], -MARGIN - PITCH * lanes[row]):
                slices[at].strokes.append((path, row))
        elif far[row]:
            slices[row].stubs.append(f"M0 {MIDDLE}l{-BEND} {MIDDLE - 2}")
            for reader in far[row]:
                slices[reader].stubs.append(f"M0 {MIDDLE}l{-BEND} {2 - MIDDLE}")
    return slices, max(lanes.values(), default=-1) + 1


def assign_lanes(ends: dict[int, int]) -> dict[int, int]:
    """A lane for each span of rows that finds one. A span may start where another ends."""
    taken, lanes = [0] * MOST_LANES, {}  # for each lane, a bit for each gap between rows
    for start in sorted(ends, key=lambda row: ends[row] - row):
        gaps = (1 << ends[start]) - (1 << start)
        lane = next((lane for lane, used in enumerate(taken) if not used & gaps), None)
        if lane is not None:
            taken[lane] |= gaps
            lanes[start] = lane
    return lanes


def _lane(source: int, readers: Sequence[int], x: int) -> Iterator[tuple[int, str]]:
    """The path in each row. It leaves below a dot's middle and arrives above, to show its way."""
    leaves, arrives = MIDDLE + 2, MIDDLE - 2
    yield source, f"M0 {leaves}H{x + BEND}q{-BEND} 0 {-BEND} {BEND}V{BOTTOM}"
    branch, branching = f"M{x} 0V{arrives - BEND}q0 {BEND} {BEND} {BEND}H0", set(readers)
    for row in range(source + 1, readers[-1]):
        yield row, f"M{x} 0V{BOTTOM}" + (branch if row in branching else "")
    yield readers[-1], branch
