"""From a graph to a program."""

import logging
import time
from collections.abc import Iterable, Mapping

from opweld.compiler.constants import precompute, split_constant
from opweld.compiler.explain import explain
from opweld.compiler.generate import Progress, generate
from opweld.compiler.passes import PASSES
from opweld.compiler.scheduled import Scheduled
from opweld.errors import require
from opweld.ir.graph import Graph, Key, Value
from opweld.ir.signature import as_array, check_names
from opweld.jit.target import Target, host
from opweld.match.rewrite import rewrite
from opweld.partition.registry import Fusion, chosen
from opweld.partition.verbose import log
from opweld.passes.compress_weights import compress_weights
from opweld.passes.lower import lower
from opweld.passes.private_decoding import private_decoding
from opweld.runtime.limits import thread_count
from opweld.runtime.schedule import Schedule
from opweld.tensor.estimates import guessing
from opweld.tensor.shapes import show


def compile_graph(
    graph: Graph,
    constants: Mapping[Key, object] | None = None,
    threads: int | None = None,
    target: Target | None = None,
    progress: Progress | None = None,
    fusions: Iterable[Fusion] | None = None,
    weights: str | None = None,
) -> Scheduled:
    target, threads = target or host(), thread_count(threads)
    require(progress is None or callable(progress), f"progress is {progress!r}, not a function")
    start, fusions = time.perf_counter(), chosen(fusions)
    graph = bind_constants(graph, constants or {})
    with guessing(size for value in graph.readers for size in value.shape):
        program = _compile(graph, threads, target, progress, fusions, weights)
    log.info("compiled %s, in %.2f s", program.explanation.heading, time.perf_counter() - start)
    return program


def _compile(
    graph: Graph,
    threads: int,
    target: Target,
    progress: Progress | None,
    fusions: list[Fusion],
    weights: str | None,
) -> Scheduled:
    graph = rewrite(graph, [rule for fusion in fusions for rule in fusion.rules])
    for transform in PASSES:
        graph = transform(graph)
    if weights is not None:
        graph = private_decoding(compress_weights(graph, weights))
    lowered = lower(graph, target, threads, fusions)
    kernels = lowered.kernels
    _loaded = generate(kernels, target, threads, progress)
    once, always = split_constant(kernels)
    precompute(once, always, target, threads)
    places = [*lowered.inputs.values(), *lowered.outputs.values()]
    schedule = Schedule(always, [place.buffer for place in places], target, threads)
    explanation = explain(lowered, once, target, threads)
    for kernel in kernels if log.isEnabledFor(logging.DEBUG) else ():
        log.debug("kernel: %s", kernel.describe())
    return Scheduled(graph, lowered, schedule, explanation)


def bind_constants(graph: Graph, constants: Mapping[Key, object]) -> Graph:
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
