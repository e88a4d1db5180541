import json
from pathlib import Path

import pytest
from typer.testing import CliRunner

from opweld import OpweldError, ops
from opweld.cli.main import app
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


def test_the_command(tmp_path):
    model, trace = (
        Path(__file__).parents[1] / "frontends/onednn/saved.json",
        tmp_path / "trace.json",
    )
    result = CliRunner().invoke(app, ["profile", str(model), "--trace", str(trace)])
    assert result.exit_code == 0, result.exception
    assert "peaks:" in result.output and json.loads(trace.read_text())["traceEvents"]
