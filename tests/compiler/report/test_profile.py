import json

import pytest

import opweld
from opweld import OpweldError, ops
from tests.compiler.report.pages import parsed, texts
from tests.frontends.onnx.writing import model
from tests.helpers import build, compile_for, normal


def test_each_kernel_has_its_ops_work_and_time(tmp_path):
    weights = normal(64, 96)
    graph, feed = build(
        lambda x: ops.SoftMax()(ops.ReLU()(x @ weights)), normal(300, 64), shapes=[("n", 64)]
    )
    profile = compile_for(graph).profile(feed, seconds=0)
    product, softmax = profile.steps
    assert (product.ops, product.operations) == ("MatMul + ReLU", 2 * 300 * 64 * 96)
    assert (softmax.ops, softmax.nbytes) == ("SoftMax", 2 * 4 * 300 * 96)
    assert all(0 <= step.waiting <= step.seconds > 0 for step in profile.steps)
    assert "GFLOP/s" in str(profile) and "MatMul + ReLU: contraction" in str(profile)

    profile.save_trace(tmp_path / "trace.json")
    events = json.loads((tmp_path / "trace.json").read_text())["traceEvents"]
    assert {event["name"] for event in events} == {"MatMul + ReLU", "SoftMax", "waiting"}
    with pytest.raises(OpweldError, match="cannot write"):
        profile.save_trace(tmp_path / "missing" / "trace.json")


def test_a_notebook_gets_a_table_with_a_row_for_kernels_that_are_alike():
    graph, feed = build(lambda x: ops.SoftMax()(ops.SoftMax(axis=0)(x @ x) @ x), normal(40, 40))
    profile = compile_for(graph).profile(feed, seconds=0)
    rows = parsed(profile._repr_html_()).findall(".//table")[1].findall("tbody/tr")
    counts = [(texts(row[0])[0], row[3].text) for row in rows]
    assert sorted(counts) == sorted((g.steps[0].ops, str(len(g.steps))) for g in profile.groups())
    assert sum(int(count) for _, count in counts) == len(profile.steps) > len(rows)
    assert sum(map(profile.share, profile.groups())) == pytest.approx(1)


def test_a_program_with_nothing_to_do():
    graph, feed = build(ops.ReLU(), normal(0, 4))
    profile = compile_for(graph).profile(feed, seconds=0)
    assert "nan" not in str(profile) and "peaks" in profile._repr_html_()


def test_rows_name_their_layers_have_numbers_and_are_summed_by_op():
    def layers(x):
        for number, width in enumerate([32] * 7 + [48]):
            product = x @ normal(x.shape[1], width, seed=number)
            product.producer.name, x = f"dense{number}", ops.ReLU()(product)
        return ops.SoftMax()(x)

    graph, feed = build(layers, normal(30, 32), shapes=[("rows", 32)])
    profile = compile_for(graph).profile(feed, seconds=0)
    assert [step.layer for step in profile.steps] == [*(f"dense{n}" for n in range(8)), ""]
    by_op = {group.steps[0].ops: len(group.steps) for group in profile.by_op()}
    assert by_op == {"MatMul + ReLU": 8, "SoftMax": 1}
    label = "dense0, dense1, dense2, dense3, dense4 and 2 more"
    assert f"{label}  MatMul + ReLU: contraction (30 x 32) @ (32 x 32)" in str(profile)
    assert "dense7  MatMul + ReLU: contraction (30 x 32) @ (32 x 48)" in str(profile)
    assert "by op" in str(profile) and "rows" not in str(profile)
    assert label in texts(parsed(profile._repr_html_()))


def test_a_size_that_changes_within_a_run_stays_a_name():
    source = model("""(float[n] x, int64 turns) => (float[m] y) {
        y = Loop (turns, , x) <body = g (int64 i, bool go, float[] old) => (bool on, float[] new) {
            on = Identity (go)
            both = Concat <axis = 0> (old, old)
            new = Exp (both)
        }>
    }""")
    program = opweld.compile(source)

    def kernel(turns):
        steps = program.profile({"x": normal(5), "turns": turns}, seconds=0).steps
        return next(step.kernel for step in steps if "Exp" in step.ops)

    assert "loop" not in kernel(1).removeprefix("loops")
    assert "loop" in kernel(3).removeprefix("loops")
