"""Import ops on text.

Generated code never sees a string. An op that only moves elements is converted for their positions
instead, and a statement then takes the strings from the positions that result.
"""

from collections.abc import Sequence
from dataclasses import replace

import onnx

from opweld.control.text import TakeText
from opweld.frontends.decompositions.tensors import iota, number
from opweld.frontends.onnx.context import Converter, NodeContext
from opweld.frontends.onnx.symbolic import Symbolic, Tensor, as_value
from opweld.ir.graph import TensorType, Value
from opweld.ir.text import holds_objects, string
from opweld.tensor.dims import Dim

_READING = ("CategoryMapper", "Identity", "LabelEncoder", "OneHotEncoder", "Shape", "Size")
# With the inputs whose elements they move.
_MOVING = {"Concat": slice(None), "Where": slice(1, None)} | dict.fromkeys(
    """ArrayFeatureExtractor Expand Flatten Gather GatherElements Reshape Slice Split Squeeze Tile
    Transpose Unsqueeze""".split(),  # noqa: SIM905
    slice(1),
)


def convert_any(converter: Converter, context: NodeContext) -> Tensor | Sequence[Tensor | None]:
    """Run a converter, whether or not the node reads text."""
    types = {at: tensor.type for at, tensor in enumerate(context.inputs) if tensor}
    held = [at for at, kind in types.items() if holds_objects(kind)]
    if not held or context.op_type == "Identity":
        return converter(context)
    if all(types[at] == TensorType(string, types[at].shape) for at in held):
        if context.op_type in _READING:
            return converter(context)
        if context.op_type == "Cast" and context.attribute("to") == onnx.TensorProto.STRING:
            return context[0]
        if held == list(types)[_MOVING.get(context.op_type, slice(0))]:
            return _moved(converter, context, held)
    context.refuse(f"input {held[0]} is {types[held[0]]}; text can only be moved and looked up")


def take_text(context: NodeContext, positions: Value, *sources: Value) -> Value:
    kind = TensorType(string, positions.shape)
    return context.builder.emit(TakeText(), [positions, *sources], [kind])[0]


def _moved(converter: Converter, context: NodeContext, held: list[int]) -> list[Tensor]:
    inputs, sources = list(context.inputs), [context[at] for at in held]
    start: Dim = 0
    for at, source in zip(held, sources, strict=True):
        inputs[at] = (iota(source.type.size) + number(start)).reshape(source.shape)
        start += source.type.size
    made = converter(replace(context, inputs=inputs))
    results = [made] if isinstance(made, Value | Symbolic) else made
    return [take_text(context, as_value(positions), *sources) for positions in results if positions]
