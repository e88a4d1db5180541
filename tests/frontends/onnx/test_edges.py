"""Large integers, sizes in narrow types, limits and empty lists."""

import itertools

import numpy as np
import onnx
import onnx.reference
import pytest

import opweld
from opweld.frontends.onnx import Model
from opweld.ir.interpreter import run_reference
from opweld.ir.signature import ShapeError
from tests.frontends.onnx.writing import agree, model, one_node
from tests.helpers import assert_close, normal

MOST, LEAST = 2**63 - 1, -(2**63)


def computed(op, *inputs, fixed=(), **attributes):
    source, feed = one_node(op, dict(zip("abc", inputs, strict=False)), fixed=fixed, **attributes)
    return opweld.compile(source).run(feed)["y"]


@pytest.mark.parametrize("fixed", ["", "ab"])
@pytest.mark.parametrize(
    ("base_type", "exponent_type", "rows"),
    [
        (
            "int64",
            "float32",
            [
                *(
                    (4097, 2, 16785409),
                    (3, 39, 3**39),
                    (-7, 21, -(7**21)),
                    (2**53 + 1, 1, 2**53 + 1),
                ),
                *(
                    ((2**24 + 1) ** 2, 0.5, 2**24 + 1),
                    (10**8, 1.75, 10**14),
                    (10**5, 1.5, 31622776),
                ),
                *((2, -1, 0), (-1, -3, -1), (-1, 1001, -1), (0, 0, 1), (2, 63, MOST)),
                *((-2, 99, LEAST), (-8, 0.5, 0), (5, np.nan, 0), (1, np.inf, 1)),
            ],
        ),
        ("int32", "float64", [(46340, 2, 46340**2), (27, 1 / 3, 3), (2, 40, 2**31 - 1)]),
        ("int32", "int64", [(3, 19, 3**19), (2, 2**32 + 1, 0), (2, 1 - 2**32, 0)]),
        (
            "float32",
            "int64",
            [(-1, 2**24 + 1, -1), (-1, MOST, -1), (-1, LEAST, 1), (-2, -3, -0.125), (0, 5000, 0)],
        ),
        ("float32", "float64", [(-1, 2**24 + 1, -1), (4, 2.5, 32), (2, np.inf, np.inf)]),
    ],
)
def test_powers_of_mixed_types_keep_every_digit(base_type, exponent_type, rows, fixed):
    bases, exponents, expected = zip(*rows, strict=True)
    operands = np.array(bases, base_type), np.array(exponents, exponent_type)
    result = computed("Pow", *operands, fixed=fixed)
    assert (result.dtype, result.tolist()) == (base_type, list(expected))


@pytest.mark.parametrize("exponent", [2**24 + 1, 2**53 + 1])
def test_a_constant_exponent_stays_odd(exponent):
    assert computed("Pow", np.float32([-1]), exponent, fixed="b").tolist() == [-1]


@pytest.mark.parametrize("fixed", ["", "a"])
def test_a_mean_of_integers_does_not_overflow(fixed):
    assert computed("ReduceMean", [2**62] * 2, fixed=fixed).tolist() == [2**62]


@pytest.mark.parametrize(
    "nodes",
    [
        "y = Cast <to = 12> (d)",
        "u = Cast <to = 12> (d)  y = Cast <to = 7> (u)",
        "u = Cast <to = 13> (d)  v = Cast <to = 13> (n)  y = Less (u, v)",
        "u = Cast <to = 12> (n)  v = Sub (u, five)  y = Div (v, five)",
        "u = Cast <to = 12> (n)  v = Sub (u, five)  y = Max (v, five)",
        "u = Cast <to = 6> (n)  v = Mul (u, large)  y = Cast <to = 7> (v)",
        "u = Cast <to = 6> (n)  v = Mul (u, large)  w = Sub (u, u)  y = Less (v, w)",
        "u = Mul (n, word)  v = Cast <to = 6> (u)  y = Cast <to = 7> (v)",
        "u = Mul (n, huge)  y = Div (u, two)",
        "u = Concat <axis = 0> (n, word)  v = Cast <to = 6> (u)  y = Cast <to = 7> (v)",
        "u = Cast <to = 3> (n)  y = Cast <to = 7> (u)",
        "u = Cast <to = 9> (d)  y = Cast <to = 7> (u)",
        "y = Div (d, two)",
        "y = Mod (d, two)",
    ],
)
def test_arithmetic_on_sizes_wraps_in_its_type(nodes):
    numbers = {"four": [4], "two": [2], "word": [2**32 - 1], "huge": [2**62]}
    numbers |= {"five": np.uint32([5]), "large": np.int32([2**30])}
    source = model(
        f"(float[k] x) => (y) {{ n = Shape (x)  d = Sub (n, four)  {nodes} }}", **numbers
    )
    program = opweld.compile(source)
    evaluator = onnx.reference.ReferenceEvaluator(source)
    for feed in ({"x": normal(size)} for size in (1, 2, 4, 200)):
        np.testing.assert_array_equal(
            program.run(feed)["y"], evaluator.run(None, feed)[0], strict=True
        )


def test_sizes_that_pass_through_int32_need_one_program():
    nodes = "n = Shape (x)  u = Cast <to = 6> (n)  v = Cast <to = 7> (u)  y = Expand (w, v)"
    source = model(f"(float[k] x) => (y) {{ {nodes} }}", w=normal(1))
    program = agree(source, {"x": normal(3)}, {"x": normal(7)})
    assert program.explanation is program.general.explanation


@pytest.mark.parametrize("upper", [0, 1])
@pytest.mark.parametrize("fixed", ["", "b"])
@pytest.mark.parametrize("k", [MOST, LEAST])
def test_a_diagonal_beyond_the_matrix_keeps_all_or_nothing(k, fixed, upper):
    x = normal(3, 4)
    result = computed("Trilu", x, k, fixed=fixed, upper=upper)
    np.testing.assert_array_equal(result, x * ((k < 0) == upper))


def test_an_attention_window_without_end():
    q, k = normal(1, 2, 3, 4), normal(1, 2, 5, 4)
    wide = computed("Attention", q, k, k, opset=25, left_window_size=MOST, right_window_size=MOST)
    assert_close(wide, computed("Attention", q, k, k, opset=25))


def sliced(size, start, end, step):
    text = f"(int64[{size}] x) => (y) {{ y = Slice (x, start, end, axis, step) }}"
    return model(text, start=[start], end=[end], axis=[0], step=[step])


def positions(size, start, end, step):
    """By the standard. Unlike in Python, a start before the axis is its first element."""
    return list(range(size)[max(start, -size) : end : step])


@pytest.mark.parametrize("step", [1, 3, MOST, -1, -3, LEAST])
def test_a_slice_of_a_free_axis_is_right_at_every_size_that_it_accepts(step):
    bounds = [0, 2, 65, 2**31 - 1, MOST, -1, -64, -65, LEAST]
    for start, end in itertools.product(bounds, bounds):
        imported = Model(sliced("n", start, end, step))
        general = imported.graph({}, {})
        for size in (0, 1, 3, 64, 70):
            feed = {"x": np.arange(size)}
            try:
                result = run_reference(general, feed)
            except ShapeError:
                result = run_reference(imported.graph({"x": (size,)}, {}), feed)
            assert result["y"].tolist() == positions(size, start, end, step), (size, start, end)


@pytest.mark.parametrize("bounds", [(1, MOST, MOST), (-1, LEAST, LEAST), (-70, 66, 2)])
def test_compiled_slices_of_a_free_axis(bounds):
    program = opweld.compile(sliced("n", *bounds))
    for size in (1, 5, 100):
        assert program.run({"x": np.arange(size)})["y"].tolist() == positions(size, *bounds)


def test_sizes_can_be_sliced_at_a_free_position():
    nodes = "s = Shape (x)  n = Shape <end = 1> (x)  m = Add (n, one)  y = Slice (s, n, m)"
    source = model(f"(float[a, b, 5] x) => (y) {{ {nodes} }}", one=[1])
    agree(source, *({"x": normal(a, 4, 5)} for a in (1, 2, 3)))


def test_a_bound_inside_a_very_long_axis_is_not_its_end():
    size, bounds = 2**32, (2**31, 2**31 + 5, 1)
    assert Model(sliced(size, *bounds)).graph({}, {}).outputs["y"].shape == (5,)
    graph = Model(sliced("n", *bounds)).graph({}, {})
    (symbol,) = graph.inputs["x"].shape
    assert not all(rule.holds({symbol: size}) for rule in graph.assumptions)


@pytest.mark.parametrize("fixed", ["", "b"])
@pytest.mark.parametrize("op", ["Squeeze", "Unsqueeze", "ReduceSum", "ReduceLogSumExp"])
def test_an_empty_tensor_of_axes(op, fixed):
    agree(*one_node(op, {"a": normal(1, 3), "b": np.zeros(0, np.int64)}, fixed=fixed))


@pytest.mark.parametrize(
    ("op", "shapes", "name", "attributes"),
    [
        ("Squeeze", [(1, 3, 1)], "axes", {}),
        (
            "com.microsoft.Attention",
            [(1, 3, 4), (4, 12), (12,)],
            "qkv_hidden_sizes",
            {"num_heads": 2},
        ),
        ("GRU", [(2, 1, 3), (1, 6, 3), (1, 6, 2)], "activations", {"hidden_size": 2}),
    ],
)
def test_an_empty_attribute_means_the_default(op, shapes, name, attributes):
    inputs = {f"x{i}": normal(*shape) for i, shape in enumerate(shapes)}
    source, feed = one_node(op, inputs, opset=11, **attributes)
    kind = onnx.AttributeProto.STRINGS if name == "activations" else onnx.AttributeProto.INTS
    source.graph.node[0].attribute.add(name=name, type=kind)
    agree(source, feed)


def test_an_axis_that_is_listed_twice_is_reduced_once():
    agree(*one_node("ReduceSum", {"a": normal(2, 3), "b": [0, -2]}))
