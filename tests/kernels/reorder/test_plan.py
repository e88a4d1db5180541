"""Reorders as programs use them."""

import numpy as np
import pytest

from opweld import Layout
from opweld.jit.memory import LINE_BYTES
from opweld.jit.target import TARGETS, host
from opweld.kernels.reorder.boxes import element_boxes, padding_boxes
from opweld.kernels.reorder.plan import plan_reorder
from opweld.kernels.reorder.tiling import HALF
from opweld.runtime.arrays import address_of
from opweld.runtime.schedule import Schedule
from opweld.tensor.dims import Symbol
from opweld.tensor.dtypes import convert
from opweld.tensor.estimates import estimate
from opweld.tensor.memory import Buffer, TensorView
from tests.helpers import fenced
from tests.kernels.reorder import model


def plan(src, dst, target=None):
    ends = [TensorView(Buffer("external"), layout) for layout in (src, dst)]
    return plan_reorder(*ends, target or host()), [end.buffer for end in ends]


def check(schedule, src, dst, sizes=None):
    rng = np.random.default_rng(0)
    source, before = (fenced(model.draw_values(rng, layout)) for layout in (src, dst))
    values = convert(source[model.positions(src, src.shape)], dst.dtype)
    expected = model.placed(values, dst, before)
    schedule.run([address_of(source), address_of(before)], sizes or {})
    model.assert_same_bits(before, expected)


def check_once(src, dst, target):
    kernel, buffers = plan(src, dst, target)
    check(Schedule([kernel], buffers, target, 2), src, dst)
    return kernel.describe()


def spelled(boxes):
    return [("".join(map(repr, box.dims)), box.src, box.dst) for box in boxes]


def test_nodes_are_matched_sorted_and_merged():
    src, dst = (Layout((1, 32, 5, 7), "f32", tag) for tag in ("nchw", "nChw8c"))
    assert spelled(element_boxes(src, dst)) == [("[8:35:1:0][35:1:8:0][4:280:280:0]", 0, 0)]
    assert spelled(element_boxes(dst, dst)) == [("[1120:1:1:0]", 0, 0)]


def test_tails_and_padding_are_boxes_of_their_own():
    src, dst = Layout((5, 35), "f32"), Layout((5, 35), "f32", "Ba32b")
    assert spelled(element_boxes(src, dst)) == [
        ("[32:1:1:0][5:35:32:0]", 0, 0),
        ("[3:1:1:0][5:35:32:0]", 32, 160),
    ]
    assert spelled(padding_boxes(src, dst)) == [("[29:0:1:0][5:0:32:0]", 0, 163)]


@pytest.mark.parametrize("isa", TARGETS)
@pytest.mark.parametrize(
    ("shape", "src", "dst", "method"),
    [
        ((67, 45), "f32 ab", "f32 ba", "transpose"),
        ((67, 45), "bf16 ab", "bf16 ba", "transpose"),
        ((67, 45), "u8 ab", "u8 ba", "transpose"),
        ((3, 131), "u8 ab", "u8 ba", "interleave"),
        ((3, 131), "u8 ba", "f32 ab", "deinterleave"),
        ((64, 32), "s8 ab", "s8 BA32b4a", "interleave"),
        ((34, 40), "s8 ba", "s16 BA16b2a", "of runs of 2"),
        ((16, 8, 3, 3), "s4 abcd", "s8 ABcd4b16a4b", "transpose"),
    ],
)
def test_each_kind_of_tile_on_each_target(isa, shape, src, dst, method):
    layouts = [Layout(shape, *side.split()) for side in (src, dst)]
    assert f" {method}" in check_once(*layouts, TARGETS[isa].hosted())
    assert plan(*layouts, TARGETS[isa])[0].source(TARGETS[isa]).object_code()


@pytest.mark.parametrize("seed", range(40))
def test_random_layouts(seed):
    rng = np.random.default_rng(seed)
    shape, types = model.draw_shape(rng), ["f32", "f32", "bf16", "s8", "s16", "u4", "s64"]
    first = rng.choice(types)
    src = model.draw_layout(rng, shape, first, source=True)
    dst = model.draw_layout(rng, shape, rng.choice([first, first, "f32", "s16"]))
    check_once(src, dst, TARGETS[rng.choice(list(TARGETS))].hosted())


@pytest.mark.parametrize(
    ("src", "dst"),
    [("abc", "abc"), ("abc", "cba"), ("acb", "bac"), ("abc", "aBc16b"), ("aBc8b", "acb")],
)
def test_sizes_that_are_known_only_at_run_time(src, dst):
    batch, length = Symbol("batch"), Symbol("length")
    kernel, buffers = plan(*(Layout((batch, length, 20), "f32", tag) for tag in (src, dst)))
    assert "tile" in kernel.describe()
    schedule = Schedule([kernel], buffers, host(), 2)
    for n, t in [(1, 1), (2, 16), (19, 37), (3, 0), (1, 700)]:
        layouts = (Layout((n, t, 20), "f32", tag) for tag in (src, dst))
        check(schedule, *layouts, {batch: n, length: t})


def test_weights_of_many_shapes_share_one_kernel():
    shapes = [(384, 384), (384, 1536), (1536, 384), (768, 3072), (64, 64)]
    kernels = [plan(Layout(s, "f32", "ba"), Layout(s, "f32", "Ba16b"))[0] for s in shapes]
    assert len({kernel.fingerprint.text for kernel in kernels}) == 1


@pytest.mark.parametrize("isa", TARGETS)
@pytest.mark.parametrize("dtype", ["u8", "f32"])
@pytest.mark.parametrize(("src", "dst"), [("abc", "cab"), ("cab", "abc")])
def test_images_of_three_channels_move_in_whole_vectors(isa, dtype, src, dst):
    shape, target = (1080, 1920, 3), TARGETS[isa]
    kernel, _ = plan(Layout(shape, "u8", src), Layout(shape, dtype, dst), target)
    assert kernel.tile.method == ("deinterleave" if src == "abc" else "interleave")
    channels, pixels = sorted(kernel.tile.shape[:2])
    assert channels == 3 and pixels >= HALF


@pytest.mark.parametrize("isa", TARGETS)
@pytest.mark.parametrize("dtype", ["f32", "bf16"])
def test_power_of_two_strides_are_written_in_whole_lines(isa, dtype):
    """Such rows evict each other from one cache set, so a tile must fill the lines that it writes,
    and the block that holds the rest of those it reads must be small."""
    src, dst = (Layout((4096, 4096), dtype, tag) for tag in ("ab", "ba"))
    kernel, _ = plan(src, dst, TARGETS[isa])
    assert kernel.tile.method == "transpose"
    assert kernel.tile.shape[0] * dst.dtype.numpy.itemsize >= LINE_BYTES
    assert (src.nbytes + dst.nbytes) / estimate(kernel.blocks) <= TARGETS[isa].l2_bytes
