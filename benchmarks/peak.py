"""How near to one core's FMA peak a large matrix product comes: `python -m benchmarks.peak`.

The clock speed moves, so the peak and the product take turns, and each is the best of its turn.
"""

import numpy as np

import opweld
from benchmarks.engines import times_of
from opweld.compiler.report.roofline import fma_peak

SIDE, TURNS, TURN_SECONDS = 1024, 40, 0.15


def main():
    a, b = np.random.default_rng(0).standard_normal((2, SIDE, SIDE), np.float32)
    graph = opweld.Graph()
    graph.output("c", graph.input("a", a.shape) @ b)
    program, out = opweld.compile(graph, threads=1), {"c": np.empty_like(a)}

    def product():
        return 2 * SIDE**3 / min(times_of(lambda: program.run({"a": a}, out), TURN_SECONDS))

    peaks, products = np.array([(fma_peak(1), product()) for _ in range(TURNS)]).T / 1e9
    print(f"best: peak {peaks.max():.0f} GFLOP/s, product {products.max():.0f}", end="")
    print(
        f", or {products.max() / peaks.max():.1%}; median turn: {np.median(products / peaks):.1%}"
    )


if __name__ == "__main__":
    main()
