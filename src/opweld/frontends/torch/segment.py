"""Run a part of an ATen graph as one program, on torch's memory and on torch's threads."""

import warnings
from collections.abc import Sequence
from functools import lru_cache
from typing import Any

import torch
from torch import fx
from torch.utils._pytree import tree_leaves

from opweld.compiler.array_spec import Binding
from opweld.compiler.compiled_program import CompiledProgram, Notes
from opweld.compiler.options import Options
from opweld.errors import InvalidError
from opweld.frontends.torch.importer import example, reason_for, sizes_of, symbols_given, translate
from opweld.frontends.torch.programs import program_for
from opweld.frontends.torch.tensor_spec import NotAsTraced, TensorSpec, TracedTensor
from opweld.frontends.torch.tensors import (
    rounded_sizes,
    rounded_values,
    symbol_values,
)
from opweld.frontends.torch.threads import torchs_threads
from opweld.frontends.torch.weights import Watch, programs_by_threads
from opweld.ir.graph import IRGraph
from opweld.ops.indexing import Gather
from opweld.support.deferred import Deferred
from opweld.support.recent import REMEMBERED_SHAPES
from opweld.tensor.dims import static

# Elements. Lookups in a smaller table, such as one of positions, may be folded into constants.
LARGE_TABLE = 1 << 20


class Segment:
    """`weights` are the positions of the inputs that are worth packing."""

    def __init__(self, body: fx.Graph, root: fx.GraphModule, weights: Sequence[int]) -> None:
        self._body, self._root, self._graph = body, root, translate(body, root)
        self._weights, self.watch = [at for at in weights if _is_packed(self._graph, at)], Watch()
        self._unpacked = programs_by_threads()
        self._notes: Deferred[Notes] | None = None  # of the latest program
        self._compiles = True
        self.failure = ""  # why torch has had to run it
        placeholders = body.find_nodes(op="placeholder")
        # Where each symbol is read: the position of an argument, and an index into its `sizes_of`.
        self._symbols = {
            name: (position, at)
            for position, node in enumerate(placeholders)
            for name, at in symbols_given(node).items()
        }
        examples = tree_leaves([example(node) for node in body.nodes])
        self._rounded = rounded_sizes(size for traced in examples for size in sizes_of(traced))
        ports: Any = [*placeholders, *body.output_node().all_input_nodes]
        self._traced = {key: TracedTensor.of(example(ports[key])) for key in self._graph.layouts}
        self._binding = lru_cache(REMEMBERED_SHAPES)(self._bind)

    @property
    def explanation(self) -> str:
        return str(self._notes.value.explanation) if self._notes else "not run yet"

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
                return list(program.run_bound(binding, inputs, torchs_threads(threads)).values())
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
        program = programs.get(key := (threads, mode := _fpmath_mode()))
        if program is None and self._compiles:
            weights: Any = {at: args[at] for at in self._weights} if snapshot else {}
            may_store = not snapshot or snapshot.is_first
            try:
                options = Options.of(threads=threads, fpmath_mode=mode)
                program = program_for(self._graph, weights, options, may_store)
                self._notes = programs.put(key, program).notes
            except Exception as error:
                self._compiles, self.failure = False, reason_for(error)
                message = f"opweld leaves a part of the model to torch: {self.failure}"
                warnings.warn(message, stacklevel=1)
        return program


def _is_packed(graph: IRGraph, position: int) -> bool:
    """A large embedding table gains nothing as a constant, so it stays an input."""
    if (weight := graph.inputs.get(position)) is None:
        return False
    is_table = all(isinstance(node.op, Gather) for node in graph.readers[weight])
    return not is_table or static(weight.type.size) < LARGE_TABLE


def _fpmath_mode() -> str:
    """What `torch.set_float32_matmul_precision` has permitted on the CPU."""
    backend: Any = torch.backends.mkldnn
    precision: str = backend.matmul.fp32_precision
    return precision if precision in ("tf32", "bf16") else "strict"
