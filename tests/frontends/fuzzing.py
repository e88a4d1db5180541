"""What the importers' fuzz tests share.

Each mutant comes from its own seed, so a failure names the one seed that repeats it.
OPWELD_FUZZ=20 tries 20 times as many.
"""

import os
import random

import numpy as np

from opweld.compiler.pipeline import compile_graph
from opweld.control.blocks import Block
from opweld.control.segments import Compute
from opweld.errors import InvalidError, UnsupportedError
from opweld.ir.interpreter import run_reference
from opweld.jit.target import host
from opweld.lowering.lower import lower
from opweld.partition.registry import chosen
from opweld.passes.catalogue import PASSES
from opweld.tensor.estimates import estimate
from tests.helpers import assert_close, fenced

EDGES = [0, 1, -1, 2, -2, 3, 4, 5, 7, -7, 64, 1000, 2**20, 2**31 - 1, 2**31, -(2**31), 2**32]
EDGES += [2**40, 2**62, 2**63 - 1, -(2**63)]
REALS = [0.0, -0.0, 1.0, -1.0, 0.5, 2.0, 1e-30, 1e9, 3e38, -3e38, np.inf, -np.inf, np.nan]
MOST_RUN_ELEMENTS = 1 << 14  # so that the reference stays quick


def accepted(attempt, count):
    """How many of the seeds `attempt` accepts. Any error but a refusal is raised."""
    total = 0
    for seed in range(count * int(os.environ.get("OPWELD_FUZZ", "1"))):
        try:
            attempt(random.Random(seed))
            total += 1
        except BaseException as error:
            if not isinstance(error, InvalidError | UnsupportedError):
                error.add_note(f"the seed is {seed}")
                raise
    return total


def damaged(data, rng):
    """With a few bytes changed, dropped, added or repeated."""
    data = bytearray(data)
    for _ in range(rng.choice([1, 1, 2, 4])):
        at, length = rng.randrange(len(data) + 1), rng.choice([1, 1, 2, 8])
        piece = data[at : at + length]
        flipped = bytes(byte ^ 1 << rng.randrange(8) for byte in piece)
        changes = [flipped, flipped, rng.randbytes(length), b"\xff" * length, b"", piece * 2]
        data[at : at + length] = rng.choice(changes)
    return bytes(data[: rng.randrange(len(data) + 1)] if rng.random() < 0.05 else data)


def plan(code):
    """All of compiling but LLVM."""
    is_block = isinstance(code, Block)
    for graph in (
        [s.op.graph for s in code.walk() if isinstance(s.op, Compute)] if is_block else [code]
    ):
        for transform in PASSES:
            graph = transform(graph)
        lower(graph, host(), 1, chosen(None))


def is_small(graph):
    """A block is not, since it may loop for ever."""
    if isinstance(graph, Block):
        return False
    values = [*graph.inputs.values(), *graph.outputs.values()]
    values += [value for node in graph.nodes for value in (*node.inputs, *node.outputs)]
    extents = (np.prod([float(estimate(n) or 1) for n in value.shape]) for value in values)
    return max(extents, default=0) <= MOST_RUN_ELEMENTS


def run_against_reference(graph):
    """On fenced inputs of small whole numbers, which are valid as indices and exact as floats."""
    rng, feed = np.random.default_rng(0), {}
    for key, value in graph.inputs.items():
        shape = [size if isinstance(size, int) else 2 for size in value.shape]
        low = int(value.dtype.is_float)
        feed[key] = fenced(rng.integers(low, 2 + 2 * low, shape).astype(value.dtype.numpy))
    got = compile_graph(graph, threads=1).run(feed)
    for key, expected in run_reference(graph, feed).items():
        # The error is relative to the operands, which are near 1, even where the result cancels.
        ours, theirs = (np.append(x, np.ones(1, x.dtype)) for x in (got[key], expected))
        assert got[key].shape == expected.shape
        assert_close(ours, theirs, {1: 0.13, 2: 1e-2}.get(expected.itemsize, 1e-4))
