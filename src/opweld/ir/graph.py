"""The one graph IR: values, the nodes that make them, and graphs of both.

A value knows its producer, so a graph is just its inputs and outputs: the nodes are whatever
lies between. Nodes do not change once made. A pass builds a new graph.
"""

from __future__ import annotations

import itertools
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, Any, TypeAlias

import numpy as np

from opweld.errors import InvalidError, require
from opweld.support.cached import cached_property
from opweld.tensor.dims import Dim, Shape, product
from opweld.tensor.dtypes import FLOATS_16, Array, DType, as_dtype, f32
from opweld.tensor.layout import Layout
from opweld.tensor.shapes import Assumption, show

if TYPE_CHECKING:
    from opweld.ir.op import Op

Key: TypeAlias = Hashable  # what the caller names an input or output by: a string or a tensor id

KINDS: dict[str, type[Op]] = {}  # every op, by name

_serials = itertools.count()


@dataclass(frozen=True)
class TensorType:
    dtype: DType
    shape: Shape

    @property
    def rank(self) -> int:
        return len(self.shape)

    @property
    def size(self) -> Dim:
        return product(self.shape)

    def __repr__(self) -> str:
        return f"{self.dtype}{show(self.shape)}"


def _operator(kind: str, reflected: bool = False) -> Callable[[Value, object], Value]:
    return lambda self, other: KINDS[kind]()(*((other, self) if reflected else (self, other)))


@dataclass(eq=False, repr=False)
class Value:
    """A tensor in a graph: an input, a constant, or the output of a node."""

    type: TensorType
    name: str = ""
    constant: Array | None = None
    producer: Node | None = None
    unrounded: Array | None = None  # of a 16-bit constant that lost digits: its values in f32

    __array_ufunc__ = None  # so that `array + value` builds a node
    __add__, __radd__ = _operator("Add"), _operator("Add", reflected=True)
    __sub__, __rsub__ = _operator("Subtract"), _operator("Subtract", reflected=True)
    __mul__, __rmul__ = _operator("Multiply"), _operator("Multiply", reflected=True)
    __truediv__, __rtruediv__ = _operator("Divide"), _operator("Divide", reflected=True)
    __matmul__, __rmatmul__ = _operator("MatMul"), _operator("MatMul", reflected=True)

    def __neg__(self) -> Value:
        return KINDS["Negate"]()(self)

    @classmethod
    def of(cls, array: Array, name: str = "") -> Value:
        return cls(TensorType(as_dtype(array.dtype), array.shape), name, array)

    @classmethod
    def rounded(cls, numbers: Array | float, dtype: DType, name: str = "") -> Value:
        """A constant of this type. A float beyond the type's range is an infinity."""
        with np.errstate(over="ignore"):
            array = np.array(numbers, dtype.numpy)
            wide = np.array(numbers, f32.numpy) if dtype in FLOATS_16 else array
        unrounded = None if wide is array or (array.astype(wide.dtype) == wide).all() else wide
        return cls(TensorType(dtype, array.shape), name, array, unrounded=unrounded)

    @property
    def dtype(self) -> DType:
        return self.type.dtype

    @property
    def shape(self) -> Shape:
        return self.type.shape

    @property
    def rank(self) -> int:
        return self.type.rank

    @property
    def scalar(self) -> Any:
        """The number that this is, if it is a constant of one element; otherwise None."""
        return self.constant.item() if self.constant is not None and self.type.size == 1 else None

    def reshape(self, *shape: Dim | Sequence[Dim]) -> Value:
        return KINDS["StaticReshape"](shape=_listed(shape), special_zero=False)(self)

    def transpose(self, *order: int | Sequence[int]) -> Value:
        return KINDS["StaticTranspose"](order=_listed(order))(self)

    def __repr__(self) -> str:
        return f"{self.name}: {self.type}" if self.name else repr(self.type)


def _listed(arguments: Sequence[object]) -> object:
    """As in NumPy, the numbers may come one by one or as one sequence."""
    whole = len(arguments) == 1 and isinstance(arguments[0], Sequence)
    return arguments[0] if whole else arguments


def as_values(operands: Sequence[object]) -> tuple[Value, ...]:
    """Arrays become constants, and Python numbers constants of the type of the last tensor."""
    values = [
        Value.of(np.asarray(x)) if isinstance(x, np.ndarray | np.generic) else x for x in operands
    ]
    dtype = next((x.dtype for x in reversed(values) if isinstance(x, Value)), f32)

    def literal(number: object) -> Value:
        if not isinstance(number, int | float):
            raise InvalidError(f"a {type(number).__name__} is not a value, an array or a number")
        if not dtype.is_float:
            low, high = dtype.limits
            require(number % 1 == 0 and low <= number <= high, f"{number} does not fit {dtype}")
        return Value.rounded(number, dtype)

    return tuple(x if isinstance(x, Value) else literal(x) for x in values)


@dataclass(eq=False, repr=False)
class Node:
    """One use of an op. Make one by calling the op."""

    op: Op
    inputs: tuple[Value, ...]
    name: str = ""
    id: int | None = None
    outputs: tuple[Value, ...] = ()
    assumptions: list[Assumption] = field(default_factory=list)
    serial: int = field(default_factory=_serials.__next__)  # so producers sort before readers

    def produce(self, types: Iterable[TensorType]) -> None:
        self.outputs = tuple(Value(tensor, producer=self) for tensor in types)

    def on(self, inputs: Sequence[Value]) -> Node:
        """A copy that reads other values of the same types."""
        node = Node(self.op, tuple(inputs), self.name, self.id)
        node.outputs = tuple(Value(old.type, old.name, producer=node) for old in self.outputs)
        return node

    def __repr__(self) -> str:
        name = f" {self.name!r}" if self.name else ""
        return self.op.kind + name + ("" if self.id is None else f" (id {self.id})")


def next_serial() -> int:
    """A number above the serial of every existing node, and below that of every later one."""
    return next(_serials)


def with_default_name(values: Sequence[Value], name: str, since: int) -> list[Value]:
    """The values, with each unnamed producer made after serial `since` replaced by a named copy.

    A rewrite uses this to hand the name of the node that it replaces on to the replacement.
    """
    renamed: dict[Value, Value] = {}
    for node in dict.fromkeys(value.producer for value in values):
        if name and node and node.serial > since and not node.name:
            copy = Node(node.op, node.inputs, name, node.id, assumptions=node.assumptions)
            copy.produce(value.type for value in node.outputs)
            renamed.update(zip(node.outputs, copy.outputs, strict=True))
    return [renamed.get(value, value) for value in values]


class IRGraph:
    """`layouts` fixes how some inputs and outputs lie in memory; the rest are row-major."""

    def __init__(
        self,
        inputs: Mapping[Key, Value],
        outputs: Mapping[Key, Value],
        layouts: Mapping[Key, Layout] | None = None,
        assumptions: Iterable[Assumption] = (),
    ) -> None:
        self.inputs, self.outputs, self.layouts = dict(inputs), dict(outputs), dict(layouts or {})
        self.nodes = _nodes_between(self.inputs.values(), self.outputs.values())
        own = {rule: node for node in reversed(self.nodes) for rule in node.assumptions}
        rules = [*assumptions, *(rule for node in self.nodes for rule in node.assumptions)]
        self.assumptions = tuple(_named(rule, own.get(rule)) for rule in dict.fromkeys(rules))

    @cached_property
    def readers(self) -> dict[Value, list[Node]]:
        """The nodes that read each value, in order, each once."""
        found: dict[Value, list[Node]] = {value: [] for value in self.inputs.values()}
        for node in self.nodes:
            found.update((value, []) for value in node.outputs)
            for value in dict.fromkeys(node.inputs):
                found.setdefault(value, []).append(node)
        return found

    @cached_property
    def positions(self) -> dict[Node, int]:
        return {node: position for position, node in enumerate(self.nodes)}

    @cached_property
    def results(self) -> frozenset[Value]:
        return frozenset(self.outputs.values())

    def rebuilt(
        self,
        rewrite: Callable[[Node, Mapping[Value, Value]], Sequence[Value] | None],
        inputs: Mapping[Value, Value] | None = None,
    ) -> IRGraph:
        """A new graph, with some inputs replaced, and each node rewritten in order.

        `rewrite` gets a node and the new form of every earlier value. It returns values that
        replace the node's outputs, or None to keep the node.
        """
        new = _Renaming(inputs or {})
        for node in self.nodes:
            outputs = rewrite(node, new) or node.on([new[value] for value in node.inputs]).outputs
            new.update(zip(node.outputs, outputs, strict=True))
        fed = {key: new[value] for key, value in self.inputs.items() if new[value].constant is None}
        results = {key: new[value] for key, value in self.outputs.items()}
        return IRGraph(fed, results, self.layouts, self.assumptions)


def _named(rule: Assumption, node: Node | None) -> Assumption:
    """An importer names a node only after the node has made its assumptions."""
    return replace(rule, origin=repr(node)) if node and rule.origin == node.op.kind else rule


class _Renaming(dict[Value, Value]):
    def __missing__(self, value: Value) -> Value:
        return value


def _nodes_between(inputs: Iterable[Value], outputs: Iterable[Value]) -> tuple[Node, ...]:
    known, pending, nodes = set(inputs), list(outputs), set[Node]()
    while pending:
        value = pending.pop()
        if value in known or value.constant is not None:
            continue
        if value.producer is None:
            raise InvalidError(
                f"the outputs depend on {value}, which is not an input of this graph"
            )
        known.add(value)
        nodes.add(value.producer)
        pending += value.producer.inputs
    return tuple(sorted(nodes, key=lambda node: node.serial))
