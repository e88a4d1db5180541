"""Run ONNX Runtime's quantisers, optimisers and converter, and then the files that they write."""

import re
from types import SimpleNamespace

import numpy as np
import onnx
import onnxruntime
import pytest
from onnxruntime import quantization as q
from onnxruntime.quantization.matmul_bnb4_quantizer import MatMulBnb4Quantizer
from onnxruntime.quantization.matmul_nbits_quantizer import (
    DefaultWeightOnlyQuantConfig,
    HQQWeightOnlyQuantConfig,
    MatMulNBitsQuantizer,
)
from onnxruntime.transformers.float16 import convert_float_to_float16
from onnxruntime.transformers.onnx_model import OnnxModel

import opweld
from tests.frontends.onnx.writing import agree, model, peer
from tests.helpers import normal

U8, S8 = q.QuantType.QUInt8, q.QuantType.QInt8
IDS = {"ids": np.array([[3, 1, 4, 1, 5], [9, 2, 6, 5, 3]], np.int32)}


def convnet():
    """Its means are of an odd count, so that none is a tie between two codes."""
    text = """(float[2, 4, 6, 6] x) => (float[2, 5] y) {
        c = Conv <pads = [1, 1, 1, 1]> (x, w, b)  l = LeakyRelu <alpha = 0.2> (c)
        s = Sigmoid (c)  m = Mul (l, s)  a = Add (m, c)  j = Concat <axis = 1> (a, s)
        p = AveragePool <kernel_shape = [3, 3]> (j)  t = MaxPool <kernel_shape = [2, 2]> (p)
        g = GlobalAveragePool (t)  f = Flatten (g)  d = Gemm <transB = 1> (f, v, e)
        y = Softmax (d) }"""
    weights = {"w": normal(8, 4, 3, 3) / 6, "b": normal(8), "v": normal(5, 16) / 4, "e": normal(5)}
    return model(text, 21, **weights), {"x": normal(2, 4, 6, 6)}


def encoder():
    text = """(int32[2, 5] ids) => (float[2, 5, 32] y) {
        e, n = com.microsoft.EmbedLayerNormalization (ids, , words, places, , g, b)
        a = com.microsoft.Attention <num_heads = 2> (e, qkv, bias)
        p = MatMul (a, w)  y = Add (p, b) }"""
    weights = {"words": normal(10, 32), "places": normal(7, 32), "g": normal(32, seed=1)}
    weights |= {"b": normal(32), "qkv": normal(32, 96) / 8, "bias": normal(96), "w": normal(32, 32)}
    return model(text, **weights), IDS


def decoder():
    text = "(int32[2, 5] ids) => (float[2, 5, 24] y) { e = Gather (words, ids) y = MatMul (e, w) }"
    return model(text, 21, words=normal(10, 96), w=normal(96, 24)), IDS


def op_types(source):
    return {node.op_type for node in source.graph.node}


def optimized(source, path, level="EXTENDED"):
    options = onnxruntime.SessionOptions()
    options.optimized_model_filepath, options.log_severity_level = str(path), 3
    options.graph_optimization_level = getattr(
        onnxruntime.GraphOptimizationLevel, f"ORT_ENABLE_{level}"
    )
    onnxruntime.InferenceSession(source.SerializeToString(), options)
    return onnx.load(path)


def statically_quantized(path, **options):
    source, feed = convnet()
    feeds = iter([feed])
    reader = SimpleNamespace(get_next=lambda: next(feeds, None))
    q.quantize_static(source, path, reader, reduce_range=True, **options)  # so the peer is exact
    return onnx.load(path), feed


def dynamically_quantized(source, path, **options):
    extra = {"DefaultTensorType": onnx.TensorProto.FLOAT}
    q.quantize_dynamic(source, path, reduce_range=True, extra_options=extra, **options)
    return onnx.load(path)


def within_a_code(source, feed):
    """The result is a probability in steps of 1/255 or finer. The peer's softmax is a table."""
    program = opweld.compile(source)
    expected = peer(source).run(None, feed)[0]
    np.testing.assert_allclose(program.run(feed)["y"], expected, rtol=0, atol=1.001 / 255)
    return program.explain()


@pytest.mark.parametrize(("codes", "per_channel"), [(U8, True), (S8, False)])
def test_static_operators(tmp_path, codes, per_channel):
    options = {"activation_type": codes, "per_channel": per_channel}
    made = statically_quantized(tmp_path / "q", quant_format=q.QuantFormat.QOperator, **options)
    assert {"QLinearAdd", "QLinearConcat", "QLinearSoftmax", "QGemm"} <= op_types(made[0])
    assert within_a_code(*made).count("8 x s8") == 2


@pytest.mark.parametrize(("codes", "weights"), [(U8, S8), (q.QuantType.QUInt16, q.QuantType.QInt4)])
def test_static_qdq(tmp_path, codes, weights):
    options = {"activation_type": codes, "weight_type": weights}
    extra = {"UseQDQContribOps": codes != U8}
    source, feed = statically_quantized(tmp_path / "q", extra_options=extra, **options)
    within_a_code(source, feed)
    if codes == U8:
        within_a_code(optimized(source, tmp_path / "all.onnx", "ALL"), feed)  # channels last


@pytest.mark.parametrize(("weights", "per_channel"), [(S8, True), (U8, False)])
def test_dynamic_transformer(tmp_path, weights, per_channel):
    source, feed = encoder()
    source = dynamically_quantized(
        source, tmp_path / "q", weight_type=weights, per_channel=per_channel
    )
    source = optimized(source, tmp_path / "fused.onnx")
    assert {"QEmbedLayerNormalization", "QAttention", "DynamicQuantizeMatMul"} <= op_types(source)
    integer_product = r"(u8|s16) x [su]8"  # without VNNI, the codes may be widened first
    assert len(re.findall(integer_product, agree(source, feed).explain())) == 4


def test_products_that_share_a_quantised_input(tmp_path):
    text = (
        "(float[3, 32] x) => (float[3, 8] y, float[3, 8] z) { y = MatMul (x, v) z = MatMul (x, w) }"
    )
    source = model(text, v=normal(32, 8), w=normal(32, 8, seed=1))
    source = optimized(dynamically_quantized(source, tmp_path / "q"), tmp_path / "fused.onnx")
    assert "MatMulIntegerToFloat" in op_types(source)
    assert agree(source, {"x": normal(3, 32)}).explain().count("u8 x s8") == 2


@pytest.mark.parametrize("per_channel", [False, True])
def test_dynamic_lstm(tmp_path, per_channel):
    """The peer rounds the hidden state to 8 bits. In one step from zeros, that changes nothing."""
    text = """(float[t, 2, 16] x) => (float[t, 2, 2, 8] y) {
        y = LSTM <hidden_size = 8, direction = "bidirectional"> (x, w, r, b) }"""
    source = model(text, w=normal(2, 32, 16) / 4, r=normal(2, 32, 8) / 4, b=normal(2, 64))
    source = dynamically_quantized(source, tmp_path / "q", per_channel=per_channel)
    assert "DynamicQuantizeLSTM" in op_types(source)
    assert "u8 x s8" in agree(source, {"x": normal(1, 2, 16)}).explain()
    agree(source, {"x": normal(5, 2, 16)}, tolerance=1 / 255)


BOTH = {"op_types_to_quantize": ("MatMul", "Gather"), "block_size": 32}
WEIGHT_ONLY = {
    "2 bits": DefaultWeightOnlyQuantConfig(block_size=32, bits=2),
    "8 bits": DefaultWeightOnlyQuantConfig(block_size=64, bits=8),
    "gather": DefaultWeightOnlyQuantConfig(**BOTH),
    "symmetric": DefaultWeightOnlyQuantConfig(is_symmetric=True, **BOTH),
    "qdq": DefaultWeightOnlyQuantConfig(block_size=32, quant_format=q.QuantFormat.QDQ),
    "float zero points": HQQWeightOnlyQuantConfig(block_size=32),
}


@pytest.mark.parametrize("mode", WEIGHT_ONLY)
def test_weight_only(mode):
    (source, feed), config = decoder(), WEIGHT_ONLY[mode]
    quantizer = MatMulNBitsQuantizer(source, bits=config.bits, algo_config=config)
    quantizer.process()
    tolerance = 1e-2 if mode == "qdq" else 1e-5  # the peer fuses that to 8-bit activations
    explained = agree(quantizer.model.model, feed, tolerance=tolerance).explain()
    assert any(f"f32 x {codes}" in explained for codes in ("u4", "s4", "u8"))


@pytest.mark.parametrize("kind", [MatMulBnb4Quantizer.FP4, MatMulBnb4Quantizer.NF4])
def test_bitsandbytes(kind):
    source, feed = decoder()
    quantizer = MatMulBnb4Quantizer(source, kind, 64)
    quantizer.process()
    assert "MatMulBnb4" in op_types(quantizer.model.model)
    agree(quantizer.model.model, feed)


@pytest.mark.parametrize("make", [convnet, encoder])
def test_half_precision(make):
    source, feed = make()
    halved = OnnxModel(convert_float_to_float16(source, keep_io_types=True))
    halved.topological_sort()
    agree(halved.model, feed, tolerance=2**-9)


def test_a_file_for_one_cpu_is_refused_with_the_way_to_a_portable_one(tmp_path):
    source, feed = convnet()
    agree(optimized(source, tmp_path / "portable.onnx"), feed)
    blocked = optimized(source, tmp_path / "blocked.onnx", "ALL")
    if "ReorderOutput" not in op_types(blocked):
        pytest.skip("ONNX Runtime has no blocked layout for this CPU")
    with pytest.raises(opweld.OpweldError, match=r"NCHWc.*ORT_ENABLE_EXTENDED"):
        opweld.compile(blocked)
