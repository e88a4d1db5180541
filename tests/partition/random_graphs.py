"""Seeded random graphs, with fan-out, diamonds, broadcasts, odd attributes and several outputs.

Run as a module, it checks any number of them: `python -m tests.partition.random_graphs 10000`.
"""

import random
import sys

import numpy as np

import opweld
from opweld import ops
from opweld.errors import OpweldError
from opweld.ir.graph import Value
from opweld.ir.interpreter import evaluate_node
from opweld.partition.driver import partition
from tests.helpers import assert_close

SHAPES = [(2, 4, 4), (1, 3, 5, 5), (5, 9), (2, 3, 17), (1, 4, 4, 4)]
NOISE, MOST_CHANGE, TOLERANCE = 1e-5, 2e-4, 1e-3


class Builder:
    """Keeps only ops that are well conditioned on their data, so that any difference is a bug."""

    def __init__(self, seed):
        self.dice, self.rng = random.Random(seed), np.random.default_rng(seed)
        self.graph, self.feed, self.data = opweld.Graph(), {}, {}
        self.pool = [self.input(self.dice.choice(SHAPES))]

    def input(self, shape):
        name = f"x{len(self.feed)}"
        value = self.graph.input(name, shape)
        self.feed[name] = self.data[value] = self.rng.standard_normal(shape, np.float32)
        return value

    def leaf(self, *shape):
        if self.pick(True, False):
            return self.input(shape)
        return Value.of(self.rng.standard_normal(shape, np.float32))

    def pick(self, *options):
        return self.dice.choice(options)

    def recent(self):
        return self.pool[-1] if self.dice.random() < 0.6 else self.pick(*self.pool)

    def partner(self, x):
        """Another value, or a new one that broadcasts with `x`, perhaps to a larger shape."""
        if self.dice.random() < 0.6:
            return self.pick(*self.pool)
        shape = [self.pick(n, n, 1) if n > 1 else self.pick(1, 1, 3) for n in x.shape]
        return self.leaf(*shape[self.dice.randint(0, x.rank) :])

    def axis(self, x):
        return self.pick(-1, self.dice.randrange(-x.rank, x.rank or 1))

    def value_of(self, value):
        if value.constant is not None:
            return value.constant
        if value not in self.data:
            node = value.producer
            inputs = [self.value_of(v) for v in node.inputs]
            results = evaluate_node(node, inputs)
            noise = [self.noise(array) for array in inputs]
            for sign in (1, -1):
                moved = [
                    a if e is None else a + sign * e for a, e in zip(inputs, noise, strict=True)
                ]
                for result, other in zip(results, evaluate_node(node, moved), strict=True):
                    a, b = result.astype(float), other.astype(float)
                    scale = abs(a).max(initial=0)
                    if not (1e-2 < scale < 1e3 and abs(a - b).max() <= MOST_CHANGE * scale):
                        raise ArithmeticError
            self.data.update(zip(node.outputs, results, strict=True))
        return self.data[value]

    def noise(self, array):
        if array.dtype != np.float32:
            return None
        return NOISE * abs(array).max() * self.rng.choice([-1.0, 1.0], array.shape)

    def grow(self):
        x = self.recent()
        try:
            made = self.pick(*MOVES)(self, x)
            made = list(made) if isinstance(made, tuple) else [made]
            if all(0 < v.rank < 5 and v.type.size < 2000 and self.value_of(v).size for v in made):
                self.pool += reversed(made)
        except (OpweldError, ArithmeticError):
            pass


def unary(b, x):
    clamp, leaky = ops.Clamp(min=-0.5, max=1.0), ops.LeakyReLU(alpha=-2.0)
    return b.pick(ops.ReLU(), ops.Abs(), ops.Square(), ops.Sigmoid(), ops.Reorder(), clamp, leaky)(
        x
    )


def binary(b, x):
    kind = b.pick(ops.Add, ops.Add, ops.Multiply, ops.Subtract, ops.Maximum)
    return kind()(*b.dice.sample([x, b.partner(x)], 2))


def select(b, x):
    return ops.Select()(ops.GreaterEqual()(x, b.partner(x)), b.partner(x), x)


def matmul(b, x):
    flip_a, flip_b = b.pick(False, False, True) and x.rank > 1, b.pick(False, True)
    other = b.pick(b.pick(*b.pool), None)
    if other is None:
        other = b.leaf(*(x.shape[-1 - flip_a], b.pick(x.shape[-1], 7))[:: -1 if flip_b else 1])
    return ops.MatMul(transpose_a=flip_a, transpose_b=flip_b)(x, other, *[b.leaf(1)] * b.pick(0, 1))


def attention(b, x):
    scores = ops.MatMul(transpose_b=True)(x, x) * 0.25
    scores = b.pick(lambda b, x: x, binary, unary)(b, scores)
    weights = ops.SoftMax(axis=b.axis(scores), mode=b.pick("none", "inf_as_zero"))(scores)
    return weights @ b.pick(x, x, b.recent()), *b.pick([], [], [], [weights], [scores])


def convolution(b, x):
    if x.rank < 3:
        raise ArithmeticError
    form, size, space = b.pick("NCX", "NXC"), b.pick(1, 3), x.rank - 2
    channels = x.shape[1 if form == "NCX" else -1]
    groups, pads = b.pick(1, 1, channels), (size // 2,) * space
    return ops.Convolution(
        strides=(b.pick(1, 1, 2),) * space,
        pads_begin=pads,
        pads_end=pads,
        dilations=(1,) * space,
        groups=groups,
        data_format=form,
        weights_format="OIX",
    )(x, b.leaf(channels, channels // groups, *(size,) * space))


def pool(b, x):
    ones, form = (1,) * (x.rank - 2), b.pick("NCX", "NXC")
    window = {"kernel": (3,) * len(ones), "strides": ones, "pads_begin": ones, "pads_end": ones}
    average = ops.AvgPool(exclude_pad=b.pick(True, False), data_format=form, **window)
    return b.pick(ops.MaxPool(data_format=form, **window), average)(x)


def reduce(b, x):
    kind = b.pick(ops.ReduceSum, ops.ReduceMean, ops.ReduceMax)
    return kind(axes=[b.axis(x)], keep_dims=b.pick(True, True, False))(x)


def normalize(b, x):
    norm = ops.LayerNorm(
        begin_norm_axis=b.axis(x), use_affine=False, keep_stats=b.pick(True, False)
    )
    return b.pick(norm, ops.SoftMax(axis=b.axis(x))).node([x]).outputs


def view(b, x):
    order = b.dice.sample(range(x.rank), x.rank)
    return b.pick(
        x.transpose(*order), x.reshape(*(x.shape[a] for a in order)), x.reshape(-1, x.shape[-1])
    )


def resize(b, x):
    ones, edges = (1,) * x.rank, [b.pick(0, 1) for _ in x.shape]
    shorter = [n - edge for n, edge in zip(x.shape, edges, strict=True)]
    return b.pick(
        ops.Slice(starts=edges, shape=shorter, steps=ones),
        ops.Slice(starts=[n - 1 for n in x.shape], shape=x.shape, steps=(-1,) * x.rank),
        ops.Expand(shape=[3 if n == 1 else n for n in x.shape]),
        ops.Pad(before=edges, after=edges[::-1]),
    )(x)


def concat(b, x):
    return ops.Concat(axis=b.axis(x))(*b.dice.sample([x, b.recent(), x], b.pick(2, 3)))


def gather(b, x):
    axis = b.axis(x)
    return ops.Gather(axis=axis)(x, b.rng.permutation(x.shape[axis]))


def narrow(b, x):
    if b.pick(True, False, False):
        return ops.TypeCast()(ops.TypeCast()(x, dtype=b.pick("bf16", "f16")), dtype="f32")
    coding = {"scales": [b.pick(0.125, 0.3, -0.25)], "zps": [b.pick(0, 3)]}
    return ops.Dequantize(**coding)(ops.Quantize(**coding)(x, dtype=b.pick("s8", "u8")))


MOVES = [unary] * 4 + [binary] * 7 + [matmul, reduce, view, narrow] * 2
MOVES += [select, attention, convolution, convolution, pool, normalize, concat, gather, resize]


def random_graph(seed, most_ops=9):
    b = Builder(seed)
    size = b.dice.randint(3, most_ops)
    while len(b.pool) <= size:
        b.grow()
    read = {source for value in b.pool[1:] for source in value.producer.inputs}
    for number, value in enumerate(b.pool[1:]):
        if value is b.pool[-1] or b.dice.random() < (0.15 if value in read else 0.6):
            b.graph.output(f"y{number}", value)
    return b.graph, b.feed


def check_partitions(graph, fusions=None):
    """Each op is in one partition, which reads only what earlier ones give out."""
    parts, ready = partition(graph, fusions), set(graph.inputs.values())
    assert sorted(graph.positions[n] for p in parts for n in p.nodes) == [*range(len(graph.nodes))]
    for part in parts:
        for value in (value for node in part.nodes for value in node.inputs):
            assert value in ready or value.constant is not None or value.producer in part.nodes
        ready.update(part.outputs)
    assert graph.results <= ready
    return parts


def check_results(seed):
    graph, feed = random_graph(seed)
    check_partitions(graph.to_ir())
    programs = [opweld.compile(graph, threads=1, fusions=fusions) for fusions in (None, [])]
    (fused, unfused), expected = (p.run(feed) for p in programs), graph.reference(feed)
    for key, array in expected.items():
        assert_close(fused[key], unfused[key], TOLERANCE)
        assert_close(fused[key], array, TOLERANCE)


def main(count, first=0):
    failures = 0
    for seed in range(first, first + count):
        try:
            check_results(seed)
        except Exception as error:
            failures += 1
            print(f"seed {seed}: {type(error).__name__}: {' '.join(str(error).split())[:200]}")
        if (done := seed - first + 1) % 500 == 0 or done == count:
            print(f"{done} graphs, {failures} failed", flush=True)
    return failures > 0


if __name__ == "__main__":
    sys.exit(main(*map(int, sys.argv[1:])))
