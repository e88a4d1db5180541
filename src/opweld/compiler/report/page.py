"""One self-contained page about a program: where its time goes, and its graph of partitions."""

from collections import defaultdict
from collections.abc import Iterable, Mapping
from dataclasses import replace
from itertools import islice
from xml.etree.ElementTree import Element

from opweld.compiler.report.explanation import Explanation
from opweld.compiler.report.profile import Group, Profile
from opweld.display.flow import Flow, Row
from opweld.display.markup import Content, bar, document, table, tag

# The value of each choice is the CSS selector of the rows that it keeps.
FILTERS = {
    "li": "All rows",
    ".ow-step": "Those that run kernels",
    ":has(.ow-warning)": "Refusals and near misses",
}
ORDERS = {"run": "In running order", "time": "Slowest first"}


def page(title: str, notes: Iterable[str], explanation: Explanation, profile: Profile) -> str:
    """`profile` is of the program that `explanation` explains."""
    explanation = explanation.at(profile.sizes)
    work = work_of_entries(explanation, profile)
    rows = [_timed(row, work.get(row.key), profile) for row in explanation.rows()]
    flow = Flow(rows, linked=True)
    lines = [explanation.heading, *notes, *profile.summary()]
    ops = tag("summary", "Ops, slowest first"), tag("div.scrolls", profile.op_table())
    kernels = tag("summary", "Kernels, slowest first"), tag("div.scrolls", profile.table())
    rewrites = [(rewrite.name, rewrite.effect) for rewrite in explanation.rewrites]
    return document(
        f"{title} - opweld",
        tag("header", tag("h1", title), *(tag("p", line) for line in lines)),
        tag("h2", "Time"),
        _strip(flow),
        tag("div.families.scrolls", _families(flow, profile.seconds)),
        tag("details.kernels", *ops),
        tag("details.kernels", *kernels),
        *_listing("Rewrites", ["rewrite", "effect"], rewrites),
        *_listing("Sizes", ["name", "formula"], list(explanation.sizes.items())),
        tag("h2", "Partitions"),
        _controls(),
        flow.draw(),
    )


def work_of_entries(explanation: Explanation, profile: Profile) -> dict[object, Group]:
    """The kernels of each entry that has any, by the entry's number."""
    steps = iter(profile.steps)
    return {
        number: Group(tuple(islice(steps, len(entry.kernels))))
        for number, entry in enumerate(explanation.entries)
        if entry.kernels
    }


def _timed(row: Row, work: Group | None, profile: Profile) -> Row:
    if work is None:
        return row
    facts = [f"{work.seconds * 1e3:.3f} ms", f"{work.waiting:.0%} of it waiting"]
    if work.flops:
        facts.append(f"{work.flops / 1e9:.0f} GFLOP/s")
    facts.append(f"{work.bandwidth / 1e9:.1f} GB/s")
    details = (("time", [", ".join(facts)]), *row.details)
    return replace(row, share=profile.share(work), details=details)


def _strip(flow: Flow) -> Element:
    """A timeline of one run. Screen readers skip it, since the rows hold the same figures."""
    segments = (
        tag(
            "a",
            href=f"#{flow.anchor(row)}",
            title=f"{row.number} {row.title}: {row.share:.1%}",
            style=f"{flow.colours[row.family]};width:{row.share:.4%}",
            tabindex="-1",
        )
        for row in flow.rows
        if row.share
    )
    return tag("div.strip", *segments, aria_hidden="true")


def _families(flow: Flow, seconds: float) -> Element:
    shares = defaultdict[str, list[float]](list)
    for row in flow.rows:
        if row.share is not None:
            shares[row.family].append(row.share)
    longest = max(map(sum, shares.values()), default=0)
    lines: list[list[Content]] = []
    for family, colour in flow.colours.items():
        count, share = len(shares[family]), sum(shares[family])
        label = tag("span.ow-family", family, style=colour)
        coloured = tag("div", bar(share, longest), style=colour)
        lines.append([label, str(count), f"{share * seconds * 1e3:.3f}", coloured])
    return table(["pattern", "partitions", "ms", "share"], lines)


def _listing(title: str, headings: list[str], lines: list[tuple[str, str]]) -> list[Element]:
    return [tag("h2", title), tag("div.families.scrolls", table(headings, lines))] if lines else []


def _controls() -> Element:
    """Hidden until the script that works them has run."""

    def choice(id: str, label: str, options: Mapping[str, str]) -> Element:
        choices = (tag("option", text, value=value) for value, text in options.items())
        return tag("select", *choices, id=id, aria_label=label, autocomplete="off")

    hint = "Search ops, names, kernels and layouts"
    return tag(
        "div.controls",
        tag("input", id="search", type="search", placeholder=f"{hint} ( / )", aria_label=hint),
        choice("only", "Rows to show", FILTERS),
        choice("order", "Order", ORDERS),
        tag("output", id="count"),
        hidden="",
    )
