"""What `import opweld` costs and offers."""

import importlib
import re
import subprocess
import sys
from pathlib import Path

import pytest

import opweld

MANUAL = "".join(page.read_text() for page in Path(__file__).parents[1].glob("docs/*.md"))


def imported_by(code):
    script = f"import sys, opweld\n{code}\nprint(*sys.modules)"
    return set(subprocess.check_output([sys.executable, "-c", script], text=True).split())


def test_importing_loads_no_library():
    assert not imported_by("") & {"numpy", "llvmlite"}


def test_a_plain_graph_loads_only_what_it_needs():
    loaded = imported_by(
        "graph = opweld.Graph(); graph.output('y', graph.input('x', [2]) + 1)\n"
        "opweld.compile(graph).run({'x': [1, 2]})"
    )
    assert "llvmlite" in loaded and not loaded & {"ml_dtypes", "onnx", "torch", "typer", "rich"}


@pytest.mark.parametrize(
    "module", ["", ".backend", ".fusion", ".onednn", ".onnxruntime", ".ops", ".torch"]
)
def test_every_public_name_exists_and_is_in_the_manual(module):
    public = importlib.import_module(f"opweld{module}")
    assert all(hasattr(public, name) for name in public.__all__)
    assert [name for name in public.__all__ if not re.search(rf"\b{name}\b", MANUAL)] == []


def test_an_unknown_name_is_an_attribute_error():
    assert not hasattr(opweld, "compiler_") and "compile" in dir(opweld)
