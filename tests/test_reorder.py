import mmap
import pickle
from concurrent.futures import ThreadPoolExecutor

import ml_dtypes
import numpy as np
import pytest

from opweld import Layout, OpweldError, Reorder, transpose
from opweld.jit import cache
from opweld.kernels.reorder import standalone
from opweld.runtime.arrays import aligned_bytes
from opweld.tensor.dtypes import as_dtype
from tests.helpers import fenced, normal
from tests.kernels.reorder import model

TYPES = ["f32", "f16", "bf16", "f8_e4m3", "f8_e5m2", "s32", "s8", "u8", "s4", "u4"]


def packed(loose):
    if as_dtype(loose.dtype).bits != 4:
        return loose
    codes = np.append(loose.view(np.uint8), np.zeros(loose.size % 2, np.uint8)) & 15
    return codes[::2] | codes[1::2] << 4


def draw_options(rng, shape):
    """Scales are powers of two, so that the order of the arithmetic cannot matter."""
    options = {}
    for side in ("src", "dst"):
        varied = [size if rng.random() < 0.4 else 1 for size in shape][rng.integers(2) :]
        options[f"{side}_scales"] = np.exp2(rng.integers(-2, 3, varied))
        options[f"{side}_zero_point"] = rng.integers(-9, 9)
    options["beta"] = rng.choice([1.0, -0.5])
    return {name: value for name, value in options.items() if rng.random() < 0.4}


@pytest.mark.parametrize("seed", range(80))
def test_random_reorders_agree_with_the_model(seed):
    rng = np.random.default_rng(seed)
    shape = model.draw_shape(rng)
    src = model.draw_layout(rng, shape, rng.choice(TYPES), source=True)
    dst = model.draw_layout(rng, shape, rng.choice([src.dtype.name, rng.choice(TYPES)]))
    options = draw_options(rng, shape) if seed % 2 else {}
    source, before = (model.draw_values(rng, layout) for layout in (src, dst))

    values = source[model.positions(src, shape)].astype(np.float32)
    values = (values - options.get("src_zero_point", 0)) * options.get("src_scales", 1)
    if "beta" in options:
        values = values + options["beta"] * before[model.positions(dst, shape)].astype(np.float32)
    values = values / options.get("dst_scales", 1)
    if options.get("dst_zero_point"):
        values = values + options["dst_zero_point"]
    expected = model.placed(model.rounded(values, dst.dtype), dst, before)

    out = fenced(packed(before))
    assert Reorder(src, dst, **options)(fenced(packed(source)), out=out) is out
    model.assert_same_bits(out, packed(expected))


def converted(values, src, dst, **options):
    """Repeated, so that vectors do the work."""
    array = np.tile(np.array(values, as_dtype(src).numpy), 100)
    result = Reorder(Layout(array.shape, src), Layout(array.shape, dst), **options)(array)
    return result[: len(values)].astype(np.float64).tolist()


def test_rounding_and_range():
    assert converted([0.5, 1.5, 2.5], "f32", "s8", dst_zero_point=1) == [2, 2, 4]
    extremes = [-np.inf, -3e9, -129, np.nan, 2.5, 3e9, np.inf]
    assert converted(extremes, "f32", "s8") == [-128, -128, -128, 0, 2, 127, 127]
    assert converted(extremes, "f32", "u8") == [0, 0, 0, 0, 2, 255, 255]
    low, high = -(2**31), 2**31 - 1
    assert converted(extremes, "f32", "s32") == [low, low, -129, 0, 2, high, high]
    assert converted([low, high, 200], "s32", "s8") == [-128, 127, 127]
    assert converted([high, 2**24 + 1], "s32", "s32") == [high, 2**24 + 1]
    assert converted([1e6, -1e6], "f32", "f16") == [np.inf, -np.inf]
    np.testing.assert_equal(
        converted([1e6, -np.inf, np.nan], "f32", "f8_e4m3"), [448, -448, np.nan]
    )


def test_denormals_survive():
    assert converted([2.0**-140], "f32", "f32", src_scales=2.0) == [2.0**-139]


def test_padding_is_zero_whatever_the_zero_point():
    src, dst = Layout((1, 3, 50), "f32"), Layout((1, 3, 50), "u8", "nCw8c")
    result = Reorder(src, dst, dst_zero_point=128)(np.ones(150, np.float32))
    assert result.reshape(50, 8).tolist() == [[129] * 3 + [0] * 5] * 50


def test_a_new_result_has_zeros_in_its_gaps():
    reorder = Reorder(Layout((2,), "s8"), Layout((2,), "s8", strides=(3,), offset=1))
    assert reorder(np.array([5, 6], np.int8)).tolist() == [0, 5, 0, 0, 6]


def test_empty_tensors_and_scalars():
    empty = Reorder(Layout((3, 0), "f32"), Layout((3, 0), "s4", "Ab8a"), src_scales=np.ones(0))
    assert empty(np.empty(0, np.float32)).size == 0
    assert Reorder(Layout((), "f32"), Layout((), "s8"), 2.0)(np.float32(3)).tolist() == [6]


def test_tiles_are_read_and_written_past_32_bits():
    stride = 2**31 + 64
    memory = np.frombuffer(mmap.mmap(-1, 2 * stride + 64), np.uint8)
    far, near = Layout((3, 64), "u8", strides=(stride, 1)), Layout((3, 64), "u8", "ba")
    values = np.arange(192, dtype=np.uint8)
    Reorder(near, far)(values, out=memory)
    assert memory[2 * stride :].tolist() == values[2::3].tolist()
    assert Reorder(far, near)(memory).tolist() == values.tolist()


@pytest.mark.parametrize("shift", [0, 4])
def test_large_results_stream_if_they_are_aligned(monkeypatch, shift):
    monkeypatch.setattr(standalone, "NONTEMPORAL_BYTES", 1024)
    array, out = normal(160, 72), aligned_bytes(160 * 72 * 4 + shift)[shift:].view(np.float32)
    reorder = Reorder(Layout(array.shape, "f32"), Layout(array.shape, "f32", "ba"))
    assert "streamed" in reorder.explain()
    model.assert_same_bits(reorder(array, out=out), array.T.ravel())


def test_threads_may_share_a_reorder():
    reorder = Reorder(Layout((300, 500), "f32"), Layout((300, 500), "f32", "ba"))
    arrays = [normal(300, 500, seed=seed) for seed in range(8)]
    with ThreadPoolExecutor(4) as threads:
        for array, result in zip(arrays, threads.map(reorder, arrays), strict=True):
            model.assert_same_bits(result, array.T.ravel())


def test_a_reorder_pickles_with_every_argument():
    layouts = Layout((2, 3), "u8"), Layout((2, 3), "s8", "ba")
    reorder = pickle.loads(pickle.dumps(Reorder(*layouts, [2, 4, 6], 2, 1, 5, -4, threads=1)))
    assert reorder(np.full(6, 11, "u1"), out=np.ones(6, "i1")).tolist() == [13, 13, 23, 23, 33, 33]


def test_explain_shows_nodes_and_tile():
    text = Reorder(Layout((64, 48), "f32"), Layout((64, 48), "s8", "ba"), np.ones(48)).explain()
    assert "[64:48:1:0][48:1:64:1], tile: transpose" in text


def test_bad_buffers_are_refused_before_anything_is_written():
    reorder = Reorder(Layout((2, 3), "f32"), Layout((2, 3), "f32", "ba"))
    memory = np.arange(24, dtype=np.float32)
    good, frozen = memory[:6], memory[6:12]
    frozen.flags.writeable = False
    for src, out, rule in [
        (good[:5], memory[6:], "src has 20 bytes"),
        (good, memory[6:11], "out has 20 bytes"),
        (good.view(np.int32), memory[6:], "src is int32"),
        (good.view(good.dtype.newbyteorder()), memory[6:], "needs float32"),
        (good, memory[6:].view(np.uint8), "out is uint8"),
        (good, memory[6::2], "not contiguous"),
        (good, frozen, "read-only"),
        (good, good, "overlaps"),
        (good, memory[5:], "overlaps"),
        (memory[5:], good, "overlaps"),
        (good, [0.0] * 6, "NumPy or DLPack"),
    ]:
        with pytest.raises(OpweldError, match=rule):
            reorder(src, out=out)
    assert memory.tolist() == list(range(24))
    assert reorder(memory, out=memory[6:12]).tolist() == [0, 3, 1, 4, 2, 5]


@pytest.mark.parametrize(
    ("arguments", "rule"),
    [
        ({"src": "ab"}, "must be an opweld.Layout"),
        ({"dst": Layout((3, 2), "f32")}, "keeps the shape"),
        ({"dst": Layout((2, 3), "f32", strides=(0, 1))}, "overlap"),
        ({"dst": Layout((2, 3), "f32", strides=(2, 1))}, "overlap"),
        ({"src": Layout((2, 3), "f32", strides=(-3, 1))}, "offset of at least 3"),
        ({"dst": Layout((2, 3), "s8", extras="sums")}, "extras"),
        ({"dst": Layout((2, 3), "f64")}, "not convert"),
        ({"src_scales": np.ones(2)}, "must broadcast"),
        ({"src_scales": "2"}, "a number or an array"),
        ({"src_scales": np.nan}, "finite"),
        ({"dst_scales": 0.0}, "dst_scales"),
        ({"dst_zero_point": 0.5}, "whole number"),
        ({"beta": None}, "finite number"),
        ({"beta": 1.0}, "pass out="),
        ({"threads": 0}, "threads"),
    ],
)
def test_bad_arguments(arguments, rule):
    plain = Layout((2, 3), "f32")
    with pytest.raises(OpweldError, match=rule):
        Reorder(**{"src": plain, "dst": plain} | arguments)(np.zeros(6, np.float32))


@pytest.mark.parametrize(
    "dtype", ["?", "u1", ">i2", ml_dtypes.bfloat16, "f4", "f8", "c16", "M8[s]", "S3", "u1,f4"]
)
def test_transpose_of_any_plain_dtype(dtype):
    rng, shape = np.random.default_rng(0), (5, 37, 41)
    array = fenced(rng.integers(0, 2, (*shape, np.dtype(dtype).itemsize), np.uint8)).view(dtype)[
        ..., 0
    ]
    for view, axes in [(array, None), (array[::-1, 1::2, ::-1], (1, -3, 2))]:
        result = transpose(view, axes)
        assert result.flags.c_contiguous
        model.assert_same_bits(result, view.transpose(axes).copy())


def test_transpose_of_odd_arrays():
    field = np.arange(5 * 600, dtype=np.uint8).view("u1,i4")["f1"].reshape(20, 30)
    for array in (np.array(3.0), np.empty((0, 4)), np.broadcast_to(normal(40), (30, 40)), field):
        model.assert_same_bits(transpose(array), array.T.copy())


def test_transpose_reads_dlpack():
    class Foreign:
        array = normal(20, 30)
        __dlpack__, __dlpack_device__ = array.__dlpack__, array.__dlpack_device__

    model.assert_same_bits(transpose(Foreign(), (1, 0)), Foreign.array.T)


def test_a_new_shape_needs_no_new_code():
    transpose(normal(320, 200))
    before = cache.statistics["compiled"] + cache.statistics["read"]
    for shape in [(333, 257), (640, 129), (7, 250, 300)]:
        array = normal(*shape)
        model.assert_same_bits(transpose(array.swapaxes(-1, -2), range(array.ndim)), array.mT)
    assert cache.statistics["compiled"] + cache.statistics["read"] == before


@pytest.mark.parametrize(
    ("array", "axes", "rule"),
    [
        (np.zeros((2, 3)), (0, 0), "once"),
        (np.zeros((2, 3)), (0, 2), "once"),
        (np.zeros((2, 3)), "ab", "once"),
        (np.zeros((2, 3), object), None, "Python objects"),
        ([[1, 2]], None, "NumPy or DLPack"),
    ],
)
def test_bad_transposes(array, axes, rule):
    with pytest.raises(OpweldError, match=rule):
        transpose(array, axes)
