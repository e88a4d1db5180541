"""A graph as a list that reads from top to bottom, with its edges in lanes beside it.

A drawing in two dimensions is a tangle at a thousand nodes. A list stays a list: it scrolls, it
can be searched, and each row opens to show its details.
"""

from collections import defaultdict
from collections.abc import Hashable, Iterable, Sequence
from dataclasses import dataclass
from typing import Literal
from xml.etree.ElementTree import Element

from opweld.display import lanes
from opweld.display.markup import Content, bar, fragment, tag

MOST_NOTEBOOK_ROWS = 1500  # a notebook saves its outputs, and a row takes about a kilobyte
HUES = (215, 30, 150, 300, 95, 0, 185, 260, 55, 335)  # each far from those just before it


@dataclass(frozen=True)
class Row:
    key: Hashable
    title: str
    role: Literal["input", "output", "step", "free"] = "step"  # what is free costs no time
    reads: tuple[Hashable, ...] = ()  # the keys of earlier rows
    number: str = ""
    family: str = ""  # rows of one family share a colour
    name: str = ""
    result: str = ""
    details: tuple[tuple[str, Sequence[str]], ...] = ()  # headings, each with its lines
    warning: str = ""
    share: float | None = None  # of the time


def terminal(
    role: Literal["input", "output"], name: str, tensor: str, reads: Iterable[Hashable] = ()
) -> Row:
    """The row of an input or output. Its key is `(role, name)`."""
    details = (("name", [name]), ("tensor", [tensor]))
    return Row((role, name), name, role, tuple(reads), family=role, result=tensor, details=details)


def colours(rows: Iterable[Row]) -> dict[str, str]:
    """The style that colours each family. The one that takes most time has the first colour."""
    shares = defaultdict[str, float](float)
    for row in rows:
        if row.role == "step":
            shares[row.family] += row.share or 0
    ranked = sorted(shares, key=lambda family: -shares[family])
    return {family: f"--ow-hue:{HUES[n % len(HUES)]}" for n, family in enumerate(ranked)}


def arranged(rows: Sequence[Row]) -> list[Row]:
    """Each input right before its first reader, and each output right after its producer."""
    waiting = {row.key: row for row in rows if row.role == "input"}
    results = defaultdict[Hashable, list[Row]](list)
    for row in rows:
        if row.role == "output":
            results[row.reads[0] if row.reads else None].append(row)
    order: list[Row] = []
    for row in rows:
        if row.role not in ("input", "output"):
            order += [waiting.pop(key) for key in row.reads if key in waiting]
            order.append(row)
    order = [*waiting.values(), *order]
    return [each for row in order for each in (row, *results[row.key])] + results[None]


class Flow:
    """With `linked`, rows have ids and refer to each other by links."""

    def __init__(self, rows: Sequence[Row], linked: bool) -> None:
        self.rows, self.linked, self.colours = arranged(rows), linked, colours(rows)
        self.positions = {row.key: at for at, row in enumerate(self.rows)}
        self.sources = [sorted({self.positions[key] for key in row.reads}) for row in self.rows]
        self.readers: list[list[int]] = [[] for _ in self.rows]
        for at, sources in enumerate(self.sources):
            for source in sources:
                self.readers[source].append(at)
        self.longest = max((row.share or 0 for row in rows), default=0)

    def draw(self, most_rows: int | None = None) -> Element:
        slices, count = lanes.route(self.readers)
        items = (self._item(at, part.draw(count)) for at, part in enumerate(slices[:most_rows]))
        kind = "ol.ow-flow.ow-timed" if self.longest else "ol.ow-flow"
        return tag(kind, *items, style=f"--ow-gutter:{lanes.width(count)}px")

    def anchor(self, row: Row) -> str:
        return f"row-{self.positions[row.key]}"

    def _item(self, at: int, edges: Element) -> Element:
        row = self.rows[at]
        return tag(
            f"li.ow-{row.role}",
            edges,
            tag("details", self._summary(row), self._details(at)),
            id=self.anchor(row) if self.linked else None,
            style=self.colours[row.family] if row.role == "step" else None,
            data_share=f"{row.share:.6f}" if row.share else None,
        )

    def _summary(self, row: Row) -> Element:
        family = tag("span.ow-family", row.family) if row.family else None
        warning = tag("span.ow-warning", row.warning) if row.warning else None
        return tag(
            "summary",
            tag("span.ow-number", row.number),
            tag("span.ow-what", family, tag("span.ow-title", row.title), warning),
            tag("span.ow-name", tag("bdi", row.name)),
            tag("span.ow-result", row.result),
            bar(row.share, self.longest) if row.share else None,
        )

    def _details(self, at: int) -> Element:
        details: list[tuple[str, Sequence[Content]]] = [
            *self.rows[at].details,
            ("reads", [self._reference(self.rows[source]) for source in self.sources[at]]),
            ("read by", [self._reference(self.rows[reader]) for reader in self.readers[at]]),
        ]
        parts: list[Element] = []
        for heading, lines in details:
            if lines:
                parts += [tag("dt", heading), *(tag("dd", line) for line in lines)]
        return tag("dl", *parts)

    def _reference(self, row: Row) -> Content:
        text = f"{row.number or row.family} {row.title}"
        return tag("a", text, href=f"#{self.anchor(row)}") if self.linked else text


def notebook_flow(heading: str, rows: Sequence[Row], notes: Iterable[str] = ()) -> str:
    if len(rows) > MOST_NOTEBOOK_ROWS:
        heading += f" (the first {MOST_NOTEBOOK_ROWS} of {len(rows)} rows)"
    return fragment(heading, Flow(rows, linked=False).draw(MOST_NOTEBOOK_ROWS), notes)
