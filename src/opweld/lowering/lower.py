"""Plan the kernels of a whole graph.

Before: a graph whose shapes are known, if only as symbols.
After:  a list of kernels over buffers. Each partition reads its inputs where they lie, asks for a
        reorder where it must, and chooses the layout of its results.
"""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial

from opweld.errors import UnsupportedError, blaming
from opweld.ir.graph import IRGraph, Key, Node, Value
from opweld.jit.target import Target
from opweld.kernels.common import Declined
from opweld.kernels.context import PlanContext
from opweld.kernels.dispatch import plan_region
from opweld.kernels.region import Region
from opweld.kernels.weight_layouts import WeightLayouts
from opweld.lowering.fault_messages import fault_messages
from opweld.lowering.in_place import InPlace
from opweld.lowering.layout_propagation import propagate_layouts
from opweld.partition.driver import OpGroup, partition
from opweld.partition.registry import Fusion, chosen
from opweld.runtime.kernel import Kernel
from opweld.support.log import log
from opweld.tensor.layout import Layout
from opweld.tensor.memory import Buffer, TensorView


@dataclass(frozen=True, kw_only=True)
class Stage:
    """What became of one partition. With no ops, it is the copying of outputs."""

    nodes: tuple[Node, ...] = ()
    pattern: str = ""
    near_misses: tuple[str, ...] = ()
    kernels: tuple[Kernel, ...] = ()
    layouts: tuple[Layout, ...] = ()  # of its results
    refusal: str = ""  # why its ops had to be partitioned again
    copied: tuple[Key, ...] = ()  # the outputs that it copies


@dataclass(frozen=True, kw_only=True)
class Lowered:
    graph: IRGraph
    inputs: dict[Key, TensorView]
    outputs: dict[Key, TensorView]
    stages: list[Stage]
    fault_messages: dict[Buffer, str]  # each names the op that checks an input, and that input

    @property
    def kernels(self) -> list[Kernel]:
        return [kernel for stage in self.stages for kernel in stage.kernels]


def lower(
    graph: IRGraph,
    target: Target,
    threads: int,
    fusions: Iterable[Fusion] | None = None,
    weight_layouts: WeightLayouts | None = None,
    planned: Callable[[Sequence[Kernel]], None] | None = None,
    in_place: Mapping[Key, InPlace] | None = None,
    fpmath_mode: str = "strict",
) -> Lowered:
    """`planned` is given each stage's kernels as soon as they are final. The inputs of `in_place`
    are read from the start of their outputs' memory."""

    def external(key: Key, value: Value) -> TensorView:
        return TensorView.external(graph.layouts.get(key) or Layout(value.shape, value.dtype))

    inputs = {key: external(key, value) for key, value in graph.inputs.items()}
    outputs = {key: external(key, value) for key, value in graph.outputs.items()}
    starts = {}
    for key, pair in (in_place or {}).items():
        inputs[key] = TensorView.external(pair.layout(graph.inputs[key]))
        outputs[pair.result] = TensorView.external(pair.layout(graph.outputs[pair.result]))
        starts[key] = outputs[pair.result].viewed(inputs[key].layout)
    hints = propagate_layouts(graph, {graph.outputs[key]: view for key, view in outputs.items()})
    context = PlanContext(target, threads, hints, weight_layouts, fpmath_mode)
    context.views.update((graph.inputs[key], view) for key, view in (inputs | starts).items())
    fusions = [f for f in chosen(fusions) if f.patterns and not (f.grouping or f.replacement)]
    stages = []
    for part in partition(graph, fusions):
        for stage in _lower(part, fusions, context):
            stages.append(stage)
            if planned:
                planned(stage.kernels)
    messages: dict[Buffer, str] = {}
    for stage in stages:
        messages.update(fault_messages(stage.nodes, stage.kernels, graph, context))
    stages += _copies_to_outputs(graph, outputs, context)
    return Lowered(
        graph=graph, inputs=inputs, outputs=outputs, stages=stages, fault_messages=messages
    )


def _lower(part: OpGroup, fusions: list[Fusion], context: PlanContext) -> list[Stage]:
    """If no kernel takes the partition whole, its ops are partitioned without that pattern."""
    pattern, first = part.fusion.name if part.fusion else "", part.nodes[0]
    stage = Stage(nodes=part.nodes, pattern=pattern, near_misses=part.near_misses)
    try:
        with blaming(first):
            kernels = context.plan(partial(plan_region, Region(part.nodes, part.outputs)))
    except Declined as refusal:
        if len(part.nodes) == 1:
            raise UnsupportedError(f"{first}: no kernel can run it: {refusal}") from None
        log.debug("no kernel takes %s whole: %s", list(part.nodes), refusal)
        return [replace(stage, refusal=str(refusal)), *_split(part, fusions, context)]
    layouts = tuple(context.views[value].layout for value in part.outputs)
    return [replace(stage, kernels=tuple(kernels), layouts=layouts)]


def _split(part: OpGroup, fusions: list[Fusion], context: PlanContext) -> list[Stage]:
    fusions = [
        replace(fusion, patterns=others) if fusion is part.fusion else fusion
        for fusion in fusions
        if (others := tuple(p for p in fusion.patterns if p is not part.pattern))
    ]
    inputs = Region(part.nodes, part.outputs).inputs
    body = IRGraph(dict(enumerate(inputs)), dict(enumerate(part.outputs)))
    stages = []
    for piece in partition(body, fusions):
        # Another pattern may match the very ops that were just declined.
        stages += (_split if piece.nodes == part.nodes else _lower)(piece, fusions, context)
    return stages


def _copies_to_outputs(
    graph: IRGraph, outputs: Mapping[Key, TensorView], context: PlanContext
) -> list[Stage]:
    """A last stage, if any output was not written straight into the caller's array."""
    copies = {
        key: context.plan_copy(context.view(graph.outputs[key]), view)
        for key, view in outputs.items()
    }
    kernels = tuple(kernel for copy in copies.values() for kernel in copy)
    copied = tuple(key for key, copy in copies.items() if copy)
    return [Stage(kernels=kernels, copied=copied)] if kernels else []
