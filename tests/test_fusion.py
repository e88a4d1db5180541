"""The public extension API."""

import runpy
from pathlib import Path

import numpy as np
import pytest

import opweld
from opweld import OpweldError, fusion, ops
from opweld.fusion import having, maths, named, op
from opweld.partition import registry
from tests.helpers import build, check, fused, normal, run

EXAMPLES = Path(__file__).parents[1] / "examples"
X, W = normal(5, 8), normal(8, 8)


@pytest.fixture(autouse=True)
def restored_registry(monkeypatch):
    monkeypatch.setattr(registry, "_registered", dict(registry._registered))
    monkeypatch.setattr(registry, "_disabled", set())


def compiled(function, **options):
    return opweld.compile(build(function, X)[0], **options)


def layer(x):
    return ops.ReLU()(x @ W)


@pytest.mark.parametrize(
    ("name", "lines"),
    [
        ("custom_op", ["2 ops in 1 kernel", "MatMul + Squareplus  [matmul]"]),
        ("custom_pattern", ["3 ops in 1 kernel", "Tanh  [pool_then_reduce]", "ok: every output"]),
    ],
)
def test_examples(name, lines, capsys):
    path = EXAMPLES / f"{name}.py"
    runpy.run_path(str(path))
    printed = capsys.readouterr().out
    assert all(line in printed for line in lines), printed
    assert len(path.read_text().splitlines()) < 30


@fusion.pointwise
def Blend(a, b, *, share=0.5, squash=False):
    mixed = a * share + b * (1 - share)
    return maths.tanh(mixed) if squash else mixed


def test_a_custom_op_broadcasts_takes_attributes_and_fuses():
    np.testing.assert_allclose(run(Blend(share=0.25), X, W[0]), X / 4 + W[0] * 0.75, atol=1e-6)
    program = check(lambda x: Blend(squash=True)(x @ W, W[0]), X)
    assert fused(program) == ["MatMul + Blend"]


def test_redefining_an_op_changes_its_code():
    for factor in (2, 3):

        @fusion.pointwise
        def Scaled(x):
            return x * factor  # noqa: B023

        np.testing.assert_array_equal(run(Scaled(), X), X * factor)


def test_a_custom_op_that_ignores_an_input_still_broadcasts():
    @fusion.pointwise
    def First(a, b):
        return a

    np.testing.assert_array_equal(run(First(), W[0], X), np.broadcast_to(W[0], X.shape))


def ReLU(x):
    return x


def Varying(*xs):
    return xs[0]


def Reserved(x, *, kind=1.0):
    return x


def Branching(x):
    return x if x > 0 else -x


def WithNumPy(x):
    return np.sin(x)


def Nothing(x):
    pass


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (ReLU, "ReLU: a built-in op has this name"),
        (Varying, "write its parameters as"),
        (Reserved, "an attribute cannot be called 'kind'"),
        (Branching, "cannot branch on its values; use where"),
        (WithNumPy, "WithNumPy: its formula cannot be traced .* opweld.fusion.maths"),
        (Nothing, "its formula cannot be traced"),
        (3, "takes a function"),
    ],
)
def test_a_malformed_op_is_refused(function, message):
    with pytest.raises(OpweldError, match=message):
        run(fusion.pointwise(function)(), X)


def test_a_custom_op_checks_its_attributes_and_inputs():
    with pytest.raises(OpweldError, match="attribute share is 'half'; it must be a number"):
        Blend(share="half")
    with pytest.raises(OpweldError, match="got 1 inputs; it takes 2"):
        run(Blend(), X)


@fusion.define()
def product_alone():
    return having(ops.MatMul)


def test_fusions_are_chosen_for_one_compile():
    assert fused(compiled(layer, fusions=fusion.select(product_alone))) == ["MatMul", "ReLU"]
    assert fused(compiled(layer, fusions=fusion.select(without=["matmul"]))) == ["MatMul", "ReLU"]
    assert fused(compiled(layer)) == ["MatMul + ReLU"]


def test_or_for_all():
    fusion.register(product_alone)
    assert "MatMul  [product_alone]" in compiled(layer).explain()
    fusion.disable("product_alone", "matmul")
    assert fused(compiled(layer)) == ["MatMul", "ReLU"]
    fusion.enable("matmul")
    assert fused(compiled(layer)) == ["MatMul + ReLU"]


def test_a_match_that_no_kernel_takes_is_split_up_and_fused_again():
    @fusion.define()
    def two_layers():
        return having(ops.MatMul) >> having(ops.ReLU) >> having(ops.MatMul)

    graph, feed = build(lambda x: layer(x) @ W, X)
    program = opweld.compile(graph, fusions=fusion.select(two_layers))
    assert fused(program) == ["MatMul + ReLU", "MatMul"]
    assert "split up: " in program.explain() and "3 ops in 2 kernels" in program.explain()
    np.testing.assert_allclose(program.run(feed)["y0"], np.maximum(X @ W, 0) @ W, atol=1e-4)


def test_explain_says_what_stopped_a_near_miss():
    def leaky(x):
        scores = ops.MatMul(transpose_b=True)(x, x)
        return ops.SoftMax(axis=-1)(scores) @ x, scores

    miss = "near miss: attention stops at MatMul: its result is also an output of the graph"
    assert miss in compiled(leaky).explain()


@fusion.replacing(op(ops.Exp).of(named("x")) >> op(ops.Log))
def log_of_exp(x):
    return x


@fusion.replacing(op(ops.LeakyReLU, alpha=...).of(named("x")))
def wrongly_plain(x):
    return ops.ReLU()(x)


def test_a_replacement_changes_the_ops():
    program = compiled(lambda x: ops.Log()(ops.Exp()(x @ W)) + 1, fusions=fusion.select(log_of_exp))
    assert fused(program) == ["MatMul + Add"]


def test_verify_names_the_first_op_that_differs():
    def model(x):
        y = ops.LeakyReLU(alpha=0.0)(layer(x) @ W, name="harmless")
        return ops.Tanh()(ops.LeakyReLU(alpha=0.3)(y @ W, name="harmed") @ W) + x

    graph, feed = build(model, X)
    assert fusion.verify(graph, feed)
    verdict = fusion.verify(graph, feed, fusions=fusion.select(wrongly_plain))
    assert not verdict and verdict.culprit.name == "harmed"
    assert str(verdict).startswith("FAILED: LeakyReLU 'harmed' is the first op that differs")
    assert fusion.verify(graph, feed, fusions=fusion.select(wrongly_plain), tolerance=10)


def test_verify_allows_for_narrow_types():
    graph, feed = build(lambda x: ops.TypeCast()(x @ W, dtype="bf16"), X)
    assert fusion.verify(graph, feed).tolerance == 4 * 2.0**-8


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: fusion.disable("matmull"), "did you mean 'matmul'"),
        (lambda: fusion.select(without=["nothing"]), "there is no fusion 'nothing'"),
        (lambda: fusion.register(layer), "is not a fusion"),
        (lambda: compiled(layer, fusions=["matmul"]), "is not a fusion"),
        (lambda: fusion.register(fusion.Fusion("matmul", 1, "k", (having(),))), "built-in"),
        (lambda: fusion.define(layer), "with the parentheses"),
        (lambda: fusion.define()(lambda: ops.ReLU), "is not a pattern"),
        (lambda: fusion.define()(lambda: named("x")), "matches no op"),
        (lambda: fusion.define(engine="tpu")(having), "engine is 'tpu'"),
        (lambda: fusion.replacing(having(ops.SoftMax))(layer), "would ignore the attributes"),
        (lambda: fusion.replacing(op(ops.Exp).of(named("y")))(layer), "names y, but .* takes x"),
    ],
)
def test_misuse_is_refused(call, message):
    with pytest.raises(OpweldError, match=message):
        call()
