import ml_dtypes
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from opweld import OpweldError, ops
from opweld.jit.target import TARGETS
from tests.helpers import build, check, compile_for, fused, normal, run

shapes = st.lists(st.sampled_from([1, 2, 3, 7, 8, 17, 33, 70]), min_size=1, max_size=3)
isas = st.sampled_from(sorted(TARGETS))


def named(shape, symbolic):
    return [f"d{a}" if symbolic and n > 1 else n for a, n in enumerate(shape)]


@given(shapes, st.data(), isas, st.booleans())
def test_pointwise_chains_on_permuted_and_broadcast_operands(shape, data, isa, symbolic):
    order = data.draw(st.permutations(range(len(shape))))
    other = [data.draw(st.sampled_from([1, shape[axis]])) for axis in order]
    program = check(
        lambda a, b: ops.Tanh()(a.transpose(*order) * b + 1) - b,
        normal(*shape),
        normal(*other, seed=1),
        shapes=[named(shape, symbolic), other],
        isa=isa,
    )
    assert fused(program)[0] == "Multiply + Add + Tanh + Subtract"


@given(shapes, st.data(), st.sampled_from(["Sum", "Mean", "Max", "Min"]), isas, st.booleans())
def test_reductions(shape, data, kind, isa, symbolic):
    axes = data.draw(st.lists(st.integers(0, len(shape) - 1), unique=True))
    op = getattr(ops, f"Reduce{kind}")(axes=axes, keep_dims=data.draw(st.booleans()))
    check(lambda x: op(x) * 2, normal(*shape) + 1, shapes=[named(shape, symbolic)], isa=isa)


@given(shapes, st.data(), isas, st.booleans())
def test_softmax_and_layer_norm(shape, data, isa, symbolic):
    axis = data.draw(st.integers(-len(shape), len(shape) - 1))
    norm = ops.LayerNorm(begin_norm_axis=axis, use_affine=False)
    check(
        lambda x: (
            *ops.SoftMax(axis=axis).node([x], [None, None]).outputs,
            *norm.node([x]).outputs,
        ),
        normal(*shape) * 3,
        shapes=[named(shape, symbolic)],
        isa=isa,
    )


@given(
    st.data(), st.sampled_from(["NCX", "NXC"]), st.sampled_from(["floor", "ceil"]), st.booleans()
)
def test_pooling(data, data_format, rounding, symbolic):
    def pair(low, high):
        return [data.draw(st.integers(low, high)) for _ in range(2)]

    window = {"kernel": pair(1, 4), "strides": pair(1, 3), "pads_begin": pair(0, 2)}
    window |= {"pads_end": pair(0, 2), "data_format": data_format, "rounding_type": rounding}
    average = ops.AvgPool(**window, exclude_pad=data.draw(st.booleans()))
    largest, shape = ops.MaxPool(**window, dilations=pair(1, 2)), (2, 9, 11, 10)
    check(lambda x: (average(x), largest(x)), normal(*shape), shapes=[named(shape, symbolic)])


def test_long_sums_stay_accurate():
    x = np.full(3_000_001, 0.1, np.float32)
    check(ops.ReduceSum(axes=[0]), x)


@pytest.mark.parametrize("axis", [0, 1])
@pytest.mark.parametrize("bad", [10, -11, 2**40, -(2**63)])
def test_an_index_out_of_range_is_an_error_that_names_the_input(axis, bad):
    ids, table = np.arange(-10, 10), normal(10, 10)
    program = check(lambda i: ops.Gather(axis=axis)(table, i), ids, shapes=[("n",)])
    with pytest.raises(OpweldError, match=r"input 'x0'.*out of range.*-10 to 9"):
        program.run({"x0": np.append(ids, bad)})
    assert program.run({"x0": ids})["y0"].size == 200


def test_integer_division_never_traps():
    a, b = np.int32([7, -7, 7, -(2**31), 5] * 4), np.int32([2, 2, 0, -1, -1] * 4)
    assert run(lambda a, b: a / b, a, b)[:5].tolist() == [3, -3, 0, -(2**31), -5]


NARROW = [np.float16, ml_dtypes.bfloat16, ml_dtypes.float8_e4m3fn, ml_dtypes.float8_e5m2]


@pytest.mark.parametrize("dtype", NARROW)
@pytest.mark.parametrize("native", [True, False])
def test_narrow_floats_convert_exactly(dtype, native, monkeypatch):
    monkeypatch.setenv("OPWELD_MAX_ISA", "" if native else "baseline")
    size = np.dtype(dtype).itemsize
    codes = np.arange(256**size).astype(f"u{size}").view(dtype)
    with np.errstate(all="ignore"):
        wide = codes.astype(np.float32)
        np.testing.assert_array_equal(run(lambda x: ops.Cast()(x, dtype="f32"), codes), wide)
        ties = wide[:-1] / 2 + wide[1:] / 2
        x = np.concatenate(
            [wide, ties, np.nextafter(ties, 0), np.nextafter(ties, np.inf), wide * 9]
        )
        expected = x.astype(dtype).astype(np.float32)
    got = run(lambda x: ops.Cast()(x, dtype=dtype), x).astype(np.float32)
    np.testing.assert_array_equal(got, expected)


@pytest.mark.parametrize("dtype", ["s8", "u8", "s16", "s32", "u32", "s64", "u64", "boolean"])
def test_casts_to_integers_truncate_and_saturate(dtype):
    x = np.float32([0, 1.9, -1.9, 127.5, 300, -300, 3e9, -3e9, 1e30, np.inf, -np.inf, np.nan])
    graph, feed = build(lambda x: ops.Cast()(x, dtype=dtype), x)
    result = compile_for(graph).run(feed)["y0"]
    np.testing.assert_array_equal(result, graph.reference(feed)["y0"])
    assert result[1] == 1


def test_views_and_concatenation():
    def shuffled(x, y):
        part = ops.Slice(starts=(0, 5, 1), shape=(2, 3, 4), steps=(1, -2, 2))(x)
        joined = ops.Concat(axis=1)(ops.ReLU()(part), y, ops.Expand(shape=(2, 2, 4))(normal(4)))
        return joined.transpose(1, 0, 2).reshape(6, 8), joined, x

    check(shuffled, normal(2, 6, 9), normal(2, 1, 4))
