"""From a graph to a program."""

import logging
import time
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from itertools import chain, repeat

import numpy.ma  # noqa: F401 - NumPy would import it on first use, which a fork could interrupt

from opweld.compiler.binder import Interface, port_sizes
from opweld.compiler.block_program import BlockProgram, Runnable, RunProgram
from opweld.compiler.compile_kernels import KernelCompiler
from opweld.compiler.compiled_program import CompiledProgram, Notes
from opweld.compiler.constants import precompute, split_constant
from opweld.compiler.options import Options, Progress
from opweld.compiler.passes import run_late_passes, run_passes
from opweld.compiler.report.explain import explain
from opweld.compiler.report.explanation import AppliedRewrite
from opweld.compiler.weight_pool import WeightPool
from opweld.control.blocks import Block, HostOp
from opweld.control.segments import Compute
from opweld.errors import require
from opweld.ir.graph import IRGraph, Key, Value
from opweld.ir.signature import Signature, as_array, check_names
from opweld.jit.target import Target, host
from opweld.lowering.in_place import InPlace, find_in_place
from opweld.lowering.lower import Lowered, lower
from opweld.padding.region import NotSkipped
from opweld.padding.skip import applied_note, skip_padding
from opweld.partition.registry import Fusion, chosen
from opweld.passes.hoist_slices import with_last_rows
from opweld.runtime.executor import Executor
from opweld.runtime.limits import thread_count
from opweld.runtime.link import Linker
from opweld.runtime.size_assembler import Opcode, SizeAssembler
from opweld.support.deferred import Deferred
from opweld.support.garbage import collecting_seldom
from opweld.support.log import log
from opweld.tensor.estimates import guessing
from opweld.tensor.shapes import show


def compile_graph(
    graph: IRGraph,
    constants: Mapping[Key, object] | None = None,
    threads: int | None = None,
    target: Target | None = None,
    progress: Progress | None = None,
    fusions: Iterable[Fusion] | None = None,
    options: Options = Options(),  # noqa: B008 - it is a tuple
    pool: WeightPool | None = None,
) -> CompiledProgram:
    """One fixed sequence of kernels."""
    threads, pool = thread_count(threads), pool or WeightPool()
    pipeline = Pipeline(target or host(), threads, chosen(fusions), options, progress, pool)
    return pipeline.compiled(*pipeline.rewritten(bind_constants(graph, constants or {})))


@dataclass(frozen=True)
class Pipeline:
    """Of `options`, it reads those that change the graph, its arithmetic or its memory."""

    target: Target
    threads: int
    fusions: list[Fusion]
    options: Options
    progress: Progress | None
    pool: WeightPool

    def program(self, code: IRGraph | Block) -> Runnable:
        """Padding is skipped on request, or wherever that changes no output."""
        is_asked = self.options.skip_padding

        def refusal(reason: object) -> list[str]:
            return [f"skip_padding does not apply, since {reason}"] if is_asked else []

        if isinstance(code, Block):
            notes = refusal("it has control flow or computed sizes")
            each = replace(self, options=self.options._replace(state=(), last_rows=()))
            return _with_programs(code, lambda graph: each.compiled(*each.rewritten(graph), notes))
        graph, rewrites = self.rewritten(code)
        try:
            if self.options.state:
                raise NotSkipped("the program keeps a state")
            block = skip_padding(graph, is_asked)
        except NotSkipped as reason:
            notes = refusal(reason)
        else:
            earlier = chain([rewrites], repeat([]))  # only the first segment lists them
            notes = [applied_note(is_asked)]
            return _with_programs(block, lambda graph: self.compiled(graph, next(earlier), notes))
        return self.compiled(graph, rewrites, notes)

    def rewritten(self, graph: IRGraph) -> tuple[IRGraph, list[AppliedRewrite]]:
        graph = with_last_rows(graph, self.options.last_rows) if self.options.last_rows else graph
        with _planning(graph):
            return run_passes(graph, self.fusions, self.options)

    def compiled(
        self, graph: IRGraph, rewrites: Sequence[AppliedRewrite], notes: Sequence[str] = ()
    ) -> CompiledProgram:
        start = time.perf_counter()
        with _planning(graph):
            program = self._linked(*run_late_passes(graph, self.fusions, rewrites), notes)
        seconds = time.perf_counter() - start
        log.info("compiled %s, in %.2f s", program.explanation.heading, seconds)
        return program

    def _linked(
        self, graph: IRGraph, rewrites: Sequence[AppliedRewrite], notes: Sequence[str]
    ) -> CompiledProgram:
        target, threads, mode = self.target, self.threads, self.options.fpmath_mode or "strict"
        in_place = find_in_place(graph, dict(self.options.state))
        here = target if target.runs_here else target.hosted()  # where the weights are packed
        with KernelCompiler(target, threads, self.progress) as compiler:
            with self.pool.planning() as layouts:
                begin = compiler.begin if here is target else None
                lowered = lower(
                    graph, target, threads, self.fusions, layouts, begin, in_place, mode
                )
            if log.isEnabledFor(logging.DEBUG):
                for kernel in lowered.kernels:
                    log.debug("kernel: %s", kernel.describe())
            once, always = split_constant(lowered.kernels)
            codes = compiler.finish(lowered.kernels if here is target else always)
        linker = Linker(
            target=target, threads=threads, codes=codes, fault_messages=lowered.fault_messages
        )
        packer = linker if here is target else replace(linker, target=here, codes={})
        externals = [view.buffer for view in (*lowered.inputs.values(), *lowered.outputs.values())]
        executable = linker.link(always, externals, precompute(once, always, packer, self.pool))
        facts = Notes(explain(lowered, once, target, threads, rewrites, notes), target, layouts)
        return CompiledProgram(
            _interface(lowered, in_place, target), Executor(executable), Deferred(facts)
        )


@contextmanager
def _planning(graph: IRGraph) -> Iterator[None]:
    with collecting_seldom(), guessing(size for value in graph.readers for size in value.shape):
        yield


def _interface(lowered: Lowered, in_place: Mapping[Key, InPlace], target: Target) -> Interface:
    inputs, outputs = (
        {key: view.layout for key, view in side.items()}
        for side in (lowered.inputs, lowered.outputs)
    )
    code, signature = SizeAssembler(), Signature(lowered.graph)
    broken = [
        code.apply(
            Opcode.DIFFERS if rule.exact else Opcode.LESS, code.of(rule.right), code.of(rule.left)
        )
        for rule in signature.assumptions
    ]
    sizes = map(code.of, port_sizes([*inputs.values(), *outputs.values()]))
    return Interface(
        signature=signature,
        output_types={key: value.type for key, value in lowered.graph.outputs.items()},
        input_layouts=inputs,
        output_layouts=outputs,
        sizes=code.program([code.combine(Opcode.MAX, [code.of(0), *broken]), *sizes], target),
        in_place={key: (pair.result, pair.axis) for key, pair in in_place.items()},
    )


def _with_programs(block: Block, build: Callable[[IRGraph], CompiledProgram]) -> BlockProgram:
    def compiled(op: HostOp) -> HostOp:
        return RunProgram(program=build(op.graph)) if isinstance(op, Compute) else op

    return BlockProgram(block.mapped(compiled))


def bind_constants(graph: IRGraph, constants: Mapping[Key, object]) -> IRGraph:
    require(isinstance(constants, Mapping), "constants must be a dict from input names to arrays")
    check_names(constants, graph.inputs, "input")
    bound = {}
    for key, given in constants.items():
        value = graph.inputs[key]
        array = as_array(key, given, value.dtype)
        shapes = f"has shape {show(array.shape)}, but the model takes {show(value.shape)}"
        require(array.shape == value.shape, f"constant {key!r} {shapes}")
        bound[value] = Value.of(array, value.name)
    return graph.rebuilt(lambda node, new: None, bound) if bound else graph
