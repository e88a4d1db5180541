"""Plan the kernels of a whole graph.

Before: a graph whose shapes are known, if only as symbols.
After:  a list of kernels over buffers. Each partition reads its inputs where they lie, asks for a
        reorder where it must, and chooses the layout of its results.
"""

from collections.abc import Iterable
from dataclasses import dataclass, field, replace

from opweld.errors import UnsupportedError, blaming
from opweld.ir.graph import Graph, Key, Node, Value
from opweld.jit.target import Target
from opweld.kernels.families import plan_region
from opweld.kernels.planning import Declined
from opweld.kernels.region import Region, Steps
from opweld.partition.driver import Partition, partition
from opweld.partition.registry import Fusion, chosen
from opweld.partition.verbose import log
from opweld.passes.wishes import gather_wishes
from opweld.runtime.kernel import Kernel
from opweld.tensor.layout import Layout
from opweld.tensor.memory import Place


@dataclass
class Stage:
    """What became of one partition. With no ops, it is the copying of outputs."""

    nodes: tuple[Node, ...]
    pattern: str = ""
    near_misses: tuple[str, ...] = ()
    kernels: list[Kernel] = field(default_factory=list)
    layouts: list[Layout] = field(default_factory=list)
    refusal: str = ""  # why its ops had to be partitioned again
    copied: tuple[Key, ...] = ()  # the outputs that it copies


@dataclass
class Lowered:
    graph: Graph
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
        return Place.external(graph.layouts.get(key) or Layout(value.shape, value.dtype))

    inputs = {key: external(key, value) for key, value in graph.inputs.items()}
    outputs = {key: external(key, value) for key, value in graph.outputs.items()}
    wishes = gather_wishes(graph, {graph.outputs[key]: place for key, place in outputs.items()})
    steps = Steps(target, threads, wishes)
    steps.places.update((graph.inputs[key], place) for key, place in inputs.items())
    fusions = [f for f in chosen(fusions) if not (f.grouping or f.replacement)]
    stages = [s for part in partition(graph, fusions) for s in _lower(part, fusions, steps, graph)]
    copies = Stage(())
    for key, place in outputs.items():
        planned = len(steps.kernels)
        steps.copy(steps.place(graph.outputs[key]), place)
        if kernels := steps.kernels[planned:]:
            copies.kernels += kernels
            copies.copied += (key,)
    return Lowered(graph, inputs, outputs, [*stages, copies] if copies.kernels else stages)


def _lower(
    part: Partition, fusions: list[Fusion], steps: Steps, whole: Graph, refused: bool = False
) -> list[Stage]:
    """If no kernel takes the partition whole, its ops are partitioned without that pattern."""
    region, planned = Region(part.nodes, part.outputs), len(steps.kernels)
    stage = Stage(part.nodes, part.fusion.name if part.fusion else "", part.near_misses)
    if refused:
        return _split(part, fusions, steps, whole)
    try:
        with blaming(part.nodes[0]):
            plan_region(region, steps)
    except Declined as refusal:
        if len(part.nodes) == 1:
            raise UnsupportedError(f"{part.nodes[0]}: no kernel can run it: {refusal}") from None
        stage.refusal = str(refusal)
        log.debug("no kernel takes %s whole: %s", list(part.nodes), refusal)
        return [stage, *_split(part, fusions, steps, whole)]
    stage.kernels = steps.kernels[planned:]
    stage.layouts = [steps.places[value].layout for value in part.outputs]
    for fault in {b for kernel in stage.kernels for b in kernel.buffers if b.role == "fault"}:
        node = steps.checkers.get(fault, part.nodes[0])
        fault.label = f"{_integer_sources(node, whole)}{node}: {fault.label}"
    return [stage]


def _split(part: Partition, fusions: list[Fusion], steps: Steps, whole: Graph) -> list[Stage]:
    fusions = [
        replace(fusion, patterns=others) if fusion is part.fusion else fusion
        for fusion in fusions
        if (others := tuple(p for p in fusion.patterns if p is not part.pattern))
    ]
    inputs = Region(part.nodes, part.outputs).inputs
    body = Graph(dict(enumerate(inputs)), dict(enumerate(part.outputs)))
    return [
        stage
        for piece in partition(body, fusions)
        for stage in _lower(piece, fusions, steps, whole, refused=piece.nodes == part.nodes)
    ]


def _integer_sources(node: Node, graph: Graph) -> str:
    """The inputs that a bad index can have come from."""
    pending = [value for value in node.inputs if value.dtype.is_integer]
    seen = set(pending)
    while pending:
        if producer := pending.pop().producer:
            pending += [value for value in producer.inputs if value not in seen]
            seen.update(producer.inputs)
    names = [repr(key) for key, value in graph.inputs.items() if value in seen]
    return f"input {' or '.join(names)}, read by " if names else ""
