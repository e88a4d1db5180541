"""The commands that take a model."""

import json
from pathlib import Path

import numpy as np
import pytest
from onnx import TensorProto, helper

from opweld import fusion, ops
from opweld.compiler.factory import ProgramFactory
from opweld.jit.target import TARGETS
from opweld.partition import registry
from tests.cli.models import WEIGHTS, save_model
from tests.compiler.report.pages import parsed, rows
from tests.frontends.onnx.writing import model
from tests.helpers import assert_close, build, normal


@pytest.mark.parametrize(
    ("options", "count"),
    [("", 1), ("--shape x=7x64", 7), ("--input x=x.npy", 3), ("--input all.npz", 2)],
)
def test_run(opweld, options, count):
    status, printed, _ = opweld(f"run model.onnx --check --threads 1 {options}")
    assert status == 0
    for line in ["1 x MatMul + LeakyReLU", f"y: float32[{count}, 64]", "latency", "NumPy: ok"]:
        assert line in printed


def test_run_saves_its_outputs(opweld):
    report = opweld("run model.onnx --input x=x.npy --output out.npz --check --json").json
    assert report["outputs"] == {"y": {"dtype": "float32", "shape": [3, 64]}}
    assert report["check"]["ok"] and report["fusions"] == {"MatMul + LeakyReLU": 1}
    product = np.load("x.npy") @ WEIGHTS
    with np.load(report["saved"]) as saved:
        assert_close(saved["y"], np.maximum(product, product / 2))


def test_commands_take_and_give_sequences_and_optionals(opweld):
    text = """(seq(float[3]) s, float[2] x) => (y, none) {
        y = SequenceInsert (s, x)  none = Optional <type = float[2]> () }"""
    Path("lists.onnx").write_bytes(model(text).SerializeToString())
    report = opweld("run lists.onnx --output out.npz --check --json").json
    assert list(report["outputs"]) == ["y[0]", "y[1]"] and report["check"]["ok"]
    with np.load("out.npz") as saved:
        assert saved["y[1]"].shape == (2,)
    for command in "bench --runs 1", "explain", "verify":
        assert opweld(f"{command} lists.onnx").status == 0


def test_run_says_what_compressed_weights_cost(opweld):
    status, printed, _ = opweld("run model.onnx --check --weights int8")
    assert status == 0 and "Dequantize + MatMul" in printed and "cost of int8 weights" in printed


def test_bench(opweld):
    report = opweld("bench model.onnx --runs 20 --shape x=5x64 --json").json
    latency = report["latency_seconds"]
    assert (
        0 < latency["min"] <= latency["p50"] <= latency["p90"] <= latency["p99"] <= latency["max"]
    )
    assert report["runs_per_second"] == pytest.approx(1 / latency["mean"]) and report["runs"] == 20
    assert report["compile_seconds"] > 0 < report["first_run_seconds"]
    assert report["inputs"]["x"]["shape"] == [5, 64]
    assert "runs/s, over 1 run\n" in opweld("bench model.onnx --seconds 0").out


def test_explain(opweld):
    status, printed, _ = opweld("explain model.onnx")
    assert status == 0 and "MatMul + LeakyReLU  [matmul]  [dense]" in printed
    report = opweld("explain model.onnx --without matmul --json").json
    edges = [(part["ops"], part["reads"]) for part in report["partitions"]]
    assert edges == [(["MatMul"], ["x"]), (["LeakyReLU"], [0])]
    assert report["outputs"]["y"]["reads"] == [1]
    assert opweld("explain model.onnx --without cse --json").json["rewrites"] == []


@pytest.mark.parametrize(
    ("words", "path"),
    [
        ("model.onnx --html", "model.html"),
        ("--html model.onnx", "model.html"),
        ("model.onnx --html --seed 1", "model.html"),
        ("--html page.HTML model.onnx", "page.HTML"),
        ("model.onnx --html=page", "page"),
    ],
)
def test_explain_writes_a_page_and_never_over_the_model(opweld, words, path):
    model = Path("model.onnx").read_bytes()
    report = opweld(f"explain --json --seconds 0 {words}").json
    assert report["saved"] == path and report["partitions"][0]["seconds"] > 0
    titles = [title for title, _ in rows(parsed(Path(path).read_text("utf-8")))]
    assert titles == ["x", "MatMul + LeakyReLU", "y"] and Path("model.onnx").read_bytes() == model


def test_profile(opweld):
    report = opweld("profile model.onnx --seconds 0 --trace trace.json --json").json
    (step,) = report["steps"]
    assert (step["operations"], step["seconds"]) == (2 * 64 * 64, report["seconds"])
    assert json.loads(Path("trace.json").read_text())["traceEvents"]
    assert "peaks:" in opweld("profile model.onnx --seconds 0").out


def test_verify(opweld):
    status, printed, _ = opweld("verify model.onnx --shape x=5x64")
    assert status == 0 and printed.startswith("ok: every output matches the reference")


def miscompile(monkeypatch, replacement):
    pattern = fusion.op(ops.LeakyReLU, alpha=...).of(fusion.named("x"))

    @fusion.replacing(pattern)
    def wrong(x):
        return replacement(x)

    monkeypatch.setitem(registry._registered, "wrong", wrong)


def test_a_wrong_program_fails_and_verify_names_the_op(opweld, monkeypatch):
    miscompile(monkeypatch, ops.ReLU())
    status, printed, _ = opweld("verify model.onnx")
    assert status == 1 and printed.startswith("FAILED: LeakyReLU 'leaky' is the first op")
    assert opweld("verify model.onnx --without wrong").status == 0
    assert opweld("verify model.onnx --tolerance 9").status == 0
    status, printed, _ = opweld("run model.onnx --check")
    assert status == 1 and "FAILED" in printed


def test_a_stray_nan_fails_and_its_infinite_error_is_null(opweld, monkeypatch):
    miscompile(monkeypatch, ops.Sqrt())
    ended = opweld("verify model.onnx --json")
    assert (ended.status, ended.json["ok"], ended.json["error"]) == (1, False, None)
    assert ended.json["culprit"]["name"] == "leaky"
    ended = opweld("run model.onnx --check --weights int8 --json")
    assert (ended.status, ended.json["check"]["ok"]) == (1, False)


@pytest.mark.parametrize(
    ("command", "expected"),
    [("run --check", "[96, 2]"), ("verify", "ok"), ("explain", "StaticReshape")],
)
def test_a_model_whose_shape_is_an_input(opweld, command, expected):
    inputs = [("x", TensorProto.FLOAT, [3, 64]), ("shape", TensorProto.INT64, [2])]
    save_model("reshape.onnx", [helper.make_node("Reshape", ["x", "shape"], ["y"])], inputs)
    np.save("shape.npy", [96, 2])
    status, printed, _ = opweld(f"{command} reshape.onnx --input shape=shape.npy")
    assert status == 0 and expected in printed


@pytest.mark.parametrize(
    "command",
    [
        "run --check",
        "bench --runs 1",
        "explain --html --seconds 0",
        "profile --seconds 0",
        "verify",
    ],
)
def test_graph_json(opweld, command):
    build(lambda x, w: ops.ReLU()(x @ w), normal(4, 8), normal(8, 8))[0].save("graph.json")
    ended = opweld(f"{command} graph.json --shape 0=4x8 --json")
    assert (ended.status, ended.err) == (0, "") and ended.json


def test_names_cannot_steer_the_terminal(opweld):
    node = helper.make_node("Relu", ["x"], ["y"], "\x1b[2Jname\r")
    save_model("escape.onnx", [node], [("x", TensorProto.FLOAT, [3, 64])])
    assert r"\x1b[2Jname" in opweld("explain escape.onnx").out


@pytest.mark.parametrize("command", ["run --check", "bench --runs 1", "explain", "verify"])
def test_every_command_takes_a_saved_program(opweld, command):
    assert opweld("compile model.onnx -o m.opweld --json").json["saved"] == "m.opweld"
    Path("model.onnx").unlink()
    status, printed, _ = opweld(f"{command} m.opweld")
    assert status == 0 and printed


def test_compile_keeps_its_options_and_its_instruction_set(opweld):
    opweld("compile model.onnx -o m.opweld --isa baseline --weights int8")
    printed = opweld("explain m.opweld").out
    assert "Dequantize + MatMul" in printed
    assert ("for baseline" in printed) == TARGETS["baseline"].runs_here
    assert "name one with -o" in opweld("compile model.onnx --isa avx2").err


def test_reports_have_the_numbers_of_the_given_shapes(opweld):
    assert "f32[batch, 64]" in opweld("explain model.onnx").out
    for command in ("explain", "explain --json", "profile --seconds 0"):
        out = opweld(f"{command} model.onnx --shape x=7x64").out
        assert "(7 x 64)" in out and "batch" not in out and "[dense]" in out
    opweld("explain model.onnx --shape x=7x64 --seconds 0 --html")
    page = Path("model.html").read_text()
    assert "f32[7, 64]" in page and "batch" not in page and "Ops, slowest first" in page


@pytest.mark.parametrize("command", ["run", "bench", "explain", "profile", "verify", "compile"])
def test_a_mistyped_input_or_a_missing_file_costs_no_compile(opweld, monkeypatch, command):
    monkeypatch.setattr(ProgramFactory, "program", None)
    for option in ("--shape xx=1x64", "--input xx=x.npy"):
        ended = opweld(f"{command} model.onnx {option}")
        assert ended.status == 1 and "there is no input 'xx' (did you mean 'x'?)" in ended.err
    assert "cannot read 'gone.npy'" in opweld(f"{command} model.onnx --input x=gone.npy").err
