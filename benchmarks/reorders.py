"""Race opweld's reorder against oneDNN, NumPy and memcpy: `python -m benchmarks.reorders`.

Get oneDNN with `micromamba create -p PREFIX -c conda-forge 'onednn=*=omp*'`, and pass
`--onednn PREFIX/lib/libdnnl.so.3`. NumPy and memcpy use one thread. Each engine has a process of
its own, and they take turns.
"""

import argparse
import ctypes
import hashlib
import multiprocessing
import os
import re
import statistics
import time
from concurrent.futures import ProcessPoolExecutor
from contextlib import ExitStack
from functools import lru_cache, partial
from math import prod
from typing import NamedTuple
from unittest.mock import patch

import ml_dtypes
import numpy as np

import opweld

TYPES = {"f32": np.float32, "bf16": ml_dtypes.bfloat16, "s8": np.int8, "u8": np.uint8}
TURN_SECONDS = 0.04
REST_SECONDS = 0.02  # lets the last engine's threads stop spinning


class Problem(NamedTuple):
    shape: tuple
    src_tag: str
    dst_tag: str
    src_type: str = "f32"
    dst_type: str = "f32"
    scale: float | str | None = None  # one for the source, or "rows" for one along the first axis
    zero_point: int = 0  # of the result

    @property
    def ends(self):
        return (self.src_type, self.src_tag), (self.dst_type, self.dst_tag)

    @property
    def scales(self):
        if self.scale != "rows":
            return None if self.scale is None else np.array(self.scale, np.float32)
        rows = np.linspace(0.5, 1.5, self.shape[0], dtype=np.float32)
        return rows.reshape(-1, *[1] * (len(self.shape) - 1))

    def __str__(self):
        ends = " to ".join(map(" ".join, self.ends))
        return f"{'x'.join(map(str, self.shape))} {ends}" + ", scaled" * bool(self.scale)


IMAGES, FILTERS = (8, 64, 56, 56), (256, 256, 3, 3)
PROBLEMS = [
    Problem(IMAGES, "abcd", "acdb"),
    Problem(IMAGES, "acdb", "abcd"),
    Problem(IMAGES, "abcd", "aBcd8b"),
    Problem(IMAGES, "aBcd8b", "abcd"),
    Problem(IMAGES, "acdb", "aBcd8b"),
    Problem(IMAGES, "aBcd8b", "acdb"),
    Problem(IMAGES, "aBcd8b", "aBcd16b"),
    Problem((8, 3, 224, 224), "abcd", "acdb"),
    Problem((8, 67, 55, 55), "abcd", "aBcd16b"),
    Problem((32, 2048, 7, 7), "abcd", "acdb"),
    Problem((8, 3, 224, 224), "acdb", "abcd", "u8", "f32"),
    Problem(IMAGES, "abcd", "acdb", "s8", "s8"),
    Problem(FILTERS, "abcd", "ABcd8b8a"),
    Problem((512, 512, 3, 3), "abcd", "ABcd16b16a"),
    Problem(FILTERS, "abcd", "cdba"),
    Problem(FILTERS, "abcd", "ABcd4b16a4b", "f32", "s8", "rows"),
    Problem(FILTERS, "abcd", "ABcd8b16a2b", "f32", "bf16"),
    Problem((8, 64, 64, 3, 3), "abcde", "aBCde2c8b4c", "s8", "s8"),
    Problem((1024, 4096), "ab", "BA16a64b"),
    Problem((512, 512), "ab", "ba"),
    Problem((4096, 4096), "ab", "ba"),
    Problem((1001, 2003), "ab", "ba"),
    Problem((2048, 2048), "ab", "ba", "s8", "s8"),
    Problem((2048, 2048), "ab", "ba", "bf16", "bf16"),
    Problem((8, 384, 16, 64), "abcd", "acbd"),
    Problem((37, 41, 43, 47), "abcd", "dcba"),
    Problem((2, 32, 16, 56, 56), "abcde", "acdeb"),
    Problem((4, 8, 7, 8, 7, 96), "abcdef", "abdcef"),
    Problem((11, 12, 13, 10, 9, 14), "abcdef", "fdbeac"),
    Problem(IMAGES, "abcd", "abcd", "f32", "s8", 4 / 3),
    Problem(IMAGES, "abcd", "acdb", "f32", "u8", 4 / 3, 128),
    Problem(IMAGES, "acdb", "abcd", "s8", "f32", 0.05),
    Problem((2048, 2048), "ab", "ab", "f32", "bf16"),
]


def levels(shape, tag):
    """The (axis, extent) of each level of a tag, outermost first."""
    blocks = [(ord(axis) - ord("a"), int(n)) for n, axis in re.findall(r"(\d+)(\w)", tag)]
    outer = [ord(axis) - ord("a") for axis in tag[: len(shape)].lower()]
    return [(a, -(-shape[a] // prod(n for b, n in blocks if a == b))) for a in outer] + blocks


def aligned(count, dtype):
    """Starts on a cache line, and is already paged in."""
    nbytes = count * np.dtype(dtype).itemsize
    block = np.ones(nbytes + 64, np.uint8)
    return block[-block.ctypes.data % 64 :][:nbytes].view(dtype)


def with_opweld(problem, src, dst, options):
    layouts = (opweld.Layout(problem.shape, *end) for end in problem.ends)
    reorder = opweld.Reorder(
        *layouts, problem.scales, dst_zero_point=problem.zero_point, threads=options.threads
    )
    return partial(reorder, src, out=dst)


def with_memcpy(problem, src, dst, options):
    """The same traffic in total."""
    return partial(np.copyto, *(aligned((src.nbytes + dst.nbytes) // 2, np.uint8) for _ in "ab"))


def with_numpy(problem, src, dst, options):
    """One strided copy, which can have no padding and blocks on one side at most."""
    sides = [levels(problem.shape, tag) for _, tag in problem.ends]
    if min(map(len, sides)) > len(problem.shape) or src.size != dst.size:
        return None
    by_axis = partial(sorted, key=lambda level: level[0])
    finest = [extent for _, extent in by_axis(max(sides, key=len))]

    def view(buffer, side):
        order = np.argsort([axis for axis, _ in side], stable=True)
        return buffer.reshape([extent for _, extent in side]).transpose(order).reshape(finest)

    source, result = map(view, (src, dst), sides)
    if problem.scale is None:
        return partial(np.copyto, result, source, casting="unsafe")
    scales = np.broadcast_to(problem.scales, problem.shape).reshape(finest)
    work = np.empty_like(result, np.float32)

    def run():
        np.multiply(source, scales, out=work)
        if problem.zero_point:
            np.add(work, problem.zero_point, out=work)
        if dst.dtype.kind in "iu":
            limits = np.iinfo(dst.dtype)
            np.clip(np.rint(work, out=work), limits.min, limits.max, out=work)
        np.copyto(result, work, casting="unsafe")

    return run


def with_onednn(problem, src, dst, options):
    library = ctypes.CDLL(options.onednn)
    cpu, in_order, source, result, scales, zero_points = 1, 1, 1, 17, 4096, 8192
    codes = {"bf16": 2, "f32": 3, "s32": 4, "s8": 5, "u8": 6}

    def call(name, *args):
        if status := getattr(library, f"dnnl_{name}")(*args):
            raise RuntimeError(f"dnnl_{name} failed with status {status}")

    def new(name, *args):
        call(name, ctypes.byref(handle := ctypes.c_void_p()), *args)
        return handle

    def describe(shape, dtype, tag):
        dims = (ctypes.c_int64 * 12)(*shape)
        return new(
            "memory_desc_create_with_string_tag", len(shape), dims, codes[dtype], tag.encode()
        )

    engine, attributes = new("engine_create", cpu, ctypes.c_size_t()), new("primitive_attr_create")
    first, second = (describe(problem.shape, *end) for end in problem.ends)
    buffers = {source: (first, src), result: (second, dst)}
    if (table := problem.scales) is not None:
        call("primitive_attr_set_scales_mask", attributes, source, int(table.size > 1))
        buffers[scales | source] = describe([table.size], "f32", "a"), table
    if problem.zero_point:
        call("primitive_attr_set_zero_points_mask", attributes, result, 0)
        buffers[zero_points | result] = describe([1], "s32", "a"), np.int32([problem.zero_point])
    chosen = new("reorder_primitive_desc_create", first, engine, second, engine, attributes)
    words = []  # pairs of a role and a memory object
    for role, (layout, array) in buffers.items():
        words += role, new("memory_create", layout, engine, ctypes.c_void_p(array.ctypes.data))
    primitive, stream = new("primitive_create", chosen), new("stream_create", engine, in_order)
    arguments = len(buffers), (ctypes.c_void_p * len(words))(*words)
    return lambda _alive=buffers: call("primitive_execute", primitive, stream, *arguments)


ENGINES = {"opweld": with_opweld, "oneDNN": with_onednn, "NumPy": with_numpy, "memcpy": with_memcpy}


class Options(NamedTuple):
    threads: int
    onednn: str | None


@lru_cache(1)
def prepared(engine, problem, options):
    """The call to time, and a digest of what it writes."""
    src, dst = (
        aligned(prod(extent for _, extent in levels(problem.shape, tag)), TYPES[dtype])
        for dtype, tag in problem.ends
    )
    src[:] = np.random.default_rng(0).integers(0, 120, src.size, np.int8)
    if run := ENGINES[engine](problem, src, dst, options):
        run()
    return run, hashlib.sha256(dst.view(np.uint8)).digest()


def take_turn(engine, problem, options):
    run, digest = prepared(engine, problem, options)
    times, deadline = [], time.perf_counter() + TURN_SECONDS
    while run and (not times or time.perf_counter() < deadline):
        start = time.perf_counter()
        run()
        times.append(time.perf_counter() - start)
    time.sleep(REST_SECONDS)
    return times, digest


def race(problem, workers, options, turns):
    """The median seconds of each engine that can do the job, and whether their results agree."""
    samples, digests = {engine: [] for engine in workers}, set()
    for _ in range(turns):
        for engine, worker in workers.items():
            times, digest = worker.submit(take_turn, engine, problem, options).result()
            samples[engine] += times
            digests |= {digest} if times and engine != "memcpy" else set()
    return {name: statistics.median(t) for name, t in samples.items() if t}, len(digests) == 1


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--onednn", default=os.environ.get("DNNL_LIB"), help="path of libdnnl")
    parser.add_argument("--threads", type=int, default=len(os.sched_getaffinity(0)))
    parser.add_argument("--turns", type=int, default=5)
    parser.add_argument("--only", default="", help="run the problems whose name holds this text")
    args = parser.parse_args()
    engines = [engine for engine in ENGINES if engine != "oneDNN" or args.onednn]
    options, context = Options(args.threads, args.onednn), multiprocessing.get_context("spawn")
    print(f"| Problem | {' | '.join(f'{engine}, us' for engine in engines)} | Same bytes |")
    print(f"|---|{'--:|' * len(engines)}---|")
    rows = []
    with ExitStack() as stack:
        workers = {name: stack.enter_context(ProcessPoolExecutor(1, context)) for name in engines}
        if args.onednn:  # loaded first, or NumPy may bring an older C++ library than it needs
            with patch.dict(os.environ, LD_PRELOAD=args.onednn, OMP_NUM_THREADS=str(args.threads)):
                workers["oneDNN"].submit(os.getpid).result()
        for problem in (problem for problem in PROBLEMS if args.only in str(problem)):
            row, agree = race(problem, workers, options, args.turns)
            cells = (f"{row[engine] * 1e6:.0f}" if engine in row else "" for engine in engines)
            print(f"| {problem} | {' | '.join(cells)} | {'yes' if agree else 'NO'} |", flush=True)
            rows.append(row)
    print()
    for engine in engines[1:]:
        if ratios := [row[engine] / row["opweld"] for row in rows if engine in row]:
            median, least = statistics.median(ratios), min(ratios)
            print(f"{engine}'s time over opweld's: median {median:.2f}, least {least:.2f}")


if __name__ == "__main__":
    main()
