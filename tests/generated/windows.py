"""Steps that slide a window: convolutions, pools and resizing."""

import math

import numpy as np

from tests.generated.builder import Grade, fixed, need

LONG_WINDOWS = [(256, 128), (256, 128), (128, 64), (100, 33), (80, 80), (70, 1), (16, 8), (10, 5)]


def _need_image(x):
    need(x.dtype == "float32" and 3 <= x.rank <= 5)


def _window(b, x):
    """The kernel and strides. At most one axis has a window longer than the guessed size."""
    kernel = [b.pick(1, 2, 3, 3, 3, 4, 5, 7) for _ in x.shape[2:]]
    strides = [b.pick(1, 1, 1, 2, 2, 3) for _ in kernel]
    if b.chance(0.4 if x.rank == 3 else 0.1):
        axis = b.random.randrange(len(kernel))
        kernel[axis], strides[axis] = b.pick(*LONG_WINDOWS)
    return kernel, strides


def _pads(b, kernel):
    if b.chance(0.4):
        return [0] * (2 * len(kernel))
    return [k // 2 if b.chance(0.6) else b.random.randrange(k) for k in kernel * 2]


def _slide(b, x, kernel, strides, dilations, pads, ceil=False):
    """The spatial sizes of the result."""
    sizes, rank = [], len(kernel)
    for i, (n, stride) in enumerate(zip(x.shape[2:], strides, strict=True)):
        room = n + pads[i] + pads[rank + i] - (kernel[i] - 1) * dilations[i] - 1
        count = -(-room // stride) + 1 if ceil else room // stride + 1
        if ceil:  # a window may not start in the padding at the end
            count = count - ((count - 1) * stride >= n + pads[i])
        b.require(count > 0)
        b.plain = b.plain & (room >= 0)
        sizes.append(count)
    return sizes


def geometry(b, x, ceil=False, pooling=False):
    """The attributes of a random window, and the spatial sizes of its result."""
    kernel, strides = _window(b, x)
    attributes = {"kernel_shape": kernel, "strides": strides}
    # ONNX Runtime pads by a negative amount under SAME if the stride is longer than the window.
    if not ceil and b.chance(0.15) and all(np.less_equal(strides, kernel)):
        sizes = [-(-n // s) for n, s in zip(x.shape[2:], strides, strict=True)]
        return attributes | {"auto_pad": b.pick("SAME_UPPER", "SAME_LOWER")}, sizes
    pads, dilations = _pads(b, kernel), [1] * len(kernel)
    # A dilated pool could see nothing but padding, which has no defined result.
    if b.chance(0.25) and not (pooling and (ceil or any(pads))):
        attributes["dilations"] = dilations = [b.pick(1, 2, 3, 8) for _ in kernel]
    valid = not any(pads) and not ceil and b.chance(0.2)
    attributes |= {"auto_pad": "VALID"} if valid else {"pads": pads}
    return attributes, _slide(b, x, kernel, strides, dilations, pads, ceil)


def channels(b, count):
    """A number of groups, and of output channels."""
    groups = b.pick(1, 1, 1, count, b.pick(*[g for g in (1, 2, 3, 4, 8) if count % g == 0]))
    if groups > 1:
        return groups, groups * b.pick(1, 1, 1, 2, 3, 8)
    return 1, b.pick(1, 2, 3, 4, 8, 16, 17, 24, 32, 40, 64, 256)


def conv(b, x):
    _need_image(x)
    attributes, sizes = geometry(b, x)
    batch, count, kernel = *x.shape[:2], attributes["kernel_shape"]
    groups, width = channels(b, count) if fixed(count) else (1, b.any_size(0.3))
    shape = (width, count // groups, *kernel)
    if fixed(count) and b.chance(0.92):
        inputs, grade = [x, b.weights(shape, math.prod(shape[1:]))], Grade.ROUNDED
    else:
        inputs, grade = [x, b.input(shape)], Grade.LARGE
    if fixed(width) and b.chance(0.5):
        inputs.append(b.weights((width,)))
    b.costs(batch, *sizes, *shape)
    return b.add("Conv", inputs, (batch, width, *sizes), grade=grade, group=groups, **attributes)


def winograd_conv(b, x):
    """A 3x3 convolution between many channels, after a 1x1 one if `x` has too few."""
    need(x.dtype == "float32" and x.rank == 4 and fixed(x.shape[1]))
    batch, count = x.shape[:2]
    if count < 32:
        wider = b.pick(32, 40, 64)
        weights = b.weights((wider, count, 1, 1), count)
        x = b.add("Conv", [x, weights], (batch, wider, *x.shape[2:]), grade=Grade.ROUNDED)
    shape, pads = (b.pick(32, 48, 64, 72), x.shape[1], 3, 3), _pads(b, [3, 3])
    sizes = _slide(b, x, [3, 3], [1, 1], [1, 1], pads)
    b.costs(batch, *sizes, *shape)
    inputs = [x, b.weights(shape, 9 * shape[1])]
    return b.add("Conv", inputs, (batch, shape[0], *sizes), grade=Grade.ROUNDED, pads=pads)


def conv_transpose(b, x):
    _need_image(x)
    batch, count = x.shape[:2]
    need(fixed(count))
    kernel, strides = _window(b, x)
    need(math.prod(strides) <= 8)  # each phase of the stride is compiled apart
    groups, width = channels(b, count)
    pads, dilations = _pads(b, kernel), [b.pick(1, 1, 1, 2) for _ in kernel]
    extra, sizes = [b.random.randrange(stride) for stride in strides], []
    for i, n in enumerate(x.shape[2:]):
        whole = (n - 1) * strides[i] + (kernel[i] - 1) * dilations[i] + 1 + extra[i]
        sizes.append(whole - pads[i] - pads[len(kernel) + i])
        b.require((sizes[-1] > 0) & (n > 0))
    shape = (count, width // groups, *kernel)
    b.costs(batch, *x.shape[2:], *shape)
    inputs = [x, b.weights(shape, count // groups * math.prod(kernel))]
    inputs += [b.weights((width,))] if b.chance(0.5) else []
    attributes = {"strides": strides, "pads": pads, "dilations": dilations, "group": groups}
    result = (batch, width, *sizes)
    return b.add(
        "ConvTranspose", inputs, result, grade=Grade.ROUNDED, output_padding=extra, **attributes
    )


def pool(b, x):
    op, ceil = b.pick("MaxPool", "AveragePool"), b.chance(0.3)
    need(3 <= x.rank <= 5 and (x.dtype == "float32" or (op, x.dtype) == ("MaxPool", "uint8")))
    attributes, sizes = geometry(b, x, ceil, pooling=True)
    for size in x.shape[2:]:
        b.require(size > 0)
    if op == "AveragePool":
        attributes["count_include_pad"] = b.pick(0, 1)
    shape, grade = (*x.shape[:2], *sizes), Grade.EXACT if op == "MaxPool" else Grade.ROUNDED
    b.costs(*shape, *attributes["kernel_shape"], most=5_000_000)
    return b.add(op, [x], shape, grade=grade, ceil_mode=int(ceil), **attributes)


def global_pool(b, x):
    _need_image(x)
    for size in x.shape[2:]:
        b.require(size > 0)
    op, grade = b.pick(("GlobalMaxPool", Grade.EXACT), ("GlobalAveragePool", Grade.ROUNDED))
    return b.add(op, [x], (*x.shape[:2], *[1] * (x.rank - 2)), grade=grade)


def resize(b, x):
    """Scales are powers of two, so that every coordinate is exact."""
    need(3 <= x.rank <= 5 and x.dtype in ("float32", "uint8"))
    scales = [1, 1] + [b.pick(1, 2, 2, 4, 0.5, 0.25) for _ in x.shape[2:]]
    shape = [n * s if s >= 1 else n // int(1 / s) for n, s in zip(x.shape, scales, strict=True)]
    attributes = {"coordinate_transformation_mode": b.pick("asymmetric", "half_pixel")}
    if x.dtype == "float32" and b.chance(0.5):
        attributes |= {"mode": "linear", "grade": Grade.ROUNDED}
    else:
        attributes["nearest_mode"] = b.pick("floor", "ceil", "round_prefer_floor")
    if min(scales) >= 1 and b.chance(0.3):
        sizes = b.node("Mul", [b.node("Shape", [x]), b.ints(scales)])
        return b.add("Resize", [x, "", "", sizes], shape, **attributes)
    return b.add("Resize", [x, "", b.constant(scales, np.float32)], shape, **attributes)


STEPS = {conv: 14, winograd_conv: 3, conv_transpose: 3, pool: 7, global_pool: 1, resize: 3}
