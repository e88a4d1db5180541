"""What the compiler did, and what it declined to do, as plain data. `explain.py` builds it.

An explanation holds only text and sizes, so it keeps no weights alive, and it can be shown
without importing any op, pass or planner.
"""

from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from itertools import groupby

from opweld.display.flow import Row, notebook_flow, terminal
from opweld.ir.graph import Key, TensorType
from opweld.tensor.dims import Shape, SymbolValues
from opweld.tensor.size_text import SizeSpeller, sized_text

Source = int | str  # where a tensor comes from: the number of an entry, or the name of an input


@dataclass(frozen=True)
class Entry:
    """One partition. One with a refusal does not run: its ops are in the entries after it."""

    ops: tuple[str, ...]
    names: tuple[str, ...]  # of each op
    name: str  # of the op that it is built around
    pattern: str
    kernels: tuple[str, ...] = ()
    prepared: tuple[str, ...] = ()  # kernels that ran once, while compiling
    layouts: tuple[str, ...] = ()
    refusal: str = ""
    near_misses: tuple[str, ...] = ()
    reads: tuple[Source, ...] = ()
    constants: tuple[str, ...] = ()  # the types of the constants that it reads, scalars aside

    @property
    def title(self) -> str:
        return " + ".join(self.ops) or "copy to the outputs"

    @property
    def is_view(self) -> bool:
        return not (self.kernels or self.prepared)


@dataclass(frozen=True)
class PortEntry:
    """An input or output of the program."""

    layout: str
    reads: tuple[Source, ...] = ()


@dataclass(frozen=True)
class AppliedRewrite:
    """One run of a rewrite that changed the graph, with the graph's size before and after it."""

    name: str
    ops_before: int
    ops_after: int
    # Set for a user's rule. Those share one sweep, so the two counts above are of them all.
    ops_replaced: int | None = None

    @property
    def effect(self) -> str:
        if self.ops_replaced is not None:
            return f"replaced {counted(self.ops_replaced, 'op')}"
        return f"{self.ops_before} -> {counted(self.ops_after, 'op')}"

    def __str__(self) -> str:
        return f"{self.name}: {self.effect}"


@dataclass(frozen=True, repr=False)
class Explanation:
    heading: str
    entries: tuple[Entry, ...]
    inputs: Mapping[str, PortEntry] = field(default_factory=dict)
    outputs: Mapping[str, PortEntry] = field(default_factory=dict)
    rewrites: tuple[AppliedRewrite, ...] = ()  # in the order in which they ran
    machine: str = ""  # the CPU and the threads, as the heading ends
    notes: tuple[str, ...] = ()  # what became of an option
    input_shapes: Mapping[str, Shape] = field(default_factory=dict)
    sizes: Mapping[str, str] = field(default_factory=dict)  # the formula of each short name

    def at(self, values: SymbolValues) -> "Explanation":
        """With numbers for the sizes that these values decide, and short names for the others."""
        speller = SizeSpeller(self.input_shapes, values)

        def ports(side: Mapping[str, PortEntry]) -> dict[str, PortEntry]:
            return {name: replace(p, layout=speller.text(p.layout)) for name, p in side.items()}

        inputs = ports(self.inputs)
        entries = tuple(
            replace(e, kernels=speller.texts(e.kernels), layouts=speller.texts(e.layouts))
            for e in self.entries
        )
        outputs = ports(self.outputs)
        sizes = speller.definitions
        return replace(self, inputs=inputs, entries=entries, outputs=outputs, sizes=sizes)

    def fusions(self) -> list[tuple[str, int]]:
        """Each group of ops that runs as generated code, with how often it occurs."""
        return Counter(entry.title for entry in self.entries if entry.kernels).most_common()

    def __str__(self) -> str:
        lines = [self.heading]
        for number, entry in enumerate(self.entries):
            pattern = f"  [{entry.pattern}]" if entry.pattern else ""
            lines.append(f"{number:4}  {entry.title}{pattern}  {entry.name}".rstrip())
            for heading, texts in _details(entry):
                lines += [f"        {heading + ':':5} {text}" for text in texts]
        return "\n".join([*lines, *self._footnotes()])

    def __repr__(self) -> str:
        return f"<opweld explanation: {self.heading}>"

    def _repr_html_(self) -> str:
        return notebook_flow(self.heading, self.rows(), self._footnotes())

    def _footnotes(self) -> list[str]:
        sizes = (f"size {name} = {formula}" for name, formula in self.sizes.items())
        return [*sizes, *(f"rewrite {rewrite}" for rewrite in self.rewrites), *self.notes]

    def rows(self) -> list[Row]:
        """The graph, ready to draw. The key of an entry's row is its number."""
        return [
            *(terminal("input", name, port.layout) for name, port in self.inputs.items()),
            *(_row(number, entry) for number, entry in enumerate(self.entries)),
            *(terminal("output", n, p.layout, _keys(p.reads)) for n, p in self.outputs.items()),
        ]


def joined(
    parts: Sequence[Explanation | tuple[str, str]],
    inputs: Mapping[Key, TensorType],
    outputs: Mapping[Key, TensorType],
) -> Explanation:
    """That of a program of segments. Each other part is the kind and the origin of a statement."""
    entries: list[Entry] = []
    for part in parts:
        if not isinstance(part, Explanation):
            entries.append(Entry(ops=part[:1], names=part[1:], name=part[1], pattern="statement"))
            continue
        start = len(entries)
        for entry in part.entries:
            inner = [start + source for source in entry.reads if isinstance(source, int)]
            outer = [source for source in entry.reads if source in inputs]
            entries.append(replace(entry, reads=(*inner, *outer)))
    segments = [part for part in parts if isinstance(part, Explanation)]
    machine = segments[0].machine if segments else "any CPU"
    ports = ({str(k): PortEntry(text_of(t)) for k, t in side.items()} for side in (inputs, outputs))
    return Explanation(
        f"{summary(entries)} and {counted(len(segments), 'segment')}, for {machine}",
        tuple(entries),
        next(ports),
        next(ports),
        tuple(rewrite for segment in segments for rewrite in segment.rewrites),
        machine,
        tuple(dict.fromkeys(note for segment in segments for note in segment.notes)),
        {str(key): kind.shape for key, kind in inputs.items()},
    ).at({})


def text_of(tensor: object) -> str:
    """That of a layout or a type, with sizes that `Explanation.at` can spell again."""
    return sized_text(tensor.__repr__)


def summary(entries: Sequence[Entry]) -> str:
    ops = counted(sum(len(entry.ops) for entry in entries if not entry.refusal), "op")
    return f"{ops} in {counted(sum(len(entry.kernels) for entry in entries), 'kernel')}"


def counted(count: int, noun: str) -> str:
    return f"{count} {noun}" if count == 1 else f"{count} {noun}s"


def _details(entry: Entry) -> list[tuple[str, Sequence[str]]]:
    return [
        ("once", entry.prepared),
        ("run", entry.kernels),
        ("view" if entry.is_view else "into", entry.layouts),
        ("split up", [entry.refusal] if entry.refusal else []),
        ("near miss", entry.near_misses),
    ]


def _row(number: int, entry: Entry) -> Row:
    ops = [f"{kind} {name}".rstrip() for kind, name in zip(entry.ops, entry.names, strict=True)]
    runs = ((kind, len(list(run))) for kind, run in groupby(entry.ops))
    terms = (kind if n == 1 else f"{kind} \N{MULTIPLICATION SIGN}{n}" for kind, n in runs)
    return Row(
        key=number,
        title=" + ".join(terms) or entry.title,
        role="step" if entry.kernels else "free",
        reads=_keys(entry.reads),
        number=str(number),
        family=entry.pattern or ("unfused" if entry.ops else "copy"),
        name=entry.name,
        result=", ".join(entry.layouts),
        details=(("ops", ops), ("constants", entry.constants), *_details(entry)),
        warning="split up" if entry.refusal else "near miss" if entry.near_misses else "",
    )


def _keys(sources: Iterable[Source]) -> tuple[int | tuple[str, str], ...]:
    return tuple(("input", source) if isinstance(source, str) else source for source in sources)
