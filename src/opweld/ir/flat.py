"""A graph as plain lists, which pickle can walk without recursing from each node to the last."""

from dataclasses import dataclass

from opweld.ir.graph import IRGraph, Key, Node, Value
from opweld.ir.op import Op
from opweld.tensor.layout import Layout
from opweld.tensor.shapes import Assumption


@dataclass(frozen=True)
class FlatNode:
    op: Op
    inputs: tuple[int, ...]
    outputs: tuple[int, ...]
    name: str
    id: int | None


@dataclass(frozen=True)
class Flat:
    """Values have no producers here, and are referred to by their positions."""

    values: tuple[Value, ...]
    steps: tuple[FlatNode, ...]
    inputs: dict[Key, int]
    outputs: dict[Key, int]
    layouts: dict[Key, Layout]
    assumptions: tuple[Assumption, ...]

    @classmethod
    def of(cls, graph: IRGraph) -> "Flat":
        values = dict.fromkeys([*graph.readers, *graph.outputs.values()])
        number = {value: at for at, value in enumerate(values)}.__getitem__
        steps = (
            FlatNode(
                n.op, tuple(map(number, n.inputs)), tuple(map(number, n.outputs)), n.name, n.id
            )
            for n in graph.nodes
        )
        return cls(
            tuple(Value(value.type, value.name, value.constant) for value in values),
            tuple(steps),
            {key: number(value) for key, value in graph.inputs.items()},
            {key: number(value) for key, value in graph.outputs.items()},
            graph.layouts,
            graph.assumptions,
        )

    def graph(self) -> IRGraph:
        values = [Value(value.type, value.name, value.constant) for value in self.values]
        for step in self.steps:
            node = Node(step.op, tuple(values[at] for at in step.inputs), step.name, step.id)
            node.outputs = tuple(values[at] for at in step.outputs)
            for output in node.outputs:
                output.producer = node
        inputs, outputs = (
            {key: values[at] for key, at in side.items()} for side in (self.inputs, self.outputs)
        )
        return IRGraph(inputs, outputs, self.layouts, self.assumptions)
