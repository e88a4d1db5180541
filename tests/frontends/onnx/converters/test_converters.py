"""What ONNX's node tests leave out: older opsets, free sizes and functions."""

import numpy as np
import onnx
import pytest

import opweld
from tests.frontends.onnx.writing import agree, model, one_node
from tests.helpers import normal

X, IMAGE = normal(2, 3, 4), normal(1, 4, 5, 7)


def ints(*values):
    return np.array(values, np.int64)


def floats(*values):
    return np.array(values, np.float32)


@pytest.mark.parametrize(
    ("op", "opset", "inputs", "attributes"),
    [
        ("Softmax", 11, [X], {}),
        ("LogSoftmax", 11, [X], {"axis": 0}),
        ("Hardmax", 11, [X], {}),
        ("Clip", 7, [X], {"min": -0.5}),
        ("Pad", 7, [X], {"pads": [0, 1, 2, 0, -1, 1], "value": 3.0}),
        ("Slice", 9, [X], {"starts": [1, -3], "ends": [9, -1], "axes": [1, 2]}),
        ("Squeeze", 11, [IMAGE], {}),
        ("ReduceSum", 11, [X], {"axes": [1], "keepdims": 0}),
        ("Upsample", 7, [IMAGE], {"scales": [1.0, 1.0, 2.0, 3.0]}),
        ("Upsample", 9, [IMAGE, floats(1, 1, 2, 1.5)], {"mode": "linear"}),
        ("Resize", 10, [IMAGE, floats(1, 1, 0.6, 1.7)], {}),
        ("Resize", 13, [IMAGE, None, floats(1, 1, 1.4, 1.3)], {"mode": "cubic"}),
        ("OneHot", 9, [ints(0, 2, 7), ints(3), floats(0, 1)], {}),
        ("BatchNormalization", 9, [X, *np.abs(normal(4, 3))], {}),
        ("Pow", 15, [ints(3, -2, 7), ints(20, 5, 0)], {}),
        ("Einsum", 12, [X, normal(4, 5), normal(5, 2)], {"equation": "a...i,ij,ja->..."}),
        ("ConvTranspose", 11, [IMAGE, normal(4, 3, 3, 2)], {"group": 2, "strides": [2, 3]}),
    ],
)
def test_an_op_means_what_its_opset_says(op, opset, inputs, attributes):
    agree(*one_node(op, {f"x{i}": x for i, x in enumerate(inputs)}, opset=opset, **attributes))


@pytest.mark.parametrize(
    "nodes",
    [
        'y = Resize <mode = "linear"> (x, , twice)',
        'y = Resize <mode = "nearest", nearest_mode = "floor"> (x, , twice)',
        'y = Pad <mode = "reflect"> (x, pads)',
        'y = Pad <mode = "edge"> (x, pads)',
        "y = Pad (x, pads)",
        "y = Trilu <upper = 0> (x)",
        "y = CumSum <reverse = 1, exclusive = 1> (x, three)",
        "y, i = TopK <axis = 2> (x, two)",
        "y = Tile (x, repeats)",
        "y = Hardmax (x)",
        "y = LpPool <kernel_shape = [2, 2]> (x)",
        'y = Einsum <equation = "bchw,bchv->bcwv"> (x, x)',
        "s = Shape (x) \n n = Gather (s, three) \n r = Range (zero, n, one) \n"
        "f = Cast <to = 1> (r) \n y = Add (x, f)",
    ],
)
def test_one_program_serves_every_image_size(nodes):
    tables = {"twice": floats(1, 1, 2, 2), "pads": ints(0, 0, 1, 2, 0, 0, 2, 0), "two": ints(2)}
    tables |= {"repeats": ints(2, 1, 1, 2), "zero": 0, "one": 1, "three": 3}
    source = model(f"(float[n, 3, h, w] x) => (float[a, b, c, d] y) {{ {nodes} }}", **tables)
    program = agree(source, {"x": normal(1, 3, 4, 3)}, {"x": normal(2, 3, 9, 21)})
    assert program.explanation is program.general.explanation


@pytest.mark.parametrize(
    ("op", "gates", "attributes"),
    [
        ("RNN", 1, {}),
        ("RNN", 1, {"activations": ["Tanh", "Sigmoid"]}),
        ("GRU", 3, {}),
        ("GRU", 3, {"linear_before_reset": 1}),
        ("LSTM", 4, {}),
    ],
)
def test_recurrent_layers_take_any_length_and_ragged_batches(op, gates, attributes):
    def feed(time, *lengths):
        states = {
            name: normal(2, len(lengths), 37, seed=ord(name)) for name in "hc"[: 1 + gates // 4]
        }
        return {"x": normal(time, len(lengths), 5), "n": np.array(lengths, np.int32)} | states

    weights = {"w": normal(2, gates * 37, 5), "r": normal(2, gates * 37, 37) / 8}
    weights["b"] = normal(2, gates * 74)
    first = feed(6, 6, 2, 4)
    source, _ = one_node(
        op,
        {"x": first["x"]} | weights | first,
        ["y", "yh", "yc"][: 2 + gates // 4],
        fixed=weights,
        free={"x": ["t", "b", 5], "n": ["b"], "h": [2, "b", 37], "c": [2, "b", 37]},
        direction="bidirectional",
        hidden_size=37,
        **attributes,
    )
    program = agree(source, first, feed(11, 9), feed(3, 0, 3, 0, 1))
    assert program.explanation is program.general.explanation


def test_functions_pass_on_attributes_defaults_and_omitted_inputs():
    source = model("""(float[n, 4] x) => (float[n, 4] y) {
            a = local.Outer <slope = 0.25> (x)
            y = local.Inner (a)
        }
        <domain: "local", opset_import: ["" : 18, "local" : 1]>
        Outer <slope> (x) => (y) { y = local.Inner <alpha: float = @slope> (x) }
        <domain: "local", opset_import: ["" : 18]>
        Inner <alpha: float = 0.5> (x, low) => (y) {
            a = LeakyRelu <alpha: float = @alpha> (x)
            y = Clip (a, low)
        }""")
    result = opweld.compile(source).run({"x": [[-8, -16, 0, 2]]})["y"]
    assert result.tolist() == [[-1, -2, 0, 2]]


def test_celu_keeps_a_scalar_a_scalar():
    agree(*one_node("Celu", {"x": np.float32(-1.5)}, alpha=2.0))


@pytest.mark.parametrize("order", [0, 1])
@pytest.mark.parametrize("shape", [(2, 3, 7), (2, 3, 5, 6), (2, 2, 4, 5, 3)])
def test_max_pool_gives_the_positions_of_its_results(shape, order):
    rank = len(shape) - 2
    window = f"kernel_shape = {[2] * rank}, strides = {[2] * rank}, pads = {[1] * 2 * rank}"
    node = f"y, i = MaxPool <{window}, storage_order = {order}> (x)"
    agree(model(f"(float{list(shape)} x) => (y, i) {{ {node} }}"), {"x": normal(*shape)})


@pytest.mark.parametrize("order", [0, 1])
def test_a_window_of_nothing_but_padding_has_no_position(order):
    window = {"kernel_shape": [2, 1], "dilations": [3, 1], "pads": [1, 0, 1, 0]}
    source, feed = one_node(
        "MaxPool", {"x": normal(1, 2, 2, 3)}, "yi", storage_order=order, **window
    )
    assert opweld.compile(source).run(feed)["i"].tolist() == [[[[-1] * 3]] * 2]


@pytest.mark.parametrize("op", ["MaxPool", "AveragePool"])
@pytest.mark.parametrize("free", [None, {"x": (1, 1, "n")}])
def test_the_only_window_may_overhang_in_ceil_mode(op, free):
    x, window = np.float32([[[1, 2]]]), {"kernel_shape": [3], "strides": [2], "ceil_mode": 1}
    made, feed = one_node(op, {"x": x}, free=free, **window)
    assert agree(made, feed).run(feed)["y"].item() == (2 if op == "MaxPool" else 1.5)


def test_resizing_along_an_empty_list_of_axes_takes_them_all():
    inputs = {"x": normal(2, 3), "roi": None, "scales": np.float32([2, 2])}
    made, feed = one_node("Resize", inputs, fixed=["scales"])
    made.graph.node[0].attribute.add(name="axes", type=onnx.AttributeProto.INTS)
    assert agree(made, feed).run(feed)["y"].shape == (4, 6)


@pytest.mark.parametrize("limit", [2**63, 2**64 - 1])
def test_a_size_is_compared_with_a_large_unsigned_number(limit):
    text = "(float[n] x) => (uint64[1] y) { s = Shape(x) u = Cast <to = 13> (s) y = Min(u, most) }"
    agree(model(text, most=np.uint64([limit])), {"x": normal(3)})


def test_a_cumulative_sum_of_nothing_takes_no_time():
    text = "(float[a, b, c] x) => (float[a, b, c] y) { y = CumSum(x, axis) }"
    x = np.empty((1 << 23, 1 << 23, 0), np.float32)
    assert opweld.compile(model(text, axis=1)).run({"x": x})["y"].shape == x.shape
