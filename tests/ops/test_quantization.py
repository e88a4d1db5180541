import ml_dtypes
import numpy as np
import pytest

import opweld
from opweld import OpweldError, ops
from tests.helpers import build, check, normal, run


@pytest.mark.parametrize(("dtype", "top"), [("f8_e4m3", 448), ("f8_e5m2", 57344)])
def test_eight_bit_floats_saturate_and_keep_fractions(dtype, top):
    x = np.float32([0.25, 1e9, -np.inf, np.nan])
    result = run(lambda x: ops.Quantize(scales=[2])(x, dtype=dtype), x).astype(np.float32)
    np.testing.assert_array_equal(result, [0.125, top, -top, np.nan])


@pytest.mark.parametrize("axis", [0, 1, -1])
@pytest.mark.parametrize("dtype", ["s8", "u8"])
def test_per_channel_round_trip(axis, dtype):
    x = normal(3, 4, 19) * 40
    scales, zps = np.exp2(np.arange(x.shape[axis]) % 3 - 1), np.arange(x.shape[axis])
    shared = {"scales": scales, "zps": zps, "qtype": "per_channel", "axis": axis}
    s, z = (np.moveaxis(v.reshape(-1, 1, 1), 0, axis) for v in (scales, zps))
    codes = np.clip(np.rint(x / s) + z, *{"s8": (-128, 127), "u8": (0, 255)}[dtype])
    result = run(lambda x: ops.Dequantize(**shared)(ops.Quantize(**shared)(x, dtype=dtype)), x)
    np.testing.assert_array_equal(result, (codes - z) * s)


def test_groups_with_scales_as_inputs():
    codes = np.arange(-8, 8).repeat(6).reshape(4, 24).astype(ml_dtypes.int4)
    scales, zps = normal(2, 3), np.int8([[1, 2, 3], [-1, 0, 1]])
    op = ops.DynamicDequantize(qtype="per_group", group_shape=(2, 8))
    s, z = (v.repeat(2, 0).repeat(8, 1) for v in (scales, zps))
    np.testing.assert_array_equal(run(op, codes, scales, zps), (codes.astype(np.int8) - z) * s)
    check(
        lambda x, s, z: ops.DynamicQuantize()(x, s, z, dtype="u8"),
        normal(5, 9),
        np.float32([0.25]),
        np.int32([7]),
    )


def test_groups_are_decoded_at_positions_that_come_from_a_table():
    def resized(codes, scales):
        decoded = ops.DynamicDequantize(qtype="per_group")(codes, scales)
        return ops.Interpolate(mode="linear", scales=[1.5], data_format="NCX")(decoded)

    check(resized, np.arange(48, dtype=np.int8).reshape(1, 4, 12), normal(1, 2, 3))


@pytest.mark.parametrize("bad", [0, np.nan, np.inf])
def test_a_useless_scale_is_refused_whenever_it_arrives(bad):
    with pytest.raises(OpweldError, match=r"Dequantize: scale 1 is .*finite and not 0"):
        ops.Dequantize(scales=[1, bad], qtype="per_channel")
    with pytest.raises(OpweldError, match=r"DynamicQuantize.*finite and not 0"):
        run(ops.DynamicQuantize(), normal(30), np.float32([bad]))


def static(kind=ops.Quantize, src="f32", dst=None, **attributes):
    return lambda: kind(**attributes)(opweld.Graph().input("x", (2, 3), src), dtype=dst)


def dynamic(src, *parameters, kind=ops.DynamicDequantize, **attributes):
    def add():
        graph, dtypes = (
            opweld.Graph(),
            ("s8" if kind is ops.DynamicDequantize else "f32", "f32", "s8"),
        )
        shapes = zip((src, *parameters), dtypes, strict=False)
        return kind(**attributes)(*(graph.input(f"x{i}", *pair) for i, pair in enumerate(shapes)))

    return add


CHANNEL, GROUP = {"qtype": "per_channel"}, {"qtype": "per_group"}
RULES = {  # what the error says: a case that trips the rule, and one that just passes
    "per_tensor takes 1 scale, not 2": (static(scales=[1, 2]), static(scales=[1])),
    "3 scales but 2 zps": (
        static(scales=[1] * 3, zps=[0] * 2, **CHANNEL),
        static(scales=[1] * 3, zps=[0] * 3, **CHANNEL),
    ),
    "2 scales, but axis 1 has 3": (
        static(scales=[1, 2], **CHANNEL),
        static(scales=[1, 2], axis=0, **CHANNEL),
    ),
    "axis is 2": (
        static(scales=[1] * 3, axis=2, **CHANNEL),
        static(scales=[1] * 3, axis=-1, **CHANNEL),
    ),
    r"zps is \[0\], but f8": (
        static(scales=[1], zps=[0], dst="f8_e4m3"),
        static(scales=[1], dst="f8_e4m3"),
    ),
    r"zps is \[1\], but f8": (
        static(ops.Dequantize, "f8_e5m2", scales=[1], zps=[1]),
        static(ops.Dequantize, "u8", scales=[1], zps=[1]),
    ),
    "takes 1 scale, not 3": (dynamic((2, 3), (3,)), dynamic((2, 3), (1,))),
    "1 scales but 3 zps": (
        dynamic((2, 3), (1,), (3,), kind=ops.DynamicQuantize),
        dynamic((2, 3), (1,), (1,), kind=ops.DynamicQuantize),
    ),
    "3 scales but 2 zps; give 1": (
        dynamic((2, 3), (3,), (2,), **CHANNEL),
        dynamic((2, 3), (3,), (1,), **CHANNEL),
    ),
    "rank of 2 or more": (dynamic((8,), (2,), **GROUP), dynamic((1, 8), (1, 2), **GROUP)),
    "have one rank": (dynamic((2, 8), (2,), **GROUP), dynamic((2, 8), (2, 1), **GROUP)),
    r"zps is \[1, 2\]": (
        dynamic((2, 8), (2, 2), (1, 2), **GROUP),
        dynamic((2, 8), (2, 2), (2, 2), **GROUP),
    ),
    "3 groups of 3 do not make up 8": (
        dynamic((2, 8), (2, 3), **GROUP),
        dynamic((2, 9), (2, 3), **GROUP),
    ),
}


@pytest.mark.parametrize("message", RULES)
def test_rules(message):
    trips, passes = RULES[message]
    passes()
    with pytest.raises(OpweldError, match=message):
        trips()


def test_an_unknown_size_defers_the_check():
    op = ops.DynamicDequantize(**CHANNEL)
    graph, feed = build(op, np.ones((2, 3), np.int8), normal(3), shapes=[(2, 3), ("n",)])
    program = opweld.compile(graph)
    np.testing.assert_array_equal(program.run(feed)["y0"][1], feed["x1"])
    with pytest.raises(OpweldError, match="DynamicDequantize"):
        program.run(feed | {"x1": normal(2)})
