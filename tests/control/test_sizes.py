"""Whatever a model does with sizes, one program serves all its inputs."""

import numpy as np
import pytest

import opweld
from tests.frontends.onnx.writing import agree, model, one_node
from tests.helpers import normal

NUMBERS = {name: [n] for n, name in enumerate(["zero", "one", "two", "three", "four"])}
FORMS = {
    "pad to a skip connection": """
        p = MaxPool <kernel_shape = [2], strides = [2]> (x)
        u = ConvTranspose <strides = [2]> (p, w)  m = Shape <start = 2> (u)
        d = Sub (n, m)  h = Div (d, two)  r = Sub (d, h)  pads = Concat <axis = 0> (h, r)
        padded = Pad (u, pads, , two)  y = Concat <axis = 1> (x, padded)""",
    "pad to a multiple": """
        r = Mod (n, four)  d = Sub (four, r)  m = Mod (d, four)  pads = Concat <axis = 0> (zero, m)
        p = Pad (x, pads, , two)  s = Constant <value_ints = [0, 0, -1, 4]> ()
        y = Reshape (p, s)""",
    "half of one less": "m = Sub (n, one)  h = Div (m, two)  y = Slice (x, h, n, two)",
    "a shape compared with -1": """
        c = Conv (x, w)  s = Shape (c)  minus = Neg (one)  e = Equal (s, minus)
        t = Where (e, one, s)  first = Slice (c, zero, one, two)  y = Expand (first, t)""",
    "floats": """
        f = Cast <to = 1> (n)  k = Constant <value_float = 0.7> ()  g = Mul (f, k)  c = Ceil (g)
        m = Cast <to = 7> (c)  y = Slice (x, zero, m, two)""",
    "a limit": "m = Constant <value_ints = [50]> ()  y = Slice (x, zero, m, two)",
    "same convolutions": " ".join(
        f'{b} = Conv <strides = [2], auto_pad = "SAME_UPPER"> ({a}, w)'
        for a, b in zip("xabcde", "abcdey", strict=True)
    ),
    "ceil pools": " ".join(
        f"{b} = MaxPool <kernel_shape = [3], strides = [2], pads = [1, 1], ceil_mode = 1> ({a})"
        for a, b in zip("xabcde", "abcdey", strict=True)
    ),
    "a branch on the length": """
        m = Constant <value_ints = [20]> ()  long = Greater (n, m)
        k = If (long) <then_branch = t () => (a) { a = Neg (w) },
                       else_branch = e () => (b) { b = Abs (w) }>
        y = Conv (x, k)""",
    "an odd scale": """
        s = Constant <value_floats = [1.0, 1.0, 1.3]> ()  y = Resize <mode = "linear"> (x, , s)""",
    "a computed scale": """
        f = Cast <to = 1> (n)  k = Constant <value_floats = [40.0]> ()  r = Div (k, f)
        same = Constant <value_floats = [1.0, 1.0]> ()  s = Concat <axis = 0> (same, r)
        y = Resize (x, , s)""",
    "a clamped k": "k = Min (n, four)  y, at = TopK (x, k)",
}


@pytest.fixture(autouse=True)
def checking(monkeypatch):
    monkeypatch.setenv("OPWELD_CHECK_BOUNDS", "1")


@pytest.mark.parametrize("form", FORMS)
def test_arithmetic_on_sizes(form):
    text = f"(float[b, 3, length] x) => (y) {{ n = Shape <start = 2> (x) {FORMS[form]} }}"
    feeds = (
        {"x": normal(b, 3, n)} for b, n in [(1, 64), (2, 2), (1, 3), (3, 21), (1, 51), (1, 333)]
    )
    agree(model(text, w=normal(3, 3, 2) / 2, **NUMBERS), *feeds, frozen=True)


@pytest.mark.parametrize(
    ("op", "given"),
    [
        ("Reshape", [[3, 4], [-1, 2], [0, -1], [1, 12]]),
        ("Expand", [[2, 6], [1, 1], [1, 6]]),
        ("Tile", [[1, 1], [3, 2], [0, 1]]),
        ("Pad", [[0, 0, 0, 0], [1, 2, 3, 0], [-1, 2, 0, -3]]),
        ("TopK", [[1], [6], [3]]),
    ],
)
def test_small_inputs_are_sizes(op, given):
    outputs = ["y", "at"] if op == "TopK" else ["y"]
    source, feed = one_node(op, {"x": normal(2, 6), "s": np.array(given[0])}, outputs)
    agree(source, *(feed | {"s": np.array(s)} for s in given), frozen=True)


def test_bounds_of_a_slice_as_inputs():
    text = "(float[n] x, int64[1] a, int64[1] b) => (y) { y = Slice (x, a, b) }"
    ends = [0, 2, -3, 99, -99, 2**63 - 1, -(2**63)]
    pairs = [{"a": np.array([a]), "b": np.array([b])} for a in ends for b in ends]
    agree(model(text), *({"x": normal(n)} | pair for n in (0, 7) for pair in pairs), frozen=True)


def test_shapes_from_data():
    text = """(float[n] x) => (range, filled, repeated) {
        most = ReduceMax <keepdims = 0> (x)  zero = Constant <value_float = 0.0> ()
        half = Constant <value_float = 0.5> ()  range = Range (zero, most, half)
        top = ReduceMax (x)  size = Abs (top)  count = Cast <to = 7> (size)
        filled = ConstantOfShape (count)  repeated = Tile (x, count) }"""
    feeds = ({"x": np.float32(x)} for x in ([1, 3.2], [-2], [0.1] * 99, [700, 1]))
    agree(model(text), *feeds, frozen=True)


@pytest.mark.parametrize("count", [2**40, 2**62, -1])
def test_an_impossible_count_is_a_clear_error_and_harms_no_later_run(count):
    program = opweld.compile(model("(int64[2] s) => (y) { y = ConstantOfShape (s) }"))
    with pytest.raises(opweld.OpweldError, match=r"ConstantOfShape|bytes"):
        program.run({"s": [count, 4]})
    assert program.run({"s": [2, 3]})["y"].shape == (2, 3)


def test_the_total_length_of_grouped_attention_as_an_input():
    text = """(float[1, n, 32] q, float[1, n, 16] k, float[1, 1, p, 16] pk, int32[1] last,
        int32 total) => (y, keys, values) { y, keys, values = com.microsoft.GroupQueryAttention
            <num_heads = 2, kv_num_heads = 1> (q, k, k, pk, pk, last, total) }"""

    def feed(past, new):
        arrays = {"q": normal(1, new, 32), "k": normal(1, new, 16), "pk": normal(1, 1, past, 16)}
        return arrays | {
            "last": np.int32([past + new - 1]),
            "total": np.array(past + new, np.int32),
        }

    agree(model(text), feed(0, 5), feed(5, 1), feed(6, 1), feed(70, 1), frozen=True)
