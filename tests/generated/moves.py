"""Steps that move elements without changing them."""

import math

import numpy as np

from tests.generated.builder import Grade, fixed, need, replaced, same, type_code

END = 2**63 - 1


def transpose(b, x):
    need(x.rank > 1)
    order = b.random.sample(range(x.rank), x.rank)
    need(order != sorted(order))
    return b.add("Transpose", [x], [x.shape[axis] for axis in order], perm=order)


def _sliced_size(n, start, stop, step):
    start, stop = (n + bound if bound < 0 else min(bound, 2**40) for bound in (start, stop))
    if step > 0:
        span = np.clip(stop, 0, n) - np.clip(start, 0, n)
    else:
        span = np.clip(start, 0, n - 1) - np.clip(stop, -1, n - 1)
    return np.maximum(-(-span // abs(step)), 0)


def crop(b, x):
    axes, shape, bounds = b.axes(x)[-3:], list(x.shape), []
    for axis in axes:
        step = b.pick(1, 1, 1, 1, 1, 1, 2, 3, 8, -1, -1, -2)
        if step > 0:
            start = b.pick(0, 0, 0, 0, 1, 1, 2, 5, 70, -3, -100)
            stop = b.pick(END, END, END, -1, -1, -1, -2, -7, -65, 3, 100, 5000)
        else:
            start, stop = b.pick(-1, -1, -2, END, 100), b.pick(-END, -END, 0, 2, -100)
        bounds.append((start, stop, axis, step))
        shape[axis] = _sliced_size(shape[axis], start, stop, step)
    return b.add("Slice", [x, *map(b.ints, zip(*bounds, strict=True))], shape)


def crop_by_size(b, x):
    """Keep what lies before or after a fraction of an axis."""
    axis, parts = b.axis(x), b.pick(2, 2, 3, 8)
    n, cut = x.shape[axis], b.node("Div", [b.size_of(x, axis), b.ints([parts])])
    if b.chance(0.5):
        bounds, size = [b.ints([0]), cut], n // parts
    else:
        bounds, size = [cut, b.ints([END])], n - n // parts
    return b.add("Slice", [x, *bounds, b.ints([axis])], replaced(x.shape, axis, size))


def tile(b, x):
    need(x.dtype != "float16")  # ONNX Runtime has no such kernel
    axes = b.axes(x)[-2:]
    repeats = [b.pick(2, 3, 4, 8, 8, 16) if axis in axes else 1 for axis in range(x.rank)]
    shape = [n * times for n, times in zip(x.shape, repeats, strict=True)]
    return b.add("Tile", [x, b.ints(repeats)], shape)


def stretch(b, x):
    """Tile an axis and trim it, which gives sizes such as `8*w - 1`, and then transpose."""
    need(x.dtype != "float16")
    axis = x.rank - 1 if x.rank and b.chance(0.6) else b.axis(x)
    times, start, cut = b.pick(4, 8, 8, 16, 32), b.pick(0, 0, 0, 1), b.pick(1, 1, 2, 3, 9)
    n, repeats = x.shape[axis] * times, replaced((1,) * x.rank, axis, times)
    x = b.add("Tile", [x, b.ints(repeats)], replaced(x.shape, axis, n))
    bounds = [b.ints([bound]) for bound in (start, -cut, axis)]
    shape = replaced(x.shape, axis, _sliced_size(n, start, -cut, 1))
    return transpose(b, b.add("Slice", [x, *bounds], shape))


def expand(b, x):
    if not any(same(n, 1) for n in x.shape):
        x = unsqueeze(b, x)
    axis = b.pick(*[i for i, n in enumerate(x.shape) if same(n, 1)])
    other = b.pick(*b.values)
    if other.rank and b.chance(0.6):
        source = b.axis(other)
        size, part = other.shape[source], b.size_of(other, source)
    else:
        size = part = b.pick(2, 3, 8, 17)
    target = b.shape_from(replaced((1,) * x.rank, axis, part))
    return b.add("Expand", [x, target], replaced(x.shape, axis, size))


def pad(b, x):
    mode = b.pick("constant", "constant", "reflect", "edge", "wrap")
    amounts = [0, 1, 1, 2, 3, 8, 70] + [-1, -2, -9] * (mode == "constant" or b.chance(0.2))
    pads, shape = [0] * (2 * x.rank), list(x.shape)
    for axis in b.axes(x):
        pads[axis], pads[x.rank + axis] = before, after = b.pick(*amounts), b.pick(*amounts)
        kept = shape[axis] + min(before, 0) + min(after, 0)
        b.require(kept >= 0 if mode == "constant" else kept > 0)
        if mode in ("reflect", "wrap"):
            b.require(kept - (mode == "reflect") >= max(before, after))
        b.plain = b.plain & (kept > 0)
        shape[axis] = shape[axis] + before + after
    fill = [b.constant(1, x.dtype)] if mode == "constant" and b.chance(0.5) else []
    return b.add("Pad", [x, b.ints(pads), *fill], shape, mode=mode)


def split(b, x):
    axis = b.axis(x)
    n = x.shape[axis]
    if b.chance(0.5):
        parts = b.pick(2, 2, 3)
        chunk = -(-n // parts)
        sizes = [chunk] * (parts - 1) + [n - chunk * (parts - 1)]
        b.require(sizes[-1] > 0)
        names = b.node("Split", [x], parts, axis=axis, num_outputs=parts)
    else:
        first = b.pick(1, 2, 3, 8, 65)
        sizes, rest = [first, n - first], b.node("Sub", [b.size_of(x, axis), b.ints([first])])
        names = b.node("Split", [x, b.shape_from([first, rest])], 2, axis=axis)
    for name, size in zip(names, sizes, strict=True):
        b.value(name, replaced(x.shape, axis, size), x.dtype, x.grade)


def concat(b, x):
    axis, parts = b.axis(x), [x]

    def fits(y):
        if (y.dtype, y.rank) != (x.dtype, x.rank):
            return False
        return all(map(same, replaced(x.shape, axis, 1), replaced(y.shape, axis, 1)))

    for _ in range(b.pick(1, 1, 2)):
        if b.chance(0.6):
            parts.append(b.pick(*filter(fits, b.values)))
        else:
            parts.append(b.operand(replaced(x.shape, axis, b.any_size()), x.dtype))
    b.random.shuffle(parts)
    shape = replaced(x.shape, axis, sum(part.shape[axis] for part in parts))
    return b.add("Concat", parts, shape, axis=axis)


def reshape(b, x):
    """Merge two axes or cut one in two, with a target worked out from the shape."""
    axis, shape = b.axis(x), list(x.shape)
    parts = [n if fixed(n) else b.size_of(x, i) for i, n in enumerate(shape)]
    for size in shape:
        b.require(size > 0)  # in a target, 0 means a copy of the input's size
    if axis + 1 < x.rank and b.chance(0.6):
        merged = b.node("Mul", [b.size_of(x, axis), b.size_of(x, axis + 1)])
        parts[axis : axis + 2] = [b.pick(merged, -1)]
        shape[axis : axis + 2] = [shape[axis] * shape[axis + 1]]
    else:
        factor, order = b.pick(2, 2, 3, 4, 8), b.pick(1, -1)
        b.require(shape[axis] % factor == 0)
        rest = b.node("Div", [b.size_of(x, axis), b.ints([factor])])
        parts[axis : axis + 1] = [b.pick(rest, -1), factor][::order]
        shape[axis : axis + 1] = [shape[axis] // factor, factor][::order]
    return b.add("Reshape", [x, b.shape_from(parts)], shape)


def flatten(b, x):
    axis = b.axis(x)
    return b.add("Flatten", [x], (math.prod(x.shape[:axis]), math.prod(x.shape[axis:])), axis=axis)


def unsqueeze(b, x):
    axis = b.random.randrange(x.rank + 1)
    return b.add("Unsqueeze", [x, b.ints([axis])], (*x.shape[:axis], 1, *x.shape[axis:]))


def squeeze(b, x):
    axis = b.axis(x)
    need(same(x.shape[axis], 1))
    return b.add("Squeeze", [x, b.ints([axis])], x.shape[:axis] + x.shape[axis + 1 :])


def shuffle_pixels(b, x):
    need(x.rank == 4 and x.dtype == "float32")
    (n, c, h, w), k = x.shape, b.pick(2, 2, 3, 4)
    if b.chance(0.6):
        b.require(c % (k * k) == 0)
        shape = (n, c // (k * k), h * k, w * k)
        return b.add("DepthToSpace", [x], shape, blocksize=k, mode=b.pick("DCR", "CRD"))
    b.require((h % k == 0) & (w % k == 0))
    return b.add("SpaceToDepth", [x], (n, c * k * k, h // k, w // k), blocksize=k)


def gather(b, x):
    axis = b.axis(x)
    n = x.shape[axis]
    if b.chance(0.3):
        step, count = b.pick(1, 2, 5), b.node("Squeeze", [b.size_of(x, axis)])
        indices, shape = b.node("Range", [b.ints(0), count, b.ints(step)]), (-(-n // step),)
    else:
        reach, shape = n if fixed(n) else b.pick(1, 3, 70), b.pick((), (1,), (5,), (17,), (2, 3))
        chosen = b.rng.integers(-reach, reach, shape)
        b.require(n >= int(np.maximum(chosen + 1, -chosen).max()))
        indices = b.ints(chosen)
    return b.add("Gather", [x, indices], (*x.shape[:axis], *shape, *x.shape[axis + 1 :]), axis=axis)


def trilu(b, x):
    need(x.rank > 1 and x.dtype in ("float32", "int64"))
    return b.add("Trilu", [x, b.ints(b.pick(0, 0, 1, -1, 5, -70))], upper=b.pick(0, 1))


def cast(b, x):
    """Change the element size, in a way that keeps the value exact."""
    need(x.grade == Grade.EXACT)
    if x.dtype != "float32":
        floats = b.add("Cast", [x], dtype="float32", to=type_code("float32"))
        if x.dtype == "float16":
            return floats
        return b.add("Mul", [floats, b.constant(1 / 64, np.float32)])
    dtype = b.pick("uint8", "uint8", "float16", "float16", "int64", "int32")
    source = x
    if dtype != "float16":
        source = b.node("Mul", [b.node("Abs", [x]), b.constant(32, np.float32)])
    return b.value(b.node("Cast", [source], to=type_code(dtype)), x.shape, dtype, Grade.EXACT)


STEPS = {
    transpose: 12,
    crop: 9,
    crop_by_size: 2,
    tile: 3,
    stretch: 5,
    expand: 2,
    pad: 4,
    split: 4,
    concat: 6,
    reshape: 5,
    flatten: 1,
    unsqueeze: 1,
    squeeze: 2,
    shuffle_pixels: 5,
    gather: 2,
    trilu: 1,
    cast: 5,
}
