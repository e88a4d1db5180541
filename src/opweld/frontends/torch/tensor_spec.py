"""Bind torch's tensors to a program's inputs and outputs."""

import math
from dataclasses import dataclass
from functools import partial

import torch

from opweld.compiler.array_spec import ArraySpec
from opweld.frontends.torch.tensors import dim_of
from opweld.runtime.arrays import HUGE_PAGE, ask_for_huge_pages
from opweld.tensor.dims import Shape, SymbolValues
from opweld.tensor.evaluation import resolve

_CPU = torch.device("cpu")  # faster to pass than its name


class NotAsTraced(Exception):
    """No copy can make an input into what the program was compiled for."""


@dataclass(frozen=True, kw_only=True)
class TracedTensor:
    """Unlike a `Layout`, this keeps the strides of axes of length 1, which torch's callers see."""

    shape: Shape
    strides: Shape
    dtype: torch.dtype

    @classmethod
    def of(cls, example: torch.Tensor) -> "TracedTensor":
        shape, strides = tuple(map(dim_of, example.shape)), tuple(map(dim_of, example.stride()))
        return cls(shape=shape, strides=strides, dtype=example.dtype)


class TensorSpec(ArraySpec[torch.Tensor]):
    """Some of torch's ops stray from their traced strides, so an input may need a copy."""

    def __init__(self, traced: TracedTensor, sizes: SymbolValues) -> None:
        number = partial(resolve, sizes=sizes.__getitem__)
        super().__init__(map(number, traced.shape), map(number, traced.strides))
        self.dtype, self._nbytes = traced.dtype, math.prod(self.shape) * traced.dtype.itemsize

    def fits(self, array: torch.Tensor) -> bool:
        if array.shape != self.shape or array.dtype != self.dtype:
            return False
        strides = array.stride()
        return (strides == self.strides or self.has_strides(strides)) and array.data_ptr() != 0

    def allocate(self) -> torch.Tensor:
        tensor = torch.empty_strided(self.shape, self.strides, dtype=self.dtype, device=_CPU)
        if self._nbytes >= HUGE_PAGE:
            ask_for_huge_pages(tensor.data_ptr(), self._nbytes)
        return tensor

    def copy_of(self, array: torch.Tensor) -> torch.Tensor:
        if array.shape != self.shape or array.dtype != self.dtype:
            raise NotAsTraced
        if self.has_strides(array.stride()):  # so it has no memory: it is a lazy tensor of zeros
            return self.allocate().zero_()
        if 0 in self.strides:
            raise NotAsTraced
        return self.allocate().copy_(array)
