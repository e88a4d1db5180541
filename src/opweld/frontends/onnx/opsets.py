"""Bring a model to an opset that the converters know."""

import onnx
import onnx.version_converter

from opweld.errors import UnsupportedError
from opweld.frontends.onnx.functions import opsets_of

OLDEST_OPSET = 7
_AGELESS = ("Cast", "Identity")  # exporters of `ai.onnx.ml` write these in any older opset


def upgraded(proto: onnx.ModelProto) -> onnx.ModelProto:
    newest = onnx.defs.onnx_opset_version()
    if (opset := opsets_of(proto).get("", newest)) > newest:
        raise UnsupportedError(f"its opset is {opset}; convert it to one up to {newest}")
    is_ageless = all(n.domain == "ai.onnx.ml" or n.op_type in _AGELESS for n in proto.graph.node)
    if opset >= OLDEST_OPSET or is_ageless:
        return proto
    try:
        return onnx.version_converter.convert_version(proto, OLDEST_OPSET)
    except Exception as error:  # its errors share no other base
        why = str(error).rpartition("failed: ")[2].strip()
        found = f"its opset is {opset}, and onnx cannot convert it to {OLDEST_OPSET}: {why}"
        raise UnsupportedError(f"{found}; export it again with a newer opset") from None
