"""The general kernel's ways of going fast, each on sizes that call for it."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from opweld import OpweldError, ops
from opweld.formula.expr import Apply, walk
from opweld.formula.field import Field
from opweld.ir.op import Pointwise
from opweld.ir.ports import Ports
from opweld.jit.target import TARGETS
from opweld.kernels.codegen.shuffles import lane_offsets
from opweld.lowering.lower import lower
from opweld.tensor.dims import Index, Symbol
from tests.helpers import build, check, compile_for, normal, run

isas = st.sampled_from(sorted(TARGETS))


def kernels(function, *arrays, shapes=None):
    return lower(build(function, *arrays, shapes=shapes)[0].to_ir(), TARGETS["avx2"], 2).kernels


def test_lane_offsets():
    i, j = Index(64), Index(5)
    assert lane_offsets(2 * i + j, i, 4) == (0, 2, 4, 6)
    assert lane_offsets(63 - i, i, 4) == (0, -1, -2, -3)
    assert lane_offsets((i + 1) // 2 + j, i, 4, alignment=4) == (0, 1, 1, 2)
    assert lane_offsets((i + 1) // 2, i, 4) is None  # it depends on where the vector starts
    assert lane_offsets(i // 3, i, 4, alignment=4) is None
    assert lane_offsets(i * Symbol("n"), i, 4) is None


@given(
    st.sampled_from([-3, -2, -1, 2, 3, 4, 5]),
    st.integers(2, 70),
    st.sampled_from([np.float32, np.float16, np.int8, np.int64]),
    isas,
)
def test_strided_and_reversed_loads_stay_inside_the_tensor(step, count, dtype, isa):
    x = (normal(2, (count - 1) * abs(step) + 1) * 20).astype(dtype)
    cut = ops.Slice(
        starts=(0, 0 if step > 0 else x.shape[1] - 1), shape=(2, count), steps=(1, step)
    )
    check(lambda x: ops.Abs()(cut(x)), x, isa=isa)


@given(st.data(), st.sampled_from(["NCX", "NXC"]), st.booleans(), isas)
def test_windows_with_an_interior(data, data_format, symbolic, isa):
    def pair(low, high):
        return [data.draw(st.integers(low, high)) for _ in range(2)]

    window = {"kernel": pair(2, 4), "strides": pair(1, 2), "pads_begin": pair(0, 1)}
    window |= {"pads_end": pair(0, 1), "data_format": data_format}
    height, width = data.draw(st.integers(5, 9)), data.draw(st.integers(70, 100))
    shape = (1, 2, height, width) if data_format == "NCX" else (1, height, 9, width)
    kind = data.draw(st.sampled_from(["max", "average", "max gradient", "average gradient"]))

    def pooled(x):
        y = (
            ops.MaxPool(**window)(x)
            if "max" in kind
            else ops.AvgPool(**window, exclude_pad=True)(x)
        )
        if kind == "average gradient":
            return ops.AvgPoolBackward(**window, exclude_pad=True, src_shape=x.shape)(y)
        return ops.MaxPoolBackward(**window)(x, y) if kind == "max gradient" else y

    names = [1, *(f"d{a}" if symbolic else n for a, n in enumerate(shape[1:]))]
    check(pooled, normal(*shape), shapes=[names], isa=isa)


def test_the_interior_of_a_pooling_has_no_guards():
    pool = ops.MaxPool(kernel=(3, 3), strides=(2, 2), pads_begin=(1, 1), pads_end=(1, 1))
    (kernel,) = kernels(pool, normal(1, 20, 20, 32))
    inside = walk(store.value for store in kernel.interior.stores)
    assert not any(isinstance(expr, Apply) for expr in inside)


@pytest.mark.parametrize("axis", [0, 1])
@pytest.mark.parametrize("shape", [(37, 45), ("m", "n")])
def test_softmax_takes_each_exponential_once(axis, shape):
    softmax, x = ops.SoftMax(axis=axis), normal(37, 45) * 5
    (kernel,) = kernels(softmax, x, shapes=[shape])
    functions = [e.function for e in walk([kernel.stores[0].value]) if isinstance(e, Apply)]
    assert sum(name.startswith("exp") for name in functions) == 1
    check(softmax, x, shapes=[shape])


def test_statistics_come_from_the_same_pass():
    def normalized(x):
        return ops.LayerNorm(use_affine=False).node([x]).outputs

    assert len(kernels(normalized, normal(6, 6, 6))) == 1
    program = check(normalized, normal(6, 6, 6), shapes=[("a", "b", "c")])
    assert np.isnan(program.run({"x0": normal(2, 3, 0)})["y1"]).all()


@pytest.mark.parametrize("symbolic", [False, True])
@pytest.mark.parametrize("kind", ["ReduceSum", "ReduceMax"])
@pytest.mark.parametrize(
    ("shape", "axes"),
    [((200_003,), [0]), ((2, 3, 70_001), [0, 2]), ((5003, 41), [0]), ((3, 300, 301), [0, 1, 2])],
)
def test_long_reductions_are_shared_with_the_same_bits(shape, axes, kind, symbolic):
    op, x = getattr(ops, kind)(axes=axes), normal(*shape) + 1
    names = [f"d{a}" if symbolic and a == axes[0] else n for a, n in enumerate(shape)]
    check(op, x, shapes=[names])
    graph, feed = build(op, x, shapes=[names])
    one, three = (compile_for(graph, threads=n).run(feed)["y0"] for n in (1, 3))
    assert one.tobytes() == three.tobytes()
    if not symbolic:
        assert kernels(op, x)[0].tasks >= 3


@pytest.mark.parametrize("length", [0, 5, 32768, 70_000])
def test_a_shared_reduction_of_any_length(length):
    check(ops.ReduceSum(axes=[0]), normal(length) + 1, shapes=[["n"]])


def test_one_long_row_is_normalised_by_many_tasks():
    def both(x):
        return ops.SoftMax(axis=1)(x), *ops.LayerNorm(use_affine=False).node([x]).outputs

    check(both, normal(1, 150_001) + 1)
    assert kernels(ops.SoftMax(axis=1), normal(1, 150_001))[-1].tasks > 8


def test_reductions_over_different_axes_are_not_repeated():
    class Centred(Pointwise, abstract=True):
        ports = Ports("src: f32 -> dst: f32")

        def formula(self, x: Field) -> Field:
            return x - x.mean([0]) - (x - x.max([0])).mean([1])

    assert len(kernels(Centred(), normal(40, 50))) > 1
    check(Centred(), normal(40, 50))


def test_a_factor_for_each_channel_is_computed_once():
    norm = ops.BatchNormInference(epsilon=0.1)
    arrays = normal(2, 9, 9, 24), *(abs(normal(24, seed=seed)) for seed in range(4))
    last = kernels(norm, *arrays)[-1]
    assert "sqrt" not in [getattr(e, "function", "") for e in walk([last.stores[0].value])]
    check(norm, *arrays)


def test_a_long_formula_needs_no_recursion():
    class Long(Pointwise, abstract=True):
        ports = Ports("src: s32 -> dst: s32")

        def formula(self, x: Field) -> Field:
            for _ in range(1200):
                x = x ^ 5
            return x + 1

    check(Long(), np.arange(8, dtype=np.int32))


def test_an_index_is_checked_even_if_nothing_is_loaded():
    program = check(lambda i: ops.Gather()(np.float32([3]), i), np.int64([0, -1]))
    with pytest.raises(OpweldError, match="out of range"):
        program.run({"x0": np.int64([0, 1])})


def test_a_large_window_is_reduced_an_axis_at_a_time():
    window = {"kernel": (17, 17), "strides": (1, 1), "pads_begin": (0, 0), "pads_end": (0, 0)}
    assert len(kernels(ops.MaxPool(**window), normal(1, 40, 40, 64))) == 2


@pytest.mark.parametrize("dtype", [np.int8, np.uint8])
def test_a_window_wholly_in_padding_gives_the_least_code(dtype):
    pool = ops.MaxPool(kernel=(2,), strides=(2,), pads_begin=(2,), pads_end=(0,), data_format="NCX")
    codes = np.array([[[3, 7]]], dtype)
    check(pool, codes)
    assert run(pool, codes).tolist() == [[[np.iinfo(dtype).min, 7]]]


@pytest.mark.parametrize("dtype", [np.int32, np.int64])
@pytest.mark.parametrize("stray", [-1, 21, 2**31 - 1])
def test_bounded_numbers_pass_and_others_fail_the_run(dtype, stray):
    numbers, bounded = np.arange(21, dtype=dtype), ops.Bounded(most=20)
    program = check(bounded, numbers)
    numbers[19] = stray
    for runs in program.run, build(bounded, numbers)[0].reference:
        with pytest.raises(OpweldError, match="must be from 0 to 20"):
            runs({"x0": numbers})
