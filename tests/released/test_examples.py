"""The released manual's examples keep running."""

import gc
import hashlib
import runpy
from functools import partial
from unittest.mock import patch

import numpy as np
import pytest
from dask.distributed import Client

from opweld import ops  # noqa: F401 - fills KINDS
from opweld.ir.graph import KINDS
from tests.released.pages import PAGES, ROOT, TEXT, blocks

EXAMPLES = {
    "README.md": 1,
    "architecture.md": 3,
    "command.md": 2,
    "fusion.md": 7,
    "graph-api.md": 4,
    "layouts.md": 5,
    "models.md": 4,
    "ops.md": 1,
    "precision.md": 2,
    "pytorch.md": 5,
    "serving.md": 2,
}


@pytest.fixture(autouse=True)
def forgotten_ops():
    with patch.dict(KINDS):
        yield


@pytest.fixture
def torch():
    """With no compiled graphs, since `opweld.torch` reports on all that the process holds."""
    import torch

    torch._dynamo.reset()
    gc.collect()
    yield torch
    torch._dynamo.reset()
    gc.collect()


def test_the_copy_is_as_released():
    paths = sorted([*ROOT.rglob("*.md"), *ROOT.rglob("*.py")], key=lambda path: path.name)
    text = "".join(path.read_text("utf-8") for path in paths)
    assert (len(paths), hashlib.sha256(text.encode()).hexdigest()[:16]) == (16, "4a54f191186c1350")
    assert len(blocks(TEXT, "python")) == sum(EXAMPLES.values()) == 36


@pytest.mark.parametrize("page", EXAMPLES)
def test_a_pages_examples_run(page, request):
    if page == "pytorch.md":
        request.getfixturevalue("torch")
    found, names = blocks(PAGES[page], "python"), {"__name__": "example"}
    assert len(found) == EXAMPLES[page]
    for block in found:
        exec(compile(block, page, "exec", dont_inherit=True), names)


def test_the_readmes_fragment_runs(torch, capsys):
    (fragment,) = blocks(TEXT, "py")
    names = {"ids": np.array([[5, 6, 7]]), "mask": np.array([[1, 1, 0]])}
    names |= {"torch": torch, "model": torch.nn.ReLU()}
    exec(fragment, names)
    assert names["outputs"]["y"].tolist() == [[5, 6, 0]]
    assert "Multiply" in capsys.readouterr().out
    assert names["model"](torch.tensor([-1.0, 2.0])).tolist() == [0, 2]


@pytest.mark.parametrize(
    ("script", "printed"),
    [("custom_op.py", "MatMul + Squareplus"), ("custom_pattern.py", "[pool_then_reduce]")],
)
def test_a_script_runs(script, printed, capsys):
    runpy.run_path(str(ROOT / "examples" / script), run_name="__main__")
    assert printed in capsys.readouterr().out


def test_the_dask_script_runs(capsys, monkeypatch):
    monkeypatch.setattr("dask.distributed.Client", partial(Client, n_workers=1))
    runpy.run_path(str(ROOT / "examples" / "dask_batch.py"))["main"]("model.onnx", "inputs.npz")
    assert "inputs.npz {'y': (1, 64)}" in capsys.readouterr().out
