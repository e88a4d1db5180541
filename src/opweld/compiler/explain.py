"""Say what the compiler did, and what it declined to do."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass

from opweld.jit.target import Target
from opweld.passes.lower import Lowered
from opweld.runtime.kernel import Kernel


@dataclass(frozen=True)
class Entry:
    """One partition, as text, so that it keeps no weights alive."""

    ops: tuple[str, ...]
    name: str
    pattern: str
    kernels: tuple[str, ...]
    prepared: tuple[str, ...]  # kernels that ran once, while compiling
    layouts: tuple[str, ...]
    refusal: str
    near_misses: tuple[str, ...]

    @property
    def title(self) -> str:
        return " + ".join(self.ops) or "copy to the outputs"


@dataclass(frozen=True)
class Explanation:
    heading: str
    entries: tuple[Entry, ...]

    def fusions(self) -> list[tuple[str, int]]:
        """Each group of ops that runs as generated code, with how often it occurs."""
        return Counter(entry.title for entry in self.entries if entry.kernels).most_common()

    def __str__(self) -> str:
        lines = [self.heading]
        for number, entry in enumerate(self.entries):
            pattern = f"  [{entry.pattern}]" if entry.pattern else ""
            lines.append(f"{number:4}  {entry.title}{pattern}  {entry.name}".rstrip())
            details = [f"once: {text}" for text in entry.prepared]
            details += [f"run:  {text}" for text in entry.kernels]
            details += [f"{'into' if details else 'view'}: {text}" for text in entry.layouts]
            details += [f"split up: {entry.refusal}"] * bool(entry.refusal)
            details += [f"near miss: {text}" for text in entry.near_misses]
            lines += [f"        {detail}" for detail in details]
        return "\n".join(lines)


def explain(lowered: Lowered, once: Sequence[Kernel], target: Target, threads: int) -> Explanation:
    early = set(map(id, once))
    entries = tuple(
        Entry(
            tuple(node.op.kind for node in stage.nodes),
            next((node.name for node in stage.nodes if node.name), ""),
            stage.pattern,
            tuple(k.describe() for k in stage.kernels if id(k) not in early),
            tuple(k.describe() for k in stage.kernels if id(k) in early),
            tuple(map(repr, stage.layouts)),
            stage.refusal,
            stage.near_misses,
        )
        for stage in lowered.stages
    )
    ops = sum(len(entry.ops) for entry in entries if not entry.refusal)
    kernels = sum(len(entry.kernels) for entry in entries)
    heading = f"{ops} ops in {kernels} kernels, for {target.isa} ({target.cpu}), {threads} threads"
    return Explanation(heading, entries)
