"""The cache of whole programs: a hit needs no compiler, and nothing stale is ever a hit."""

import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np
import onnx
import pytest

import opweld
from opweld import fusion, ops
from opweld.compiler import pipeline, store
from opweld.compiler.archive import Archive
from opweld.frontends.onnx_source import OnnxSource
from opweld.support import disk_cache
from opweld.tensor.owners import file_of
from tests.frontends.onnx.writing import model
from tests.helpers import assert_close, normal, posix_only

W, X = normal(64, 80), normal(3, 64)
DENSE = "(float[n, 64] x) => (y) { p = MatMul (x, w)  y = Relu (p) }"
SUMMED = "(float[n, 64] x, int64[1] axes) => (y) { p = MatMul (x, w)  y = ReduceSum (p, axes) }"
SHIFTED = "(float[a, 64] x, float[b, 80] z) => (y) { p = MatMul (x, w)  y = Add (p, z) }"
SELECTED = "(float[n, 64] x) => (y) { p = MatMul (x, w)  r = Relu (p)  y = NonZero (r) }"


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.setenv("OPWELD_CACHE_DIR", str(tmp_path / "cache"))
    yield tmp_path / "cache"
    store.wait_for_writers()


@pytest.fixture
def compiles(monkeypatch):
    """How many graphs have been compiled since the last call."""
    calls, real = [], pipeline.Pipeline.compiled
    monkeypatch.setattr(
        pipeline.Pipeline, "compiled", lambda *given: calls.append(1) or real(*given)
    )

    def count():
        store.wait_for_writers()
        found, calls[:] = len(calls), []
        return found

    return count


def written(folder, text=DENSE, weights=W, **options):
    (folder / "w.data").unlink(missing_ok=True)
    onnx.save(model(text, w=weights), folder / "m.onnx", location="w.data", **options)
    return folder / "m.onnx"


@pytest.mark.parametrize(
    ("text", "opening"),
    [
        (DENSE, "opweld.compile(path)"),
        (SUMMED, "opweld.compile(open(path, 'rb').read())"),
        (SELECTED, "opweld.InferenceSession(path).program"),
    ],
    ids=["a path", "bytes, and a program that the first run compiles", "a session, and a block"],
)
def test_a_second_process_imports_no_compiler(tmp_path, text, opening):
    script = f"""
import json, sys, numpy as np, opweld
program = (lambda path: {opening})(sys.argv[1])
feed = {{"x": np.ones((3, 64), "f"), "axes": [1]}}
y = program.run({{key: feed[key] for key in program.inputs}})["y"]
print(json.dumps([y.tolist(), list(sys.modules)]))"""
    command = [sys.executable, "-c", script, written(tmp_path, text)]
    (cold, _), (warm, modules) = (json.loads(subprocess.check_output(command)) for _ in range(2))
    heavy = {f"opweld.{part}" for part in ("ops", "kernels", "passes", "partition", "formula")}
    assert warm == cold and not {"onnx", "ml_dtypes", "llvmlite", *heavy} & set(modules)


def test_a_hit_explains_and_profiles_as_the_original_does(tmp_path, compiles):
    path = written(tmp_path, SELECTED)
    first, second = opweld.compile(path), opweld.compile(path)
    assert compiles() == 2 and second.explain() == first.explain()
    assert "MatMul" in str(second.profile({"x": X}, seconds=0))


@pytest.mark.parametrize("external", [False, True])
def test_other_weights_of_the_same_size_and_time_miss(tmp_path, compiles, external):
    for weights, expected in (W, 1), (-W, 1), (W, 0):
        path = written(tmp_path, weights=weights, save_as_external_data=external)
        for file in tmp_path.glob("*.*"):
            os.utime(file, (1, 1))
        assert_close(opweld.compile(path).run({"x": X})["y"], (X @ weights).clip(0))
        assert compiles() == expected


def test_a_file_that_changes_during_the_compile_is_not_cached(tmp_path, compiles):
    path = written(tmp_path)
    opweld.compile(path, progress=lambda *_: written(tmp_path, weights=-W))
    assert compiles() == 1 and not list(disk_cache.folder().glob("*.program"))


def test_whatever_decides_the_program_is_in_its_name(tmp_path, compiles, monkeypatch):
    path = written(tmp_path, SHIFTED)
    choices = [
        {},
        {"threads": 5},
        {"weights": "bf16"},
        {"fusions": fusion.select(without="matmul")},
    ]
    choices += [{"constants": {"z": normal(1, 80, seed=seed)}} for seed in (1, 2)]
    for expected in len(choices), 0:
        for options in choices:
            opweld.compile(path, **options)
        assert compiles() == expected
    monkeypatch.setenv("OPWELD_MAX_ISA", "baseline")
    assert "baseline" in opweld.compile(path).explain() and compiles() == 1
    monkeypatch.setattr(store, "build_digest", lambda: "another")
    assert opweld.compile(path) and compiles() == 1
    assert opweld.compile(path, seed=3) and compiles() == 0


def test_a_program_with_a_users_fusion_is_never_cached(tmp_path, compiles):
    @fusion.define()
    def mine():
        return fusion.having(ops.ReLU)

    path = written(tmp_path)
    for fusions in None, fusion.select(mine), fusion.select(mine):
        assert ("[mine]" in opweld.compile(path, fusions=fusions).explain()) == bool(fusions)
        assert compiles() == 1


@pytest.mark.parametrize("suffix", ["program", "model"])
@pytest.mark.parametrize("share", [0, 0.02, 0.5, 0.999])
@posix_only
def test_a_damaged_entry_costs_at_most_a_compile(tmp_path, folder, compiles, suffix, share):
    path = written(tmp_path)
    assert opweld.compile(path) and compiles() == 1
    (entry,) = folder.glob(f"*.{suffix}")
    data = entry.read_bytes()
    at = int(share * len(data))
    for damaged in data[:at], data[:at] + bytes([data[at] ^ 1]) + data[at + 1 :]:
        entry.unlink()
        entry.write_bytes(damaged)
        assert_close(opweld.compile(path).run({"x": X})["y"], (X @ W).clip(0))
        assert compiles() == (suffix == "program")
    assert opweld.compile(path) and compiles() == 0


def weights_of(program):
    return {at: x for part in program.segments for at, x in part.weights.items()}


def test_weights_are_mapped_even_by_the_writer_and_outlive_their_entry(tmp_path):
    program = opweld.compile(written(tmp_path))
    store.wait_for_writers()
    disk_cache.trim(0)
    for array in weights_of(program.general).values():
        assert isinstance(file_of(array), Archive) and not array.flags.writeable
    assert_close(program.run({"x": X})["y"], (X @ W).clip(0))


def test_a_second_program_shares_the_weights_on_disk_and_in_memory(tmp_path, folder, compiles):
    path, feed = written(tmp_path, SHIFTED), {"x": X, "z": normal(1, 80)}
    assert opweld.compile(path) and compiles() == 1
    for expected in 1, 0:
        program = opweld.compile(path)
        assert_close(program.run(feed)["y"], X @ W + feed["z"])
        assert compiles() == expected
        assert weights_of(program._last_used).keys() == weights_of(program.general).keys()
    small, large = sorted(entry.stat().st_size for entry in folder.glob("*.program"))
    assert large - small > 0.7 * W.nbytes


def test_the_cache_stays_within_its_size(tmp_path, folder, compiles, monkeypatch, caplog):
    monkeypatch.setenv("OPWELD_CACHE_SIZE", "150k")
    for seed in range(8):
        opweld.compile(written(tmp_path, weights=normal(64, 80, seed=seed)))
        assert compiles() == 1 and sum(f.stat().st_size for f in folder.iterdir()) <= 150 << 10
    assert opweld.compile(tmp_path / "m.onnx") and compiles() == 0
    assert opweld.compile(written(tmp_path, weights=normal(64, 800))) and compiles() == 1
    assert "raise OPWELD_CACHE_SIZE" in caplog.text


def test_a_folder_that_cannot_be_filled_serves_any_number_of_threads(
    tmp_path, compiles, monkeypatch
):
    path = written(tmp_path)
    expected = opweld.compile(path, threads=8).run({"x": X})["y"]
    assert compiles() == 1
    monkeypatch.setattr(os, "access", lambda *_: False)
    program = opweld.compile(path, threads=1)
    assert compiles() == 0 and program.general.executor.threads == 1
    assert np.array_equal(program.run({"x": X})["y"], expected)


@pytest.mark.skipif(sys.platform != "linux", reason="needs a /tmp that everyone can enter")
@pytest.mark.parametrize("private", [None, "m.onnx", "w.data", "."])
def test_a_model_is_secret_unless_everyone_can_read_all_of_it(private):
    with tempfile.TemporaryDirectory(dir="/tmp") as name:
        path = written(home := Path(name), save_as_external_data=True)
        for part in "m.onnx", "w.data", ".":
            (home / part).chmod(0o700 if part == private else 0o755)
        assert OnnxSource(path).is_secret == bool(private)
