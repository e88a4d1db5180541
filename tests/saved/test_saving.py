"""Saved programs. Earlier releases wrote the files beside this one: never replace them."""

import pickle
from pathlib import Path

import numpy as np
import onnx
import pytest

import opweld
from opweld import OpweldError, fusion, ops
from opweld.compiler import pipeline, request, saving
from opweld.jit.target import TARGETS, host, named
from tests.frontends.onnx.writing import model
from tests.helpers import assert_close, build, normal

W, X = normal(64, 80), normal(3, 64)
SHIFTED = "(float[a, 64] x, float[b, 80] z) => (y) { p = MatMul (x, w)  y = Add (p, z) }"
FEED = {"x": X, "z": normal(3, 80)}


@pytest.fixture
def path(tmp_path):
    return tmp_path / "m.opweld"


def forbid_compiling(monkeypatch):
    monkeypatch.setattr(pipeline.Pipeline, "compiled", None)


@pytest.mark.parametrize(
    ("name", "feed", "expected"),
    [
        (
            "format-1-onnx",
            {"x": [[1, 2], [3, 4], [0, -1]]},
            [[21, 28, 35], [31, 42, 53], [8, 11, 14]],
        ),
        ("format-1-graph", {"x": [[1, 2], [3, 4], [0, -1]]}, [9, 12, 15, 19, 26, 33, 0, 0, 0]),
        ("format-1-json", {0: [[1, 2], [3, 4]]}, [[9, 12, 15], [19, 26, 33]]),
    ],
)
def test_the_files_of_earlier_releases_open(name, feed, expected, caplog):
    (result,) = opweld.load(Path(__file__).with_name(f"{name}.opweld")).run(feed).values()
    assert result.tolist() == expected and "is compiled again" in caplog.text


@pytest.mark.parametrize("kind", ["external", "proto", "bytes"])
def test_one_file_is_all_that_is_needed(tmp_path, path, monkeypatch, caplog, kind):
    proto = model(SHIFTED, w=W)
    source = {"proto": proto, "bytes": proto.SerializeToString()}.get(kind, tmp_path / "m.onnx")
    onnx.save(model(SHIFTED, w=W), tmp_path / "m.onnx", save_as_external_data=True, location="w")
    (program := opweld.compile(source, threads=2)).save(path)
    for name in "m.onnx", "w":
        (tmp_path / name).unlink()
    with monkeypatch.context() as patch:
        forbid_compiling(patch)
        loaded = opweld.load(path, threads=3)
        assert np.array_equal(loaded.run(FEED)["y"], program.run(FEED)["y"]) and not caplog.records
    assert loaded.explain() == program.explain() and loaded.general.executor.threads == 3
    assert_close(loaded.run({"x": X, "z": FEED["z"][:1]})["y"], X @ W + FEED["z"][:1])
    loaded.save(path)  # over the file that it has mapped, and now with its second program
    data = pickle.dumps(loaded)
    request._programs.clear()
    assert_close(pickle.loads(data).run(FEED)["y"], X @ W + FEED["z"])
    (again := opweld.load(path)).freeze()
    assert again.run({"x": X, "z": FEED["z"][:1]})["y"].shape == (3, 80)


@pytest.mark.parametrize("change", ["release", "cpu"])
def test_elsewhere_it_is_compiled_again_with_its_options(path, monkeypatch, caplog, change):
    options = {"weights": "int8", "fusions": fusion.select(without="pointwise"), "seed": 4}
    wide = model(SHIFTED.replace("80", "2048"), w=normal(64, 2048))
    program = opweld.compile(wide, {"x": X}, **options)
    program.save(path)
    if change == "release":
        monkeypatch.setattr(saving, "build_digest", lambda: "later")
    elif host().isa != "neon":
        monkeypatch.setenv("OPWELD_MAX_ISA", "baseline")
    else:
        program.save(path, "avx2")
    loaded, feed = opweld.load(path), {"z": normal(3, 2048)}
    assert_close(loaded.run(feed)["y"], program.run(feed)["y"])
    assert loaded.origin.options == program.origin.options
    assert [record.levelname for record in caplog.records] == ["WARNING"]


@pytest.mark.parametrize("isa", TARGETS)
def test_it_can_be_built_for_any_instruction_set(path, caplog, isa):
    opweld.compile(model(SHIFTED, w=W)).save(path, isa=isa)
    loaded = opweld.load(path)
    assert_close(loaded.run(FEED)["y"], X @ W + FEED["z"])
    is_here = named(isa).runs_here
    assert (
        (f"for {isa} ({TARGETS[isa].cpu})" in loaded.explain()) == is_here != bool(caplog.records)
    )


def test_a_graph_is_saved_with_its_constants_and_free_sizes(path, monkeypatch):
    def network(x):
        y = ops.GELU(mode="gelu_tanh")(x @ W[:, ::2])
        return ops.Slice(starts=(0, 0), shape=(x.shape[0] // 2, 40), steps=(1, 1))(y).transpose(
            1, 0
        )

    graph, _ = build(network, X, shapes=[("n", 64)])
    opweld.compile(graph).save(path)
    feed, loaded = {"x0": normal(7, 64)}, opweld.load(path)
    monkeypatch.setattr(saving, "build_digest", lambda: "later")
    for program in loaded, opweld.load(path):
        assert_close(program.run(feed)["y0"], graph.reference(feed)["y0"])


def test_any_damage_is_a_clear_error(path):
    opweld.compile(model(SHIFTED, w=W)).save(path)
    data = path.read_bytes()
    for at in [0, 3, 9, 17, *range(100, len(data), len(data) // 40), len(data) - 20, len(data) - 1]:
        for damaged in data[:at], data[:at] + bytes([data[at] ^ 128]) + data[at + 1 :]:
            path.write_bytes(damaged)
            with pytest.raises(OpweldError, match=r"m\.opweld: (it is|its format)"):
                opweld.load(path)


def test_code_is_not_run_from_a_file_that_passes_for_a_model(tmp_path):
    opweld.compile(model(SHIFTED, w=W)).save(tmp_path / "m.onnx")
    for source in tmp_path / "m.onnx", (tmp_path / "m.onnx").read_bytes():
        with pytest.raises(OpweldError, match=r"it is a saved program.*opweld\.load"):
            opweld.compile(source)


def test_what_no_later_release_could_compile_is_refused(path):
    @fusion.define()
    def mine():
        return fusion.having(ops.ReLU)

    with pytest.raises(OpweldError, match="fusions of your own"):
        opweld.compile(model(SHIFTED, w=W), fusions=fusion.select(mine)).save(path)
    assert not path.exists()
