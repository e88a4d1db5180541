"""Steps built on matrix products: in floats, in integers, in attention and in recurrent layers."""

import math

import numpy as np

from tests.generated.arithmetic import need_floats
from tests.generated.builder import MOST_ELEMENTS, WIDTHS, Grade, Value, fixed, need, type_code
from tests.generated.windows import channels, geometry


def _factor(b, shape, depth):
    """The other operand of a product, and the grade of the result."""
    if fixed(*shape) and b.chance(0.8):
        return b.weights(shape, depth), Grade.ROUNDED
    return b.input(shape), Grade.ROUNDED if fixed(depth) and depth <= 8 else Grade.LARGE


def matmul(b, x):
    need_floats(x)
    need(x.rank)
    other, on_left = b.any_size(0.3), x.rank > 1 and b.chance(0.25)
    batch = [n if b.chance(0.7) else 1 for n in x.shape[:-2]] if b.chance(0.3) else []
    b.costs(*x.shape, other)
    if on_left:
        y, grade = _factor(b, (*batch, other, x.shape[-2]), x.shape[-2])
        return b.add("MatMul", [y, x], (*x.shape[:-2], other, x.shape[-1]), grade=grade)
    columns = [other] if batch or b.chance(0.9) else []
    y, grade = _factor(b, (*batch, x.shape[-1], *columns), x.shape[-1])
    return b.add("MatMul", [x, y], (*x.shape[:-1], *columns), grade=grade)


def _swapped(b, x):
    return b.node("Transpose", [x], perm=[*range(x.rank - 2), x.rank - 1, x.rank - 2])


def gram(b, x):
    need_floats(x)
    need(x.rank > 1)
    b.costs(*x.shape, x.shape[-2])
    return b.add("MatMul", [x, _swapped(b, x)], (*x.shape[:-1], x.shape[-2]), grade=Grade.LARGE)


def gemm(b, x):
    need_floats(x)
    need(x.rank == 2)
    flip_a, flip_b, n = b.pick(0, 1), b.pick(0, 1), b.any_size(0.3)
    m, k = x.shape[::-1] if flip_a else x.shape
    y, grade = _factor(b, (n, k) if flip_b else (k, n), k)
    bias = [b.operand(b.pick((n,), (m, 1), (m, n)))] if b.chance(0.6) else []
    b.costs(m, n, k)
    attributes = {"transA": flip_a, "transB": flip_b, "alpha": b.pick(1.0, 0.5)}
    return b.add("Gemm", [x, y, *bias], (m, n), grade=grade, **attributes)


def _masked(b, scores, queries, keys):
    kind = b.pick("none", "bias", "causal")
    if kind == "bias":
        return b.node("Add", [scores, b.input((b.pick(1, queries), keys))])
    if kind == "causal":
        ones = b.node("Expand", [b.constant(True), b.node("Shape", [scores], start=-2)])
        seen = b.node("Trilu", [ones], upper=0)
        return b.node("Where", [seen, scores, b.constant(-np.inf, np.float32)])
    return scores


def attention(b, x):
    need_floats(x, Grade.ROUNDED)
    need(2 <= x.rank <= 4)
    if not fixed(x.shape[-1]):
        x = b.value(_swapped(b, x), (*x.shape[:-2], x.shape[-1], x.shape[-2]), x.dtype, x.grade)
    *batch, queries, depth = x.shape
    need(fixed(depth))
    if b.chance(0.4):
        keys = values = x
    else:
        shared = (*[n if b.chance(0.8) else 1 for n in batch], b.any_size(0.8))
        keys, values = b.input((*shared, depth)), b.input((*shared, b.pick(depth, *WIDTHS[-9:])))
    count = keys.shape[-2]
    b.require(count > 0)
    b.costs(*batch, queries, count, most=5 * MOST_ELEMENTS)
    b.costs(*batch, queries, count, depth + values.shape[-1])
    scores = b.node("MatMul", [x, _swapped(b, keys)])
    scores = b.node("Mul", [scores, b.constant(0.5 / depth**0.5, np.float32)])
    weights = b.node("Softmax", [_masked(b, scores, queries, count)], axis=-1)
    shape = (*batch, queries, values.shape[-1])
    return b.add("MatMul", [weights, values], shape, grade=Grade.ROUNDED)


def _quantized(b, x):
    """Bytes under 128, whose products cannot saturate ONNX Runtime's 16-bit sums on AVX2."""
    need(x.grade == Grade.EXACT and x.dtype in ("float32", "uint8"))
    scale, zero = b.constant(1 / 16, np.float32), b.constant(b.pick(40, 64), np.uint8)
    return x if x.dtype == "uint8" else b.node("QuantizeLinear", [x, scale, zero]), scale, zero


def quantized_product(b, x):
    """A convolution or a product of bytes, in the QDQ form or as an integer op."""
    data, scale, zero = _quantized(b, x)
    if 3 <= x.rank <= 5 and fixed(x.shape[1]) and b.chance(0.6):
        (attributes, sizes), (groups, width) = geometry(b, x), channels(b, x.shape[1])
        op, shape = "Conv", (width, x.shape[1] // groups, *attributes["kernel_shape"])
        result, depth = (x.shape[0], width, *sizes), math.prod(shape[1:])
        attributes["group"] = groups
    else:
        need(x.rank > 1 and fixed(x.shape[-1]))
        op, shape, attributes = "MatMul", (x.shape[-1], b.pick(*WIDTHS)), {}
        result, depth = (*x.shape[:-1], shape[1]), shape[0]
    need(math.prod(shape) <= MOST_ELEMENTS)
    b.costs(*result, depth, most=20_000_000)
    step = b.constant(1 / 64 / depth**0.5, np.float32)
    weights = b.constant(b.rng.integers(-127, 128, shape), np.int8)
    if b.chance(0.5):
        sources = [data, scale, zero], [weights, step, b.constant(0, np.int8)]
        name = b.node(op, [b.node("DequantizeLinear", source) for source in sources], **attributes)
        return b.value(name, result, "float32", Grade.ROUNDED)
    sums = b.node(f"{op}Integer", [data, weights, zero], **attributes)
    if b.chance(0.3):
        b.outputs.append(Value(sums, result, "int32", Grade.EXACT))
    floats = b.node("Cast", [sums], to=type_code("float32"))
    name = b.node("Mul", [floats, b.constant(1 / 1024 / depth**0.5, np.float32)])
    return b.value(name, result, "float32", Grade.ROUNDED)


def quantize(b, x):
    need(x.dtype == "float32")
    return b.value(_quantized(b, x)[0], x.shape, "uint8", Grade.EXACT)


def recurrent(b, x):
    """Small recurrent weights make errors fade from one time step to the next."""
    need_floats(x, Grade.ROUNDED)
    need(x.rank == 3)
    if not fixed(x.shape[2]):
        x = b.add("Transpose", [x], (x.shape[2], *x.shape[:2]), perm=[2, 0, 1])
    steps, batch, width = x.shape
    need(fixed(width))
    b.require((steps > 0) & (batch > 0))  # ONNX Runtime aborts otherwise
    (op, gates), hidden = b.pick(("LSTM", 4), ("GRU", 3)), b.pick(1, 3, 8, 17, 32)
    direction = b.pick("forward", "reverse", "bidirectional")
    ways, rows = 2 if direction == "bidirectional" else 1, gates * hidden
    inputs = [x, b.weights((ways, rows, width), width)]
    inputs += [b.weights((ways, rows, hidden), 8 * hidden), b.weights((ways, 2 * rows), 8)]
    inputs += ["", b.input((ways, batch, hidden))] if b.chance(0.4) else []
    attributes = {"linear_before_reset": b.pick(0, 1)} if op == "GRU" else {}
    b.costs(steps, batch, ways, rows, width + hidden)
    every, last = b.node(op, inputs, 2, hidden_size=hidden, direction=direction, **attributes)
    b.value(last, (ways, batch, hidden), x.dtype, Grade.ROUNDED)
    return b.value(every, (steps, ways, batch, hidden), x.dtype, Grade.ROUNDED)


STEPS = {matmul: 6, gram: 1, gemm: 5, attention: 4, quantized_product: 6, quantize: 1, recurrent: 4}
