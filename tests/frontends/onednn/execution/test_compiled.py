"""Compiling and executing partitions."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import opweld
from opweld import Graph, Layout, OpweldError, onednn
from opweld.onednn import LogicalTensor
from tests.helpers import assert_close, fenced, normal

CONVOLUTION = {"strides": [1, 1], "dilations": [1, 1], "pads_begin": [1, 1], "pads_end": [1, 1]}
CONVOLUTION |= {"data_format": "NCX", "weights_format": "OIX"}


def t(id, shape=None, layout="strided", dtype="f32", **options):
    return LogicalTensor(id, dtype, shape, layout, **options)


def only(kind, inputs, output, attrs=None):
    graph = Graph()
    graph.add_op(kind, inputs, [output], attrs)
    return graph.partitions()[0]


@pytest.fixture(autouse=True)
def fresh_caches():
    caches = (onednn.compiled_cache, onednn.constant_cache)
    capacities = [cache.capacity for cache in caches]
    yield
    for cache, capacity in zip(caches, capacities, strict=True):
        cache.clear()
        cache.capacity = capacity


@pytest.mark.parametrize("policy", ["fusion", "debug"])
def test_any_layouts_flow_from_one_partition_to_the_next(policy):
    graph = Graph()
    graph.add_op("Convolution", [t(0), t(1)], [t(2)], CONVOLUTION)
    graph.add_op("ReLU", [t(2)], [t(3)])
    graph.add_op("Convolution", [t(3), t(1)], [t(4)], CONVOLUTION)
    data = {0: normal(1, 5, 4, 6), 1: normal(5, 5, 3, 3)}
    expected = graph.reference(data)[4]
    known = {0: t(0, data[0].shape), 1: t(1, data[1].shape, property="constant")}
    for part in graph.partitions(policy):
        outputs = [t(port.id, None, "strided" if port.id == 4 else "any") for port in part.outputs]
        compiled = part.compile([known[port.id] for port in part.inputs], outputs)
        known |= {port.id: port for port in compiled.outputs}
        data |= compiled.execute(data)
    assert (known[3].layout_type, known[3].layout.tag) == ("opaque", "acdb")
    assert data[3].strides[1] == 4
    plain = opweld.Reorder(known[3].layout, Layout(known[3].shape, "f32"))(data[3].ravel("K"))
    assert_close(plain, data[3].ravel(), 0)
    assert known[4].is_identical(t(4, (1, 5, 4, 6)))
    assert_close(data[4], expected)


def test_a_partition_may_be_compiled_for_new_shapes():
    part = only("MatMul", [t(0, (2, 3)), t(1, (3, 4))], t(2, (2, 4)))
    assert part.compile().query(2).shape == (2, 4)
    compiled, x, w = part.compile([t(0, (9, 3), strides=(1, 9))]), normal(3, 9).T, normal(3, 4)
    out = np.empty((9, 4), np.float32)
    assert compiled.execute([x, w], [out])[2] is out
    assert_close(out, x @ w)


def test_blocked_ports():
    shape, x = (2, 11, 3), normal(2, 11, 3)
    layout = Layout(shape, "f32", "aBc8b")
    pack = only("Reorder", [t(0, shape)], t(1, shape, layout)).compile()
    packed = pack.execute([x], [fenced(np.full(96, np.nan, np.float32))])[1]
    expected = np.pad(x, ((0, 0), (0, 5), (0, 0))).reshape(2, 2, 8, 3).swapaxes(2, 3).ravel()
    assert_close(packed, expected, 0)
    assert_close(pack.execute([x])[1], expected, 0)
    compiled = only("Abs", [t(1)], t(2)).compile([pack.query(1)])
    assert_close(compiled.execute([packed])[2], abs(x), 0)
    for bad in (packed[:-1], packed.astype(np.float64), x):
        with pytest.raises(OpweldError, match="tensor 1"):
            compiled.execute([bad])


def test_an_opaque_layout_with_strides_takes_a_flat_buffer_too():
    layout, x = Layout((2, 3), "f32", "ba"), normal(2, 3)
    compiled = only("Abs", [t(0, None, layout)], t(1, None, layout)).compile()
    out = np.empty(6, np.float32)
    compiled.execute([x.T.ravel()], [out])
    assert_close(out, abs(x).T.ravel(), 0)


def test_dlpack_tensors_and_host_scalars():
    torch = pytest.importorskip("torch")
    part = only("Multiply", [t(0, (2, 3)), t(1, (), property="host_scalar")], t(2))
    x, out = torch.arange(6.0).reshape(2, 3), torch.empty(2, 3)
    assert part.compile().execute([x, 0.5], [out])[2] is out
    assert torch.equal(out, x / 2)


@pytest.mark.parametrize("shape", [(1,), (3, 37), (70_001,)])
def test_in_place(shape, monkeypatch):
    graph = Graph()
    graph.add_op("Add", [t(0, shape), t(1, ())], [t(2)])
    graph.add_op("Multiply", [t(2), t(3, shape)], [t(4)])
    (part,) = graph.partitions()
    compiled, x, y = part.compile(), fenced(normal(*shape)), normal(*shape, seed=1)
    assert compiled.inplace_ports == [(0, 4), (3, 4)]
    expected, one = (x + 1) * y, np.ones((), np.float32)
    monkeypatch.delattr("opweld.compiler.array_spec.NumpySpec.allocate")  # so nothing can be copied
    compiled.execute([x, one, y], [x])
    assert_close(x, expected)


def test_sharing_memory_is_right_even_where_it_is_not_offered():
    compiled = only("MatMul", [t(0, (40, 40)), t(1, (40, 40))], t(2)).compile()
    x, w = normal(40, 40), normal(40, 40, seed=1)
    assert compiled.inplace_ports == []
    expected = x @ w
    assert_close(compiled.execute([x, w], [x])[2], expected)


def test_axes_given_to_execute():
    compiled = only("ReduceSum", [t(0, (3, 3)), t(1, (1,), dtype="s32")], t(2)).compile()
    x = normal(3, 3)
    for axis in (0, 1, 0):
        assert_close(compiled.execute([x, np.array([axis], np.int32)])[2], x.sum(axis))
    with pytest.raises(OpweldError, match="not an axis"):
        compiled.execute([x, np.array([2], np.int32)])


def test_misuse():
    part = only("Abs", [t(0)], t(1))
    compiled, x = part.compile([t(0, (2, 3))]), normal(2, 3)
    for step, message in [
        (part.compile, "sizes and strides of every input"),
        (lambda: part.compile([t(5, (2,))]), "tensor 5 is not an input"),
        (lambda: part.compile([t(0, (2,), "any")]), "an input cannot be"),
        (lambda: part.compile([t(0, (2,), dtype="f16")]), "f16, but f32 in the graph"),
        (lambda: part.compile([t(0, (2,)), t(0, (3,))]), "two ways"),
        (lambda: part.compile([t(0, (2,))], [t(1, (3,))]), r"declared as f32\[3\]"),
        (lambda: compiled.query(5), "not a port"),
        (lambda: compiled.execute({}), "no array for input"),
        (lambda: compiled.execute(x), "must be a list of 1 arrays"),
        (lambda: compiled.execute([x.T]), r"shape \[3, 2\]"),
        (lambda: compiled.execute([x], [np.empty(6, np.float32)]), "must be a"),
        (lambda: compiled.execute([x], [np.broadcast_to(x, (2, 3))]), "read-only"),
        (lambda: compiled.execute([x], [x.tolist()]), "tensor 1"),
    ]:
        with pytest.raises(OpweldError, match=message):
            step()


def test_programs_are_cached():
    def compiled(size):
        return only("Abs", [t(0)], t(1)).compile([t(0, (size,))])

    onednn.compiled_cache.clear()
    for size in (4, 4, 5, 4):
        compiled(size)
    assert onednn.compiled_cache.size == 2
    onednn.compiled_cache.capacity = 0
    assert_close(compiled(4).execute([normal(4)])[1], abs(normal(4)))
    assert onednn.compiled_cache.size == 0


@pytest.mark.parametrize("capacity", [0, 100_000, 1 << 30])
def test_new_constants_are_never_mistaken_for_old_ones(capacity):
    onednn.constant_cache.capacity = capacity
    compiled = only("MatMul", [t(0, (1, 32)), t(1, (32, 32), property="constant")], t(2)).compile()
    x = np.ones((1, 32), np.float32)
    for value in range(4):
        weights = np.full((32, 32), value, np.float32)
        assert compiled.execute([x, weights])[2][0, 0] == 32 * value
        size = onednn.constant_cache.size
        assert compiled.execute([x, weights[:]])[2][0, 0] == 32 * value
        assert onednn.constant_cache.size == size <= capacity
        del weights
    assert bool(size) == bool(capacity)


def test_threads_execute_at_once():
    compiled = only("MatMul", [t(0, (8, 32)), t(1, (32, 32), property="constant")], t(2)).compile()
    pairs = [[normal(8, 32, seed=seed), normal(32, 32, seed=seed)] for seed in range(3)] * 4
    with ThreadPoolExecutor(4) as threads:
        for (x, w), result in zip(pairs, threads.map(compiled.execute, pairs), strict=True):
            assert_close(result[2], x @ w)
