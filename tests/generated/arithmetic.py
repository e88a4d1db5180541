"""Steps that compute along axes or element by element.

An op that jumps, such as a comparison or ArgMax, reads only exact values, where ONNX says how ties
are broken.
"""

import numpy as np

from tests.generated.builder import Grade, Value, fixed, need, replaced, same


def need_floats(x, worst=Grade.LARGE):
    need(x.dtype == "float32" and x.grade <= worst)


def _partner(b, x):
    """A value that broadcasts to `x`: an earlier one, or a new operand."""

    def fits(y):
        pairs = zip(y.shape[::-1], x.shape[::-1], strict=False)
        broadcasts = y.rank <= x.rank and all(same(n, m) or same(n, 1) for n, m in pairs)
        return y is not x and y.dtype == x.dtype and broadcasts

    earlier = list(filter(fits, b.values))
    if earlier and b.chance(0.7):
        return b.pick(*earlier)
    shape = [n if b.chance(0.6) else 1 for n in x.shape]
    return b.operand(shape[b.pick(0, 0, 1, 2) :], x.dtype)


def unary(b, x):
    if b.chance(0.5):
        need_floats(x)
        return b.add(b.pick("Relu", "Neg", "Abs"), [x])
    need_floats(x, Grade.ROUNDED)
    return b.add(b.pick("Sigmoid", "Tanh", "Erf", "HardSwish"), [x], grade=Grade.ROUNDED)


def binary(b, x):
    need(x.dtype in ("float32", "int32", "int64"))
    op = b.pick("Add", "Add", "Sub", "Mul", "Max") if x.dtype == "float32" else b.pick("Max", "Min")
    grade = Grade.EXACT if op in ("Max", "Min") else Grade.ROUNDED
    return b.add(op, [x, _partner(b, x)][:: b.pick(1, -1)], x.shape, grade=grade)


def gate(b, x):
    """A gated linear unit, whose halves are views of one temporary."""
    need_floats(x, Grade.ROUNDED)
    axis = 1 if x.rank > 1 and b.chance(0.6) else b.axis(x)
    b.require(x.shape[axis] % 2 == 0)
    left, right = b.node("Split", [x], 2, axis=axis, num_outputs=2)
    name = b.node("Mul", [left, b.node("Sigmoid", [right])])
    return b.value(name, replaced(x.shape, axis, x.shape[axis] // 2), x.dtype, Grade.ROUNDED)


def where(b, x):
    need(x.dtype in ("float32", "int64", "uint8"))
    tested = b.input([n if b.chance(0.7) else 1 for n in x.shape])
    mask = b.node("Greater", [tested, b.constant(0, np.float32)])
    return b.add("Where", [mask, x, _partner(b, x)])


def reduce(b, x):
    need_floats(x)
    grades = {"Max": Grade.EXACT, "Min": Grade.EXACT, "Mean": Grade.ROUNDED}
    kind, axes, keep = b.pick("Sum", "Sum", "L2", *grades), b.axes(x), b.pick(0, 1)
    for axis in axes if kind in grades else ():
        b.require(x.shape[axis] > 0)
    shape = [1 if i in axes else n for i, n in enumerate(x.shape) if keep or i not in axes]
    grade = grades.get(kind, Grade.LARGE)
    return b.add(f"Reduce{kind}", [x, b.ints(axes)], shape, grade=grade, keepdims=keep)


def softmax(b, x):
    need_floats(x, Grade.ROUNDED)
    op = b.pick("Softmax", "Softmax", "LogSoftmax")
    return b.add(op, [x], grade=Grade.ROUNDED, axis=b.axis(x))


def norm(b, x):
    """A large epsilon keeps a nearly constant row from magnifying rounding errors."""
    need_floats(x, Grade.ROUNDED)
    if x.rank >= 3 and b.chance(0.5):
        op, shape, attributes = "InstanceNormalization", x.shape[1:2], {}
        for size in x.shape:
            b.require(size > 0)  # ONNX Runtime crashes otherwise
    else:
        axis = x.rank - 1 if x.rank and b.chance(0.7) else b.axis(x)
        op, shape, attributes = "LayerNormalization", x.shape[axis:], {"axis": axis}
    inputs = [x, b.operand(shape), b.operand(shape)]
    return b.add(op, inputs, grade=Grade.ROUNDED, epsilon=0.25, **attributes)


def cumsum(b, x):
    need_floats(x)
    flags = {"exclusive": b.pick(0, 1), "reverse": b.pick(0, 1)}
    return b.add("CumSum", [x, b.ints(b.axis(x))], grade=Grade.LARGE, **flags)


def argmax(b, x):
    need_floats(x, Grade.EXACT)
    axis = b.axis(x)
    b.require(x.shape[axis] > 0)
    name = b.node(b.pick("ArgMax", "ArgMin"), [x], axis=axis, select_last_index=b.pick(0, 1))
    shape = replaced(x.shape, axis, 1)
    b.outputs.append(Value(name, shape, "int64", Grade.EXACT))
    return b.add("GatherElements", [x, name], shape, axis=axis)


def top_k(b, x):
    need_floats(x)
    axis, k = b.axis(x), b.pick(1, 2, 3, 9, 70)
    n = x.shape[axis]
    b.require(n >= k)
    b.costs(*x.shape, k if fixed(n) else np.minimum(n, 200))
    values, indices = b.node("TopK", [x, b.ints([k])], 2, axis=axis, largest=b.pick(0, 1))
    shape = replaced(x.shape, axis, k)
    if x.grade == Grade.EXACT:
        b.outputs.append(Value(indices, shape, "int64", Grade.EXACT))
    return b.value(values, shape, x.dtype, x.grade)


STEPS = {
    unary: 4,
    binary: 7,
    gate: 3,
    where: 2,
    reduce: 4,
    softmax: 3,
    norm: 3,
    cumsum: 1,
    argmax: 2,
    top_k: 1,
}
