"""The pass manager: rewrite a graph before it is partitioned, and record what changed it.

The user's rules run first, then the passes of `passes/catalogue.py`, then weight compression.
A pass returns the very graph that it was given if it has nothing to do.
"""

from collections import Counter
from collections.abc import Callable, Sequence
from functools import partial
from typing import TypeAlias

from opweld.compiler.options import Options
from opweld.compiler.report.explanation import AppliedRewrite
from opweld.ir.graph import IRGraph
from opweld.match.rewrite import find_matches, replace_matches
from opweld.partition.definition import DisabledRewrite, Fusion
from opweld.passes.catalogue import LATE, PASSES
from opweld.passes.compress_weights import compress_weights, quantize_activations
from opweld.passes.duplicate_dequantize import duplicate_dequantize
from opweld.passes.merge_projections import merge_projections

Pass: TypeAlias = Callable[[IRGraph], IRGraph]


def run_passes(
    graph: IRGraph, fusions: Sequence[Fusion], options: Options
) -> tuple[IRGraph, list[AppliedRewrite]]:
    """The rewritten graph, and the rewrites that changed it, in order. The late ones are left."""
    passes: list[tuple[str, Pass]] = [(p.__name__, p) for p in PASSES if p not in LATE]
    weights, activations = options.weights, options.activations
    if weights is not None:
        compress = partial(compress_weights, weights=weights, on_integers=bool(activations))
        passes.append(("compress_weights", compress))
        passes.append(("duplicate_dequantize", duplicate_dequantize))  # for tied weights
    if activations is not None:
        passes.append(("quantize_activations", quantize_activations))
    if options.state:  # so most runs have few rows
        passes.append(("merge_projections", merge_projections))
    return _run(passes, fusions, *_run_user_rules(graph, fusions))


def run_late_passes(
    graph: IRGraph, fusions: Sequence[Fusion], earlier: Sequence[AppliedRewrite]
) -> tuple[IRGraph, list[AppliedRewrite]]:
    return _run([(p.__name__, p) for p in LATE], fusions, graph, list(earlier))


def _run(
    passes: Sequence[tuple[str, Pass]],
    fusions: Sequence[Fusion],
    graph: IRGraph,
    applied: list[AppliedRewrite],
) -> tuple[IRGraph, list[AppliedRewrite]]:
    disabled = {fusion.name for fusion in fusions if isinstance(fusion, DisabledRewrite)}
    for name, transform in passes:
        if name not in disabled and (after := transform(graph)) is not graph:
            applied.append(AppliedRewrite(name, len(graph.nodes), len(after.nodes)))
            graph = after
    return graph, applied


def _run_user_rules(
    graph: IRGraph, fusions: Sequence[Fusion]
) -> tuple[IRGraph, list[AppliedRewrite]]:
    """All rules share one sweep, so that none sees another's result."""
    rules = [(rule, fusion.name) for fusion in fusions for rule in fusion.rules]
    matches = find_matches(graph, [rule for rule, _ in rules])
    after = replace_matches(graph, matches)
    names = {id(rule): name for rule, name in rules}
    replaced = Counter[str]()
    for rule, match in matches:
        replaced[names[id(rule)]] += len(match.nodes)
    return after, [
        AppliedRewrite(name, len(graph.nodes), len(after.nodes), ops_replaced=count)
        for name, count in replaced.items()
    ]
