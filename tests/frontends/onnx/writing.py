"""Small ONNX models for tests, in ONNX's own text syntax."""

import numpy as np
import onnx
import pytest

import opweld
from tests.helpers import assert_close


def model(text, opset=18, **weights):
    """`text` is "(inputs) => (outputs) { nodes }", and may be followed by functions."""
    imports = f'"" : {opset}, "com.microsoft" : 1, "local" : 1'
    made = onnx.parser.parse_model(f"<ir_version: 10, opset_import: [{imports}]> graph {text}")
    made.graph.initializer.extend(
        onnx.numpy_helper.from_array(np.asarray(array), name) for name, array in weights.items()
    )
    return made


def one_node(op, inputs, outputs=("y",), opset=18, fixed=(), free=None, **attributes):
    """A model of one op, and its feed. `inputs` maps names to arrays, or to None if left out.

    Those in `fixed` are weights. `free` gives some inputs shapes with names in them.
    """
    domain, _, op = op.rpartition(".")
    names = [name if array is not None else "" for name, array in inputs.items()]
    node = onnx.helper.make_node(op, names, outputs, domain=domain, **attributes)
    arrays = {name: np.asarray(inputs[name]) for name in names if name}
    feed = {name: array for name, array in arrays.items() if name not in fixed}
    made = model("() => () {}", opset, **{name: arrays[name] for name in fixed})
    made.graph.node.append(node)
    for name, array in feed.items():
        code = onnx.helper.np_dtype_to_tensor_dtype(array.dtype)
        shape = (free or {}).get(name, array.shape)
        made.graph.input.append(onnx.helper.make_tensor_value_info(name, code, shape))
    made.graph.output.extend(onnx.helper.make_empty_tensor_value_info(n) for n in outputs if n)
    return made, feed


def peer(source):
    onnxruntime = pytest.importorskip("onnxruntime")  # it does not run under QEMU
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = 1, 3
    is_proto = isinstance(source, onnx.ModelProto)
    return onnxruntime.InferenceSession(source.SerializeToString() if is_proto else source, options)


def agree(source, *feeds, tolerance=1e-5, frozen=False):
    """Compile once, and compare each feed's outputs with ONNX Runtime's.

    If `frozen`, one program must serve them all.
    """
    program, session = opweld.compile(source), peer(source)
    if frozen:
        program.freeze()
    for feed in feeds:
        for got, expected in zip(program.run(feed).values(), session.run(None, feed), strict=True):
            is_sequence = isinstance(expected, list)
            for pair in zip(got, expected, strict=True) if is_sequence else [(got, expected)]:
                assert_close(*pair, tolerance)
    return program
