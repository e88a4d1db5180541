"""Write docs/ops.md from the ops' definitions: `python -m tests.ops.manual`."""

import inspect
from pathlib import Path

from opweld import ops
from opweld.ir.attributes import REQUIRED, describe
from opweld.ir.graph import KINDS
from opweld.ir.op import Op, Pointwise, View
from opweld.tensor import dtypes

PAGE = Path(__file__).parents[2] / "docs" / "ops.md"

_ONEDNN_KINDS = """
Abs AbsBackward Add AvgPool AvgPoolBackward BatchNormForwardTraining BatchNormInference
BatchNormTrainingBackward BiasAdd BiasAddBackward Clamp ClampBackward Concat ConvTranspose
ConvTransposeBackwardData ConvTransposeBackwardWeights Convolution ConvolutionBackwardData
ConvolutionBackwardWeights Dequantize Divide Dropout DynamicDequantize DynamicQuantize Elu
EluBackward End Exp GELU GELUBackward GenIndex GreaterEqual GroupNorm HardSigmoid
HardSigmoidBackward HardSwish HardSwishBackward Interpolate InterpolateBackward LayerNorm
LayerNormBackward LeakyReLU Log LogSoftmax LogSoftmaxBackward MatMul MaxPool MaxPoolBackward Maximum
Minimum Mish MishBackward Multiply PReLU PReLUBackward Pow Quantize RMSNorm ReLU ReLUBackward
Reciprocal ReduceL1 ReduceL2 ReduceMax ReduceMean ReduceMin ReduceProd ReduceSum Reorder Round
Select Sigmoid SigmoidBackward SoftMax SoftMaxBackward SoftPlus SoftPlusBackward Sqrt SqrtBackward
Square SquaredDifference StaticReshape StaticTranspose Subtract Tanh TanhBackward TypeCast Wildcard
"""
ONEDNN_KINDS = set(_ONEDNN_KINDS.split())

TYPE_SETS = {"floats": dtypes.FLOATS, "integers": dtypes.INTEGERS}

INTRODUCTION = """\
# Ops

Every op is a class in `opweld.ops`. Give it its attributes, then call it on values, arrays or
numbers. `dtype=` sets the type of the first output, and `.node(inputs, dtypes).outputs` gives one
output for each entry of `dtypes`, where `None` is inferred.

```python
import numpy as np

import opweld
from opweld import ops

graph = opweld.Graph()
x = graph.input("x", ("batch", 4))
weights, stats = ops.SoftMax(axis=-1).node([ops.ReLU()(x)], [None, None]).outputs
graph.output("weights", ops.TypeCast()(weights, dtype="f16"))
graph.output("stats", stats)
assert opweld.compile(graph).run({{"x": np.zeros((2, 4), np.float32)}})["weights"][0, 0] == 0.25
```

Each op's rules are checked when it is added. A rule about a size that is not known yet is checked
when the program runs. In a signature, `?` marks an optional port and `*` one or more inputs; ports
with the same letter have the same type. The *floats* are {floats}; the *integers* are
{integers}. A *pointwise* op fuses into the kernel that makes its input.

oneDNN Graph's ops have its names for kinds, ports and attributes. Some take more types or
attributes than oneDNN does. This page is written by `python -m tests.ops.manual`.
"""


def types(allowed):
    if set(allowed) == set(dtypes.ALL):
        return "any type"
    words, rest = [], list(allowed)
    for name, members in TYPE_SETS.items():
        if set(members) <= set(rest):
            words, rest = [*words, name], [dtype for dtype in rest if dtype not in members]
    return ", ".join([*words, *map(str, rest)])


def signature(ports):
    def spell(port):
        return f"{port.name}{'?' * port.optional}{'*' * port.variadic}: {port.variable}"

    sides = " -> ".join(", ".join(map(spell, side)) for side in (ports.inputs, ports.outputs))
    variables = {p.variable: p.dtypes for p in (*ports.inputs, *ports.outputs)}
    notes = [f"{v} is {types(allowed)}" for v, allowed in variables.items() if v[0].isupper()]
    return f"`{sides.strip()}`" + f", where {'; '.join(notes)}" * bool(notes) + "."


def entry(kind):
    """A family's notes apply to each of its ops."""
    families = (base for base in kind.__mro__ if base.__name__ not in KINDS or base is kind)
    notes = [vars(b)["__doc__"] for b in families if b not in (Op, Pointwise, View, object)]
    lines = [f"### {kind.__name__}", *(inspect.cleandoc(note) for note in notes if note)]
    lines.append(signature(kind.ports) + " Pointwise." * issubclass(kind, Pointwise))
    if kind.attributes:
        rows = ["| Attribute | Value | Default |", "|---|---|---|"]
        for name, attribute in kind.attributes.items():
            default = {id(REQUIRED): "required", id(None): "unset"}.get(id(attribute.default))
            default = default or f"`{attribute.default!r}`"
            rows.append(f"| `{name}` | {describe(attribute.annotation)} | {default} |")
        lines.append("\n".join(rows))
    return "\n\n".join(lines)


def page():
    sets = {name: ", ".join(map(str, members)) for name, members in TYPE_SETS.items()}
    parts = [INTRODUCTION.format(**sets).strip()]
    own = [name for name in ops.__all__ if KINDS[name].__module__.startswith("opweld.ops.")]
    for title, wanted in (("oneDNN Graph's ops", True), ("Further ops", False)):
        names = sorted((name for name in own if (name in ONEDNN_KINDS) == wanted), key=str.lower)
        parts += [f"## {title}", " ".join(f"[{name}](#{name.lower()})" for name in names)]
        parts += [entry(KINDS[name]) for name in names]
    return "\n\n".join(parts) + "\n"


if __name__ == "__main__":
    PAGE.write_text(page())
