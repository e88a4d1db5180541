"""Race `fpmath_mode="tf32"` against strict f32 and ONNX Runtime: `python -m benchmarks.fpmath`."""

from benchmarks.applications import APPLICATIONS
from benchmarks.engines import relative_error, runners, take_turns
from benchmarks.models import MODELS
from benchmarks.tables import parse_spec, tabulate

NAMES = ("resnet50", "mobilenetv2", "minilm", "bert", "vit", "distilgpt2")
HEADING = """\
| Model | tf32, ms | Strict | ONNX Runtime | Speed-up | Error |
|---|--:|--:|--:|--:|--:|"""
LEGEND = "\nSpeed-up and error are against ONNX Runtime."


def race(spec, threads, turns):
    name, arguments = parse_spec(spec)
    model = (MODELS | APPLICATIONS)[name]
    with runners(model.path(), model.inputs(*arguments), threads) as start:
        sides = start("opweld", fpmath_mode="tf32"), start("opweld"), start("onnxruntime")
        take_turns(sides, turns)
    ratio, error = (
        sides[2].latency / sides[0].latency,
        relative_error(sides[0].output, sides[2].output),
    )
    times = [f"{side.latency * 1e3:.1f}" for side in sides]
    return ratio, [spec, *times, f"{ratio:.2f}x", f"{error:.0e}"]


if __name__ == "__main__":
    tabulate(race, NAMES, __doc__, HEADING, LEGEND, others=MODELS | APPLICATIONS)
