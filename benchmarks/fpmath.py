"""Race the values of `fpmath_mode` against ONNX Runtime: `python -m benchmarks.fpmath`."""

from benchmarks.applications import APPLICATIONS
from benchmarks.engines import relative_error, runners, take_turns
from benchmarks.models import MODELS
from benchmarks.tables import parse_spec, tabulate

NAMES = ("resnet50", "mobilenetv2", "minilm", "bert", "vit", "distilgpt2")
HEADING = """\
| Model | tf32, ms | bf16 | Strict | ONNX Runtime | Speed-up of tf32 | Its error | That of bf16 |
|---|--:|--:|--:|--:|--:|--:|--:|"""
LEGEND = "\nSpeed-up and error are against ONNX Runtime."


def race(spec, threads, turns):
    name, arguments = parse_spec(spec)
    model = (MODELS | APPLICATIONS)[name]
    with runners(model.path(), model.inputs(*arguments), threads) as start:
        modes = [start("opweld", fpmath_mode=mode) for mode in ("tf32", "bf16", "strict")]
        take_turns(sides := [*modes, peer := start("onnxruntime")], turns)
    times, ratio = [f"{side.latency * 1e3:.1f}" for side in sides], peer.latency / modes[0].latency
    errors = [f"{relative_error(side.output, peer.output):.0e}" for side in modes[:2]]
    return ratio, [spec, *times, f"{ratio:.2f}x", *errors]


if __name__ == "__main__":
    tabulate(race, NAMES, __doc__, HEADING, LEGEND, others=MODELS | APPLICATIONS)
