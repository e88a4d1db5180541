"""Cut an ATen graph into segments for opweld, and the Wildcards between them that torch runs.

Every node gets a stage: even ones are torch's and odd ones opweld's. torch's nodes go as early as
they can and opweld's as late, which gives few and large segments.

Views, constants, empty tensors and arithmetic on sizes cost nothing and belong to no stage:
whichever side needs one derives it again. So only whole tensors cross, and results alias just as
they do in torch.
"""

import operator
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import cache
from typing import Any

import torch
from torch import fx

from opweld.frontends.torch.importer import (
    LoweringFailed,
    is_number,
    is_view,
    name_of,
    refusal,
    symbols_given,
    symbols_in,
)

# Makes what runs a segment, from its graph and the nodes that feed it.
Compiler = Callable[[fx.Graph, Sequence[fx.Node]], Callable[..., Any]]


class Split:
    """`failures` are the nodes that an earlier split has found cannot be lowered, and why."""

    def __init__(self, module: fx.GraphModule, failures: Mapping[fx.Node, str]) -> None:
        self.module, self.nodes, self._failures = module, list(module.graph.nodes), failures
        self._symbols_in = cache(symbols_in)
        self.wildcards: dict[fx.Node, str] = {}  # and why
        self._stages: dict[fx.Node, int] = {}
        self._sources: dict[fx.Node, list[fx.Node]] = {}  # what it reads, seen through free nodes
        self._givers: dict[str, fx.Node] = {}  # the first node that each symbol can be read from
        self._place_early()
        self._place_late()

    def _place_early(self) -> None:
        last_ordered = 0
        for node in self.nodes:
            side = self._side(node)
            self._sources[node] = self._staged(node.all_input_nodes)
            if side == 1:
                symbols = sorted(self._symbols_in(node))
                self._sources[node] += [self._givers[name] for name in symbols]
            if side is None:
                continue
            stage = max((self._stages[source] for source in self._sources[node]), default=0)
            stage += stage % 2 != side
            if side == 0 and node.op == "call_function" and node.is_impure():
                stage = last_ordered = max(stage, last_ordered)  # random draws keep their order
            self._stages[node] = stage
            if side == 0:
                self._givers = dict.fromkeys(symbols_given(node), node) | self._givers

    def _side(self, node: fx.Node) -> int | None:
        """0 for torch, 1 for opweld, and None for a free node."""
        if node.op != "call_function":
            return None if node.op == "get_attr" else 0
        if node.target is operator.getitem:
            parent = node.all_input_nodes[0]
            return self._stages[parent] % 2 if parent in self._stages else None
        known = self._symbols_in(node) <= self._givers.keys()
        reads_data = isinstance(node.target, torch._ops.OperatorBase)
        if is_number(node) and (not reads_data or name_of(node).startswith("aten::sym_")):
            return None if known else 0
        reason = self._failures.get(node) or refusal(node)
        reason = reason or (None if known else "one of its sizes is not known in time")
        if reason is None:
            return None if is_view(node) or name_of(node).startswith("aten::empty") else 1
        self.wildcards[node] = reason
        return 0

    def _staged(self, nodes: Iterable[fx.Node]) -> list[fx.Node]:
        found = ([node] if node in self._stages else self._sources[node] for node in nodes)
        return list(dict.fromkeys(source for sources in found for source in sources))

    def _place_late(self) -> None:
        self._stages[self.nodes[-1]] = (max(self._stages.values()) + 1) // 2 * 2
        latest: dict[fx.Node, int] = {}
        for node in reversed(self._stages):
            if self._stages[node] % 2:
                self._stages[node] = latest.get(node, self._stages[node])
            stage = self._stages[node] - 1 | 1
            for source in self._sources[node]:
                latest[source] = min(latest.get(source, stage), stage)
        for node in self._stages:
            if node.target is operator.getitem:
                self._stages[node] = self._stages[node.all_input_nodes[0]]

    def joined(self, compiler: Compiler) -> fx.GraphModule:
        """The same function, with one call in place of each segment."""
        graph, stages = fx.Graph(), defaultdict[int, list[fx.Node]](list)
        for node, stage in self._stages.items():
            stages[stage].append(node)
        reads = (
            (source, at) for node, at in self._stages.items() for source in self._sources[node]
        )
        crossing = {source for source, at in reads if self._stages[source] != at}
        results: dict[fx.Node, fx.Node] = {}

        @cache
        def copied(node: fx.Node) -> fx.Node:
            return results.get(node) or graph.node_copy(node, copied)

        for stage, nodes in sorted(stages.items()):
            if stage % 2 == 0:
                for node in nodes:
                    copied(node)
            elif outputs := [node for node in nodes if node in crossing]:
                function, inputs = self._segment(nodes, outputs, compiler)
                call = graph.call_function(function, tuple(map(copied, inputs)))
                for at, node in enumerate(outputs):
                    results[node] = graph.call_function(operator.getitem, (call, at))
        return fx.GraphModule(self.module, graph)

    def _segment(
        self, nodes: Sequence[fx.Node], outputs: Sequence[fx.Node], compiler: Compiler
    ) -> tuple[Callable[..., Any], list[fx.Node]]:
        body, inside = fx.Graph(), set(nodes)
        read = dict.fromkeys(source for node in nodes for source in self._sources[node])
        inputs = {node: body.placeholder(node.name) for node in read if node not in inside}
        for node, placeholder in inputs.items():
            placeholder.meta = node.meta
        copies = dict(inputs)

        def copied(node: fx.Node) -> fx.Node:
            if node not in copies:
                copies[node] = body.node_copy(node, copied)
            return copies[node]

        for node in nodes:
            copied(node)
        body.output([copied(node) for node in outputs])
        try:
            return compiler(body, list(inputs)), list(inputs)
        except LoweringFailed as failure:
            failure.node = next(node for node, copy in copies.items() if copy is failure.node)
            raise
