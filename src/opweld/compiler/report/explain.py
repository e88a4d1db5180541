"""Build the explanation of a lowered graph."""

from collections.abc import Mapping, Sequence

from opweld.compiler.report.explanation import (
    AppliedRewrite,
    Entry,
    Explanation,
    PortEntry,
    Source,
    counted,
    summary,
    text_of,
)
from opweld.ir.graph import Value
from opweld.ir.op import Pointwise, View
from opweld.jit.target import Target
from opweld.lowering.lower import Lowered, Stage
from opweld.ops.quantization import DequantizeOp
from opweld.runtime.kernel import Kernel
from opweld.tensor.size_text import sized_text


def explain(
    lowered: Lowered,
    once: Sequence[Kernel],
    target: Target,
    threads: int,
    rewrites: Sequence[AppliedRewrite],
    notes: Sequence[str],
) -> Explanation:
    """`once` are the kernels that ran while compiling."""
    graph, run_once = lowered.graph, set(map(id, once))
    sources: dict[Value, Source] = {value: str(key) for key, value in graph.inputs.items()}
    entries = []
    for number, stage in enumerate(lowered.stages):
        read = [value for node in stage.nodes for value in node.inputs]
        read += [graph.outputs[key] for key in stage.copied]
        entries.append(_entry(stage, [] if stage.refusal else read, sources, run_once))
        if not stage.refusal:
            sources.update((value, number) for node in stage.nodes for value in node.outputs)

    copiers = {key: n for n, stage in enumerate(lowered.stages) for key in stage.copied}
    inputs = {str(key): PortEntry(text_of(view.layout)) for key, view in lowered.inputs.items()}
    outputs = {}
    for key, view in lowered.outputs.items():
        source = copiers.get(key, sources.get(graph.outputs[key]))
        outputs[str(key)] = PortEntry(text_of(view.layout), () if source is None else (source,))

    machine = f"{target.isa} ({target.cpu}), {counted(threads, 'thread')}"
    heading = f"{summary(entries)}, for {machine}"
    shapes = {str(key): value.shape for key, value in graph.inputs.items()}
    return Explanation(
        heading, tuple(entries), inputs, outputs, tuple(rewrites), machine, tuple(notes), shapes
    ).at({})


def _entry(
    stage: Stage, read: Sequence[Value], sources: Mapping[Value, Source], run_once: set[int]
) -> Entry:
    constants = (value for value in dict.fromkeys(read) if value.constant is not None)
    anchors_first = sorted(
        stage.nodes, key=lambda node: isinstance(node.op, Pointwise | View | DequantizeOp)
    )
    return Entry(
        ops=tuple(node.op.kind for node in stage.nodes),
        names=tuple(node.name for node in stage.nodes),
        name=next((node.name for node in anchors_first if node.name), ""),
        pattern=stage.pattern,
        kernels=tuple(sized_text(k.describe) for k in stage.kernels if id(k) not in run_once),
        prepared=tuple(k.describe() for k in stage.kernels if id(k) in run_once),
        layouts=tuple(map(text_of, stage.layouts)),
        refusal=stage.refusal,
        near_misses=stage.near_misses,
        reads=tuple(dict.fromkeys(sources[value] for value in read if value in sources)),
        constants=tuple(repr(value.type) for value in constants if value.type.size != 1),
    )
