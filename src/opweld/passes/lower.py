"""Plan the kernels of a whole graph.

Before: a graph whose shapes are known, if only as symbols.
After:  a list of kernels over buffers. Each partition reads its inputs where they lie, asks for a
        reorder where it must, and chooses the layout of its results.
"""

from collections.abc import Iterable
from dataclasses import dataclass, field

from opweld.errors import UnsupportedError, blaming
from opweld.ir.graph import Graph, Key, Node, Value
from opweld.jit.target import Target
from opweld.kernels.families import plan_region
from opweld.kernels.planning import Declined
from opweld.kernels.region import Region, Steps
from opweld.partition.driver import Partition, partition
from opweld.partition.registry import FUSIONS, Fusion
from opweld.passes.wishes import gather_wishes
from opweld.runtime.kernel import Kernel
from opweld.tensor.layout import Layout
from opweld.tensor.memory import Buffer, Place


@dataclass
class Stage:
    """What became of one partition. With no ops, it is the copying of outputs."""

    nodes: tuple[Node, ...]
    pattern: str = ""
    kernels: list[Kernel] = field(default_factory=list)
    layouts: list[Layout] = field(default_factory=list)
    refusal: str = ""  # why its ops had to be partitioned again


@dataclass
class Lowered:
    inputs: dict[Key, Place]
    outputs: dict[Key, Place]
    stages: list[Stage]

    @property
    def kernels(self) -> list[Kernel]:
        return [kernel for stage in self.stages for kernel in stage.kernels]


def lower(
    graph: Graph, target: Target, threads: int, fusions: Iterable[Fusion] | None = None
) -> Lowered:
    def external(key: Key, value: Value) -> Place:
        layout = graph.layouts.get(key) or Layout(value.shape, value.dtype)
        return Place(Buffer("external"), layout)

    inputs = {key: external(key, value) for key, value in graph.inputs.items()}
    outputs = {key: external(key, value) for key, value in graph.outputs.items()}
    wishes = gather_wishes(graph, {graph.outputs[key]: place for key, place in outputs.items()})
    steps = Steps(target, threads, wishes)
    steps.places.update((graph.inputs[key], place) for key, place in inputs.items())
    stages = _lower_all(graph, list(FUSIONS.values() if fusions is None else fusions), steps, graph)
    planned = len(steps.kernels)
    for key, place in outputs.items():
        steps.copy(steps.place(graph.outputs[key]), place)
    copies = [Stage((), kernels=steps.kernels[planned:])] * (len(steps.kernels) > planned)
    return Lowered(inputs, outputs, stages + copies)


def _lower_all(graph: Graph, fusions: list[Fusion], steps: Steps, whole: Graph) -> list[Stage]:
    return [s for part in partition(graph, fusions) for s in _lower(part, fusions, steps, whole)]


def _lower(part: Partition, fusions: list[Fusion], steps: Steps, whole: Graph) -> list[Stage]:
    """If no kernel takes the partition whole, its ops are partitioned without that pattern."""
    region, planned = Region(part.nodes, part.outputs), len(steps.kernels)
    stage = Stage(part.nodes, part.fusion.name if part.fusion else "")
    try:
        with blaming(part.nodes[0]):
            plan_region(region, steps)
    except Declined as refusal:
        if part.fusion is None:
            raise UnsupportedError(f"{part.nodes[0]}: no kernel can run it: {refusal}") from None
        stage.refusal = str(refusal)
        body = Graph(dict(enumerate(region.inputs)), dict(enumerate(part.outputs)))
        return [
            stage,
            *_lower_all(body, [f for f in fusions if f is not part.fusion], steps, whole),
        ]
    stage.kernels = steps.kernels[planned:]
    stage.layouts = [steps.places[value].layout for value in part.outputs]
    for fault in (b for kernel in stage.kernels for b in kernel.buffers if b.role == "fault"):
        fault.label = f"{_integer_sources(region, whole)}{part.nodes[0]}: {fault.label}"
    return [stage]


def _integer_sources(region: Region, graph: Graph) -> str:
    """The inputs that a bad index can have come from."""
    pending = [value for value in region.inputs if value.dtype.is_integer]
    seen = set(pending)
    while pending:
        if producer := pending.pop().producer:
            pending += [value for value in producer.inputs if value not in seen]
            seen.update(producer.inputs)
    names = [repr(key) for key, value in graph.inputs.items() if value in seen]
    return f"input {' or '.join(names)}, read by " if names else ""
