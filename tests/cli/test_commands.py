import subprocess
import sys

import numpy as np
import pytest
from onnx import TensorProto, helper, numpy_helper, save

from opweld import fusion, ops
from opweld.cli import run
from opweld.cli.main import main
from opweld.partition import registry
from tests.helpers import build, normal


def save_model(path, nodes, inputs, weights=()):
    infos = [helper.make_tensor_value_info(*info) for info in inputs]
    output = helper.make_tensor_value_info("y", TensorProto.FLOAT, [None, None])
    save(helper.make_model(helper.make_graph(nodes, "model", infos, [output], weights)), path)


@pytest.fixture(autouse=True)
def files(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(run, "TIMING_SECONDS", 1e-9)
    nodes = [
        helper.make_node("MatMul", ["x", "w"], ["product"], "[dense]"),
        helper.make_node("LeakyRelu", ["product"], ["y"], "leaky", alpha=0.5),
    ]
    weights = [numpy_helper.from_array(normal(64, 64), "w")]
    save_model("model.onnx", nodes, [("x", TensorProto.FLOAT, ["batch", 64])], weights)
    np.save("x.npy", normal(3, 64))
    np.savez("all.npz", x=normal(2, 64))
    (tmp_path / "junk.onnx").write_text("not a model")
    (tmp_path / "junk.json").write_text("{")


@pytest.fixture
def opweld(monkeypatch, capsys):
    """Run the command. Gives the exit status or message, and what was printed."""

    def call(line):
        monkeypatch.setattr(sys, "argv", ["opweld", *line.split()])
        with pytest.raises(SystemExit) as end:
            main()
        return end.value.code, capsys.readouterr().out

    return call


@pytest.mark.parametrize(
    ("options", "rows"),
    [("", 1), ("--shape x=7x64", 7), ("--input x=x.npy", 3), ("--input all.npz", 2)],
)
def test_run(opweld, options, rows):
    status, printed = opweld(f"run model.onnx --check --threads 1 {options}")
    assert status == 0
    for line in ["1 x MatMul + LeakyReLU", f"y: float32[{rows}, 64]", "latency", "NumPy: ok"]:
        assert line in printed


def test_run_says_what_compressed_weights_cost(opweld):
    status, printed = opweld("run model.onnx --check --weights int8")
    assert status == 0 and "Dequantize + MatMul" in printed and "cost of int8 weights" in printed


def test_explain(opweld):
    status, printed = opweld("explain model.onnx")
    assert status == 0 and "MatMul + LeakyReLU  [matmul]  [dense]" in printed
    assert "2 ops in 2 kernels" in opweld("explain model.onnx --without matmul")[1]


def test_verify(opweld):
    status, printed = opweld("verify model.onnx --shape x=5x64")
    assert status == 0 and printed.startswith("ok: every output matches the reference")


def test_a_wrong_program_fails_and_verify_names_the_op(opweld, monkeypatch):
    @fusion.replacing(fusion.op(ops.LeakyReLU, alpha=...).of(fusion.named("x")))
    def wrong(x):
        return ops.ReLU()(x)

    monkeypatch.setitem(registry._registered, "wrong", wrong)
    status, printed = opweld("verify model.onnx")
    assert status == 1 and printed.startswith("FAILED: LeakyReLU 'leaky' is the first op")
    assert opweld("verify model.onnx --without wrong")[0] == 0
    assert opweld("verify model.onnx --tolerance 9")[0] == 0
    status, printed = opweld("run model.onnx --check")
    assert status == 1 and "FAILED" in printed


@pytest.mark.parametrize("command", ["run --check", "verify"])
def test_a_model_whose_shape_is_an_input(opweld, command):
    inputs = [("x", TensorProto.FLOAT, [3, 64]), ("shape", TensorProto.INT64, [2])]
    save_model("reshape.onnx", [helper.make_node("Reshape", ["x", "shape"], ["y"])], inputs)
    np.save("shape.npy", [96, 2])
    assert opweld(f"{command} reshape.onnx --input shape=shape.npy")[0] == 0


@pytest.mark.parametrize("command", ["run --check", "explain", "verify"])
def test_graph_json(opweld, command):
    build(lambda x, w: ops.ReLU()(x @ w), normal(4, 8), normal(8, 8))[0].save("graph.json")
    assert opweld(f"{command} graph.json")[0] == 0


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("run missing.onnx", "missing.onnx"),
        ("explain junk.onnx", "junk.onnx"),
        ("verify junk.json", "junk.json"),
        ("verify .", "."),
        ("run model.onnx --threads 0", "threads"),
        ("run model.onnx --shape x=big", "write it as name=1x128"),
        ("run model.onnx --shape z=1x64", "there is no input 'z'"),
        ("verify model.onnx --shape x=1x63", "input 'x' has shape [1, 63]"),
        ("run model.onnx --input x.npy", "say which input"),
        ("verify model.onnx --input x=junk.onnx", "cannot read 'junk.onnx'"),
        ("explain model.onnx --without matmull", "did you mean 'matmul'"),
        ("explain model.onnx --weights int3", "weights is 'int3'"),
    ],
)
def test_bad_input_ends_with_a_message(opweld, line, message):
    status, _ = opweld(line)
    assert status.startswith("opweld: error: ") and message in status


def test_an_error_is_one_line_with_no_traceback_and_a_failing_status():
    command = [sys.executable, "-m", "opweld", "run", "missing.json"]
    done = subprocess.run(command, capture_output=True, text=True)
    assert (done.returncode, done.stdout, done.stderr.count("\n")) == (1, "", 1)
    assert done.stderr.startswith("opweld: error: ")
