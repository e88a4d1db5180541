"""What a lowering is: a function from one ATen op's arguments to values.

It gets a `LoweringContext` and then every argument of the op's schema, in order, with tensors as
values and symbolic sizes as `Dim`s. Its results are cast to the types that torch expects. If it
raises an error, as an op does for a type that it lacks, that use of it is left to torch.
`schemas.py` must list the op's arguments.
"""

from collections.abc import Callable, Sequence
from typing import Any, TypeAlias, TypeVar

import numpy as np
from torch import fx

from opweld import ops
from opweld.errors import UnsupportedError
from opweld.frontends.decompositions import tensors
from opweld.frontends.torch.schemas import qualified
from opweld.frontends.torch.tensors import type_of
from opweld.ir.graph import TensorType, Value
from opweld.support.cached import cached_property
from opweld.tensor.dims import Dim, Shape, Sym
from opweld.tensor.dtypes import DType, boolean, convert, f32, s32, s64, u8, u32, u64

Operand: TypeAlias = Value | Dim | float
Results: TypeAlias = Sequence[Value | None]  # None for an output that nothing reads
Lowering = TypeVar("Lowering", bound=Callable[..., Value | Results])

LOWERINGS: dict[str, Callable[..., Value | Results]] = {}


def lowers(names: str) -> Callable[[Lowering], Lowering]:
    """Register for overloads such as "add.Tensor relu prims::iota"."""

    def register(function: Lowering) -> Lowering:
        for name in names.split():
            LOWERINGS[qualified(name)] = function
        return function

    return register


class LoweringContext:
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

    def promoted(self, x: Operand) -> Value:
        """As `operand`, but rounded or wrapped to the result's own type first."""
        return self.operand(promoted(x, self.dtype))

    def zeros(self, output: int) -> Value:
        return full(self.type(output).shape, 0, self.type(output).dtype)


def decline_unless(condition: object, reason: str) -> None:
    if not condition:
        raise UnsupportedError(reason)


def cast(x: Operand, dtype: DType) -> Value:
    """Convert as torch does. A number that torch refuses for the type is declined."""
    if isinstance(x, Sym):
        return tensors.number(x, dtype)
    if isinstance(x, Value):
        truncates = x.dtype.is_float and dtype.is_integer
        return tensors.cast(_truncated(x, dtype) if truncates else x, dtype)
    if dtype.is_float:
        return Value.of(convert(np.array(float(x)), dtype))
    if dtype is boolean:
        return Value.of(np.array(bool(x)))
    low, high = dtype.limits
    low = -high if low == 0 and isinstance(x, int) else low
    decline_unless(low <= x <= high, f"{x} does not fit {dtype}")
    return promoted(int(x), dtype)


def promoted(x: Operand, dtype: DType) -> Value:
    """An operand of arithmetic or of a comparison, where any integer wraps."""
    if isinstance(x, int) and dtype.is_integer:
        return Value.of(np.array(x % 2**64, np.uint64).astype(dtype.numpy))
    return cast(x, dtype)


def _truncated(x: Value, dtype: DType) -> Value:
    """The wide integer through which torch takes a float to `dtype`, so that the result wraps.

    On x86, NaN and what the wide integer cannot hold give its lowest value.
    """
    x = tensors.widened(x)
    if dtype is u64:
        return ops.Select()(ops.Less()(x, 0), cast(cast(x, s64), u64), tensors.cast(x, u64))
    wide = s64 if dtype in (u8, u32, s64) else s32
    lowest = wide.limits[0]
    return ops.Select()(ops.Less()(x, -float(lowest)), tensors.cast(x, wide), lowest)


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
