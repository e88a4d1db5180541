"""Files that are big, damaged or beyond opweld."""

import numpy as np
import onnx
import pytest

import opweld
from opweld.errors import InvalidError, UnsupportedError
from tests.frontends.onnx.writing import agree, model
from tests.helpers import assert_close, normal, posix_only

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


@posix_only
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


@posix_only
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
    source = model("""(float[4] x) => (float[4] y) {
        a = StringSplit (x)
        b = StringSplit (a)
        d = vendor.Magic (b)
        y = RegexFullMatch (d)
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


def test_nodes_out_of_order():
    made = model(
        "(float[2] x) => (y) { y = Relu (h)  h = Cast <to = 1> (g)  g = Cast <to = 10> (x) }"
    )
    assert opweld.compile(made).run({"x": [-1, 2]})["y"].tolist() == [0, 2]
    with pytest.raises(opweld.OpweldError, match="is computed from itself"):
        opweld.compile(model("(float[2] x) => (y) { y = Add (x, h)  h = Neg (y) }"))


def test_an_initializer_that_is_an_input_is_a_default(caplog):
    made = model("(float[2] x, float[2] w) => (y) { y = Add (x, w) }", w=np.float32([1, 1]))
    program = opweld.compile(made)
    assert list(program.inputs) == ["x"] and program.run({"x": [1, 2]})["y"].tolist() == [2, 3]
    for w in [10, 20], [5, 6]:
        assert program.run({"x": [1, 2], "w": w})["y"].tolist() == [1 + w[0], 2 + w[1]]
    assert program.run({"x": [1, 2]})["y"].tolist() == [2, 3] and len(caplog.records) == 1
    assert opweld.compile(made, {"w": [7, 7]}).run({"x": [1, 2]})["y"].tolist() == [8, 9]
    with pytest.raises(opweld.OpweldError, match="input 'w' has shape"):
        program.run({"x": [1, 2], "w": [1, 2, 3]})


def test_an_input_of_no_stated_rank_costs_a_program_for_each_rank(caplog):
    made = model("(float[] x) => (y) { y = Neg (x) }")
    program = agree(made, *({"x": normal(*shape)} for shape in [(1, 2), (3, 5), (), (4,), (9,)]))
    assert len(caplog.records) == 3 and opweld.fusion.verify(made, {"x": normal(2, 2)})
    assert program.run({"x": [[1, 2]]})["y"].tolist() == [[-1, -2]]


def test_an_unsupported_op_matters_only_if_it_is_needed(caplog):
    text = """(float[2] x, bool c) => (y) { dead = local.Strange (x)  y = If (c) <
        then_branch = t () => (a) { a = Neg (x) },
        else_branch = e () => (b) { b = local.Stranger (x) }> }"""
    program = opweld.compile(model(text))
    assert "one branch of the model will fail" in caplog.text
    assert program.run({"x": [1, 2], "c": True})["y"].tolist() == [-1, -2]
    with pytest.raises(opweld.OpweldError, match=r"does not support local\.Stranger"):
        program.run({"x": [1, 2], "c": False})


def test_an_opset_before_7():
    text = """(float[2, 3] x, float[3] b) => (float[2, 3] y) {
        s = Add <broadcast = 1> (x, b)  y = Relu (s) }"""
    feed = {"x": normal(2, 3), "b": normal(3)}
    got = opweld.compile(model(text, 6)).run(feed)["y"]
    np.testing.assert_array_equal(got, (feed["x"] + feed["b"]).clip(0))


@pytest.mark.parametrize("indices", [[1, 5], [[0, 1], [1, 2]], [1, 6], [-1, 2]])
def test_a_sparse_initializer(indices):
    made = model("(float[2, 3] x) => (y) { y = Add (x, w) }")
    parts = (
        onnx.numpy_helper.from_array(np.float32([5, 7]), "w"),
        onnx.numpy_helper.from_array(np.array(indices)),
    )
    made.graph.sparse_initializer.append(onnx.helper.make_sparse_tensor(*parts, [2, 3]))
    if indices in ([1, 6], [-1, 2]):
        with pytest.raises(opweld.OpweldError, match="sparse tensor 'w': its indices"):
            opweld.compile(made)
    else:
        assert opweld.compile(made).run({"x": np.ones((2, 3))})["y"].tolist() == [
            [1, 6, 1],
            [1, 1, 8],
        ]


@pytest.mark.filterwarnings("ignore:The onnxtxt format")
@pytest.mark.parametrize("suffix", ["textproto", "json", "onnxtxt"])
def test_the_text_forms_as_any_editor_saves_them(tmp_path, suffix):
    path = tmp_path / f"m.{suffix}"
    onnx.save(model("(float[n] x) => (float[n] y) { y = Mul (x, w) }", w=np.float32([3])), path)
    path.write_bytes(b"\xef\xbb\xbf" + path.read_bytes().replace(b"\n", b"\r\n"))
    opweld.compile(path).save(tmp_path / "m.opweld")
    assert opweld.load(tmp_path / "m.opweld").run({"x": [1, 2]})["y"].tolist() == [3, 6]
    path.write_bytes(path.read_bytes()[:-9])
    with pytest.raises(opweld.OpweldError, match="not an ONNX model"):
        opweld.compile(path)


def test_an_ort_file_is_named_as_one():
    with pytest.raises(opweld.OpweldError, match=r"ONNX Runtime's own \.ort format"):
        opweld.compile(b"\x14\0\0\0ORTM" + bytes(40))


def test_a_model_can_be_cut_at_any_tensors(tmp_path):
    text = "(float[2] x, float[2] z) => (y) { h = Neg (x)  g = Abs (h)  y = local.Strange (g, z) }"
    onnx.save(model(text), path := tmp_path / "m.onnx")
    opweld.compile(path, outputs=["g", "h", "x"]).save(tmp_path / "m.opweld")
    for program in (
        opweld.compile(path, outputs=["g", "h", "x"]),
        opweld.load(tmp_path / "m.opweld"),
    ):
        assert list(program.inputs) == ["x"]
        for feed in {"x": [1, -2]}, {"x": [1, -2], "z": [0, 0]}:
            assert [y.tolist() for y in program.run(feed).values()] == [[1, 2], [-1, 2], [1, -2]]
    assert list(opweld.compile(path, outputs=["h"]).outputs) == ["h"]
    with pytest.raises(opweld.OpweldError, match=r"there is no tensor 'hh' \(did you mean 'h'"):
        opweld.compile(path, outputs=["hh"])
