"""Rewrites show in an explanation, and each can be turned off by name."""

import pickle
import re
from pathlib import Path

import numpy as np
import pytest

import opweld
from opweld import OpweldError, fusion, ops
from opweld.compiler import request
from opweld.compiler.report.page import page
from opweld.onednn import LogicalTensor, compiled_cache
from opweld.partition import registry
from opweld.passes.catalogue import PASSES
from tests.compiler.report.pages import parsed
from tests.helpers import assert_close, build, normal

X, WEIGHTS = normal(4, 8), normal(8, 8)
INT8 = (X * 20).astype(np.int8)
exp, dequantize = ops.Exp(), ops.Dequantize(scales=[0.5])


@pytest.fixture(autouse=True)
def own_registry(monkeypatch):
    monkeypatch.setattr(registry, "_registered", dict(registry._registered))
    monkeypatch.setattr(registry, "_disabled", set())


def twice(x):
    return exp(x) + exp(x)


def rope(x):
    low, high = (ops.Slice(starts=(0, at), shape=(4, 4), steps=(1, 1))(x) for at in (0, 4))
    return x * normal(4, 8, seed=1) + ops.Concat(axis=-1)(-high, low) * normal(4, 8, seed=2)


def nan_guard(x):
    weights = ops.SoftMax(axis=-1)(x)
    return ops.Select()(ops.IsNaN()(weights), 0.0, weights)


def convolution(x):
    window = {"strides": (1,), "pads_begin": (0,), "pads_end": (0,), "dilations": (1,)}
    return ops.Convolution(**window, data_format="NCX", weights_format="OIX")(x, normal(4, 4, 3))


def batch_norm(x):
    statistics = (np.abs(normal(8, seed=seed)) + 1 for seed in range(4))
    return ops.BatchNormInference(epsilon=1e-5)(x @ WEIGHTS, *statistics)


CASES = {
    "fold_constants": (lambda x: x + exp(normal(8)), X),
    "simplify_views": (lambda x: exp(x.transpose(1, 0).transpose(1, 0)), X),
    "cse": (twice, X),
    "sink_broadcasts": (lambda x: exp(ops.Expand(shape=(3, 4, 8))(x)), X),
    "recompose_ops": (lambda x: x * (ops.Erf()(x / 2**0.5) + 1) * 0.5, X),
    "canonicalize_rope": (rope, X),
    "fold_nan_guards": (nan_guard, X),
    "fold_attention_scale": (lambda x: ops.SoftMax(axis=-1)((x * 0.5) @ x.transpose(1, 0)) @ x, X),
    "fold_pads": (
        lambda x: convolution(ops.Pad(before=(0, 0, 1), after=(0, 0, 2))(x)),
        normal(1, 4, 8),
    ),
    "transpose_by_columns": (
        lambda x: ops.ConvTranspose(strides=(2,), pads_begin=(1,), pads_end=(0,), dilations=(1,))(
            x, normal(3, 2, 8)
        ),
        normal(1, 4, 8),
    ),
    "fold_batch_norms": (batch_norm, X),
    "eliminate_qdq": (
        lambda x: ops.Quantize(scales=[0.5])(dequantize(x).transpose(1, 0), dtype="s8"),
        INT8,
    ),
    "hoist_pointwise": (lambda x: ops.ReLU()((x @ WEIGHTS).reshape(2, 16)), X),
    "duplicate_dequantize": (lambda x: (y := dequantize(x)) @ WEIGHTS + exp(y / 32), INT8),
    "hoist_slices": (
        lambda x: ops.Slice(starts=[1, 0], shape=[1, 8], steps=[1, 1])(x @ WEIGHTS),
        X,
    ),
}


def applied(program):
    return [rewrite.name for rewrite in program.explanation.rewrites]


def test_every_rewrite_has_a_case_and_a_row_in_the_manual():
    assert list(CASES) == fusion.rewrites()
    manual = (Path(__file__).parents[2] / "docs" / "fusion.md").read_text("utf-8")
    table = manual.partition("| Rewrite |")[2].partition("\n\n")[0]
    names = dict.fromkeys(transform.__name__ for transform in PASSES)
    assert re.findall(r"^\| `(\w+)`", table, re.M) == list(names)


@pytest.mark.parametrize("name", CASES)
def test_results_stay_right_with_a_rewrite_on_or_off_and_with_all_off(name):
    graph, feed = build(*CASES[name])
    expected = graph.reference(feed)["y0"]
    for without in ([], [name], fusion.rewrites()):
        program = opweld.compile(graph, fusions=fusion.select(without=without))
        assert (name in applied(program)) == (not without)
        assert not set(applied(program)) & set(without)
        assert_close(program.run(feed)["y0"], expected)


def test_a_rewrite_shows_in_the_text_the_notebook_and_the_page():
    graph, feed = build(twice, X)
    program = opweld.compile(graph)
    assert program.explain().endswith("\nrewrite cse: 3 -> 2 ops")
    assert "rewrite cse: 3 -> 2 ops" in parsed(program._repr_html_()).itertext()
    html = page("model", [], program.explanation, program.profile(feed, seconds=0))
    assert ["cse", "3 -> 2 ops"] in [list(row.itertext()) for row in parsed(html).iter("tr")]


def test_a_list_of_plain_fusions_runs_every_rewrite():
    graph, plain = build(twice, X)[0], fusion.select()
    fusion.disable("cse")
    assert applied(opweld.compile(graph)) == []
    assert applied(opweld.compile(graph, fusions=[])) == ["cse"]
    assert applied(opweld.compile(graph, fusions=plain)) == ["cse"]
    fusion.enable("cse")
    assert applied(opweld.compile(graph)) == ["cse"] and fusion.select() == plain


def test_the_choice_survives_a_pickle():
    fusion.disable("cse")
    program = opweld.compile(build(twice, X)[0])
    fusion.enable("cse")
    pickled = pickle.dumps(program)
    request._programs.clear()
    loaded = pickle.loads(pickled)
    assert loaded is not program and applied(loaded) == []


def test_disabling_reaches_a_partition():
    graph = opweld.Graph()
    graph.add_op("Reorder", [LogicalTensor(0, "f32", (4, 8))], [LogicalTensor(1, "f32")])
    (partition,) = graph.partitions()
    assert "rewrite simplify_views" in partition.compile().explain()
    fusion.disable("simplify_views")
    compiled_cache.clear()
    assert "rewrite" not in partition.compile().explain()
    compiled_cache.clear()


def test_a_rule_of_the_users_is_listed_and_turned_off_by_its_name():
    @fusion.register
    @fusion.replacing(fusion.op(ops.Log).of(fusion.op(ops.Exp).of(fusion.named("x"))))
    def log_of_exp(x):
        return x

    graph, _ = build(lambda x: ops.ReLU()(ops.Log()(exp(x))), X)
    assert opweld.compile(graph).explain().endswith("rewrite log_of_exp: replaced 2 ops")
    assert applied(opweld.compile(graph, fusions=fusion.select(without=["log_of_exp"]))) == []


def test_a_fusion_may_have_the_name_of_a_rewrite():
    @fusion.register
    @fusion.define()
    def cse():
        return fusion.having(ops.Exp)

    program = opweld.compile(build(twice, X)[0], fusions=fusion.select(without=["cse"]))
    assert applied(program) == ["cse"] and "[cse]" not in program.explain()


@pytest.mark.parametrize(("columns", "expected"), [(512, ["compress_weights"]), (8, [])])
def test_compression_is_listed_if_it_finds_weights(columns, expected):
    graph, _ = build(lambda x: x @ normal(8, columns), X)
    assert applied(opweld.compile(graph, weights="bf16")) == expected


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("expand", "'expand' cannot be turned off: the ops that it replaces have no kernels"),
        ("compress_weights", "runs only on request; leave `weights` unset"),
        ("fold_pad", r"did you mean 'fold_pads'\?.*the rewrites are fold_constants, "),
    ],
)
def test_other_names_are_refused(name, message):
    with pytest.raises(OpweldError, match=message):
        fusion.disable(name)


def test_a_replacement_inherits_the_name_of_the_op_that_it_replaces():
    def function(x):
        gelu = ops.Multiply()(x * (ops.Erf()(x / 2**0.5) + 1), 0.5, name="activation")
        return gelu.transpose(1, 0), ops.StaticReshape(shape=(32,), special_zero=False)(
            x.reshape(2, 16), name="flatten"
        )

    entries = opweld.compile(build(function, X)[0]).explanation.entries
    names = {op: name for e in entries for op, name in zip(e.ops, e.names, strict=True)}
    assert names == {"GELU": "activation", "StaticTranspose": "", "StaticReshape": "flatten"}
