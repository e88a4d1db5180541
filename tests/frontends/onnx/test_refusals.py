"""Each kind of malformed or enormous model gets a message of its own."""

import os
import tracemalloc

import numpy as np
import onnx
import pytest

import opweld
from opweld.errors import InternalError, InvalidError, UnsupportedError
from opweld.frontends.onnx.context import CONVERTERS
from opweld.frontends.sources import load
from tests.frontends.onnx.writing import agree, model, one_node
from tests.helpers import normal, posix_only

INPUTS = "(float[1, 2, 4, 4] x, float[2] v, float[n] free, float[m] other)"


def written(nodes, functions="", **weights):
    return model(f"{INPUTS} => (y) {{ {nodes} }} {functions}", **weights)


def function(name, nodes):
    imports = '<domain: "local", opset_import: ["" : 18, "local" : 1]>'
    return f"{imports} {name} (a) => (b) {{ {nodes} }}"


def refused(source, message):
    with pytest.raises((InvalidError, UnsupportedError), match=message):
        opweld.compile(source)


@pytest.mark.parametrize(
    ("nodes", "message"),
    [
        ("y = Relu (x, x)", "Relu 'y': the number of its inputs is 2; it must be at most 1"),
        ("y = Max ()", "the number of its inputs is 0; it must be at least 1"),
        ("y, z = Relu (x)", "the number of its outputs is 2"),
        ('y = Conv (x, "", v)', r"input 1 \(W\) is missing"),
        ("y = Softmax <axes = 1> (x)", "no attribute 'axes'; it has axis"),
        ("y = Softmax <axis = 1, axis = 2> (x)", "attribute axis is given twice"),
        ("y = Flatten <axis = [1]> (x)", "attribute axis is of type INTS, not INT"),
        ('y = com.microsoft.QuickGelu <alpha = "a"> (x)', "alpha is of type STRING, not FLOAT"),
        ("y = Reshape (x, v)", r"input 1 \(shape\) is f32\[2\]; it must hold integers"),
        ("y = LpNormalization <p = 3> (x)", "attribute p is 3; it must be one of 1, 2"),
        ("y = SpaceToDepth <blocksize = 0> (x)", "blocksize is 0; it must be positive"),
        ("y = ReduceSum <keepdims = 2> (x)", "attribute keepdims is 2; it must be one of 0, 1"),
        ("y = Softmax <axis: int = @k> (x)", "only in a function can an attribute be a reference"),
        ("y = EyeLike (v)", r"input 0 is f32\[2\]; its rank must be 2"),
        ("y = CumSum (x, pair)", r"input 1 is s64\[2\]; it must be one number"),
        ("y = Slice (x, pair, pair, one)", "they must be equally long"),
        ("y, z, w = Split (v, pair)", r"it has 3 outputs, but split is \[1, 1\]"),
        ("y, z = Split <num_outputs = 3> (v)", "it has 2 outputs, but num_outputs is 3"),
        ("y = Conv <kernel_shape = [3, 3]> (x, x)", r"but the weights' kernel is \[4, 4\]"),
        ("y = Slice (x, pair, pair, pair)", "names an axis twice"),
        ("y = Unsqueeze (x, pair)", "names an axis twice"),
        ("y = Trilu (m2, pair)", r"k is s64\[2\]; it must be one number"),
        ("s = Shape (free)  y = ReduceProd (s, one)", "axis 1 is out of range"),
        ("y = Range (zero, nan, nan)", "never lead from 0.0 to nan"),
        ("y = Constant ()", "it has 0 values; it needs one"),
        ('y = GridSample <padding_mode = "wrap"> (x, grid)', "padding_mode is 'wrap'"),
        ('y = com.microsoft.FusedGemm <activation = "Shape"> (m2, m2)', "Shape is not supported"),
        ("y = Relu (x)  y = Neg (x)", "tensor 'y' already exists"),
        ("y = Relu (z)  z = Relu (y)", "tensor 'y' is computed from itself"),
        ("y = Scan <num_scan_inputs = 1, body = g () => (x) {}> (v)", r"subgraph takes \[\]"),
        (f'y = Einsum <equation = "{"abcdefgh," * 40}1"> (v)', "does not suit the operands"),
    ],
)
def test_a_malformed_node(nodes, message):
    floats = {"zero": np.float32(0), "nan": np.float32("nan"), "m2": normal(2, 2)}
    refused(written(nodes, pair=[1, 1], one=[1], grid=normal(1, 1, 1, 2), **floats), message)


def test_an_op_that_is_newer_than_the_opset_is_checked_too():
    source, _ = one_node("DFT", {"x": normal(1, 4, 1), "n": np.float32(4)}, opset=13, fixed="n")
    refused(source, r"input 1 \(dft_length\) is f32\[\]; it must hold integers")
    agree(*one_node("LayerNormalization", {"x": normal(2, 4), "g": normal(4)}, opset=13, axis=1))


@pytest.mark.parametrize("fault", [TypeError, AttributeError, IndexError, AssertionError])
def test_a_fault_in_a_converter_is_not_blamed_on_the_model(monkeypatch, fault):
    def convert(site):
        raise fault("oops")

    monkeypatch.setitem(CONVERTERS, "Relu", convert)
    with pytest.raises(InternalError, match=r"Relu 'y': .*oops.* a bug in opweld") as caught:
        opweld.compile(written("y = Relu (x)"))
    assert isinstance(caught.value.__cause__, fault)


@pytest.mark.parametrize(
    ("nodes", "numbers", "needed"),
    [
        ("y = ConstantOfShape (s)", [2**20] * 2, 2**42),
        ("y = ConstantOfShape (s)", [2**40] * 2, 2**82),
        ("y = ConstantOfShape (s)", [0, 2**62, 2**62], 2**126),
        ("c = ConstantOfShape (s)  y = ReduceSum (c)", [2**40], 2**42),
        ("e = Expand (v, s)  y = ReduceSum (e)", [2**40, 2], 2**43),
        ("h = Shape (free)  y = Expand (h, s)", [2**40], 2**43),
        ("y = Tile (v, s)", [2**62], 2**65),
        ("y = Tile (pair, s)", [2**40], 2**44),
        ("y = Range (zero, s, one)", 2**63 - 1, 2**66 - 8),
        ("y = Pad (v, s)", [2**63 - 1] * 2, 2**66),
    ],
)
def test_a_tensor_too_large_for_memory_is_refused_with_its_size(nodes, numbers, needed):
    made = written(nodes, s=numbers, pair=[1, 1], zero=0, one=1)
    refused(made, f"needs {needed:,} bytes, more than there is memory")


def test_scores_larger_than_memory_compile_since_they_are_never_stored():
    shape = "float[1, 16, 1000000, 8]"
    nodes = "t = Transpose <perm = [0, 1, 3, 2]> (k)  s = MatMul (q, t)  w = Softmax (s)"
    made = model(f"({shape} q, {shape} k) => (y) {{ {nodes}  y = MatMul (w, k) }}")
    assert opweld.compile(made).outputs["y"].shape == (1, 16, 1000000, 8)


def test_an_input_beyond_any_memory_or_rank():
    refused(model(f"(float[{2**62}, 2] x) => (y) {{ y = Relu (x) }}"), f"'x': .* {2**65:,} bytes")
    refused(model(f"(float[{'n, ' * 69}n] x) => (y) {{ y = Relu (x) }}"), "'x': .* 70 axes")


def test_a_window_that_would_take_for_ever():
    pool = f"y = MaxPool <kernel_shape = [{2**20}, {2**20}], pads = {[2**19] * 4}> (x)"
    refused(written(pool), "lies mostly in padding")


def test_large_repeats_and_padding_of_constants_are_not_worked_out_by_numpy():
    tiled = written("t = Tile (w, s)  y = Shape (t)", w=normal(2), s=[2**28])
    pool = f"y = MaxPool <kernel_shape = [1, 1], strides = {[10**6] * 2}, pads = {[10**6] * 4}> (w)"
    tracemalloc.start()
    try:
        load(tiled), load(written(pool, w=normal(1, 1, 2, 2)))
        assert tracemalloc.get_traced_memory()[1] < 1 << 26
    finally:
        tracemalloc.stop()


def test_a_transposed_convolution_with_millions_of_phases():
    node = "y = ConvTranspose <strides = [3000, 3000]> (x, w)"
    refused(
        model(f"(float[1, 1, 1, 1] x, float[1, 5, 2, 2] w) => (y) {{ {node} }}"),
        "strides multiply to 9,000,000",
    )


def test_functions_that_recur_or_multiply():
    circle = function("A", "b = local.B (a)") + function("B", "b = local.A (a)")
    refused(written("y = local.A (x)", circle), "without end: A calls B calls A")
    twice = (
        function(f"F{n}", f"t = local.F{n + 1} (a)  b = local.F{n + 1} (t)") for n in range(30)
    )
    many = "".join(twice) + function("F30", "b = Relu (a)")
    refused(written("y = local.F0 (x)", many), "come to 3,221,225,471 nodes")


def test_nested_scans_are_not_unrolled():
    inner = "b = Scan <num_scan_inputs = 1, body = h (c) => (d) { d = Relu (c) }> (a)"
    outer = f"y = Scan <num_scan_inputs = 1, body = g (a) => (b) {{ {inner} }}> (x)"
    program = opweld.compile(model(f"(float[16, 16] x) => (y) {{ {outer} }}"))
    assert program.explain().count("ReLU") <= 16
    np.testing.assert_array_equal(program.run({"x": normal(16, 16)})["y"], normal(16, 16).clip(0))


def test_sizes_that_grow_too_involved_are_compiled_as_numbers():
    squares = " ".join(f"t{n + 1} = Mul (t{n}, t{n})" for n in range(40))
    nodes = f"a = Shape (x)  b = Shape (z)  t0 = Sub (a, b)  {squares}"
    made = model(f"(float[n] x, float[m] z) => (t40) {{ {nodes} }}")
    assert opweld.compile(made).run({"x": normal(2), "z": normal(3)})["t40"].tolist() == [1]


def test_a_step_as_large_as_can_be():
    made = model("(float[3, 4] x) => (y) { y = Slice (x, a, b, a, b) }", a=[0], b=[2**63 - 1])
    np.testing.assert_array_equal(
        opweld.compile(made).run({"x": normal(3, 4)})["y"], normal(3, 4)[:1]
    )


def test_blocks_of_scales_along_a_free_size():
    nodes = "y = DequantizeLinear <axis = 0, block_size = 4> (x, s)"
    made = model(f"(int8[n] x) => (y) {{ {nodes} }}", 21, s=np.float32([1, 2, 3]))
    agree(made, *({"x": np.arange(n, dtype=np.int8)} for n in (9, 12)))


def test_a_name_that_is_not_text():
    data = written("y = Softmax <axis = 1> (x)").SerializeToString()
    refused(data.replace(b"axis", b"ax\xffs"), "is not UTF-8")


@pytest.mark.parametrize(
    ("location", "message"),
    [("pipe", "not a regular file"), ("loop", "cannot read"), ("a\0b", "cannot be the name")],
)
@posix_only
def test_external_data_that_is_no_file(tmp_path, location, message):
    os.mkfifo(tmp_path / "pipe")
    (tmp_path / "loop").symlink_to("loop")
    made = written("y = Relu (w)")
    tensor = made.graph.initializer.add(name="w", dims=[2], data_type=onnx.TensorProto.FLOAT)
    tensor.data_location = tensor.EXTERNAL
    tensor.external_data.add(key="location", value=location)
    (tmp_path / "model.onnx").write_bytes(made.SerializeToString())
    refused(tmp_path / "model.onnx", f"tensor 'w': .*{message}")


def lstm(attributes, **changed):
    inputs = {"x": normal(4, 2, 3), "w": normal(1, 20, 3), "r": normal(1, 20, 5), "b": None}
    inputs |= {"lengths": np.array([4, 1], np.int32), "h": None} | changed
    return one_node("LSTM", inputs, **{"hidden_size": 5} | attributes)


@pytest.mark.parametrize(
    ("attributes", "changed", "message"),
    [
        ({}, {"w": normal(2, 20, 3)}, r"W is \[2, 20, 3\]; it must be \[1, 20, 3\]"),
        ({}, {"r": normal(2, 20, 5)}, r"R is \[2, 20, 5\]; it must be \[1, 20, 5\]"),
        ({}, {"b": normal(1, 2, 20)}, r"B is \[1, 2, 20\]; it must be \[1, 40\]"),
        ({}, {"h": normal(1, 5, 2)}, r"initial_h is \[1, 5, 2\]; it must be \[1, 2, 5\]"),
        ({}, {"lengths": np.ones(1, np.int32)}, r"sequence_lens is \[1\]; it must be \[2\]"),
        ({"hidden_size": 4}, {}, r"W is \[1, 20, 3\]; it must be \[1, 16, 3\]"),
        ({"hidden_size": 0}, {}, "hidden_size is 0; it must be positive"),
        ({"clip": -1.0}, {}, "clip is -1.0; it must be positive"),
    ],
)
def test_a_malformed_recurrent_layer(attributes, changed, message):
    refused(lstm(attributes, **changed)[0], message)


@pytest.mark.parametrize("length", [-1, 5])
def test_a_sequence_length_beyond_the_input(length):
    source, feed = lstm({}, lengths=np.array([2, length], np.int32))
    with pytest.raises(opweld.OpweldError, match=r"input 'lengths'.*must be from 0 to 4"):
        opweld.compile(source).run(feed)
