import pickle
from concurrent.futures import ThreadPoolExecutor

import pytest

from opweld import Layout, OpweldError
from opweld.onednn import LogicalTensor, backend_of, layout_id, layout_of


@pytest.mark.parametrize(
    ("shape", "strides"),
    [
        ((2, 3, 4), (12, 4, 1)),
        ((2, 0, 4), (4, 4, 1)),
        ((), ()),
        ((2, -1, 4), (None, None, None)),
        ((-(2**63), 4), (None, None)),
        (None, None),
    ],
)
def test_default_strides(shape, strides):
    assert LogicalTensor(0, "f32", shape).strides == strides


@pytest.mark.parametrize(
    ("dtype", "shape", "options", "nbytes"),
    [
        ("f32", (), {}, 4),
        ("s64", (), {"property": "host_scalar"}, 8),
        ("f32", (2, 0, 3), {}, 0),
        ("bf16", (2, 3), {}, 12),
        ("f32", (1, 3), {"strides": (1000, 1)}, 12),
        ("f32", (2, 3), {"strides": (8, 1)}, 44),
        ("f32", (5, 3), {"strides": (0, 1)}, 12),
        ("f32", (5, 3), {"strides": (0, 0)}, 4),
        ("u4", (3, 3), {}, 5),
        ("f32", (1, 3, 2, 2), {"layout": Layout((1, 3, 2, 2), "f32", "aBcd8b")}, 128),
    ],
)
def test_memory_size(dtype, shape, options, nbytes):
    assert LogicalTensor(0, dtype, shape, **options).nbytes == nbytes


@pytest.mark.parametrize(
    "arguments", [((2,), "any"), ((2,), "undef"), ((2, None), "strided"), (None, "strided")]
)
def test_no_size_without_a_layout(arguments):
    with pytest.raises(OpweldError, match=r"tensor 7: .* no memory layout or size"):
        _ = LogicalTensor(7, "f32", *arguments).nbytes


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"id": -1}, "tensor id -1"),
        ({"id": True}, "tensor id True"),
        ({"dtype": "f33"}, "tensor 0: 'f33' is not a number type"),
        ({"shape": (1,) * 13}, "highest rank is 12"),
        ({"shape": (2, -2)}, "shape has -2"),
        ({"shape": (2.5,)}, "shape has 2.5"),
        ({"shape": 3}, "must be a list"),
        ({"strides": (1,)}, "one entry for each"),
        ({"strides": (3, 1), "layout": "any"}, "cannot be any"),
        ({"layout": "nchw"}, "one of undef, any"),
        ({"layout": "opaque"}, "takes a Layout"),
        ({"layout": 0}, "no layout has the id 0"),
        ({"layout": Layout((3, 2), "f32")}, "but its layout is"),
        ({"layout": Layout((2, 3), "s8")}, "but its layout is"),
        ({"layout": Layout((2, 3), "f32", strides=(-3, 1))}, "negative stride"),
        ({"property": "const"}, "property is 'const'"),
        ({"property": "host_scalar"}, "host scalar has rank 0"),
        ({"property": "host_scalar", "shape": (), "dtype": "f16"}, "s32, s64 or f32"),
    ],
)
def test_bad_descriptions(changes, message):
    with pytest.raises(OpweldError, match=message):
        LogicalTensor(**{"id": 0, "dtype": "f32", "shape": (2, 3)} | changes)


def test_an_opaque_layout_equals_the_strided_one_that_it_is():
    strided = LogicalTensor(1, "f32", (2, 3, 4), strides=(12, 1, 3))
    opaque = LogicalTensor(1, "f32", None, Layout((2, 3, 4), "f32", "acb"))
    assert strided == opaque
    assert hash(strided) == hash(opaque)
    assert not strided.is_identical(opaque)
    assert opaque.is_identical(opaque.replace())
    assert opaque != LogicalTensor(1, "f32", (2, 3, 4))
    assert opaque != LogicalTensor(1, "f32", (2, 3, 4), "any")


def test_similarity_may_ignore_the_id_or_the_type():
    tensor = LogicalTensor(1, "f32", (2, 3))
    renumbered, retyped = tensor.replace(id=2), tensor.replace(dtype="s8")
    assert not tensor.is_similar(renumbered, ignore_dtype=True)
    assert tensor.is_similar(renumbered, ignore_id=True)
    assert not tensor.is_similar(retyped, ignore_id=True)
    assert tensor.is_similar(retyped, ignore_dtype=True)


def test_strides_that_place_nothing_do_not_count():
    for shape in ((1, 3), (0, 3)):
        assert LogicalTensor(0, "f32", shape, strides=(9, 1)) == LogicalTensor(0, "f32", shape)


def test_a_pickle_holds_the_layout_and_not_its_id(monkeypatch):
    layout = Layout((2, 16), "f32", "aB8b").transposed((1, 0))
    saved = pickle.dumps([LogicalTensor(1, "f32", None, layout), LogicalTensor(2, "s8", (3,))])
    for table in ("_ids", "_layouts"):  # as in a new process
        monkeypatch.setattr(f"opweld.tensor.layout_ids.{table}", {})
    opaque, strided = pickle.loads(saved)
    assert (opaque.layout, strided) == (layout, LogicalTensor(2, "s8", (3,)))


def test_text():
    weights = LogicalTensor(3, "s8", (2, 3), property="constant")
    assert str(weights) == "tensor 3: s8[2, 3] strided [3, 1] constant"
    assert str(LogicalTensor(3, "f32", (None, 3), "any")) == "tensor 3: f32[?, 3] any"
    assert str(LogicalTensor(3, None, None, "undef")) == "tensor 3: undef[...] undef"
    blocked = LogicalTensor(3, "f32", None, Layout((2, 16, 3), "f32", "aBc8b"))
    assert str(blocked) == "tensor 3: f32[2, 16, 3] opaque aBc8b"
    noted = LogicalTensor(3, "s8", None, Layout((2, 3), "s8", extras=("sums",)))
    assert str(noted) == f"tensor 3: s8[2, 3] opaque #{noted.layout_id}"


def test_equal_layouts_share_an_id():
    tagged = Layout((2, 5, 7), "f16", "acb")
    id = layout_id(tagged)
    assert layout_id(Layout((2, 5, 7), "f16", strides=(35, 1, 5))) == id
    assert (layout_of(id), backend_of(id)) == (tagged, "cpu")
    assert layout_id(Layout((2, 5, 7), "f16", "acb", extras=("sums",))) != id


@pytest.mark.parametrize("id", [0, -15, 1 << 40 | 1, "1", None])
def test_unknown_ids(id):
    for ask in (layout_of, backend_of):
        with pytest.raises(OpweldError, match="no layout has the id"):
            ask(id)


def test_threads_agree_on_ids():
    def register(_):
        return [layout_id(Layout((size, 977), "u8")) for size in range(2, 200)]

    with ThreadPoolExecutor(4) as threads:
        first, *others = threads.map(register, range(4))
    assert others == [first] * 3
    assert [layout_of(id).shape[0] for id in first] == list(range(2, 200))
