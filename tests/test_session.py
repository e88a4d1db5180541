"""Calling a model: as opweld, as ONNX Runtime and as an ONNX backend."""

from itertools import combinations

import numpy as np
import onnx
import onnxruntime
import pytest

import opweld
import opweld.backend
from opweld.session import InferenceSession
from tests.frontends.onnx.writing import model, peer
from tests.helpers import assert_close, normal

TABLE = normal(10, 4)
SOURCE = model(
    """(int64[batch, length] input_ids, float[4] scale)
    => (float[batch, length, 4] rows, float[batch, length, 4] scaled) {
        rows = Gather (table, input_ids)
        scaled = Mul (rows, scale)
    }""",
    table=TABLE,
)
IDS, SCALE = np.array([[1, 9, 0], [4, 4, -1]]), np.array([1, 2, 3, 4], np.float32)
FEED = {"input_ids": IDS, "scale": SCALE}


@pytest.fixture(scope="module")
def program():
    return opweld.compile(SOURCE)


def test_a_program_describes_itself(program):
    assert str(program.inputs) == "{'input_ids': s64[batch, length], 'scale': f32[4]}"
    assert str(program.outputs["scaled"]) == "f32[batch, length, 4]"


def test_inputs_come_in_many_forms(program):
    torch = pytest.importorskip("torch")
    for ids, scale in [
        (IDS.tolist(), SCALE.tolist()),
        (IDS.astype(np.int32), SCALE.astype(np.float64)),
        (np.asfortranarray(IDS), np.repeat(SCALE, 2)[::2]),
        (IDS.astype(">i8"), SCALE[::-1].copy()[::-1]),
        (torch.tensor(IDS), torch.tensor(SCALE, requires_grad=True)),
        (torch.tensor(IDS.T).T, torch.tensor(SCALE).bfloat16()),
    ]:
        assert_close(program.run({"input_ids": ids, "scale": scale})["scaled"], TABLE[IDS] * SCALE)


def test_results_belong_to_the_caller(program):
    first = program.run(FEED)["rows"]
    program.run(FEED | {"input_ids": IDS * 0})["rows"].fill(0)
    assert_close(first, TABLE[IDS])


def test_an_empty_batch(program):
    assert program.run(FEED | {"input_ids": IDS[:0]})["rows"].shape == (0, 3, 4)


@pytest.mark.parametrize(
    ("feed", "message"),
    [
        ({"input_ids": IDS}, r"missing input 'scale' \(f32\[4\]\)"),
        ({"input_id": IDS, "scale": SCALE}, "did you mean 'input_ids'"),
        ([IDS, SCALE], "must be a dict with the keys 'input_ids', 'scale'"),
        (FEED | {"input_ids": IDS[0]}, r"has shape \[3\], but the model takes \[batch, length\]"),
        (FEED | {"scale": SCALE[:1]}, r"'scale' has shape \[1\], but the model takes \[4\]"),
        (FEED | {"input_ids": IDS + 0.5}, "'input_ids' is float64, and its values do not fit s64"),
        (FEED | {"scale": np.ma.masked_less(SCALE, 2)}, "'scale' is a masked array"),
        (FEED | {"scale": np.full(4, 2**53 + 1)}, "'scale' is int64, and its values do not fit"),
        (FEED | {"input_ids": [["a"]]}, "'input_ids' is not an array of numbers"),
        (FEED | {"input_ids": [[1], [2, 3]]}, "'input_ids' is not an array of numbers"),
        (FEED | {"input_ids": [[10]]}, "'input_ids'.* out of range; each must be from -10 to 9"),
        (FEED | {"input_ids": [[1, -11]]}, "'input_ids'.* out of range"),
        (FEED | {"input_ids": [[2**62]]}, "'input_ids'.* out of range"),
    ],
)
def test_bad_input_is_named_and_does_no_harm(program, feed, message):
    with pytest.raises(opweld.OpweldError, match=message):
        program.run(feed)
    assert_close(program.run(FEED)["rows"], TABLE[IDS])


def test_a_session_answers_as_onnx_runtime_does(tmp_path):
    onnx.save(SOURCE, tmp_path / "model.onnx")
    options, theirs = onnxruntime.SessionOptions(), peer(SOURCE)
    for source in (str(tmp_path / "model.onnx"), SOURCE.SerializeToString()):
        ours = InferenceSession(source, options, providers=["CPUExecutionProvider"])
        for side in ("get_inputs", "get_outputs"):
            a, b = ([(x.name, x.type, x.shape) for x in getattr(s, side)()] for s in (ours, theirs))
            assert a == b
        for names in (None, ["scaled"], ["scaled", "rows"]):
            for got, expected in zip(ours.run(names, FEED), theirs.run(names, FEED), strict=True):
                assert_close(got, expected)
    with pytest.raises(opweld.OpweldError, match="there is no output 'row'"):
        ours.run(["row"], FEED)


def test_the_backend():
    assert opweld.backend.supports_device("CPU") and not opweld.backend.supports_device("CUDA")
    assert_close(opweld.backend.run_model(SOURCE, [IDS, SCALE])["rows"], TABLE[IDS])
    node = onnx.helper.make_node("Reshape", ["x", "s"], ["y"])
    assert opweld.backend.run_node(node, [SCALE, np.array([2, 2])])[0].tolist() == [[1, 2], [3, 4]]
    with pytest.raises(opweld.OpweldError, match="got 1 inputs"):
        opweld.backend.run_model(SOURCE, [IDS])


@pytest.mark.parametrize("names", ["yyz", "xyxww"])
def test_an_output_that_is_listed_twice_comes_twice(names):
    outputs = ", ".join(f"float[4] {name}" for name in names)
    source = model(f"(float[4] x) => ({outputs}) {{ y = Neg (x)  z = Mul (y, w) }}", w=SCALE + 1)
    ours, theirs, feed = InferenceSession(source), peer(source), {"x": SCALE}
    assert [output.name for output in ours.get_outputs()] == list(names)
    for results, request in [
        (ours.run(None, feed), None),
        (ours.run(["y", "y"], feed), ["y", "y"]),
        (opweld.backend.run_model(source, feed), None),
    ]:
        np.testing.assert_array_equal(results, theirs.run(request, feed), strict=True)
        assert not any(np.shares_memory(a, b) for a, b in combinations([SCALE, *results], 2))
