"""Run a part of an ATen graph as one program, on torch's memory and on torch's threads."""

import ctypes
import warnings
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cache, lru_cache
from typing import Any

import torch
from torch import fx
from torch.utils._pytree import tree_leaves

from opweld.compiler.pipeline import compile_graph
from opweld.compiler.scheduled import Scheduled
from opweld.errors import InvalidError, OpweldError
from opweld.frontends.torch.importer import example, sizes_of, symbols_given, translate
from opweld.frontends.torch.tensors import (
    array_of,
    dim_of,
    rounded_sizes,
    rounded_values,
    symbol_values,
)
from opweld.frontends.torch.weights import Watch
from opweld.runtime.executor import Fork
from opweld.support.recent import REMEMBERED_SHAPES
from opweld.tensor.dims import Atom, resolve


@dataclass(frozen=True)
class Form:
    """What a tensor must be like for kernels to use it where it lies."""

    shape: tuple[int, ...]
    strides: tuple[int, ...]
    dtype: torch.dtype

    def allocate(self) -> torch.Tensor:
        return torch.empty_strided(self.shape, self.strides, dtype=self.dtype, device="cpu")

    def adopt(self, tensor: torch.Tensor) -> torch.Tensor | None:
        """The tensor itself or, as some of torch's ops stray from their traced strides, a copy."""
        if tensor.shape != self.shape or tensor.dtype != self.dtype:
            return None
        if (strides := tensor.stride()) != self.strides:
            axes = zip(self.shape, strides, self.strides, strict=True)
            if any(size > 1 and found != wanted for size, found, wanted in axes):
                return None if 0 in self.strides else self.allocate().copy_(tensor)
        return tensor if tensor.data_ptr() else self.allocate().zero_()  # a lazy tensor of zeros


class Segment:
    """`weights` are the positions of the inputs that are worth packing."""

    def __init__(self, body: fx.Graph, root: fx.GraphModule, weights: Sequence[int]) -> None:
        self._body, self._root, self._graph = body, root, translate(body, root)
        self._weights, self.watch = [at for at in weights if at in self._graph.inputs], Watch()
        self._unpacked: dict[int, Scheduled] = {}
        self.explanation, self._compiles = "not run yet", True
        self.failure = ""  # why torch has had to run it
        placeholders = body.find_nodes(op="placeholder")
        self._symbols = {
            name: (position, at)
            for position, node in enumerate(placeholders)
            for name, at in symbols_given(node).items()
        }
        examples = tree_leaves([example(node) for node in body.nodes])
        numbers = (size for traced in examples for size in sizes_of(traced))
        self._rounded = {part for size in numbers for part in rounded_sizes(size)}
        ports: Any = [*placeholders, *body.output_node().all_input_nodes]
        traced = {key: example(ports[key]) for key in self._graph.layouts}
        self._ports = {
            key: ([*map(dim_of, t.shape)], [*map(dim_of, t.stride())], t.dtype)
            for key, t in traced.items()
        }
        self._forms = lru_cache(REMEMBERED_SHAPES)(self._forms_for)

    def run(self, *args: Any) -> Sequence[torch.Tensor]:
        numbers = tuple([sizes_of(args[position])[at] for position, at in self._symbols.values()])
        sizes, forms = self._forms(numbers)
        threads = torch.get_num_threads()
        if not forms:
            self.failure = f"its kernels do not cover the sizes {numbers}"
        elif program := self._program(args, threads):
            keys: Any = program.inputs
            inputs = [forms[key].adopt(args[key]) for key in keys]
            outputs = [forms[key].allocate() for key in program.outputs]
            addresses = [t.data_ptr() for t in (*inputs, *outputs) if t is not None]
            if len(addresses) == len(inputs) + len(outputs):
                with suppress(InvalidError):  # a bad index: callers expect torch's own error
                    program.executor.run(addresses, sizes, _torchs_threads(threads))
                    return outputs
            else:
                self.failure = "an input is not what torch traced"
        results: Sequence[torch.Tensor] = fx.Interpreter(self._root, graph=self._body).run(*args)
        return results

    def _forms_for(self, numbers: tuple[int, ...]) -> tuple[dict[Atom, int], dict[Any, Form]]:
        """No forms if the sizes break a rule that the program rests on."""
        given = dict(zip(self._symbols, numbers, strict=True))
        sizes = symbol_values(given | rounded_values(self._rounded, given))

        def resolved(dims: Sequence[Any]) -> tuple[int, ...]:
            return tuple(resolve(dim, sizes.__getitem__) for dim in dims)

        if not all(rule.holds(sizes) for rule in self._graph.assumptions):
            return sizes, {}
        ports = self._ports.items()
        return sizes, {key: Form(resolved(n), resolved(s), dtype) for key, (n, s, dtype) in ports}

    def _program(self, args: Sequence[Any], threads: int) -> Scheduled | None:
        snapshot = self.watch.steady([args[at] for at in self._weights]) if self._weights else None
        programs = snapshot.programs if snapshot else self._unpacked
        if threads not in programs and self._compiles:
            constants: Any = {at: array_of(args[at]) for at in self._weights if snapshot}
            try:
                programs[threads] = compile_graph(self._graph, constants, threads)
                self.explanation = programs[threads].explain()
            except OpweldError as error:
                self._compiles, self.failure = False, str(error)
                warnings.warn(f"opweld leaves a part of the model to torch: {error}", stacklevel=1)
        return programs.get(threads)


@cache
def _torchs_threads(count: int) -> Fork | None:
    """torch's OpenMP team, if it has one. A second pool would spin while this one works."""
    try:
        parallel = ctypes.CDLL(torch._C.__file__).GOMP_parallel  # LLVM's and Intel's have it too
    except (OSError, AttributeError):
        return None
    parallel.argtypes = [ctypes.c_void_p, ctypes.c_void_p, ctypes.c_uint, ctypes.c_uint]
    parallel.restype = None
    return lambda function, argument: parallel(function, argument, count, 0)
