import json

import pytest

from opweld import OpweldError, ops
from tests.compiler.report.pages import parsed, texts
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
    rows = parsed(profile._repr_html_()).findall(".//tbody/tr")
    counts = [(texts(row[0])[0], row[3].text) for row in rows]
    assert sorted(counts) == sorted((g.steps[0].ops, str(len(g.steps))) for g in profile.groups())
    assert sum(int(count) for _, count in counts) == len(profile.steps) > len(rows)
    assert sum(map(profile.share, profile.groups())) == pytest.approx(1)


def test_a_program_with_nothing_to_do():
    graph, feed = build(ops.ReLU(), normal(0, 4))
    profile = compile_for(graph).profile(feed, seconds=0)
    assert "nan" not in str(profile) and "peaks" in profile._repr_html_()
