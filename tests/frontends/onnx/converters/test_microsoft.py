"""The `com.microsoft` ops, against ONNX Runtime, which defines them."""

import numpy as np
import pytest

import opweld
from opweld.errors import InvalidError
from tests.frontends.onnx.writing import agree, one_node
from tests.helpers import assert_close, normal

X, VECTORS = normal(2, 5, 32), normal(4, 32)
IDS = np.arange(10, dtype=np.int32).reshape(2, 5)
MASK = np.array([[1, 1, 1, 1, 1], [1, 1, 1, 0, 0]], np.int32)
PAST = normal(2, 2, 2, 3, 16)
ANGLES = [np.cos(normal(20, 8)), np.sin(normal(20, 8))]
QKV = [X, normal(32, 96) / 4, normal(96)]


def case(op, *inputs, outputs="y", **attributes):
    named = {f"x{i}": x for i, x in enumerate(inputs)}
    names = [name.strip("-") for name in outputs]
    return one_node(f"com.microsoft.{op}", named, names, **attributes)


def grouped(length, past, filled, packed=False, rotary=False, **attributes):
    """Four query heads share two. `filled` is each row's length once the new tokens are in."""
    widths = [128] if packed else [64, 32, 32]
    new = [normal(len(filled), length, n, seed=i) for i, n in enumerate(widths)] + [
        None
    ] * 2 * packed
    cache = normal(2, len(filled), 2, past, 16)
    counts = np.array(filled, np.int32) - 1, np.array(max(filled), np.int32)
    options = {"num_heads": 4, "kv_num_heads": 2, "do_rotary": int(rotary)} | attributes
    outputs = "ykv"
    return case(
        "GroupQueryAttention", *new, *cache, *counts, *ANGLES * rotary, outputs=outputs, **options
    )


CASES = {
    "gelu": case("Gelu", X),
    "bias gelu": case("BiasGelu", X, VECTORS[0]),
    "fast gelu": case("FastGelu", X, VECTORS[0]),
    "quick gelu": case("QuickGelu", X),
    "skip norm": case("SkipLayerNormalization", X, X * X, *VECTORS[:3], outputs="ymis"),
    "skip rms": case("SkipSimplifiedLayerNormalization", X, X * X, *VECTORS[:2], outputs="ymis"),
    "rms": one_node("SimplifiedLayerNormalization", {"x": X, "g": VECTORS[0]}, "yi", epsilon=1e-3),
    "embed": case(
        "EmbedLayerNormalization",
        *(IDS, MASK, normal(10, 32), normal(7, 32), normal(2, 32), *VECTORS[:2], MASK),
        outputs="yms",
    ),
    "matmul": case("FusedMatMul", X, X, transB=1, alpha=0.5),
    "batch matmul": case("FusedMatMul", X, normal(5, 32, 3), transBatchA=1),
    "gemm": case("FusedGemm", X[0], X[1], transB=1, activation="LeakyRelu", activation_alpha=0.3),
    "conv": case(
        "FusedConv", X[None], normal(3, 2, 3, 3), activation="Clip", activation_params=[0.0, 2.0]
    ),
    "attention": case("Attention", *QKV, MASK, num_heads=2),
    "attention, lengths": case("Attention", *QKV, MASK.sum(1, np.int32), num_heads=4),
    "attention, starts": case("Attention", *QKV, np.int32([5, 4, 1, 2]), num_heads=2),
    "attention, past": case(
        "Attention", *QKV, None, PAST, outputs="yp", num_heads=2, unidirectional=1
    ),
    "multi-head": case(
        "MultiHeadAttention", X, -X, X * X, QKV[2], MASK, normal(1, 2, 5, 5), num_heads=2
    ),
    "multi-head, past": case(
        "MultiHeadAttention",
        *(X, -X, X * X, None, None, None, *PAST),
        outputs="ykv",
        num_heads=2,
        unidirectional=1,
    ),
    "rotary": case("RotaryEmbedding", X, IDS.astype(np.int64), *ANGLES),
    "rotary, offset": case("RotaryEmbedding", X, np.array([3]), *ANGLES, interleaved=1),
    "grouped prompt": grouped(5, 0, [5, 5], rotary=True),
    "grouped step": grouped(1, 6, [7, 7], packed=True, rotary=True, rotary_interleaved=1),
    "grouped, smooth": grouped(3, 2, [5], smooth_softmax=1),
    "grouped window": grouped(4, 6, [10], local_window_size=3, softcap=2.0),
}


@pytest.mark.parametrize("name", CASES)
def test_against_onnx_runtime(name):
    agree(*CASES[name])


def test_rows_of_different_lengths_append_to_their_own_caches():
    """Past the end of a row, a cache holds nothing in particular."""
    source, feed = grouped(1, 6, [7, 3], rotary=True)
    del source.graph.output[1:]
    agree(source, feed)


def test_an_option_that_is_not_known_is_refused():
    with pytest.raises(opweld.OpweldError, match="attribute later_option is not supported"):
        opweld.compile(grouped(1, 2, [3], later_option=1)[0])


def test_the_ops_that_onnx_runtime_lacks_on_cpus():
    def run(*arguments):
        source, feed = case(*arguments)
        return opweld.compile(source).run(feed)["y"]

    left, right = np.split(X + VECTORS[0], 2, -1)
    assert_close(run("BiasSplitGelu", X, VECTORS[0]), left * run("Gelu", right))
    assert_close(run("BiasAdd", X, VECTORS[0], X * X), X + VECTORS[0] + X * X)


@pytest.mark.parametrize("past", [0, 2])
def test_a_causal_mask_starts_where_the_past_ends(past):
    def feed(queries, keys):
        new = {
            "q": normal(2, queries, 32),
            "k": normal(2, keys, 32),
            "v": normal(2, keys, 32, seed=1),
        }
        return new | ({"pk": PAST[0, :, :, :past], "pv": PAST[1, :, :, :past]} if past else {})

    inputs = dict.fromkeys(["q", "k", "v", "bias", "mask", "added"]) | feed(3, 5)
    free = {"q": [2, "n", 32], "k": [2, "m", 32], "v": [2, "m", 32]}
    options = {"outputs": "yKV" if past else "y", "num_heads": 2, "unidirectional": 1}
    op = "com.microsoft.MultiHeadAttention"
    agree(*one_node(op, inputs, **options))
    source, _ = one_node(op, inputs, free=free, **options)
    agree(source, feed(3, 5), feed(5, 3), feed(1, 4), feed(6, 6))


def attention_kernels(program):
    return str(program.explanation).count("run:  attention")


@pytest.mark.parametrize(
    ("length", "past", "filled"), [(1, 8, [6, 3]), (1, 5, [6, 3]), (4, 9, [6]), (5, 8, [5, 2])]
)
def test_unused_cache_slots_are_not_read_and_come_back_as_zeros(length, past, filled):
    source, feed = grouped(length, past, filled)
    for name, junk in ("x3", np.inf), ("x4", np.nan):
        feed[name] = feed[name].copy()
        for row, count in zip(feed[name], filled, strict=True):
            row[:, max(count - length, 0) :] = junk
    assert attention_kernels(agree(source, feed)) == 1


def test_the_padding_of_a_prompt_is_not_read():
    source, feed = grouped(5, 0, [5, 2])
    del source.graph.output[1:]
    for name in "x1", "x2":
        feed[name] = feed[name].copy()
        feed[name][1, 2:] = np.nan
    assert np.isfinite(agree(source, feed).run(feed)["y"]).all()


@pytest.mark.parametrize("scores", [0, 1, 2])
def test_sinks_and_scores(scores):
    inputs = *grouped(3, 2, [5])[1].values(), None, None, None, normal(1, 4, 3, 5), normal(4)
    options = {"outputs": "ykvs" if scores else "ykv", "num_heads": 4, "kv_num_heads": 2}
    program = agree(*case("GroupQueryAttention", *inputs, qk_output=scores, **options))
    assert scores or attention_kernels(program) == 1


def test_packed_heads():
    """ONNX Runtime takes these only on a GPU."""
    parts = X, -X, X * X
    packed = np.stack([x.reshape(2, 5, 2, 16) for x in parts], 3)
    results = []
    for inputs in parts, [packed], [X, packed[:, :, :, 1:]]:
        source, feed = case("MultiHeadAttention", *inputs, num_heads=2)
        results.append(opweld.compile(source).run(feed)["y"])
        assert_close(results[-1], results[0])


def test_a_cache_without_new_keys():
    inputs = normal(2, 1, 64), *[normal(2, 0, 32)] * 2, *PAST, np.int32([2, 2]), np.int32(3)
    agree(*case("GroupQueryAttention", *inputs, outputs="ykv", num_heads=4, kv_num_heads=2))


def test_a_length_beyond_the_cache_is_refused():
    source, feed = grouped(1, 6, [7, 3])
    with pytest.raises(InvalidError, match="out of range"):
        opweld.compile(source).run(feed | {"x5": np.int32([7, 2])})


@pytest.mark.parametrize("queries", [1, 5])
def test_the_standard_attention_does_not_read_unused_slots_either(queries):
    inputs = {"q": normal(2, 4, queries, 16), "k": PAST[0], "v": PAST[1]}
    inputs |= dict.fromkeys(["mask", "pk", "pv"]) | {"filled": [3, 1]}
    source, feed = one_node("Attention", inputs, opset=24)
    program, spoilt = agree(source, feed), PAST.copy()
    spoilt[:, 1, :, 1:] = np.nan
    result = program.run(feed | {"k": spoilt[0], "v": spoilt[1]})["y"]
    np.testing.assert_array_equal(result, program.run(feed)["y"])
    assert attention_kernels(program) == 1
