"""A module imports only from those before it, and a class name has one meaning."""

import ast
import graphlib
from collections import defaultdict
from pathlib import Path

import pytest

import opweld

ROOT = Path(opweld.__file__).parent
# The parts of each package, in order. A part that is not listed is one of the "*".
LAYERS = {
    "": """version errors support display tensor formula ir ops analysis match passes partition jit
        runtime kernels lowering control padding compiler frontends * cli __init__ __main__""",
    "runtime": """limits arrays stopping output_pool size_program structures executable timeline
        thread_pool executor size_assembler scheduler frame fingerprint kernel arena link
        schedule""",
    "kernels": """common codegen loopnest reorder weight_layouts chain conditional context region
        generic views borders epilogue microkernel gemm conv attention sequential fft dispatch""",
    "kernels.codegen": "plan shuffles primitives scope memory reductions emitter",
    "kernels.loopnest": "space schedule boundary prefetch row_cache kernel split_reductions *",
    "kernels.reorder": "boxes tiling shuffles convert kernel plan int4 standalone",
    "kernels.gemm": """spec prologue blocking pack_a quantize_a pack_b task weight_format formats
        kernel naive thin plan matmul""",
    "kernels.conv": "spec depthwise winograd_transform winograd plan *",
    "kernels.attention": "masks kv_operand flash analysis plan",
    "kernels.sequential": "kernel entries *",
    "kernels.fft": "roots stockham factors plan",
    "passes": "support *",
}
FORBIDDEN = [("match", "ops"), ("runtime", "ir"), ("runtime", "ops")]
OWNERS = {
    "llvmlite": "jit",
    "onnx": "frontends",
    "torch": "frontends",
    "typer": "cli",
    "rich": "cli",
}


def name_of(path):
    parts = path.relative_to(ROOT).with_suffix("").parts
    return parts[:-1] if parts[-1] == "__init__" and len(parts) > 1 else parts


TREES = {name_of(path): ast.parse(path.read_text()) for path in sorted(ROOT.rglob("*.py"))}


def imported(nodes):
    for node in nodes:
        if isinstance(node, ast.Import):
            yield from (tuple(alias.name.split(".")) for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            assert node.level == 0, "a relative import"
            yield from ((*node.module.split("."), alias.name) for alias in node.names)


def own_modules(nodes):
    for first, *rest in imported(nodes):
        if first == "opweld" and rest:
            yield tuple(rest) if tuple(rest) in TREES else tuple(rest[:-1]) or ("__init__",)


def rank(package, part):
    order = LAYERS[package].split()
    return order.index(part if part in order else "*")


@pytest.mark.parametrize("package", LAYERS)
def test_imports_point_one_way(package):
    prefix = tuple(filter(None, package.split(".")))

    def part_of(module):
        inside = module[: len(prefix)] == prefix and len(module) > len(prefix)
        return module[len(prefix)] if inside else None

    parts = set(filter(None, map(part_of, TREES)))
    assert set(LAYERS[package].split()) - {"*"} <= parts, "a listed part does not exist"
    for module, tree in TREES.items():
        for other in own_modules(ast.walk(tree)):
            if (importer := part_of(module)) and (used := part_of(other)):
                assert rank(package, used) <= rank(package, importer), f"{module} imports {other}"


def test_there_is_no_import_cycle():
    """Imports inside functions count too, as do all but one of those for type checkers alone."""
    needs = {name: set(own_modules(ast.walk(tree))) - {name} for name, tree in TREES.items()}
    needs["ir", "graph"].remove(("ir", "op"))  # a node's annotation names the op that makes it
    assert len(list(graphlib.TopologicalSorter(needs).static_order())) == len(TREES)


def test_some_imports_have_one_owner_or_none():
    for (package, *rest), tree in TREES.items():
        for first, *others in imported(ast.walk(tree)):
            assert OWNERS.get(first, package) == package, f"{package} {rest} imports {first}"
            assert first != "opweld" or (package, *others[:1]) not in FORBIDDEN, (package, rest)


def test_no_two_classes_have_one_name():
    homes = defaultdict(set)  # a module may have one for each system
    for module, tree in TREES.items():
        for node in ast.walk(tree):
            if isinstance(node, ast.ClassDef):
                homes[node.name].add(".".join(module))
    # oneDNN calls both its op and its primitive `Reorder`, and both names are public here.
    assert {name for name, found in homes.items() if len(found) > 1} == {"Reorder"}
