"""A package imports only from those before it."""

import ast
from pathlib import Path

import pytest

import opweld

ROOT = Path(opweld.__file__).parent
LAYERS = [
    *("version", "errors", "support", "display", "tensor", "formula", "ir", "ops", "match", "jit"),
    *("runtime", "kernels", "partition", "passes", "compiler", "frontends", "api", "cli"),
    *("__init__", "__main__"),
]
OWNERS = {
    "llvmlite": "jit",
    "onnx": "frontends",
    "torch": "frontends",
    "typer": "cli",
    "rich": "cli",
}


def layer_of(name):
    """The public modules at the top are all one layer."""
    return "api" if name not in LAYERS and (ROOT / f"{name}.py").exists() else name


def imported(path):
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.Import):
            yield from (alias.name.split(".") for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            assert node.level == 0, f"{path} has a relative import"
            yield from ([*node.module.split("."), alias.name] for alias in node.names)


@pytest.mark.parametrize(
    "layer", sorted({p.relative_to(ROOT).parts[0] for p in ROOT.rglob("*.py")})
)
def test_imports_point_one_way(layer):
    name = layer_of(layer.removesuffix(".py"))
    for path in [ROOT / layer] if layer.endswith(".py") else (ROOT / layer).rglob("*.py"):
        for first, *rest in imported(path):
            if first == "opweld":
                assert LAYERS.index(layer_of(rest[0])) <= LAYERS.index(name), (
                    f"{path} imports {rest[0]}"
                )
                assert (name, rest[0]) != ("match", "ops"), f"{path} knows a concrete op"
            assert OWNERS.get(first, name) == name, f"{path} imports {first}"
