"""What low precision costs and gains: `python -m benchmarks.precision`."""

import numpy as np

from benchmarks.engines import ENGINES, relative_error, runners, take_turns
from benchmarks.models import MODELS
from opweld.frontends.sources import load
from opweld.ir.interpreter import run_reference

THREADS, TURNS = 2, 8


def rms_error(got, expected):
    return float(np.sqrt(np.mean((got - expected) ** 2) / np.mean(expected**2)))


def compressed(name):
    model = MODELS[name]
    with runners(model.path(), model.inputs(), THREADS) as start:
        sides = {kind: start("opweld", weights=kind) for kind in (None, "bf16", "int8", "int4")}
        take_turns(sides.values(), TURNS)
    for kind, side in sides.items():
        speed, error = (
            sides[None].latency / side.latency,
            rms_error(side.output, sides[None].output),
        )
        figures = f"{side.latency * 1e3:.1f} | {speed:.2f}x | {error:.1e} | {side.memory / 1e6:.0f}"
        print(f"| {name} | {kind or 'f32'} | {figures} |")


def quantised(name):
    """The reference works in double precision, in which sums of 8-bit products are exact."""
    model = MODELS[name]
    exact = next(iter(run_reference(load(model.path()), model.inputs()).values()))
    with runners(model.path(), model.inputs(), THREADS) as start:
        outputs = [start(engine).output for engine in ENGINES]
    cells = (f"{relative_error(x, exact):.1e} / {rms_error(x, exact):.1e}" for x in outputs)
    print(f"| {name} | {' | '.join(cells)} |")


def main():
    print("| Model | weights= | ms | Speed-up | RMS error | Peak MB |\n|---|---|--:|--:|--:|--:|")
    for name in ("distilgpt2-decode", "minilm"):
        compressed(name)
    print("\nLargest and RMS error against the exact reference:\n")
    print(f"| Model | {' | '.join(ENGINES)} |\n|---|--:|--:|--:|")
    for name in ("resnet50-int8", "minilm-int8"):
        quantised(name)


if __name__ == "__main__":
    main()
