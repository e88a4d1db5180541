"""Graph JSON."""

import json
import sys
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import opweld
from opweld import Graph, Layout, OpweldError
from opweld.frontends.onednn import json as graph_json
from opweld.onednn import LogicalTensor

SAVED = Path(__file__).with_name("saved.json")  # every release must open it: never rewrite it
TEXT = SAVED.read_text()
UNKNOWN = -(2**63)


def edited(changes):
    """The sample, with values set at paths such as "graph.0.id". None deletes."""
    top = json.loads(TEXT)
    for path, value in changes.items():
        *steps, last = (int(step) if step.isdigit() else step for step in path.split("."))
        entry = top
        for step in steps:
            entry = entry[step]
        if value is None:
            del entry[last]
        else:
            entry[last] = value
    return json.dumps(top)


def test_a_saved_graph_still_runs():
    program = opweld.compile(SAVED, constants={1: np.ones((1, 1, 2, 2), np.float32)})
    results = program.run({0: np.arange(9, dtype=np.float32).reshape(1, 1, 3, 3), 4: 0.5})
    assert {id: array.ravel().tolist() for id, array in results.items()} == {
        3: [8, 12, 20, 20],
        6: [30],
    }
    assert Graph.load(SAVED).fpmath_mode == "bf16"


def test_save_then_load_gives_an_equal_graph(tmp_path):
    graph = Graph.loads(TEXT)
    graph.save(tmp_path / "again.json")
    assert Graph.load(tmp_path / "again.json") == graph
    for change in ({"fpmath_mode": "any"}, {"graph.1.attrs.max.value": 21}, {"graph.0.name": ""}):
        assert Graph.loads(edited(change)) != graph


@pytest.mark.parametrize(
    "tensor",
    [
        LogicalTensor(2**64 - 1, "f16", (None,)),
        LogicalTensor(0, "f16", (2, 3), strides=(None, 1)),
        LogicalTensor(0, "f16", (0, 3), strides=(8, 2)),
        LogicalTensor(0, "f16", (), "any"),
        LogicalTensor(0, None, None, "undef"),
        LogicalTensor(0, "f16", None, Layout((2, 3), "f16", "ba")),
        LogicalTensor(0, "f16", None, Layout((2, 3), "f16", "aB8b")),
    ],
    ids=str,
)
def test_every_form_of_tensor_is_saved(tensor):
    graph = Graph(fpmath_on_integers=True)
    graph.add_op("Wildcard", [tensor], [])
    assert Graph.loads(graph.dumps()) == graph


def test_infinite_attributes_stay_within_json():
    graph, tensors = Graph(), [LogicalTensor(id, "f32", (1,)) for id in (0, 1)]
    graph.add_op(
        "Clamp", tensors[:1], tensors[1:], {"min": -np.inf, "max": np.inf}, name="Infinity"
    )
    json.loads(graph.dumps(), parse_constant=pytest.fail)
    assert Graph.loads(graph.dumps()) == graph
    assert Graph.loads(graph.dumps().replace("1e999", "inf")) == graph  # as C++ prints it


@pytest.mark.parametrize(
    "data",
    [
        "\ufeff" + TEXT,
        TEXT.replace("\n", "\r\n"),
        json.dumps(json.loads(TEXT), sort_keys=True),
        *(
            json.dumps(json.loads(TEXT), ensure_ascii=False).encode(encoding)
            for encoding in ("utf-8", "utf-8-sig", "utf-16", "utf-16-be", "utf-32")
        ),
        edited({"graph": json.loads(TEXT)["graph"][::-1]}),
        edited({"version": "0.6.0", "engine_kind": "gpu", "input_ports": None}),
        edited({"input_ports": [0, 0, 99], "output_ports": [], "later": {"key": 1}}),
        edited({"graph.2.attrs": None, "graph.4.outputs": None}),
        edited({"graph.0.inputs.0.shape.0": -1, "graph.0.inputs.1.stride": [UNKNOWN]}),
        *(edited({"graph.3.attrs.keep_dims.value": v}) for v in (True, "true", "True", "1")),
        edited({"graph.0.attrs.strides.value": [1] * 12, "graph.0.attrs.pads_end.value": [0] * 12}),
    ],
    ids=lambda data: "",
)
def test_other_spellings_change_nothing(data):
    assert Graph.loads(data) == Graph.loads(TEXT)


def test_old_names_and_unset_lists():
    def op(kind, attrs, *inputs):
        tensors = [{"id": i, "dtype": "f32", "shape": [UNKNOWN]} for i in (*inputs, 9)]
        attrs = {name: {"value": value} for name, value in attrs.items()}
        entry = {
            "id": 0,
            "kind": kind,
            "attrs": attrs,
            "inputs": tensors[:-1],
            "outputs": tensors[-1:],
        }
        return Graph.loads(json.dumps({"graph": [entry]})).ops[0].op

    assert op("BiasAddBackprop", {}, 0).kind == "BiasAddBackward"
    window = {"kernel": [2], "strides": [1], "pads_begin": [0], "pads_end": [0]}
    unset = {"auto_pad": "None", "dilations": [1] * 12}
    assert op("MaxPool", window | unset, 0) == opweld.ops.MaxPool(**window)


def test_an_empty_shape_on_a_result_is_left_to_inference():
    empty = {"graph.2.outputs.0.shape": [], "graph.3.inputs.0.shape": []}
    assert opweld.compile(Graph.loads(edited(empty))).outputs[6].rank == 4


@pytest.mark.parametrize(
    ("data", "message"),
    [
        ("", "line 1, column 1"),
        ('{"graph": [\n  {"id" 1}]}', "line 2, column 9"),
        (b'{"graph": "\xff"}', "byte 11"),
        ("[]", "not Graph JSON"),
        ("{}", "'graph' is missing"),
        ("[" * 100_000, "line 1, column 33: .* at most 32 deep"),
        ('{"graph": ' + "9" * 5000 + "}", "thousands of digits"),
        (TEXT.replace('"id": 4,', '"id": 4, "id": 5,', 1), "'id' .* 4 and 5"),
        (None, "is text"),
        (edited({"engine_kind": "tpu"}), "engine_kind"),
        (edited({"graph.1": 5}), r"graph\[1\]: found 5"),
        (edited({"graph.1.id": 0}), r"graph\[1\]: .* already has that id"),
        (edited({"graph.1.attrs.min": 0}), r"graph\[1\]: attrs.min: found 0"),
        (edited({"graph.2.inputs.1.dtype": None}), r"graph\[2\]: inputs\[1\]: 'dtype' is missing"),
        (edited({"graph.0.inputs.1.shape": "1x1"}), r"inputs\[1\]: 'shape' is '1x1'"),
        (
            edited(
                {"graph.0.attrs.pads_end.value": [-1, 0], "graph.0.attrs.auto_pad.value": "None"}
            ),
            "Convolution 'größe' .* negative",
        ),
    ],
    ids=lambda value: "",
)
def test_malformed_files(data, message):
    with pytest.raises(OpweldError, match=message):
        Graph.loads(data)


def test_errors_name_the_file(tmp_path, monkeypatch):
    with pytest.raises(OpweldError, match=r"absent\.json: cannot read"):
        opweld.compile(tmp_path / "absent.json")
    with pytest.raises(OpweldError, match="cannot write"):
        Graph.loads(TEXT).save(tmp_path)
    monkeypatch.setattr(graph_json, "MOST_BYTES", 100)
    with pytest.raises(OpweldError, match=r"saved\.json: .* at most"):
        Graph.load(SAVED)


def paths(entry, prefix=""):
    if isinstance(entry, dict | list):
        for key in entry if isinstance(entry, dict) else range(len(entry)):
            yield f"{prefix}{key}"
            yield from paths(entry[key], f"{prefix}{key}.")


ODD = [None, -1, 0, 3, 2**70, 10**400, 1.5, True, "", "f32", [], [0], [[]], [1] * 12, {}]


@settings(max_examples=300)
@given(st.sampled_from(list(paths(json.loads(TEXT)))), st.sampled_from(ODD))
def test_any_wrong_value_is_an_opweld_error_or_harmless(path, value):
    try:
        graph = Graph.loads(edited({path: value}))
        graph.partitions()
    except OpweldError:
        return
    assert Graph.loads(graph.dumps()) == graph


def test_work_grows_linearly_with_a_chain():
    def calls(length):
        tensors = [{"id": id, "dtype": "f32", "shape": [4]} for id in range(length + 1)]
        chain = [
            {"id": id, "kind": "ReLU", "inputs": [tensors[id]], "outputs": [tensors[id + 1]]}
            for id in reversed(range(length))
        ]
        count = 0

        def counted(*_):
            nonlocal count
            count += 1

        sys.setprofile(counted)
        try:
            parts = Graph.loads(json.dumps({"graph": chain})).partitions()
        finally:
            sys.setprofile(None)
        assert [op.id for part in parts for op in part.ops] == list(range(length))
        return count

    assert calls(1200) < 4.4 * calls(300)  # and 1200 is past Python's limit on recursion
