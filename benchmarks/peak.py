"""How near to one core's FMA peak a large matrix product comes: `python -m benchmarks.peak`."""

import numpy as np

import opweld
from benchmarks.engines import times_of
from opweld.runtime.peaks import fma_peak

SIDE = 1024


def main():
    a, b = np.random.default_rng(0).standard_normal((2, SIDE, SIDE), np.float32)
    graph = opweld.Graph()
    graph.output("c", graph.input("a", a.shape) @ b)
    program, out = opweld.compile(graph, threads=1), {"c": np.empty_like(a)}
    pairs = [
        (fma_peak(1) / 1e9, 2e-9 * SIDE**3 / min(times_of(lambda: program.run({"a": a}, out), 0.3)))
        for _ in range(5)
    ]
    peak, product = np.max(pairs, axis=0)
    print(f"FMA peak {peak:.0f} GFLOP/s; matmul {SIDE}^3 {product:.0f}, or {product / peak:.0%}")


if __name__ == "__main__":
    main()
