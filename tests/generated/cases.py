"""From a seed to a graph, and the sizes to run it at."""

import math
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import onnx

from tests.generated import arithmetic, control, moves, products, windows
from tests.generated.builder import CANDIDATES, Builder, Value, exact_data, fixed

STEPS = windows.STEPS | moves.STEPS | arithmetic.STEPS | products.STEPS | control.STEPS


class Point(NamedTuple):
    """The shapes of one run."""

    shapes: tuple[tuple[int, ...], ...]
    kind: str  # "plain"; "degenerate", with an empty tensor or an overhanging window; or "invalid"


@dataclass
class Case:
    seed: int
    model: onnx.ModelProto
    inputs: list[Value]
    outputs: list[Value]
    points: list[Point]
    threads: int
    isa: str | None

    def feed(self, point):
        rng = np.random.default_rng(self.seed)
        pairs = zip(self.inputs, point.shapes, strict=True)
        return {value.name: exact_data(rng, shape, value.dtype) for value, shape in pairs}

    def listing(self):
        graph, constants = self.model.graph, {}
        for tensor in graph.initializer:
            array = onnx.numpy_helper.to_array(tensor)
            is_short = array.size <= 1 or (array.size <= 12 and array.dtype == np.int64)
            shown = array.tolist() if is_short else f"{array.dtype}{list(array.shape)}"
            constants[tensor.name] = str(shown)
        lines = [f"input {onnx.helper.printable_value_info(info)[1:]}" for info in graph.input]
        for node in graph.node:
            arguments = [constants.get(name, name or "_") for name in node.input]
            arguments += [f"{a.name}={onnx.helper.get_attribute_value(a)}" for a in node.attribute]
            lines.append(f"{', '.join(node.output)} = {node.op_type}({', '.join(arguments)})")
        return "\n".join([*lines, "output " + ", ".join(value.name for value in self.outputs)])


def generate(seed):
    b = Builder(seed)
    while not b.values:
        with b.attempt():
            b.values.append(_first_input(b))
    for _ in range(b.pick(2, 2, 2, 2, 3, 3, 3, 4, 5)):
        _grow(b)
    _choose_outputs(b)
    inputs, points = [value for value, _ in b.inputs], _points(b)
    isa = b.pick("baseline", "avx2", "avx512", "neon") if b.chance(0.3) else None
    return Case(seed, b.model(), inputs, b.outputs, points, b.pick(1, 1, 2, 2, 3, 8), isa)


def _first_input(b):
    rank = b.pick(1, 2, 2, 3, 3, 3, 3, 4, 4, 4, 4, 5)
    shape = [b.any_size(0.2 if axis == 1 and rank > 2 else 0.7) for axis in range(rank)]
    if fixed(*shape):
        shape[-1] = b.free_size()
    return b.input(shape, b.pick(*["float32"] * 15, "uint8", "float16", "int64"))


def _grow(b):
    """Add one step, which mostly reads the newest value."""
    count = len(b.values)
    while len(b.values) == count:
        (step,) = b.random.choices(list(STEPS), list(STEPS.values()))
        with b.attempt():
            step(b, b.values[-1] if b.chance(0.8) else b.pick(*b.values))


def _choose_outputs(b):
    """The last value, most of those that nothing reads, and a few of the others."""
    read = {name for node in filter(None, b.nodes) for name in node.input}
    *inner, last = b.values[1:]
    b.outputs += [value for value in inner if b.chance(0.12 if value.name in read else 0.85)]
    b.outputs.append(last)


def _points(b):
    """Small sizes, then large ones, then small ones again, with the doubtful ones between."""
    sizes = np.array([size for _, size in b.symbols])
    volume = sum(math.prod(np.maximum(n, 1.0) for n in value.shape) for value, _ in b.inputs)
    order = np.argsort(np.broadcast_to(volume, CANDIDATES), kind="stable")

    def among(mask):
        return order[(mask & b.cheap & (sizes >= 0).all(0))[order]].tolist()

    def some(indices, count):
        return b.random.sample(indices, min(count, len(indices)))

    plain = among(b.plain)
    batched = among(b.plain & (sizes > 1).all(0))
    chosen = [plain[0], *batched[:1], *some(plain, 4), *some(batched, 2)]
    for size in b.random.sample(list(sizes), min(3, len(sizes))):
        chosen.append(min(plain[len(plain) // 2 :], key=size.__getitem__))
        chosen.append(max(plain, key=size.__getitem__))
    chosen += some(among(b.legal & ~b.plain), 2)
    chosen += among(~b.legal & (sizes > 0).all(0))[:1] + some(among(~b.legal), 1)
    chosen += some(plain[: len(plain) // 8], 2)
    return [_point(b, index) for index in [*dict.fromkeys(chosen), plain[0]]]


def _point(b, index):
    shapes = tuple(
        tuple(n if fixed(n) else int(n[index]) for n in value.shape) for value, _ in b.inputs
    )
    return Point(
        shapes, "plain" if b.plain[index] else "degenerate" if b.legal[index] else "invalid"
    )
