"""The stand-in behaves as ONNX Runtime does."""

import copy
import json
import pickle
import subprocess
import sys
import textwrap
import threading
import time
from queue import SimpleQueue

import numpy as np
import onnx
import onnxruntime as real
import pytest

import opweld.onnxruntime as ort
from opweld import OpweldError
from opweld.onnxruntime.capi import onnxruntime_pybind11_state as errors
from tests.frontends.onnx.writing import model
from tests.helpers import assert_close, normal

W, X = normal(4, 6), normal(3, 4)
real.set_default_logger_severity(4)  # under Wine it crashes when it logs
DENSE = """(float[n, 4] x, float[6] b) => (float[n, 6] y, z) {
    p = MatMul (x, w)  y = Add (p, b)  z = Neg (x) }"""
REFUSED = (
    '(string[n] x) => (y) { y = StringNormalizer <case_change_action = "UPPER", locale = "C"> (x) }'
)


def dense():
    made = model(DENSE, w=W, b=np.zeros(6, np.float32))
    made.producer_name, made.model_version = "tests", 3
    onnx.helper.set_model_props(made, {"character": "a\nb"})
    return made.SerializeToString()


def described(session):
    ports = *session.get_inputs(), *session.get_outputs(), *session.get_overridable_initializers()
    meta = session.get_modelmeta()
    return [(p.name, p.type, p.shape) for p in ports], [
        getattr(meta, f) for f in ort.ModelMetadata._fields
    ]


def test_it_describes_a_model_in_the_same_words():
    unnamed = model(
        "(float[?, 3, h] x, int64 k) => (y, float[a, 3, b] z) { y = Neg (x) z = Abs (x) }"
    )
    for source in dense(), unnamed.SerializeToString():
        assert described(ort.InferenceSession(source)) == described(real.InferenceSession(source))


def test_its_options_have_the_same_defaults():
    for name in "SessionOptions", "RunOptions":
        ours, theirs = getattr(ort, name)(), getattr(real, name)()
        for field in (f for f in dir(theirs) if f[0] != "_" and not callable(getattr(theirs, f))):
            expected = getattr(theirs, field)
            assert getattr(ours, field) == getattr(expected, "value", expected)


def test_feeds_may_hold_none_and_values():
    session = ort.InferenceSession(dense(), providers=[("CPUExecutionProvider", {})], other=1)
    assert_close(session.run(["y"], {"x": X, "b": None, "other": None})[0], X @ W)
    feed = {"x": ort.OrtValue.ortvalue_from_numpy(X), "b": ort.OrtValue.ortvalue_from_numpy(W[0])}
    y, _ = session.run_with_ort_values(None, feed)
    assert (y.shape(), y.data_type(), y.element_type()) == ([3, 6], "tensor(float)", 1)
    assert_close(y.numpy(), X @ W + W[0])
    with pytest.warns(UserWarning, match="not on CUDAExecutionProvider"):
        session.set_providers(["CUDAExecutionProvider"])


@pytest.mark.parametrize("engine", [ort, real], ids=["opweld", "onnxruntime"])
def test_io_binding(engine):
    session, x, y = engine.InferenceSession(dense()), X.copy(), np.zeros((3, 6), np.float32)
    binding = session.io_binding()
    binding.bind_input("x", "cpu", 0, np.float32, x.shape, x.ctypes.data)
    binding.bind_output("z")
    binding.bind_output("y", "cpu", 0, np.float32, y.shape, y.ctypes.data)
    for _ in range(2):
        x *= 2
        session.run_with_iobinding(binding)
        assert_close(y, x @ W)
        assert_close(binding.copy_outputs_to_cpu()[0], -x)
    assert binding.get_outputs()[1].data_ptr() == y.ctypes.data


def test_run_async():
    session, calls = ort.InferenceSession(dense()), SimpleQueue()
    session.run_async(["z"], {"x": X}, lambda *given: calls.put(given), "mine")
    (z,), data, error = calls.get(timeout=30)
    assert np.array_equal(z, -X) and (data, error) == ("mine", "")
    session.run_async(None, {}, lambda *given: calls.put(given), None)
    assert "missing input 'x'" in calls.get(timeout=30)[2]


@pytest.mark.parametrize("kind", ["kernels", "loop"])
def test_terminate_stops_a_run(kind):
    """Either run would take many minutes."""
    products = " ".join(f"t{n + 1} = MatMul (t{n}, t{n})" for n in range(300))
    body = (
        "step (int64 i, bool go, float[m, m] v) => (bool on, w) { w = Neg (v) on = Identity (go) }"
    )
    nodes = products if kind == "kernels" else f"t300 = Loop (, , t0) <body = {body}> "
    session = ort.InferenceSession(
        model(f"(float[m, m] t0) => (t300) {{ {nodes} }}").SerializeToString()
    )
    options, start = ort.RunOptions(), time.monotonic()
    threading.Timer(0.2, setattr, (options, "terminate", True)).start()
    with pytest.raises(errors.Fail, match="terminate"):
        session.run(None, {"t0": np.zeros((4000, 4000), np.float32)}, options)
    assert time.monotonic() - start < 30
    options.terminate = False
    if kind == "kernels":
        assert session.run(None, {"t0": np.ones((1, 1), np.float32)}, options)[0] == 1


def test_errors_have_its_classes_and_ours(tmp_path):
    session = ort.InferenceSession(dense())
    for kind, call in [
        (errors.NoSuchFile, lambda: ort.InferenceSession(tmp_path / "none.onnx")),
        (errors.InvalidProtobuf, lambda: ort.InferenceSession(b"junk")),
        (errors.NotImplemented, lambda: ort.InferenceSession(model(REFUSED).SerializeToString())),
        (errors.InvalidArgument, lambda: session.run(["q"], {"x": X})),
        (errors.InvalidArgument, lambda: session.run(None, {"x": W})),
        (ValueError, lambda: session.run(None, {})),
    ]:
        with pytest.raises(kind) as caught:
            call()
        assert isinstance(caught.value, OpweldError)


def test_options_that_change_results_are_honoured(tmp_path):
    options, value = ort.SessionOptions(), ort.OrtValue.ortvalue_from_numpy(-W)
    options.add_initializer("w", value)
    options.add_free_dimension_override_by_name("n", 3)
    session = ort.InferenceSession(dense(), options)
    assert_close(session.run(["y"], {"x": X})[0], X @ -W)
    assert session.get_inputs()[0].shape == [3, 4]

    path, options = tmp_path / "m.onnx", ort.SessionOptions()
    onnx.save(
        onnx.load_from_string(dense()),
        path,
        save_as_external_data=True,
        location="w",
        size_threshold=0,
    )
    options.add_session_config_entry(
        "session.model_external_initializers_file_folder_path", str(tmp_path)
    )
    assert_close(ort.InferenceSession(path.read_bytes(), options).run(["y"], {"x": X})[0], X @ W)


def test_a_profile_and_an_optimised_file_are_written(tmp_path):
    options = ort.SessionOptions()
    options.enable_profiling, options.profile_file_prefix = True, str(tmp_path / "p")
    options.optimized_model_filepath = str(tmp_path / "copy.onnx")
    session = ort.InferenceSession(dense(), options)
    session.run(None, {"x": X})
    with open(session.end_profiling()) as file:
        assert json.load(file)["traceEvents"]
    assert onnx.load(tmp_path / "copy.onnx").producer_name == "tests"


def command(tmp_path, script, *words, before=()):
    (tmp_path / "dense.onnx").write_bytes(dense())
    onnx.save(model(REFUSED), tmp_path / "refused.onnx")
    (tmp_path / "app.py").write_text("import sys, numpy as np\n" + textwrap.dedent(script))
    line = [sys.executable, *(before or ["-m", "opweld.onnxruntime"]), *words]
    return subprocess.run(line, cwd=tmp_path, capture_output=True, text=True, timeout=100)


APP = """
    import multiprocessing, importlib.metadata, onnxruntime
    from onnxruntime.capi.onnxruntime_pybind11_state import InvalidArgument

    def work(_):
        session = onnxruntime.InferenceSession("dense.onnx")
        session.run(None, {"x": np.ones((1, 4), np.float32)})
        with open("/proc/self/maps") as maps:
            is_loaded = "onnxruntime_pybind11" in maps.read()
        return session.program.origin.options.weights, is_loaded

    if __name__ == "__main__":
        with multiprocessing.get_context("spawn").Pool(1) as pool:
            print(sys.argv[1:], work(0), *pool.map(work, [0]))
        assert importlib.metadata.version("onnxruntime") and onnxruntime.get_device() == "CPU"
        sys.exit(7)
"""


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
@pytest.mark.parametrize("target", ["app.py", "-m app"])
def test_the_command_runs_a_program_and_its_children(tmp_path, target):
    done = command(tmp_path, APP, "--weights", "int8", *target.split(), "--weights", "-m", "x")
    assert done.stdout == "['--weights', '-m', 'x'] ('int8', False) ('int8', False)\n", done.stderr
    assert done.returncode == 7


def test_it_needs_no_onnx_runtime(tmp_path):
    script = """
        import importlib.metadata, opweld.onnxruntime, opweld.api
        sys.path[:] = [entry for entry in sys.path if "site-packages" not in entry]
        opweld.onnxruntime.install(fallback=True)
        import onnxruntime
        print(onnxruntime is opweld.onnxruntime, importlib.metadata.version("onnxruntime"))
    """
    assert command(tmp_path, script, before=["app.py"]).stdout == f"True {ort.__version__}\n"


def test_only_on_request_does_a_refused_model_go_to_onnx_runtime(tmp_path):
    script = """
        import onnxruntime
        options = onnxruntime.SessionOptions()
        options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_ENABLE_BASIC
        session = onnxruntime.InferenceSession("refused.onnx", options)
        print(session.get_inputs()[0].shape, session.run(None, {"x": np.array(["a"])})[0])
        import onnxruntime.quantization
        print(type(onnxruntime.InferenceSession("dense.onnx").program).__module__)
    """
    refused, served = (
        command(tmp_path, script, *words, "app.py") for words in ([], ["--fallback"])
    )
    assert refused.returncode == 1 and "StringNormalizer" in refused.stderr
    assert served.stdout == "['n'] ['A']\nopweld.compiler.specialize\n", served.stderr
    assert "ONNX Runtime runs this model, since opweld refuses it" in served.stderr


def test_a_session_keeps_the_options_that_it_was_made_with(tmp_path):
    options = ort.SessionOptions()
    options.enable_profiling, options.profile_file_prefix = True, str(tmp_path / "p")
    options.intra_op_num_threads = -1
    options.add_free_dimension_override_by_name("n", 3)
    options.add_initializer("w", ort.OrtValue.ortvalue_from_numpy(-W))
    options.add_external_initializers_from_files_in_memory(["f"], [memoryview(b"abc")], [2])
    session = ort.InferenceSession(onnx.load_from_string(dense()), options)
    options.add_free_dimension_override_by_name("n", 5)
    for each in session, copy.copy(session), pickle.loads(pickle.dumps(session)):
        assert each.get_inputs()[0].shape == [3, 4]
        assert_close(each.run(["y"], {"x": X})[0], X @ -W)
    assert each.end_profiling().startswith(str(tmp_path))


def test_a_run_falls_back_on_the_same_file_from_another_folder(tmp_path, monkeypatch, caplog):
    branches = """(bool c, double[n] x) => (double[n] y) { y = If (c) <
        then_branch = t () => (double[n] a) { a = Sin (x) },
        else_branch = e () => (double[n] b) { b = Neg (x) }> }"""
    made = model(branches)
    onnx.save(made, tmp_path / "m.onnx")
    monkeypatch.chdir(tmp_path)
    session = ort.InferenceSession("m.onnx", fallback=True)
    assert session._real is None and "one branch" in caplog.text
    monkeypatch.chdir(tmp_path.parent)
    feed = {"c": np.array(True), "x": np.ones(2)}
    assert_close(session.run(None, feed)[0], np.sin(feed["x"]))
    assert_close(pickle.loads(pickle.dumps(session)).run(None, feed)[0], np.sin(feed["x"]))


def test_a_value_may_hold_text():
    value = ort.OrtValue.ortvalue_from_numpy(np.array(["a"], object))
    assert (value.data_type(), value.element_type()) == ("tensor(string)", onnx.TensorProto.STRING)
    with pytest.raises(errors.InvalidArgument):
        ort.OrtValue.ortvalue_from_shape_and_type([2], "no type")


@pytest.mark.parametrize("target", ["app.py", "-m app"])
def test_a_program_stays_main_after_its_last_line(tmp_path, target):
    script = """
        import atexit, os, pickle
        class Job: pass
        atexit.register(lambda: print(bool(pickle.dumps(Job())), os.path.isabs(__file__)))
    """
    done = command(tmp_path, script, *target.split())
    assert done.stdout == "True True\n", done.stderr


def test_its_block_quantiser_finds_its_native_helpers(tmp_path):
    script = """
        from onnxruntime.quantization.matmul_bnb4_quantizer import quantize_matmul_bnb4
        from onnxruntime.capi._pybind_state import quantize_matmul_4bits
        import onnxruntime
        print(callable(quantize_matmul_4bits), onnxruntime.__name__)
    """
    done = command(tmp_path, script, "app.py")
    assert done.stdout == "True opweld.onnxruntime\n", done.stderr
