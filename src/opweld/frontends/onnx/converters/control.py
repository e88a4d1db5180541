"""If, Loop and Scan."""

from collections.abc import Sequence

from opweld import ops
from opweld.control import flow
from opweld.control.builder import BlockBuilder
from opweld.errors import require
from opweld.frontends.decompositions.tensors import axis_of, flip, number, pick, unsqueeze
from opweld.frontends.onnx.context import NodeContext, converts
from opweld.frontends.onnx.symbolic import Tensor, as_value
from opweld.ir.graph import Value
from opweld.tensor.dtypes import boolean
from opweld.tensor.shapes import may_equal

MOST_UNROLLED = 16  # steps of a scan; they then fuse and cost no Python, but each must be compiled


def _body(context: NodeContext, attribute: str) -> flow.Body:
    def convert(builder: BlockBuilder, inputs: list[Value]) -> list[Value]:
        graph = context.attribute(attribute)
        return list(map(as_value, context.subgraphs.convert(graph, inputs, builder)))

    return convert


@converts("If")
def branch(context: NodeContext) -> Sequence[Tensor]:
    condition = context[0]
    fits = condition.dtype is boolean and may_equal(condition.type.size, 1)
    require(fits, f"the condition is {condition.type}; it must be one boolean")
    if condition.constant is not None:
        graph = context.attribute("then_branch" if condition.scalar else "else_branch")
        return context.subgraphs.convert(graph, [], context.builder)
    bodies = _body(context, "then_branch"), _body(context, "else_branch")
    return flow.branch(context.builder, condition, *bodies)


@converts("Loop")
def loop(context: NodeContext) -> list[Value]:
    """As in ONNX Runtime, the body's condition counts even if the node is given none."""
    count, condition = context.optional(0) or flow.NO_LIMIT, context.optional(1) or flow.ALWAYS
    require(count.dtype.is_integer, f"the trip count is {count.type}; it must be an integer")
    holds = ops.Expand(shape=condition.shape)(flow.ALWAYS) if condition.rank else flow.ALWAYS

    def iteration(builder: BlockBuilder, inputs: list[Value]) -> list[Value]:
        return _body(context, "body")(builder, [inputs[0], holds, *inputs[1:]])

    initial = [as_value(context.any(index)) for index in range(2, len(context.inputs))]
    return flow.loop(context.builder, count, condition, initial, iteration)


@converts("Scan")
def scan(context: NodeContext) -> list[Value]:
    count, values = context.count("num_scan_inputs"), context.values
    if context.opset < 9:
        return _scan_of_batches(context, count)
    require(count <= len(values), f"num_scan_inputs is {count}, but it has {len(values)} inputs")
    sides = zip(values[-count:], _axes_and_directions(context, "input", count), strict=True)
    sources = [_axis_first(flip(x, axis) if backward else x, axis) for x, (axis, backward) in sides]
    states = values[:-count]
    results = _scanned(context, context.builder, states, sources)
    stacks = results[len(states) :]
    sides = zip(stacks, _axes_and_directions(context, "output", len(stacks)), strict=True)
    moved = (_first_axis_to(flip(x, 0) if backward else x, axis) for x, (axis, backward) in sides)
    return [*results[: len(states)], *moved]


def _scanned(
    context: NodeContext, builder: BlockBuilder, states: list[Value], sources: list[Value]
) -> list[Value]:
    """The last states and the stacked outputs of a scan along the first axes."""
    length, *others = (x.shape[0] for x in sources)
    require(all(may_equal(length, n) for n in others), "the scanned inputs differ in length")
    if isinstance(length, int) and 0 < length * context.subgraphs.repeats <= MOST_UNROLLED:
        return _unrolled(context, builder, states, sources, length)

    def step(builder: BlockBuilder, inputs: list[Value]) -> list[Value]:
        slices = [ops.Gather()(x, inputs[0]) for x in sources]
        return [flow.ALWAYS, *_body(context, "body")(builder, [*inputs[1:], *slices])]

    return flow.loop(builder, number(length), flow.ALWAYS, states, step)


def _unrolled(
    context: NodeContext, builder: BlockBuilder, states: list[Value], xs: list[Value], steps: int
) -> list[Value]:
    rows: list[list[Value]] = []
    for step in range(steps):
        inputs = [*states, *(pick(x, 0, step) for x in xs)]
        made = context.subgraphs.convert(context.attribute("body"), inputs, builder, steps)
        require(len(made) >= len(states), f"its body must give all {len(states)} states")
        results = list(map(as_value, made))
        states = results[: len(states)]
        rows.append([unsqueeze(row, 0) for row in results[len(states) :]])
    return states + [ops.Concat(axis=0)(*column) for column in zip(*rows, strict=True)]


def _scan_of_batches(context: NodeContext, count: int) -> list[Value]:
    """Before opset 9, every input and output has a batch as its first axis."""
    if context.has(0):
        context.refuse("sequence_lens is not supported; convert the model to opset 9")
    values, backward = context.values, context.attribute("directions", [0] * count)
    require(len(backward) == count <= len(values), f"it needs {count} inputs and directions")
    batch, *others = (context.at_least(index, 1).shape[0] for index in range(1, len(values) + 1))
    require(all(may_equal(batch, n) for n in others), "its inputs differ in their batch size")

    def sample(builder: BlockBuilder, inputs: list[Value]) -> list[Value]:
        own = [ops.Gather()(x, inputs[0]) for x in values]
        pairs = zip(own[-count:], backward, strict=True)
        sources = [_axis_first(flip(x, 0) if back else x, 0) for x, back in pairs]
        return [flow.ALWAYS, *_scanned(context, builder, own[:-count], sources)]

    return flow.loop(context.builder, number(batch), flow.ALWAYS, [], sample)


def _axis_first(x: Value, axis: int) -> Value:
    axis = axis_of(axis, x.rank)
    return x.transpose(axis, *range(axis), *range(axis + 1, x.rank)) if axis else x


def _first_axis_to(x: Value, axis: int) -> Value:
    axis = axis_of(axis, x.rank)
    return x.transpose(*range(1, axis + 1), 0, *range(axis + 1, x.rank)) if axis else x


def _axes_and_directions(context: NodeContext, side: str, count: int) -> list[tuple[int, int]]:
    """The axis of each scanned tensor, and whether it runs backward."""
    axes = context.attribute(f"scan_{side}_axes", [0] * count)
    directions = context.attribute(f"scan_{side}_directions", [0] * count)
    rule = f"scan_{side}_axes and scan_{side}_directions need {count} entries each"
    require(len(axes) == len(directions) == count, rule)
    return list(zip(axes, directions, strict=True))
