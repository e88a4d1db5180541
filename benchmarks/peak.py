"""The machine's FMA peak, and how near to it a large matrix product comes."""

import ctypes

import numpy as np

import opweld
from benchmarks.engines import times_of
from opweld.jit.control import Var, loop
from opweld.jit.machine import Code, Source
from opweld.jit.memory import Pointer
from opweld.jit.target import host
from opweld.jit.values import fma
from opweld.tensor.dtypes import f32

TRIPS, SIDE = 1_000_000, 1024


def fma_peak():
    """GFLOP/s of one core: independent multiply-adds on registers, best of many runs."""
    target = host()
    chains = target.registers * 3 // 4

    def body(address):
        cells = Pointer.at(address, f32)
        x, sums = (
            cells.load(target.lanes),
            [Var((cells + i).load(target.lanes)) for i in range(chains)],
        )
        with loop(0, TRIPS):
            for total in sums:
                total.value = fma(x, x, total.value)
        for i, total in enumerate(sums):
            (cells + i).store(total.value)

    code, cells = Code(Source(body, 1, target).object_code()), np.zeros(64, np.float32)
    call = ctypes.CFUNCTYPE(None, ctypes.c_void_p)(code.address)
    return (
        2e-9 * TRIPS * chains * target.lanes / min(times_of(lambda: call(cells.ctypes.data), 0.2))
    )


def main():
    a, b = np.random.default_rng(0).standard_normal((2, SIDE, SIDE), np.float32)
    graph = opweld.Graph()
    graph.output("c", graph.input("a", a.shape) @ b)
    program, out = opweld.compile(graph, threads=1), {"c": np.empty_like(a)}
    pairs = [
        (fma_peak(), 2e-9 * SIDE**3 / min(times_of(lambda: program.run({"a": a}, out), 0.3)))
        for _ in range(5)
    ]
    peak, product = np.max(pairs, axis=0)
    print(f"FMA peak {peak:.0f} GFLOP/s; matmul {SIDE}^3 {product:.0f}, or {product / peak:.0%}")


if __name__ == "__main__":
    main()
