"""Run a part of an ATen graph as one program, on torch's memory and on torch's threads."""

import ctypes
import warnings
from collections.abc import Sequence
from functools import cache, lru_cache
from typing import Any

import torch
from torch import fx
from torch.utils._pytree import tree_leaves

from opweld.compiler.array_spec import Binding
from opweld.compiler.compiled_program import CompiledProgram
from opweld.compiler.options import Options
from opweld.compiler.pipeline import compile_graph
from opweld.errors import InvalidError, OpweldError
from opweld.frontends.torch.importer import example, sizes_of, symbols_given, translate
from opweld.frontends.torch.tensor_spec import NotAsTraced, TensorSpec, TracedTensor
from opweld.frontends.torch.tensors import (
    array_of,
    rounded_sizes,
    rounded_values,
    symbol_values,
)
from opweld.frontends.torch.weights import Watch, programs_by_threads
from opweld.runtime.executor import ParallelRegion
from opweld.support.recent import REMEMBERED_SHAPES


class Segment:
    """`weights` are the positions of the inputs that are worth packing."""

    def __init__(self, body: fx.Graph, root: fx.GraphModule, weights: Sequence[int]) -> None:
        self._body, self._root, self._graph = body, root, translate(body, root)
        self._weights, self.watch = [at for at in weights if at in self._graph.inputs], Watch()
        self._unpacked = programs_by_threads()
        self.explanation, self._compiles = "not run yet", True
        self.failure = ""  # why torch has had to run it
        placeholders = body.find_nodes(op="placeholder")
        # Where each symbol is read: the position of an argument, and an index into its `sizes_of`.
        self._symbols = {
            name: (position, at)
            for position, node in enumerate(placeholders)
            for name, at in symbols_given(node).items()
        }
        examples = tree_leaves([example(node) for node in body.nodes])
        numbers = (size for traced in examples for size in sizes_of(traced))
        self._rounded = {part for size in numbers for part in rounded_sizes(size)}
        ports: Any = [*placeholders, *body.output_node().all_input_nodes]
        self._traced = {key: TracedTensor.of(example(ports[key])) for key in self._graph.layouts}
        self._binding = lru_cache(REMEMBERED_SHAPES)(self._bind)

    def run(self, *args: Any) -> Sequence[torch.Tensor]:
        """Whatever the program cannot do, torch does instead."""
        numbers = tuple([sizes_of(args[position])[at] for position, at in self._symbols.values()])
        binding, threads = self._binding(numbers), torch.get_num_threads()
        if binding is None:
            self.failure = f"its kernels do not cover the sizes {numbers}"
        elif program := self._program(args, threads):
            positions: Any = program.inputs
            inputs = [args[position] for position in positions]
            try:
                return list(program.run_bound(binding, inputs, _torchs_threads(threads)).values())
            except NotAsTraced:
                self.failure = "an input is not what torch traced"
            except InvalidError:
                pass  # a bad index: callers expect torch's own error
        results: Sequence[torch.Tensor] = fx.Interpreter(self._root, graph=self._body).run(*args)
        return results

    def _bind(self, numbers: tuple[int, ...]) -> Binding[torch.Tensor, TensorSpec] | None:
        """None if these values of the symbols break one of the graph's assumptions."""
        given = dict(zip(self._symbols, numbers, strict=True))
        sizes = symbol_values(given | rounded_values(self._rounded, given))
        if not all(rule.holds(sizes) for rule in self._graph.assumptions):
            return None
        return Binding(
            sizes=sizes,
            inputs={key: TensorSpec(self._traced[key], sizes) for key in self._graph.inputs},
            outputs={key: TensorSpec(self._traced[key], sizes) for key in self._graph.outputs},
            address_of=torch.Tensor.data_ptr,
        )

    def _program(self, args: Sequence[Any], threads: int) -> CompiledProgram | None:
        """With the weights packed if they are steady. None if the segment does not compile."""
        snapshot = self.watch.steady([args[at] for at in self._weights]) if self._weights else None
        programs = snapshot.programs if snapshot else self._unpacked
        options = Options(threads=threads, fpmath_mode=_fpmath_mode())
        program = programs.get(key := (threads, options.fpmath_mode))
        if program is None and self._compiles:
            constants: Any = {at: array_of(args[at]) for at in self._weights} if snapshot else {}
            try:
                program = compile_graph(self._graph, constants, threads, options=options)
                program = programs.put(key, program)
                self.explanation = program.explain()
            except OpweldError as error:
                self._compiles, self.failure = False, str(error)
                warnings.warn(f"opweld leaves a part of the model to torch: {error}", stacklevel=1)
        return program


def _fpmath_mode() -> str:
    """What `torch.set_float32_matmul_precision` has permitted on the CPU."""
    backend: Any = torch.backends.mkldnn
    precision: str = backend.matmul.fp32_precision
    return precision if precision in ("tf32", "bf16") else "strict"


@cache
def _torchs_threads(count: int) -> ParallelRegion | None:
    """torch's OpenMP threads, if it has any. A second pool would spin while these work."""
    try:
        parallel = ctypes.CDLL(torch._C.__file__).GOMP_parallel  # LLVM's and Intel's have it too
    except (OSError, AttributeError):
        return None
    parallel.argtypes = [ctypes.c_void_p, ctypes.c_void_p, ctypes.c_uint, ctypes.c_uint]
    parallel.restype = None
    return lambda function, argument: parallel(function, argument, count, 0)
