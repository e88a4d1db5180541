"""Check a compiled program against the op-by-op reference, and find where they part.

Inner values of a fused kernel cannot be looked at without changing the kernel. So the graph is
cut short instead: bisection finds an op up to which the program is right, and with which it is not.
"""

from bisect import bisect_left
from collections.abc import Iterable, Mapping
from dataclasses import dataclass

import numpy as np

from opweld.compiler.pipeline import compile_graph
from opweld.errors import require
from opweld.ir.graph import IRGraph, Key, Node, Value
from opweld.ir.interpreter import trace
from opweld.ir.signature import Signature
from opweld.partition.registry import Fusion, chosen
from opweld.tensor.dims import SymbolValues
from opweld.tensor.dtypes import Array, DType

TOLERANCE = 1e-4  # for f32, whose sums the reference keeps in double precision
# A value at a rounding boundary may fall either way, and later ops spread that one step.
STEPS_ALLOWED = 4


@dataclass(frozen=True)
class Verdict:
    """Errors are shares of a tensor's largest value. It is true if the program is right."""

    error: float
    tolerance: float
    culprit: Node | None = None

    def __bool__(self) -> bool:
        return self.error <= self.tolerance

    def __str__(self) -> str:
        sizes = f"an error of {self.error:.1e}, where {self.tolerance:.1e} is allowed"
        if self.culprit:
            return f"FAILED: {self.culprit} is the first op that differs, with {sizes}"
        if not self:
            return f"FAILED: {sizes}"
        return f"ok: every output matches the reference, with {sizes}"


def verify_graph(
    graph: IRGraph,
    inputs: Mapping[Key, object],
    fusions: Iterable[Fusion] | None = None,
    tolerance: float | None = None,
    threads: int | None = None,
    sizes: SymbolValues | None = None,
) -> Verdict:
    """A segment of a larger program is given its `sizes`."""
    arrays, sizes = Signature(graph).accept(inputs, sizes)
    limit = tolerance_for(graph) if tolerance is None else tolerance
    require(limit >= 0, f"tolerance is {limit}; it cannot be negative")
    fusions, expected = chosen(fusions), dict(trace(graph, inputs, sizes))

    def error_of(part: IRGraph) -> float:
        got = compile_graph(part, threads=threads, fusions=fusions).run_at(sizes, arrays)
        pairs = zip(got, (expected.get(v, v.constant) for v in part.outputs.values()), strict=True)
        return max((relative_error(a, b) for a, b in pairs if b is not None), default=0.0)

    if (error := error_of(graph)) <= limit or not graph.nodes:
        return Verdict(error, limit)
    errors = {len(graph.nodes) - 1: error}

    def differs(last: int) -> bool:
        errors[last] = error_of(_up_to(last, graph))
        return errors[last] > limit

    first = bisect_left(range(len(graph.nodes) - 1), True, key=differs)
    return Verdict(errors[first], limit, graph.nodes[first])


def _up_to(last: int, graph: IRGraph) -> IRGraph:
    """The ops up to one, with what the rest would need of them as outputs."""

    def is_live(value: Value) -> bool:
        readers = graph.readers[value]
        return value in graph.results or bool(readers and graph.positions[readers[-1]] > last)

    live = (value for node in graph.nodes[: last + 1] for value in node.outputs if is_live(value))
    layouts = {key: layout for key, layout in graph.layouts.items() if key in graph.inputs}
    outputs: dict[Key, Value] = {("cut", n): value for n, value in enumerate(live)}
    return IRGraph(graph.inputs, outputs, layouts, graph.assumptions)


def tolerance_for(graph: IRGraph) -> float:
    """A few steps of the coarsest type that the graph rounds floats to. With no floats, none."""
    steps = []
    for node in graph.nodes:
        if any(value.dtype.is_float for value in (*node.inputs, *node.outputs)):
            steps += [TOLERANCE / STEPS_ALLOWED, *(_step(value.dtype) for value in node.outputs)]
    return STEPS_ALLOWED * max(steps, default=0.0)


def _step(dtype: DType) -> float:
    """How far rounding to this type can move a value, as a share of the largest."""
    if dtype.is_float:
        return dtype.epsilon / 2
    return 1 / dtype.limits[1] if dtype.is_integer else 0.0


def relative_error(got: Array, expected: Array) -> float:
    """The largest error over the largest value. Shapes, infinities and NaN must match exactly."""
    if got.shape != expected.shape:
        return np.inf
    a, b = got.astype(np.float64), expected.astype(np.float64)
    finite = np.isfinite(a) & np.isfinite(b)
    if not np.array_equal(a[~finite], b[~finite], equal_nan=True):
        return np.inf
    a, b = a[finite], b[finite]
    return float(np.abs(a - b).max(initial=0) / (np.abs(b).max(initial=0) or 1))
