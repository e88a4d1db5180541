"""Each rule of the op set: a use that just passes, and the smallest change that trips it."""

import numpy as np
import pytest

from opweld import OpweldError, ops
from opweld.ir.graph import KINDS, TensorType, Value
from opweld.ops.positional import philox
from opweld.tensor.dims import Symbol
from opweld.tensor.dtypes import as_dtype
from tests.helpers import check, normal, run
from tests.ops.cases import CASES
from tests.ops.manual import ONEDNN_KINDS, PAGE, page


def test_every_kind_of_onednn_graph_exists():
    assert len(ONEDNN_KINDS) == 88
    assert set(CASES) | ONEDNN_KINDS <= set(KINDS)


def test_the_manual_is_current():
    assert PAGE.read_text() == page(), "run: python -m tests.ops.manual"


def tensor(text):
    """Such as "2 3" or "bf16 2 n". An array is a constant."""
    if not isinstance(text, str):
        return text
    words = text.split()
    dtype = words.pop(0) if words and len(words[0]) > 1 and words[0][0].isalpha() else "f32"
    return Value(
        TensorType(as_dtype(dtype), tuple(int(w) if w.isdigit() else Symbol(w) for w in words))
    )


def add(kind, inputs, outputs=None, **attributes):
    attributes = {name: value for name, value in attributes.items() if value is not ...}
    inputs = inputs.split(",") if isinstance(inputs, str) else inputs
    dtypes = outputs and [as_dtype(name) for name in outputs.split()]
    return KINDS[kind](**attributes).node([tensor(text) for text in inputs], dtypes, "here", 7)


WINDOW = {"kernel": (2, 2), "strides": (1, 1), "pads_begin": (0, 0), "pads_end": (0, 0)}
POOL = WINDOW | {"inputs": "1 4 4 3"}
UNPOOL = WINDOW | {"inputs": "1 3 3 3", "exclude_pad": True, "src_shape": (1, 4, 4, 3)}
RESIZE = {"inputs": "1 4 3", "mode": "linear", "sizes": (8,)}
AXES, SHAPE = np.int32([1]), np.int32([1, 4, 4, 3])


def narrow_parameters(kind, data, parameters, **attributes):
    def inputs(dtype):
        return [f"{dtype} 2 4"] * data + [f"bf16 {shape}" for shape in parameters]

    return kind, attributes | {"inputs": inputs("bf16")}, {"inputs": inputs("f32")}, "bf16 only if"


# The kind, a use that passes, changes that break one rule (... removes an attribute), the message.
RULES = [
    ("Add", {"inputs": "2,2"}, {"inputs": "2"}, "got 1 inputs; it takes 2"),
    ("ReLU", {"inputs": "2"}, {"outputs": "f32 f32"}, "got 2 outputs; it takes 1"),
    ("Exp", {"inputs": "f16 2"}, {"inputs": "s32 2"}, "src is s32; it must be one of"),
    ("Maximum", {"inputs": "f16 2,f16 2"}, {"inputs": "f16 2,2"}, "must have one type"),
    ("Add", {"inputs": "bf16 2,2"}, {"inputs": "s32 2,2"}, "are s32 and f32"),
    ("Divide", {"inputs": "2,2", "outputs": "bf16"}, {"outputs": "s32"}, "are f32 and s32"),
    ("Add", {"inputs": "2 1,3"}, {"inputs": "2 2,3"}, "do not broadcast"),
    ("Add", {"inputs": "2 1,3"}, {"auto_broadcast": "none"}, "differ"),
    ("Elu", {"inputs": "2", "alpha": 1}, {"alpha": ...}, "alpha is required"),
    ("Elu", {"inputs": "2", "alpha": 1}, {"beta": 1}, "no attribute 'beta'; it has alpha"),
    ("Elu", {"inputs": "2", "alpha": 1}, {"alpha": "1"}, "alpha is '1'; it must be a number"),
    ("Elu", {"inputs": "2", "alpha": 1}, {"alpha": 10**400}, "it must be a number"),
    (
        "Interpolate",
        {"inputs": "1 2 1", "mode": "linear", "scales": [2]},
        {"scales": [1e39]},
        "below",
    ),
    ("GELU", {"inputs": "2", "mode": "gelu_tanh"}, {"mode": "tanh"}, "one of 'gelu_erf'"),
    ("SoftPlus", {"inputs": "2", "beta": -1}, {"beta": 0}, "beta is 0"),
    ("SoftMax", {"inputs": "2 3", "axis": -2}, {"axis": -3}, r"not an axis of \[2, 3\]"),
    ("GenIndex", {"inputs": "2 3", "axis": 1}, {"axis": 2}, "not an axis"),
    ("ReduceSum", {"inputs": "2 3", "axes": (0, 1)}, {"axes": (0, 2)}, "not an axis"),
    ("ReduceSum", {"inputs": "2 3", "axes": (0, 1)}, {"axes": (1, -1)}, "twice"),
    ("ReduceL1", {"inputs": "2 3", "axes": ()}, {"axes": ...}, "exactly one .* neither"),
    ("ReduceL2", {"inputs": ["2 3", AXES]}, {"axes": (1,)}, "exactly one .* both"),
    ("ReduceMax", {"inputs": ["2 3", AXES]}, {"inputs": "2 3,s32 1"}, "must be a constant"),
    ("MaxPool", POOL, {"pads_end": (0, -1)}, "cannot be negative"),
    ("MaxPool", POOL | {"dilations": (1,) * 12}, {"dilations": (1,) * 11}, "one length"),
    ("MaxPool", POOL | {"kernel": (4, 4)}, {"kernel": (4, 5)}, "does not fit"),
    ("MaxPoolBackward", WINDOW | {"inputs": "1 4 4 3,1 3 3 3"}, {"dilations": (1,)}, "one length"),
    ("MaxPoolBackward", WINDOW | {"inputs": "1 4 4 3,1 3 3 3"}, {"kernel": (2, 3)}, "diff_dst is"),
    ("AvgPoolBackward", UNPOOL, {"pads_begin": (-1, 0)}, "cannot be negative"),
    ("AvgPoolBackward", UNPOOL, {"src_shape": ...}, "src_shape is required"),
    ("AvgPoolBackward", UNPOOL, {"src_shape": (1, 4, 4, 2)}, "diff_dst is"),
    (
        "AvgPoolBackward",
        UNPOOL | {"inputs": ["1 3 3 3", SHAPE], "src_shape": ...},
        {"inputs": "1 3 3 3"},
        "src_shape is required",
    ),
    narrow_parameters("BatchNormInference", 1, "4444", epsilon=0.1),
    narrow_parameters("BatchNormForwardTraining", 1, "44", epsilon=0.1),
    narrow_parameters("BatchNormTrainingBackward", 2, "44", epsilon=0.1),
    narrow_parameters("LayerNorm", 1, "44"),
    narrow_parameters("LayerNormBackward", 2, "224"),
    narrow_parameters("GroupNorm", 1, "44", groups=2),
    narrow_parameters("RMSNorm", 1, "4"),
    (
        "LayerNorm",
        {"inputs": "bf16 2 4", "outputs": "bf16 bf16 bf16", "use_affine": False},
        {"inputs": "2 4", "outputs": "f32 bf16 bf16"},
        "mean is bf16 but src is f32",
    ),
    ("LayerNorm", {"inputs": "2 4,4,4", "outputs": "f32 f32 f32"}, {"outputs": "f32"}, "keep_st"),
    ("LayerNorm", {"inputs": "2 4,4,4"}, {"inputs": "2 4,4"}, "use_affine=True"),
    ("LayerNorm", {"inputs": "2 4,4,4"}, {"inputs": "2 4,4,2"}, r"beta is \[2\]; it must be \[4\]"),
    ("RMSNorm", {"inputs": "2 4", "epsilon": 0}, {"epsilon": -1e-9}, "cannot be negative"),
    ("GroupNorm", {"inputs": "2 4,4,4", "groups": 4}, {"outputs": "f32"}, "keep_stats=True"),
    ("GroupNorm", {"inputs": "2 4,4,4", "groups": 4}, {"groups": 3}, "must divide"),
    ("GroupNorm", {"inputs": "2 4,4,4", "groups": 1}, {"groups": 0}, "must be positive"),
    ("LayerNormBackward", {"inputs": "2 4,2 4,2,2,4"}, {"outputs": "f32"}, "use_affine=True"),
    ("LayerNormBackward", {"inputs": "2 4,2 4,2,2,4"}, {"inputs": "2 4,2 4,2,2"}, "gamma goes"),
    ("SoftMax", {"inputs": "f16 2 3", "outputs": "f32"}, {"outputs": "bf16"}, "only if one is f32"),
    (
        "SoftMaxBackward",
        {"inputs": "bf16 2 3,bf16 2 3", "outputs": "f32"},
        {"inputs": "2 3,2 3", "outputs": "bf16"},
        "that type, or f32",
    ),
    ("TypeCast", {"inputs": "f16 2", "outputs": "f32"}, {"outputs": "f16"}, "must change"),
    ("TypeCast", {"inputs": "f16 2", "outputs": "f32"}, {"outputs": "bf16"}, "one must be f32"),
    ("Reorder", {"inputs": "f16 2", "outputs": "f16"}, {"outputs": "f32"}, "must have one type"),
    ("Interpolate", RESIZE, {"scales": (2,)}, "sizes and scales, and has both"),
    ("Interpolate", RESIZE, {"sizes": ...}, "sizes and scales, and has neither"),
    ("Interpolate", {"inputs": ["1 4 3", AXES], "mode": "nearest"}, {"scales": (2,)}, "both"),
    ("Interpolate", RESIZE, {"sizes": (8, 8)}, "one entry for each"),
    ("Interpolate", RESIZE | {"sizes": (1,)}, {"sizes": (0,)}, "neither may be empty"),
    (
        "Interpolate",
        {"inputs": "1 n 3", "mode": "linear", "scales": (1.5,)},
        {"scales": (1.1,)},
        "give sizes",
    ),
    ("InterpolateBackward", RESIZE | {"inputs": "1 4 3,1 8 3"}, {"scales": (2,)}, "both"),
    ("InterpolateBackward", RESIZE | {"inputs": "1 4 3,1 8 3"}, {"sizes": (7,)}, "diff_dst is"),
    ("BiasAdd", {"inputs": "2 3 4,4"}, {"data_format": "NCX"}, r"bias is \[4\]; it must be \[3\]"),
    (
        "PReLU",
        {"inputs": "2 3 4,3", "data_format": "NCX"},
        {"per_channel_broadcast": False},
        "slope",
    ),
    ("ReLUBackward", {"inputs": "2 3,2 3"}, {"inputs": "2 3,1 3"}, "diff_dst is"),
    ("Dropout", {"inputs": "4,s64 1,s64,1"}, {"inputs": "4,s64 2,s64,1"}, "seed is .* one number"),
]


@pytest.mark.parametrize(("kind", "fine", "change", "message"), RULES, ids=[r[0] for r in RULES])
def test_a_rule(kind, fine, change, message):
    assert add(kind, **fine).outputs
    with pytest.raises(OpweldError, match=f"^{kind}.*{message}"):
        add(kind, **fine | change)


def test_an_error_names_the_op():
    with pytest.raises(OpweldError, match=r"^Add 'here' \(id 7\): shapes \[2\] and \[3\]"):
        add("Add", "2,3")


def test_a_constant_input_becomes_the_attribute():
    node = add("ReduceSum", ["2 3", AXES])
    assert (node.op, len(node.inputs), node.outputs[0].shape) == (ops.ReduceSum(axes=[1]), 1, (2,))


def test_mixed_inputs_give_f32():
    a, b = normal(20).astype(np.float16), normal(20, seed=1)
    np.testing.assert_array_equal(run(ops.Multiply(), a, b), a.astype(np.float32) * b, strict=True)


def test_mixed_inputs_still_need_an_output():
    with pytest.raises(OpweldError, match="got 0 outputs"):
        ops.Multiply().node([np.ones(2, np.float32), np.ones(2, np.float16)], [])


def test_philox_gives_its_published_answer():
    counter, key = [0x243F6A88, 0x85A308D3, 0x13198A2E, 0x03707344], [0xA4093822, 0x299F31D0]
    assert philox(counter, key) == [0xD16CFE09, 0x94FDCCEB, 0x5001E420, 0x24126EA1]


@pytest.mark.parametrize("offset", [0, 9])
def test_dropout_keeps_its_share_and_the_mean(offset):
    scalars = np.array(1), np.array(offset), np.float32(0.25)
    result = run(lambda x: ops.Dropout()(x, *scalars), np.ones(40_000, np.float32))
    assert set(result) == {0, np.float32(1 / 0.75)}
    assert result.mean() == pytest.approx(1, abs=0.02)


EXTREMES = np.float32([-np.inf, -1e30, -100, -0.0, 100, 1e30, np.inf, np.nan])


@pytest.mark.parametrize(
    ("op", "expected"),
    [
        (ops.SoftPlus(), [0, 0, 0, np.log(2), 100, 1e30, np.inf, np.nan]),
        (ops.Mish(), [np.nan, 0, 0, 0, 100, 1e30, np.inf, np.nan]),
        (ops.Elu(alpha=2), [-2, -2, -2, 0, 100, 1e30, np.inf, np.nan]),
        (lambda x: ops.GELUBackward()(x, np.ones(8, np.float32)), [0, 0, 0, 0.5, 1, 1, 1, np.nan]),
        (lambda x: ops.MishBackward()(x, np.ones(8, np.float32)), [0, 0, 0, 0.6, 1, 1, 1, np.nan]),
    ],
)
def test_activations_at_extremes(op, expected):
    np.testing.assert_allclose(run(op, EXTREMES), expected, rtol=1e-6, atol=1e-30)


def test_interpolation_leaves_an_infinity_where_it_is():
    resize = ops.Interpolate(mode="linear", scales=[3], data_format="NCX")
    check(resize, np.float32([[[1, np.inf, 2, 3]]]))


@pytest.mark.parametrize(
    ("seed", "offset", "mask"),
    [
        (7, 0, "1111000011111111000000001111000000001"),
        (-5, 8589934593, "1110101101011101001110010011101100101"),
    ],
)
def test_dropout_has_the_mask_of_onednn_3_13(seed, offset, mask):
    scalars = np.array(seed), np.array(offset), np.float32(0.4)
    result = run(lambda x: ops.Dropout()(x, *scalars), np.ones(len(mask), np.float32))
    assert (result > 0).tolist() == [bit == "1" for bit in mask]
