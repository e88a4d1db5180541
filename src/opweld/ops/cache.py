"""Append to a cache of keys or values."""

import numpy as np

from opweld.errors import require
from opweld.ir.graph import TensorType
from opweld.ir.op import Op
from opweld.ir.ports import Ports
from opweld.ops.channels import require_shape
from opweld.tensor.dims import Dim, Shape
from opweld.tensor.dtypes import ALL, Array, s64
from opweld.tensor.shapes import may_fit


class WriteCache(Op):
    """`cache` up to position `first`, then `new`, and then zeros, `slots` positions in all.

    Both are [batch, heads, positions, size]. `first` has an entry for each of the batch, and is
    held to where `new` fits. Positions that `cache` lacks are zeros.
    """

    ports = Ports("cache: T, new: T, first: I -> dst: T", T=ALL, I=(s64,))
    slots: Dim

    def output_shape(self, cache: TensorType, new: TensorType, first: TensorType) -> Shape:
        require(cache.rank == new.rank == 4, f"{cache} and {new} must each have 4 axes")
        batch, heads, length, size = new.shape
        require_shape("the cache", cache, (batch, heads, cache.shape[2], size))
        require_shape("first", first, (batch,))
        for count in (length, cache.shape[2]):
            require(may_fit(count, self.slots), f"{count} positions do not fit {self.slots} slots")
        return batch, heads, self.slots, size

    def reference(self, cache: Array, new: Array, first: Array) -> Array:
        batch, heads, length, size = new.shape
        assert isinstance(self.slots, int)
        result = np.zeros((batch, heads, self.slots, size), new.dtype)
        for row, start in enumerate(np.clip(first, 0, self.slots - length)):
            kept = cache[row, :, :start]
            result[row, :, : kept.shape[1]] = kept
            result[row, :, start : start + length] = new[row]
        return result
