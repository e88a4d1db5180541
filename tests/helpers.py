"""What many tests share."""

import ctypes
import mmap
import sys

import numpy as np
import pytest

import opweld
from opweld.compiler.pipeline import compile_graph
from opweld.jit.target import TARGETS, host

LIBRARY = ctypes.CDLL("kernel32" if sys.platform == "win32" else None)
NOTHING, READ, WRITE = (1, 2, 4) if sys.platform == "win32" else (0, 1, 3)

posix_only = pytest.mark.skipif(sys.platform == "win32", reason="needs POSIX files or processes")


def normal(*shape, seed=0):
    return np.random.default_rng([seed, *shape]).standard_normal(shape, np.float32)


def build(function, *arrays, shapes=None):
    """The graph of `function` on inputs like `arrays`, and its feed.

    Inputs are named "x0", "x1", ... and outputs "y0", "y1", ... `shapes` may give symbolic ones.
    """
    graph, feed = opweld.Graph(), {f"x{i}": array for i, array in enumerate(arrays)}
    shapes = shapes or [array.shape for array in arrays]
    values = [graph.input(n, s, a.dtype) for (n, a), s in zip(feed.items(), shapes, strict=True)]
    results = function(*values)
    for i, result in enumerate(results if isinstance(results, tuple | list) else [results]):
        graph.output(f"y{i}", result)
    return graph, feed


def compile_for(graph, isa=None, threads=2):
    """Compile with the plans of any instruction set, in this machine's instructions."""
    target = TARGETS[isa].hosted() if isa else host()
    return compile_graph(graph.to_ir(), threads=threads, target=target)


def assert_close(got, expected, tolerance=1e-5):
    """Within `tolerance` of the largest finite value. Integers, infinities and NaN are exact."""
    assert (got.dtype, got.shape) == (expected.dtype, expected.shape)
    if expected.dtype.kind in "biu":
        return np.testing.assert_array_equal(got, expected)
    got, expected = got.astype(np.float64), expected.astype(np.float64)
    scale = np.abs(expected[np.isfinite(expected)]).max(initial=0)
    np.testing.assert_allclose(got, expected, rtol=0, atol=tolerance * scale)


def check(function, *arrays, shapes=None, isa=None, tolerance=1e-5):
    """Compile `function`, run it on fenced memory, and compare with the reference."""
    graph, feed = build(function, *arrays, shapes=shapes)
    program, expected = compile_for(graph, isa), graph.reference(feed)
    out = {key: fenced(np.full_like(array, 77)) for key, array in expected.items()}
    got = program.run({key: fenced(array) for key, array in feed.items()}, out=out)
    for key, array in expected.items():
        assert_close(got[key], array, tolerance)
    return program


def run(function, *arrays):
    """The first output of `function`, compiled."""
    graph, feed = build(function, *arrays)
    return opweld.compile(graph).run(feed)["y0"]


def fused(program):
    """The ops of each partition that runs as generated code, such as "MatMul + ReLU"."""
    return [entry.title for entry in program.explanation.entries if entry.kernels]


def protect(address, nbytes, access):
    """Allow `NOTHING`, `READ` or `WRITE` in whole pages."""
    if not nbytes:  # QEMU and Windows refuse that
        return
    start, size = ctypes.c_void_p(address), ctypes.c_size_t(nbytes)
    if sys.platform != "win32":
        assert LIBRARY.mprotect(start, size, access) == 0
    else:
        assert LIBRARY.VirtualProtect(start, size, access, ctypes.byref(ctypes.c_uint32()))


def fenced(array):
    """A row-major copy that ends right before an unreadable page, and starts soon after one."""
    page = mmap.PAGESIZE
    size = -(-array.nbytes // page) * page
    memory = np.frombuffer(mmap.mmap(-1, size + 2 * page), np.uint8)
    for start in (0, page + size):
        protect(memory.ctypes.data + start, page, NOTHING)
    copy = memory[page + size - array.nbytes : page + size].view(array.dtype).reshape(array.shape)
    copy[...] = array
    return copy
