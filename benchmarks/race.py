"""Race opweld against ONNX Runtime and OpenVINO: `python -m benchmarks.race [MODEL...]`.

A model may be followed by the arguments of its inputs: `minilm:8,512` is 8 sentences of 512 tokens.
"""

from benchmarks.applications import APPLICATIONS
from benchmarks.engines import relative_error, runners, take_turns
from benchmarks.models import MODELS
from benchmarks.tables import parse_spec, tabulate

HEADING = """\
| Model | opweld, ms | ONNX Runtime | OpenVINO | Speed-up | Error | First result, s | Peak MB |
|---|--:|--:|--:|--:|--:|--:|--:|"""
LEGEND = """
Speed-up is over the faster peer. Error is against ONNX Runtime, relative to the largest output.
First result: opweld with an empty kernel cache and (a warm one) / ONNX Runtime / OpenVINO.
Peak memory is in the same order."""


def race(spec, threads, turns):
    name, arguments = parse_spec(spec)
    model = (MODELS | APPLICATIONS)[name]
    with runners(model.path(), model.inputs(*arguments), threads) as start:
        ours, warm = start("opweld"), start("opweld")
        sides = [ours, *map(start, model.peers)]
        take_turns(sides, turns)
    ratio = min(peer.latency for peer in sides[1:]) / ours.latency
    times = [f"{side.latency * 1e3:.{1 if side.latency > 1e-3 else 3}f}" for side in sides]
    cells = [spec, *times, *["refused"] * (3 - len(sides)), f"{ratio:.2f}x"]
    cells.append(f"{relative_error(ours.output, sides[1].output):.0e}")
    firsts = [f"{side.first:.2f}" for side in sides]
    cells.append(" / ".join([f"{firsts[0]} ({warm.first:.2f})", *firsts[1:]]))
    cells.append(" / ".join(f"{side.memory / 1e6:.0f}" for side in sides))
    return ratio, cells


if __name__ == "__main__":
    tabulate(race, MODELS, __doc__, HEADING, LEGEND, others=APPLICATIONS)
