"""Race opweld against ONNX Runtime and OpenVINO: `python -m benchmarks.race [MODEL...]`.

A model may be followed by the arguments of its inputs: `minilm:8,512` is 8 sentences of 512 tokens.
"""

import argparse
import statistics

from benchmarks.engines import relative_error, runners, take_turns
from benchmarks.models import MODELS
from opweld.jit.target import host
from opweld.runtime.peaks import fma_peak

PEERS = ("onnxruntime", "openvino")
HEADING = """\
| Model | opweld, ms | ONNX Runtime | OpenVINO | Speed-up | Error | First result, s | Peak MB |
|---|--:|--:|--:|--:|--:|--:|--:|"""
LEGEND = """
Speed-up is over the faster peer. Error is against ONNX Runtime, relative to the largest output.
First result: opweld with an empty kernel cache and (a warm one) / ONNX Runtime / OpenVINO.
Peak memory is in the same order."""


def race(spec, threads, turns):
    name, _, arguments = spec.partition(":")
    model = MODELS[name]
    feed = model.inputs(*(int(n) for n in arguments.split(",") if n))
    with runners(model.path(), feed, threads) as start:
        ours, warm = start("opweld"), start("opweld")
        sides = [ours, *map(start, PEERS)]
        take_turns(sides, turns)
    ratio = min(peer.latency for peer in sides[1:]) / ours.latency
    cells = [spec, *(f"{side.latency * 1e3:.1f}" for side in sides), f"{ratio:.2f}x"]
    cells.append(f"{relative_error(ours.output, sides[1].output):.0e}")
    firsts = [f"{side.first:.1f}" for side in sides]
    cells.append(" / ".join([f"{firsts[0]} ({warm.first:.1f})", *firsts[1:]]))
    cells.append(" / ".join(f"{side.memory / 1e6:.0f}" for side in sides))
    print(f"| {' | '.join(cells)} |", flush=True)
    return ratio


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="*", default=list(MODELS), help=", ".join(MODELS))
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--turns", type=int, default=8)
    args = parser.parse_args()
    for spec in args.models:
        if (name := spec.partition(":")[0]) not in MODELS:
            parser.error(f"there is no model {name!r}; choose from {', '.join(MODELS)}")
        MODELS[name].path()
    peak = f"FMA peak {fma_peak(1) / 1e9:.0f} GFLOP/s a core"
    print(f"{host().cpu} ({host().isa}), {args.threads} threads, {peak}\n")
    print(HEADING)
    ratios = [race(spec, args.threads, args.turns) for spec in args.models]
    print(f"\nGeometric mean of the speed-ups: {statistics.geometric_mean(ratios):.2f}x{LEGEND}")


if __name__ == "__main__":
    main()
