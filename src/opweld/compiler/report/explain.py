"""Say what the compiler did, and what it declined to do.

An explanation holds only text and numbers, so that it keeps no weights alive.
"""

from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import groupby

from opweld.display.flow import Row, notebook_flow, terminal
from opweld.ir.graph import Value
from opweld.ir.op import Pointwise, View
from opweld.jit.target import Target
from opweld.lowering.lower import Lowered, Stage
from opweld.ops.quantization import DequantizeOp
from opweld.runtime.kernel import Kernel

Source = int | str  # where a tensor comes from: the number of an entry, or the name of an input


@dataclass(frozen=True)
class Entry:
    """One partition. One with a refusal does not run: its ops are in the entries after it."""

    ops: tuple[str, ...]
    names: tuple[str, ...]  # of each op
    name: str  # of the op that it is built around
    pattern: str
    kernels: tuple[str, ...]
    prepared: tuple[str, ...]  # kernels that ran once, while compiling
    layouts: tuple[str, ...]
    refusal: str
    near_misses: tuple[str, ...]
    reads: tuple[Source, ...]
    constants: tuple[str, ...]  # the types of those that are more than one number

    @property
    def title(self) -> str:
        return " + ".join(self.ops) or "copy to the outputs"

    @property
    def is_view(self) -> bool:
        return not (self.kernels or self.prepared)


@dataclass(frozen=True)
class Port:
    """An input or output of the program."""

    layout: str
    reads: tuple[Source, ...] = ()


@dataclass(frozen=True, repr=False)
class Explanation:
    heading: str
    entries: tuple[Entry, ...]
    inputs: Mapping[str, Port] = field(default_factory=dict)
    outputs: Mapping[str, Port] = field(default_factory=dict)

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
        return "\n".join(lines)

    def __repr__(self) -> str:
        return f"<opweld explanation: {self.heading}>"

    def _repr_html_(self) -> str:
        return notebook_flow(self.heading, self.rows())

    def rows(self) -> list[Row]:
        """The graph, ready to draw. The key of an entry's row is its number."""
        return [
            *(terminal("input", name, port.layout) for name, port in self.inputs.items()),
            *(_row(number, entry) for number, entry in enumerate(self.entries)),
            *(terminal("output", n, p.layout, _keys(p.reads)) for n, p in self.outputs.items()),
        ]


def explain(lowered: Lowered, once: Sequence[Kernel], target: Target, threads: int) -> Explanation:
    graph, early = lowered.graph, set(map(id, once))
    sources: dict[Value, Source] = {value: str(key) for key, value in graph.inputs.items()}
    entries = []
    for number, stage in enumerate(lowered.stages):
        read = [value for node in stage.nodes for value in node.inputs]
        read += [graph.outputs[key] for key in stage.copied]
        entries.append(_entry(stage, [] if stage.refusal else read, sources, early))
        if not stage.refusal:
            sources.update((value, number) for node in stage.nodes for value in node.outputs)

    copiers = {key: n for n, stage in enumerate(lowered.stages) for key in stage.copied}
    inputs = {str(key): Port(repr(place.layout)) for key, place in lowered.inputs.items()}
    outputs = {}
    for key, place in lowered.outputs.items():
        source = copiers.get(key, sources.get(graph.outputs[key]))
        outputs[str(key)] = Port(repr(place.layout), () if source is None else (source,))

    ops = counted(sum(len(entry.ops) for entry in entries if not entry.refusal), "op")
    kernels = counted(sum(len(entry.kernels) for entry in entries), "kernel")
    heading = f"{ops} in {kernels}, for {target.isa} ({target.cpu}), {counted(threads, 'thread')}"
    return Explanation(heading, tuple(entries), inputs, outputs)


def counted(count: int, noun: str) -> str:
    return f"{count} {noun}" if count == 1 else f"{count} {noun}s"


def _entry(
    stage: Stage, read: Sequence[Value], sources: Mapping[Value, Source], early: set[int]
) -> Entry:
    constants = (value for value in dict.fromkeys(read) if value.constant is not None)
    central = sorted(
        stage.nodes, key=lambda node: isinstance(node.op, Pointwise | View | DequantizeOp)
    )
    return Entry(
        ops=tuple(node.op.kind for node in stage.nodes),
        names=tuple(node.name for node in stage.nodes),
        name=next((node.name for node in central if node.name), ""),
        pattern=stage.pattern,
        kernels=tuple(k.describe() for k in stage.kernels if id(k) not in early),
        prepared=tuple(k.describe() for k in stage.kernels if id(k) in early),
        layouts=tuple(map(repr, stage.layouts)),
        refusal=stage.refusal,
        near_misses=stage.near_misses,
        reads=tuple(dict.fromkeys(sources[value] for value in read if value in sources)),
        constants=tuple(repr(value.type) for value in constants if value.type.size != 1),
    )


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
