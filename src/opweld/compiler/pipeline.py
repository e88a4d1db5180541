"""From a graph to a program."""

import logging
import time
from collections.abc import Iterable, Mapping

from opweld.compiler.binder import Interface
from opweld.compiler.compile_kernels import Progress, compile_kernels
from opweld.compiler.compiled_program import CompiledProgram
from opweld.compiler.constants import precompute, split_constant
from opweld.compiler.passes import run_passes
from opweld.compiler.report.explain import explain
from opweld.compiler.weight_pool import WeightPool
from opweld.errors import require
from opweld.ir.graph import IRGraph, Key, Value
from opweld.ir.signature import Signature, as_array, check_names
from opweld.jit.target import Target, host
from opweld.lowering.lower import lower
from opweld.partition.registry import Fusion, chosen
from opweld.runtime.executor import Executor
from opweld.runtime.limits import thread_count
from opweld.runtime.link import Linker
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
    weights: str | None = None,
    pool: WeightPool | None = None,
) -> CompiledProgram:
    target, threads = target or host(), thread_count(threads)
    require(progress is None or callable(progress), f"progress is {progress!r}, not a function")
    start, fusions = time.perf_counter(), chosen(fusions)
    graph = bind_constants(graph, constants or {})
    with guessing(size for value in graph.readers for size in value.shape):
        program = _compile(graph, threads, target, progress, fusions, weights, pool or WeightPool())
    log.info("compiled %s, in %.2f s", program.explanation.heading, time.perf_counter() - start)
    return program


def _compile(
    graph: IRGraph,
    threads: int,
    target: Target,
    progress: Progress | None,
    fusions: list[Fusion],
    weights: str | None,
    pool: WeightPool,
) -> CompiledProgram:
    graph, rewrites = run_passes(graph, fusions, weights)
    with pool.planning() as layouts:
        lowered = lower(graph, target, threads, fusions, layouts)
    kernels = lowered.kernels
    if log.isEnabledFor(logging.DEBUG):
        for kernel in kernels:
            log.debug("kernel: %s", kernel.describe())
    codes = compile_kernels(kernels, target, threads, progress)
    linker = Linker(
        target=target, threads=threads, codes=codes, fault_messages=lowered.fault_messages
    )
    once, always = split_constant(kernels)
    externals = [view.buffer for view in (*lowered.inputs.values(), *lowered.outputs.values())]
    executor = Executor(linker.link(always, externals, precompute(once, always, linker, pool)))
    pool.keep(layouts, executor)
    interface = Interface(
        signature=Signature(graph),
        output_types={key: value.type for key, value in graph.outputs.items()},
        input_layouts={key: view.layout for key, view in lowered.inputs.items()},
        output_layouts={key: view.layout for key, view in lowered.outputs.items()},
    )
    explanation = explain(lowered, once, target, threads, rewrites)
    return CompiledProgram(interface, executor, explanation)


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
