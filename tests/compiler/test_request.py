import gc
import pickle
import subprocess
import sys
import weakref

import numpy as np
import onnx
import pytest
from onnx import TensorProto, helper, numpy_helper

import opweld
from opweld import OpweldError, fusion, ops
from opweld.compiler import request
from tests.helpers import assert_close, build, normal

W, X = normal(40, 48), normal(3, 40)


def model(rows="n"):
    x = helper.make_tensor_value_info("x", TensorProto.FLOAT, [rows, 40])
    y = helper.make_tensor_value_info("y", TensorProto.FLOAT, [rows, 48])
    nodes = [helper.make_node("MatMul", ["x", "w"], ["y"])]
    return helper.make_model(
        helper.make_graph(nodes, "dense", [x], [y], [numpy_helper.from_array(W, "w")])
    )


def sent(thing):
    """What another process would make of it."""
    data = pickle.dumps(thing)
    request._programs.clear()
    return pickle.loads(data)


@pytest.mark.parametrize("rows", [3, "n"])
@pytest.mark.parametrize("kind", ["file", "external", "proto", "bytes"])
def test_a_pickle_carries_an_onnx_model(tmp_path, kind, rows):
    path = tmp_path / "model.onnx"
    onnx.save(model(rows), path, save_as_external_data=kind == "external", location="./w.data")
    source = {"proto": model(rows), "bytes": model(rows).SerializeToString()}.get(kind, path)
    program = opweld.compile(source, threads=1)
    data = pickle.dumps(program)
    for file in tmp_path.iterdir():
        file.unlink()
    request._programs.clear()
    loaded = sent(pickle.loads(data))
    assert loaded is not program and loaded.explain() == program.explain()
    np.testing.assert_array_equal(loaded.run({"x": X})["y"], program.run({"x": X})["y"])


def test_a_long_graph_keeps_its_constants_and_options():
    def network(x, w):
        for _ in range(600):
            x = ops.ReLU()(x.transpose(1, 0)).transpose(1, 0)
        return x @ w

    graph, _ = build(network, X, normal(40, 4096), shapes=[("n", 40), (40, 4096)])
    options = {"weights": "int8", "fusions": fusion.select(without="pointwise")}
    program = opweld.compile(graph, {"x1": normal(40, 4096)}, 3, **options)
    loaded = sent(program)
    assert loaded.explain() == program.explain() and "3 threads" in loaded.explain()
    np.testing.assert_array_equal(loaded.run({"x0": X})["y0"], program.run({"x0": X})["y0"])


@pytest.mark.parametrize("rows", [3, "n"])
def test_graph_json(rows):
    graph = opweld.Graph.loads(
        build(lambda x, w: x @ w, X, W, shapes=[(rows, 40), W.shape])[0].dumps()
    )
    x, w = opweld.compile(graph).inputs
    (got,) = sent(opweld.compile(graph, {w: W})).run({x: X}).values()
    assert_close(got, X @ W)


def test_a_pickle_has_the_data_of_nodes_that_no_import_has_reached(tmp_path):
    text = """<ir_version: 10, opset_import: ["" : 20]>
    late (float[n] x, int64[2] s) => (float[a, 48] y) { r = Reshape (x, s) y = MatMul (r, w) }"""
    proto = onnx.parser.parse_model(text)
    proto.graph.node.insert(
        1, helper.make_node("Constant", [], ["w"], value=numpy_helper.from_array(W))
    )
    onnx.save(proto, tmp_path / "m.onnx", save_as_external_data=True, convert_attribute=True)
    program = sent(opweld.compile(tmp_path / "m.onnx"))
    assert_close(program.run({"x": X.ravel(), "s": X.shape})["y"], X @ W)


def test_a_loaded_program_can_be_passed_on():
    gaps, repeats = W[:, :8], np.broadcast_to(W[0, :8], (3, 8))
    program = sent(sent(opweld.compile(build(lambda x: x @ gaps + repeats, X)[0])))
    assert_close(program.run({"x0": X})["y0"], X @ gaps + repeats)


def test_a_session_pickles_too():
    assert_close(sent(opweld.InferenceSession(model())).run(None, {"x": X})[0], X @ W)


def test_a_process_compiles_a_pickle_once_and_for_its_own_cpu(monkeypatch):
    monkeypatch.setenv("OPWELD_MAX_ISA", "baseline")
    data = pickle.dumps(opweld.compile(model(3)))
    monkeypatch.delenv("OPWELD_MAX_ISA")
    monkeypatch.setenv("OPWELD_NUM_THREADS", "5")
    script = (
        "import pickle, sys; data = sys.stdin.buffer.read(); a, b = map(pickle.loads, [data] * 2);"
        "print(a is b, a.explanation.heading)"
    )
    done = subprocess.run([sys.executable, "-c", script], input=data, capture_output=True)
    assert done.stdout.decode().strip() == f"True {opweld.compile(model(3)).explanation.heading}"


def test_what_has_changed_since_compiling_is_not_pickled(tmp_path):
    weights = W.copy()
    program = opweld.compile(build(lambda x: x @ weights, X)[0])
    weights[5, 5] += 1
    with pytest.raises(OpweldError, match="has been changed; compile it again"):
        pickle.dumps(program)
    onnx.save(model(), tmp_path / "m.onnx", save_as_external_data=True, location="w.data")
    program = opweld.compile(tmp_path / "m.onnx")
    (tmp_path / "w.data").unlink()
    with pytest.raises(OpweldError, match=r"'w\.data' has changed or gone"):
        pickle.dumps(program)


def test_a_local_fusion_and_another_version_are_refused(monkeypatch):
    @fusion.define()
    def local():
        return fusion.having(ops.ReLU)

    with pytest.raises(OpweldError, match="fusion 'local' cannot be pickled"):
        pickle.dumps(opweld.compile(model(), fusions=fusion.select(local)))
    data = pickle.dumps(opweld.compile(model()))
    monkeypatch.setattr(request, "VERSION", "99")
    with pytest.raises(OpweldError, match="but this is 99"):
        pickle.loads(data)


@pytest.mark.parametrize("kind", ["graph", "onnx"])
def test_dropping_a_program_frees_its_code_and_weights(kind):
    graph = build(lambda x: x @ W[:, :45].copy() * 1234.5, X)[0]  # whole vectors need no packing
    program = opweld.compile(graph if kind == "graph" else model(2345))
    executable = program.executor.executable
    codes, packed = [step.code for step in executable.launches], list(executable.constants.values())
    held = [weakref.ref(x) for x in (*codes, *packed, *(array.base for array in packed))]
    del program, graph, executable, codes, packed
    gc.collect()
    assert len(held) >= 3 and not any(reference() is not None for reference in held)
