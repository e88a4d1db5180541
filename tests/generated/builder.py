"""Write an ONNX graph while tracking its shapes at thousands of candidate sizes at once.

A size is an int if it is fixed, and otherwise an array with its value at each candidate. Shape
rules are then plain arithmetic, and masks over the candidates say where the graph can be run.
"""

import math
import random
from contextlib import contextmanager
from dataclasses import dataclass
from enum import IntEnum

import numpy as np
from onnx import helper, numpy_helper

CANDIDATES = 8192
FEWEST_CANDIDATES = 20  # a step that leaves fewer usable ones is undone
MOST_ELEMENTS = 300_000  # in one tensor
MOST_PRODUCTS = 60_000_000  # in one node
OPSET = 19
EDGES = [n + d for n in (4, 8, 12, 16, 24, 32, 48, 64, 96, 128, 256, 512, 1024) for d in (-1, 0, 1)]
EDGES += [384, 640, 2048, 2049, 4095, 4096, 4097]
WIDTHS = [1, 1, 2, 3, 3, 4, 4, 5, 7, 8, 8, 12, 16, 17, 24, 32, 33, 48, 64]


class Grade(IntEnum):
    """How far two correct engines may differ in a value, and so which ops may read it."""

    EXACT = 0  # a small multiple of 1/64, or an integer under 128: fit for casts and comparisons
    ROUNDED = 1  # of the order of 1, with rounding errors: fit for any continuous function
    LARGE = 2  # a sum of any length, whose error a sigmoid or a softmax would expose


@dataclass(frozen=True, eq=False)
class Value:
    name: str
    shape: tuple
    dtype: str
    grade: Grade

    @property
    def rank(self):
        return len(self.shape)


class Unfit(Exception):
    """A step does not apply to the value that it was given."""


def need(condition):
    if not condition:
        raise Unfit


def fixed(*sizes):
    return all(isinstance(size, int) for size in sizes)


def same(a, b):
    return fixed(a) == fixed(b) and bool(np.all(a == b))


def replaced(shape, axis, size):
    return (*shape[:axis], size, *shape[axis + 1 :])


def type_code(dtype):
    return helper.np_dtype_to_tensor_dtype(np.dtype(dtype))


def exact_data(rng, shape, dtype):
    """Values that every element type in use holds exactly."""
    if np.dtype(dtype).kind == "f":
        return np.asarray(rng.integers(-128, 129, shape, np.int16) / np.float32(64), dtype)
    return np.asarray(rng.integers(0, 128, shape, np.int16), dtype)


class Builder:
    def __init__(self, seed):
        self.random, self.rng = random.Random(seed), np.random.default_rng(seed)
        self.nodes, self.constants, self.inputs, self.values, self.outputs = [], [], [], [], []
        self.symbols = []  # pairs of a name and a size
        self.legal = np.ones(CANDIDATES, bool)  # every node has a meaning
        self.plain = self.legal  # and no tensor is empty, and no window overhangs its input
        self.cheap = self.legal

    def pick(self, *options):
        return self.random.choice(options)

    def chance(self, probability):
        return self.random.random() < probability

    def axis(self, x):
        need(x.rank)
        return self.random.randrange(x.rank)

    def axes(self, x):
        need(x.rank)
        count = min(x.rank, self.pick(1, 1, 1, 2, 2, 3, 5))
        return sorted(self.random.sample(range(x.rank), count))

    def free_size(self):
        """A new size that is mostly tiny, so that the others have room to be in the thousands."""
        kinds = [
            self.rng.integers(1, 4, CANDIDATES),
            self.rng.integers(0, 20, CANDIDATES),
            self.rng.choice(EDGES, CANDIDATES),
            np.exp(self.rng.uniform(2, 8.7, CANDIDATES)).astype(np.int64),
        ]
        return np.choose(self.rng.choice(4, CANDIDATES, p=[0.4, 0.2, 0.2, 0.2]), kinds)

    def any_size(self, free=0.5):
        if not self.chance(free):
            return self.pick(*WIDTHS)
        return (
            self.pick(*self.symbols)[1] if self.symbols and self.chance(0.2) else self.free_size()
        )

    def symbol(self, size):
        """The name of a free size. One that is an expression of others gets a name of its own."""
        for name, known in self.symbols:
            if same(size, known):
                return name
        self.symbols.append((f"n{len(self.symbols)}", size))
        return self.symbols[-1][0]

    def input(self, shape, dtype="float32"):
        value = Value(f"x{len(self.inputs)}", tuple(shape), dtype, Grade.EXACT)
        self.inputs.append((value, [n if fixed(n) else self.symbol(n) for n in shape]))
        self._account(value)
        return value

    def constant(self, array, dtype=None):
        name = f"c{len(self.constants)}"
        self.constants.append(numpy_helper.from_array(np.asarray(array, dtype), name))
        return name

    def ints(self, numbers):
        return self.constant(numbers, np.int64)

    def weights(self, shape, terms=1):
        """Constants that keep a sum of so many terms near 1."""
        need(math.prod(shape) <= MOST_ELEMENTS)
        return self.constant(self.rng.standard_normal(shape, np.float32) / terms**0.5, np.float32)

    def operand(self, shape, dtype="float32"):
        """An exact value of this shape: a constant or another input."""
        if not fixed(*shape) or self.chance(0.3):
            return self.input(shape, dtype)
        need(math.prod(shape) <= MOST_ELEMENTS)
        name = self.constant(exact_data(self.rng, shape, dtype))
        return Value(name, tuple(shape), dtype, Grade.EXACT)

    def node(self, op, inputs, results=1, **attributes):
        """Add a node whose results no later step will choose, and return their names."""
        stem = f"v{len(self.nodes)}"
        names = [stem] if results == 1 else [f"{stem}_{i}" for i in range(results)]
        inputs = [x if isinstance(x, str) else x.name for x in inputs]
        self.nodes.append(helper.make_node(op, inputs, names, **attributes))
        return names[0] if results == 1 else names

    def value(self, name, shape, dtype, grade):
        """Offer a result to later steps."""
        shape = tuple(n if np.ndim(n) else int(n) for n in shape)
        need(len(shape) <= 6)
        self.values.append(Value(name, shape, dtype, grade))
        self._account(self.values[-1])
        return self.values[-1]

    def add(self, op, inputs, shape=None, dtype=None, grade=Grade.EXACT, **attributes):
        """Add a node. Its result is like its first input, and no more exact than any input."""
        known = [x for x in inputs if isinstance(x, Value)]
        grade = max(grade, *(x.grade for x in known))
        shape = known[0].shape if shape is None else shape
        return self.value(
            self.node(op, inputs, **attributes), shape, dtype or known[0].dtype, grade
        )

    def size_of(self, x, axis):
        """One size of `x`, as a tensor of one element."""
        if self.chance(0.5):
            return self.node("Shape", [x], start=axis, end=axis + 1)
        return self.node("Gather", [self.node("Shape", [x]), self.ints([axis])])

    def shape_from(self, parts):
        """A shape tensor from numbers and from tensors of one element."""
        parts = [self.ints([part]) if fixed(part) else part for part in parts]
        return self.node("Concat", parts, axis=0)

    def require(self, condition):
        self.legal, self.plain = self.legal & condition, self.plain & condition

    def costs(self, *factors, most=MOST_PRODUCTS):
        self.cheap = self.cheap & (math.prod(np.maximum(n, 1.0) for n in factors) <= most)

    def _account(self, value):
        for size in value.shape:
            self.require(size >= 0)
            self.plain = self.plain & (size > 0)
        self.costs(*value.shape, most=MOST_ELEMENTS)

    @contextmanager
    def attempt(self):
        """Undo the block if it is unfit, or leaves too few sizes to run at."""
        before = {key: list(v) if isinstance(v, list) else v for key, v in vars(self).items()}
        try:
            yield
            need(np.count_nonzero(self.plain & self.cheap) >= FEWEST_CANDIDATES)
        except Unfit:
            vars(self).update(before)

    def model(self):
        inputs = [
            helper.make_tensor_value_info(value.name, type_code(value.dtype), declared)
            for value, declared in self.inputs
        ]
        outputs = [helper.make_empty_tensor_value_info(value.name) for value in self.outputs]
        graph = helper.make_graph(
            list(filter(None, self.nodes)), "generated", inputs, outputs, self.constants
        )
        return helper.make_model(
            graph, ir_version=10, opset_imports=[helper.make_opsetid("", OPSET)]
        )
