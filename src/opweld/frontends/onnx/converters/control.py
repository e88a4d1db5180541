"""Control flow that is decided while compiling: one branch is kept, and a scan is unrolled."""

from opweld import ops
from opweld.errors import require
from opweld.frontends.decompositions.tensors import axis_of, flip, pick, unsqueeze
from opweld.frontends.onnx.context import NodeContext, converts
from opweld.frontends.onnx.symbolic import Tensor, as_value
from opweld.ir.graph import Value
from opweld.tensor.shapes import may_equal

LONGEST_SCAN = 256  # each step adds its own kernels, so compiling a longer one would take minutes


@converts("If")
def branch(context: NodeContext) -> list[Tensor]:
    graph = context.attribute("then_branch" if context.number(0) else "else_branch")
    return context.inline(graph, [], 1)


@converts("Scan")
def scan(context: NodeContext) -> list[Tensor]:
    if context.opset < 9:
        context.refuse("its form before opset 9 is not supported")
    count, values = context.count("num_scan_inputs"), context.values
    require(count <= len(values), f"num_scan_inputs is {count}, but it has {len(values)} inputs")
    states: list[Tensor] = [*values[:-count]]
    sources = [
        (flip(x, axis) if backward else x, axis_of(axis, x.rank))
        for x, (axis, backward) in zip(
            values[-count:], _axes_and_directions(context, "input", count), strict=True
        )
    ]
    length, *others = (x.shape[axis] for x, axis in sources)
    require(all(may_equal(length, n) for n in others), "the scanned inputs differ in length")
    steps = context.fixed(length)
    if not 0 < (total := steps * context.repeats) <= LONGEST_SCAN:
        context.refuse(f"it has {total} steps; only from 1 to {LONGEST_SCAN} are supported")
    made: list[list[Value]] = []
    for step in range(steps):
        slices = [pick(x, axis, step) for x, axis in sources]
        results = context.inline(context.attribute("body"), [*states, *slices], steps)
        require(len(results) >= len(states), f"its body must give all {len(states)} states")
        states = results[: len(states)]
        made.append([as_value(result) for result in results[len(states) :]])
    columns = zip(
        zip(*made, strict=True), _axes_and_directions(context, "output", len(made[0])), strict=True
    )
    return states + [
        ops.Concat(axis=axis)(*(unsqueeze(x, axis) for x in (column[::-1] if backward else column)))
        for column, (axis, backward) in columns
    ]


def _axes_and_directions(context: NodeContext, side: str, count: int) -> list[tuple[int, int]]:
    """The axis of each scanned tensor, and whether it runs backward."""
    axes = context.attribute(f"scan_{side}_axes", [0] * count)
    directions = context.attribute(f"scan_{side}_directions", [0] * count)
    rule = f"scan_{side}_axes and scan_{side}_directions need {count} entries each"
    require(len(axes) == len(directions) == count, rule)
    return list(zip(axes, directions, strict=True))
