import json
import sys
from typing import NamedTuple

import numpy as np
import pytest
from onnx import TensorProto, helper, numpy_helper

from opweld.cli import running
from opweld.cli.main import main
from tests.cli.models import WEIGHTS, save_model
from tests.helpers import normal


class Ended(NamedTuple):
    status: int
    out: str
    err: str

    @property
    def json(self):
        return json.loads(self.out, parse_constant=lambda word: pytest.fail(f"{word} is not JSON"))


@pytest.fixture(autouse=True)
def files(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(running, "TIMING_SECONDS", 0)
    nodes = [
        helper.make_node("MatMul", ["x", "w"], ["product"], "[dense]"),
        helper.make_node("LeakyRelu", ["product"], ["y"], "leaky", alpha=0.5),
    ]
    weights = [numpy_helper.from_array(WEIGHTS, "w")]
    save_model("model.onnx", nodes, [("x", TensorProto.FLOAT, ["batch", 64])], weights)
    np.save("x.npy", normal(3, 64))
    np.savez("all.npz", x=normal(2, 64))
    (tmp_path / "junk.onnx").write_text("not a model")
    (tmp_path / "junk.json").write_text("{")


@pytest.fixture
def opweld(monkeypatch, capsys):
    """Run the command in this process."""

    def call(line):
        monkeypatch.setattr(sys, "argv", ["opweld", *line.split()])
        with pytest.raises(SystemExit) as end:
            main()
        return Ended(end.value.code, *capsys.readouterr())

    return call
