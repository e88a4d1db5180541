"""What a lowering is: a function from one ATen op's arguments to values.

It gets a `Site` and then every argument of the op's schema, in order, with tensors as values and
symbolic sizes as `Dim`s. Its results are cast to the types that torch expects. If it raises an
`OpweldError`, as an op does for a type that it lacks, that use of the op is left to torch.
"""

from collections.abc import Callable, Sequence
from typing import Any, TypeAlias, TypeVar

import numpy as np
from torch import fx

from opweld import ops
from opweld.errors import UnsupportedError
from opweld.frontends.lowering import tensors
from opweld.frontends.torch.tensors import type_of
from opweld.ir.graph import TensorType, Value, as_values
from opweld.support.cached import cached_property
from opweld.tensor.dims import Dim, Shape, Sym
from opweld.tensor.dtypes import DType, boolean, convert, f32

Operand: TypeAlias = Value | Dim | float
Results: TypeAlias = Sequence[Value | None]  # None for an output that nothing reads
Lowering = TypeVar("Lowering", bound=Callable[..., Value | Results])

LOWERINGS: dict[str, Callable[..., Value | Results]] = {}


def lowers(names: str) -> Callable[[Lowering], Lowering]:
    """Register for overloads such as "add.Tensor relu prims::iota"."""

    def register(function: Lowering) -> Lowering:
        for name in names.split():
            LOWERINGS[name if "::" in name else f"aten::{name}"] = function
        return function

    return register


class Site:
    """One use of an op, and what torch knows about its results."""

    def __init__(self, node: fx.Node) -> None:
        self.node, example = node, node.meta.get("val")
        self.examples = list(example) if isinstance(example, tuple | list) else [example]

    def type(self, output: int) -> TensorType:
        return type_of(self.examples[output])

    @cached_property
    def shape(self) -> Shape:
        return self.type(0).shape

    @cached_property
    def dtype(self) -> DType:
        return self.type(0).dtype

    def wants(self, output: int) -> bool:
        return any(user.args[1] == output for user in self.node.users)

    def wanted(self, results: Results) -> Results:
        return [result if self.wants(output) else None for output, result in enumerate(results)]

    def operand(self, x: Operand) -> Value:
        """In the type that torch computes this result in, which is f32 for narrower floats."""
        return cast(x, self.dtype.wide if self.dtype.is_float else self.dtype)

    def zeros(self, output: int) -> Value:
        return full(self.type(output).shape, 0, self.type(output).dtype)


def decline_unless(condition: object, reason: str) -> None:
    if not condition:
        raise UnsupportedError(reason)


def cast(x: Operand, dtype: DType) -> Value:
    if isinstance(x, Sym):
        return tensors.number(x, dtype)
    if isinstance(x, Value):
        return tensors.cast(x, dtype)
    if dtype.is_float:
        return Value.of(convert(np.array(float(x)), dtype))
    if dtype is boolean:
        return Value.of(np.array(bool(x)))
    return as_values([np.zeros((), dtype.numpy), x])[1]


def reshaped(x: Value, shape: Sequence[Dim]) -> Value:
    return x if x.shape == tuple(shape) else x.reshape(*shape)


def stretched(x: Value, shape: Sequence[Dim]) -> Value:
    return x if x.shape == tuple(shape) else ops.Expand(shape=shape)(x)


def full(shape: Sequence[Dim], value: Operand, dtype: DType) -> Value:
    return stretched(cast(value, dtype), shape)


def along(vector: Value, axis: int, rank: int) -> Value:
    return reshaped(vector, [vector.shape[0] if a == axis else 1 for a in range(rank)])


def parameter(given: Value | None, shape: Shape, default: float) -> Value:
    """A normalisation's optional scale or shift."""
    return full(shape, default, f32) if given is None else cast(given, f32)


def per_axis(entries: Sequence[Any], count: int) -> list[Any]:
    """ATen lets one entry stand for all the spatial axes."""
    return list(entries) * count if len(entries) == 1 else list(entries)
