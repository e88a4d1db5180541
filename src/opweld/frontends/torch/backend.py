"""The function that torch.compile calls, and what can be asked about its work."""

import itertools
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any
from weakref import WeakValueDictionary

from torch import fx
from torch._dynamo.backends.common import aot_autograd
from torch._guards import TracingContext

from opweld.errors import require
from opweld.frontends.torch.decompositions import decompositions, own_composites
from opweld.frontends.torch.importer import LoweringFailed, name_of, symbols_in
from opweld.frontends.torch.segment import Segment
from opweld.frontends.torch.split import Split
from opweld.frontends.torch.strides import keep_eager_strides
from opweld.support.garbage import collecting_seldom

_graphs = WeakValueDictionary[int, "Compiled"]()  # those that torch still holds
_numbers = itertools.count()


@collecting_seldom()
def backend(
    module: fx.GraphModule,
    example_inputs: Sequence[Any],
    *,
    mode: str | None = None,
    options: Mapping[str, object] | None = None,
) -> Callable[..., Any]:
    """What `torch.compile(model, backend="opweld")` uses. Every `mode` gives the same code.

    With `options={"pack_weights": False}`, weights are read afresh on each call.
    """
    unknown = set(options or {}) - {"pack_weights"}
    require(not unknown, f"the opweld backend has no option {unknown}; it has 'pack_weights'")
    packs = bool((options or {}).get("pack_weights", True))
    compile_all = aot_autograd(
        inference_compiler=partial(_compile, "inference", packs),
        fw_compiler=partial(_compile, "forward", False),
        bw_compiler=partial(_compile, "backward", False),
        decompositions=dict(decompositions()),
    )
    keep_eager_strides(module)
    with own_composites():
        return compile_all(module, example_inputs)


backend.reset = _graphs.clear  # type: ignore[attr-defined]  # torch.compiler.reset calls it


def explain() -> str:
    """Each graph that torch.compile holds: its kernels, and the ops left to torch with why."""
    return "\n\n".join(str(graph) for graph in list(_graphs.values()))


def left_to_torch() -> dict[str, str]:
    """The ops that torch runs itself in those graphs, each with the reason."""
    return {name: why for graph in list(_graphs.values()) for name, why in graph.wildcards()}


def refresh() -> None:
    """Pack every model's weights anew on its next call."""
    for graph in list(_graphs.values()):
        for segment in graph.segments:
            segment.watch.forget()


class Compiled:
    """One ATen graph, ready to call."""

    def __init__(self, kind: str, module: fx.GraphModule, weights: set[fx.Node]) -> None:
        def compile_segment(body: fx.Graph, inputs: Sequence[fx.Node]) -> Callable[..., Any]:
            segment = Segment(body, module, [at for at, x in enumerate(inputs) if x in weights])
            self.segments.append(segment)
            return lambda *args: segment.run(*args)  # FX can only call plain functions

        failures: dict[fx.Node, str] = {}
        while True:
            split, self.segments = Split(module, failures), list[Segment]()
            try:
                self._joined = split.joined(compile_segment)
                break
            except LoweringFailed as failure:
                failures[failure.node] = str(failure)
        self.title = f"{kind} graph {(number := next(_numbers))}"
        self._refusals = [(name_of(node), why) for node, why in split.wildcards.items()]
        self._boxed_call = True  # so torch passes the arguments as one list
        _graphs[number] = self

    def __call__(self, args: list[Any]) -> Any:
        return self._joined.forward(*args)

    def wildcards(self) -> list[tuple[str, str]]:
        failed = ((n, s.failure) for n, s in enumerate(self.segments) if s.failure)
        return self._refusals + [(f"segment {n} of {self.title}", why) for n, why in failed]

    def __str__(self) -> str:
        counts = Counter(self.wildcards()).items()
        lines = [self.title, *(f"Wildcard: {n} x {name}: {why}" for (name, why), n in counts)]
        lines += [f"segment {n}: {s.explanation}" for n, s in enumerate(self.segments)]
        return "\n".join(lines)


@collecting_seldom()
def _compile(kind: str, packs: bool, module: fx.GraphModule, inputs: Sequence[Any]) -> Compiled:
    context, weights = TracingContext.try_get(), set[fx.Node]()
    if packs and context and (facts := context.fw_metadata):
        placeholders = module.graph.find_nodes(op="placeholder")
        mutated = set(facts.mutated_inp_runtime_indices)
        weights = {placeholders[at] for at in facts.static_input_indices if at not in mutated}
    return Compiled(kind, module, {node for node in weights if not symbols_in(node)})
