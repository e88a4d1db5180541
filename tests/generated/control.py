"""Steps with control flow, and with sizes that the program has to compute."""

import numpy as np
from onnx import TensorProto, helper

from tests.generated.builder import Grade, need, replaced, type_code
from tests.generated.moves import END


def _subgraph(b, inputs, write):
    """`inputs` are pairs of a name and a type. `write` adds the nodes, and gives the outputs."""
    start = len(b.nodes)
    outputs = list(map(helper.make_empty_tensor_value_info, write()))
    nodes = [node for node in b.nodes[start:] if node]
    b.nodes[start:] = [None] * len(b.nodes[start:])  # so that later nodes get new names
    infos = [helper.make_tensor_value_info(name, code, None) for name, code in inputs]
    return helper.make_graph(nodes, "body", infos, outputs)


def _through_memory(b, size):
    """The same number, by a way that the importer cannot follow."""
    return b.node("Cast", [b.node("Cast", [size], to=TensorProto.FLOAT)], to=TensorProto.INT64)


def branch_on_a_size(b, x):
    """Each branch has a shape of its own."""
    axis, limit = b.axis(x), b.pick(1, 2, 8, 64)
    n, condition = x.shape[axis], b.node("Greater", [b.size_of(x, axis), b.ints([limit])])
    bounds = [b.ints([bound]) for bound in (limit, END, axis)]
    long = _subgraph(b, [], lambda: [b.node("Slice", [x, *bounds])])
    short = _subgraph(b, [], lambda: [b.node("Concat", [x, x], axis=axis)])
    name = b.node("If", [condition], then_branch=long, else_branch=short)
    shape = replaced(x.shape, axis, np.where(n > limit, n - limit, 2 * n))
    b.value(name, shape, x.dtype, x.grade)


def branch_on_data(b, x):
    need(x.dtype == "float32" and x.grade == Grade.EXACT)
    most = b.node("ReduceMax", [x], keepdims=0)
    condition = b.node("Less", [most, b.constant(b.pick(0, 1.9), np.float32)])
    sides = [_subgraph(b, [], lambda op=op: [b.node(op, [x])]) for op in ("Neg", "Abs")]
    name = b.node("If", [condition], then_branch=sides[0], else_branch=sides[1])
    b.value(name, x.shape, x.dtype, x.grade)


def growing_loop(b, x):
    """Append `x` to itself, between no times and twice."""
    axis, counted = b.axis(x), b.axis(x)
    count = b.node("Squeeze", [b.node("Mod", [b.size_of(x, counted), b.ints([3])])])
    step, goes_on, grown = (f"{role}{len(b.nodes)}" for role in ("i", "go", "grown"))
    inputs = [(step, TensorProto.INT64), (goes_on, TensorProto.BOOL), (grown, type_code(x.dtype))]

    def write():
        return b.node("Identity", [goes_on]), b.node("Concat", [grown, x], axis=axis)

    body = _subgraph(b, inputs, write)
    for info in body.input[:2]:
        info.type.tensor_type.shape.SetInParent()  # ONNX Runtime needs the rank of these
    name = b.node("Loop", [count, b.constant(True), x], body=body)
    size = x.shape[axis] * (1 + x.shape[counted] % 3)
    b.value(name, replaced(x.shape, axis, size), x.dtype, x.grade)


def scan(b, x):
    need(x.dtype == "float32" and x.rank > 1)
    axis, row = b.axis(x), f"row{len(b.nodes)}"
    b.require(x.shape[axis] > 0)
    b.costs(x.shape[axis], most=300)
    body = _subgraph(b, [(row, TensorProto.FLOAT)], lambda: [b.node("Neg", [row])])
    axes = {"scan_input_axes": [axis], "scan_output_axes": [axis]}
    b.add("Scan", [x], body=body, num_scan_inputs=1, scan_input_directions=[b.pick(0, 1)], **axes)


def select(b, x):
    """Drop every few slices, by a mask."""
    axis, period = b.axis(x), b.pick(2, 3, 7)
    n, count = x.shape[axis], b.node("Squeeze", [b.size_of(x, axis)])
    phase = b.node("Mod", [b.node("Range", [b.ints(0), count, b.ints(1)]), b.ints(period)])
    mask, shape = (
        b.node("Cast", [phase], to=TensorProto.BOOL),
        replaced(x.shape, axis, n + -n // period),
    )
    if b.chance(0.5):
        return b.add("Compress", [x, mask], shape, axis=axis)
    kept = b.node("Squeeze", [b.node("NonZero", [mask]), b.ints([0])])
    return b.add("Gather", [x, kept], shape, axis=axis)


def pad_to_a_multiple(b, x):
    axis, unit = b.axis(x), b.pick(2, 4, 7)
    rest = b.node("Mod", [b.size_of(x, axis), b.ints([unit])])
    amount = b.node("Mod", [b.node("Sub", [b.ints([unit]), rest]), b.ints([unit])])
    amount = _through_memory(b, amount) if b.chance(0.5) else amount
    pads = b.shape_from(replaced((0,) * 2 * x.rank, x.rank + axis, amount))
    return b.add("Pad", [x, pads], replaced(x.shape, axis, -(-x.shape[axis] // unit) * unit))


def crop_by_a_computed_size(b, x):
    axis, less = b.axis(x), b.pick(0, 1, 5)
    n, cut = x.shape[axis], b.node("Sub", [b.size_of(x, axis), b.ints([less])])
    stop = np.where(n >= less, n - less, np.maximum(2 * n - less, 0))
    bounds = [b.ints([0]), _through_memory(b, cut), b.ints([axis])]
    return b.add("Slice", [x, *bounds], replaced(x.shape, axis, stop))


STEPS = {
    branch_on_a_size: 3,
    branch_on_data: 1,
    growing_loop: 3,
    scan: 2,
    select: 3,
    pad_to_a_multiple: 3,
    crop_by_a_computed_size: 3,
}
