"""Files that are big, damaged or beyond opweld."""

import numpy as np
import onnx
import pytest

import opweld
from opweld.errors import InvalidError, UnsupportedError
from tests.frontends.onnx.writing import model
from tests.helpers import assert_close, normal

WEIGHTS, X = normal(40, 24), normal(3, 40)
LINEAR = "(float[n, 40] x) => (float[n, 24] y) { y = MatMul (x, w) }"


def external(tensor, location, offset=0):
    tensor.ClearField("raw_data")
    tensor.data_location = tensor.EXTERNAL
    for key, value in (("location", location), ("offset", offset)):
        tensor.external_data.add(key=key, value=str(value))


def saved(folder, location="w.data", offset=3):
    """A model whose weights lie beside it, at an odd offset."""
    folder.mkdir(exist_ok=True)
    source = model(LINEAR, w=WEIGHTS)
    external(source.graph.initializer[0], location, offset)
    (folder / "w.data").write_bytes(bytes(3) + WEIGHTS.tobytes())
    (folder / "model.onnx").write_bytes(source.SerializeToString())
    return folder / "model.onnx"


def refused(source, message):
    with pytest.raises((InvalidError, UnsupportedError), match=message):
        opweld.compile(source)


def test_external_data(tmp_path):
    assert_close(opweld.compile(saved(tmp_path)).run({"x": X})["y"], X @ WEIGHTS)


def test_a_hub_cache_links_both_files_into_one_store(tmp_path):
    saved(tmp_path / "blobs")
    (tmp_path / "snapshot").mkdir()
    for name in ("model.onnx", "w.data"):
        (tmp_path / "snapshot" / name).symlink_to(tmp_path / "blobs" / name)
    program = opweld.compile(tmp_path / "snapshot" / "model.onnx")
    assert_close(program.run({"x": X})["y"], X @ WEIGHTS)


def test_a_table_over_4_gb_is_mapped(tmp_path):
    rows = 2**26 + 5
    text = "(int64[n] i) => (float[n, 16] y) { y = Gather (w, i) }"
    source = model(text, w=normal(1, 16))
    source.graph.initializer[0].dims[0] = rows
    external(source.graph.initializer[0], "w.data")
    with (tmp_path / "w.data").open("wb") as file:  # a hole, which takes no space
        file.seek((rows - 1) * 64)
        file.write(normal(16).tobytes())
    (tmp_path / "model.onnx").write_bytes(source.SerializeToString())
    result = opweld.compile(tmp_path / "model.onnx").run({"i": [7, -1]})["y"]
    assert result.tolist() == [[0] * 16, normal(16).tolist()]


def test_weights_that_are_written_twice_are_held_once():
    other = WEIGHTS.copy()
    other[-1, -1] += 1
    outputs = "float[n, 24] a, float[n, 24] b, float[n, 24] c"
    nodes = "a = MatMul (x, u) \n b = MatMul (x, v) \n c = MatMul (x, w)"
    source = model(f"(float[n, 40] x) => ({outputs}) {{ {nodes} }}", u=WEIGHTS, v=WEIGHTS, w=other)
    assert len(opweld.compile(source).general.executor.executable.constants) == 2


def test_data_outside_the_folder_is_refused(tmp_path):
    saved(tmp_path)
    for location in ("../w.data", tmp_path / "w.data", "link"):
        path = saved(tmp_path / "inner", location)
        if location == "link":
            (tmp_path / "inner" / "link").symlink_to(tmp_path / "w.data")
        refused(path, "tensor 'w': its data file .* is outside the model's folder")


@pytest.mark.parametrize("offset", [4, 10**12, -1])
def test_an_offset_outside_the_data_is_refused(tmp_path, offset):
    refused(saved(tmp_path, offset=offset), "tensor 'w': (it ends at byte|its offset is '-1')")


def test_missing_files(tmp_path):
    refused(tmp_path / "nothing.onnx", "nothing.onnx: cannot read it: No such file")
    refused(saved(tmp_path, "gone.data"), "cannot read its data file 'gone.data'")
    refused(onnx.load(saved(tmp_path), load_external_data=False), "compile the model from its path")
    refused(3, "cannot compile a int")


def test_a_file_cut_short_anywhere_is_refused(tmp_path):
    whole, path = model(LINEAR, w=WEIGHTS).SerializeToString(), tmp_path / "model.onnx"
    for length in range(0, len(whole) - 40, 97):
        path.write_bytes(whole[:length])
        refused(path, "truncated or not an ONNX model")


def test_a_damaged_tensor_is_named():
    source = model(LINEAR, w=WEIGHTS)
    source.graph.initializer[0].raw_data = bytes(8)
    refused(source, "tensor 'w': its data is damaged")


def test_every_unsupported_op_is_listed_at_once():
    source = model("""(float[4] x, bool c) => (float[4] y) {
        a = StringSplit (x)
        b = StringSplit (x)
        d = vendor.Magic (x)
        y = If (c) <
            then_branch = yes () => (float[4] z) { z = RegexFullMatch (x) },
            else_branch = no () => (float[4] z) { z = Relu (x) }>
    }""")
    refused(source, r"RegexFullMatch \(1\), StringSplit \(2\), vendor.Magic \(1\)")


@pytest.mark.parametrize(
    ("nodes", "opset", "message"),
    [
        ("y = Relu (z)", 18, "tensor 'z' is read before anything produces it"),
        ("y = Concat (x, x)", 18, "Concat 'y': attribute axis is missing"),
        ("y = Add (x, w)", 18, r"Add 'y'.*\[4, 100\] and \[3\] do not broadcast"),
        ("y = Softmax <axis = 2> (x)", 18, "axis 2 is out of range"),
        ('y = Gelu <approximate = "fast"> (x)', 20, "Gelu 'y': .* one of 'none', 'tanh'"),
        ("y = Relu (x)", 6, "its opset is 6"),
        ("y = Relu (x)", 999, "its opset is 999"),
        ("s = ArgMax <axis = 1, keepdims = 0> (x) \n y = Squeeze (x, s)", 18, "the data in 'x'"),
    ],
)
def test_a_bad_node_is_named(nodes, opset, message):
    text = f"(float[4, 100] x) => (float[4, 100] y) {{ {nodes} }}"
    refused(model(text, opset, w=np.zeros(3, np.float32)), message)


def with_length(folder, length):
    path = saved(folder)
    source = onnx.load(path, load_external_data=False)
    source.graph.initializer[0].external_data.add(key="length", value=str(length))
    path.write_bytes(source.SerializeToString())
    return path


@pytest.mark.parametrize("length", [WEIGHTS.nbytes, 0])
def test_external_data_of_the_right_length_or_none(tmp_path, length):
    assert_close(opweld.compile(with_length(tmp_path, length)).run({"x": X})["y"], X @ WEIGHTS)


@pytest.mark.parametrize(
    ("length", "message"),
    [
        (4, r"4 bytes, but f32\[40, 24\] takes 3840"),
        (3844, "3844 bytes"),
        (-1, "'-1', not a byte count"),
    ],
)
def test_external_data_of_the_wrong_length(tmp_path, length, message):
    refused(with_length(tmp_path, length), f"tensor 'w': .*its length is {message}")


@pytest.mark.parametrize(
    ("kind", "data"),
    [
        ("INT8", {"raw_data": bytes(3)}),
        ("INT8", {"raw_data": bytes(5)}),
        ("INT8", {"int32_data": [0] * 5}),
        ("INT4", {"raw_data": bytes(1)}),
        ("INT4", {"raw_data": bytes(3)}),
        ("INT4", {"int32_data": [0] * 3}),
    ],
)
def test_stored_data_that_disagrees_with_its_shape(kind, data):
    source = model("() => (y) { y = Cast <to = 1> (w) }", 21)
    source.graph.initializer.add(
        name="w", dims=[4], data_type=getattr(onnx.TensorProto, kind), **data
    )
    refused(source, "tensor 'w': its data is damaged")
