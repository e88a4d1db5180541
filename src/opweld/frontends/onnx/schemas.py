"""Hold a node to its op's schema, so that a converter can trust its counts and its types."""

from collections.abc import Sequence
from functools import lru_cache
from typing import Any, TypeAlias

import onnx

from opweld.errors import InvalidError, require
from opweld.ir.graph import TensorType

Opsets: TypeAlias = dict[str, int]  # by domain; the standard's is ""
_Type = onnx.AttributeProto.AttributeType

# ONNX Runtime's own ops have no schema in the onnx package. These are the attributes that we read.
_VENDOR_ATTRIBUTES = {
    "INT": """K N axis bits block_size causal ceil_mode channels_last count_include_pad do_rotary
    gather_axis group hidden_size input_forget interleaved keepdims kv_num_heads local_window_size
    num_heads opset output_dtype qk_output quant_type quantize_axis rotary_embedding_dim
    rotary_interleaved saturate smooth_softmax transA transB transBatchA transBatchB
    unidirectional weight_prepacked""",
    "INTS": "axes dilations kernel_shape pads qkv_hidden_sizes strides",
    "FLOAT": """activation_alpha activation_beta activation_gamma alpha beta clip epsilon
    mask_filter_value qk_norm_epsilon scale softcap""",
    "FLOATS": "activation_params",
    "STRING": "activation auto_pad direction metric",
    "STRINGS": "activations",
}
_VENDOR_TYPES = {name: kind for kind, names in _VENDOR_ATTRIBUTES.items() for name in names.split()}
_VENDOR_EXCEPTIONS = {
    "DynamicQuantizeLSTM": {"activation_alpha": "FLOATS", "activation_beta": "FLOATS"}
}


def domain_of(proto: onnx.NodeProto | onnx.OperatorSetIdProto) -> str:
    return "" if proto.domain == "ai.onnx" else proto.domain


def schema_for(node: onnx.NodeProto, opsets: Opsets) -> Any:
    """None for an op that the standard lacks in these opsets."""
    return _schema(node.op_type, domain_of(node), opsets.get(domain_of(node), 0))


@lru_cache(1024)
def _schema(op_type: str, domain: str, opset: int) -> Any:
    try:
        return onnx.defs.get_schema(op_type, opset, domain)
    except (onnx.defs.SchemaError, TypeError):  # the last is for an opset beyond 32 bits
        return None


@lru_cache(1024)
def _oldest_schema(op_type: str) -> Any:
    schemas = (_schema(op_type, "", n) for n in range(1, onnx.defs.onnx_opset_version() + 1))
    return next(filter(None, schemas), None)


def check_node(node: onnx.NodeProto, opsets: Opsets, inputs: Sequence[TensorType | None]) -> None:
    """An op that is newer than the opset, as ONNX Runtime's optimiser writes LayerNormalization,
    is held to its oldest schema."""
    schema = schema_for(node, opsets)
    if schema is None and not domain_of(node):
        schema = _oldest_schema(node.op_type)
    names = [attribute.name for attribute in node.attribute]
    if len(set(names)) < len(names):
        raise InvalidError(f"attribute {max(names, key=names.count)} is given twice")
    if schema is None:
        _check_attribute_types(node, _VENDOR_TYPES | _VENDOR_EXCEPTIONS.get(node.op_type, {}))
        return
    _check_count("inputs", len(inputs), schema.min_input, schema.max_input)
    _check_count("outputs", len(node.output), schema.min_output, schema.max_output)
    _check_inputs(schema, inputs)
    declared = schema.attributes
    for name in names:
        if name not in declared and not name.startswith("__"):  # which marks a tool's own notes
            known = ", ".join(sorted(declared)) or "none"
            raise InvalidError(f"in this opset it has no attribute {name!r}; it has {known}")
    for name, attribute in declared.items():
        require(name in names or not attribute.required, f"attribute {name} is missing")
    _check_attribute_types(node, {name: a.type.name for name, a in declared.items()})


def _check_count(noun: str, count: int, least: int, most: int) -> None:
    if not least <= count <= most:
        bound = f"at least {least}" if count < least else f"at most {most}"
        raise InvalidError(f"the number of its {noun} is {count}; it must be {bound}")


def _check_inputs(schema: Any, inputs: Sequence[TensorType | None]) -> None:
    """Other number types are left to the ops, which take more of them than ONNX does."""
    ports = schema.inputs
    for index, tensor in enumerate(inputs):
        port = ports[min(index, len(ports) - 1)]  # the last one may repeat
        if tensor is None:
            require(port.option.name == "Optional", f"input {index} ({port.name}) is missing")
        elif not tensor.dtype.is_integer and port.types <= {"tensor(int32)", "tensor(int64)"}:
            raise InvalidError(f"input {index} ({port.name}) is {tensor}; it must hold integers")


def _check_attribute_types(node: onnx.NodeProto, types: dict[str, str]) -> None:
    for attribute in node.attribute:
        found = _Type.Name(attribute.type)
        if found != (wanted := types.get(attribute.name, found)):
            raise InvalidError(f"attribute {attribute.name} is of type {found}, not {wanted}")
