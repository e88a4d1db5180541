"""Every op alone, as machine code, on random shapes, strides and attributes."""

import os
import zlib
from functools import partial

import numpy as np
import pytest

import opweld
from opweld import fusion, ops
from opweld.compiler.pipeline import compile_graph
from opweld.ir.graph import IRGraph
from opweld.jit.target import TARGETS, host
from opweld.kernels.context import PlanContext
from opweld.kernels.generic import plan_generic
from opweld.kernels.region import Region
from opweld.runtime.arrays import address_of
from opweld.runtime.schedule import Schedule
from opweld.tensor.layout import Layout
from opweld.tensor.memory import TensorView
from tests.helpers import assert_close, build, check, fenced, fused
from tests.ops.cases import CASES, Dice

LONG = os.environ.get("HYPOTHESIS_PROFILE") == "long"


def uses(kind, salt):
    """Pointwise ops share nearly all their code, so they need fewer draws."""
    plain = not any(word in kind for word in ("Norm", "Pool", "Interpolate", "SoftMax"))
    for number in range(12 if LONG else 1 if plain else 2):
        dice = Dice(zlib.crc32(kind.encode()), salt, number)
        yield dice, CASES[kind](dice)


@pytest.mark.parametrize("kind", CASES)
def test_with_some_sizes_unknown(kind):
    for dice, case in uses(kind, 0):
        unknown = {n for array in case.arrays for n in array.shape if n > 1 and dice.flag()}
        shapes = [[f"n{n}" if n in unknown else n for n in array.shape] for array in case.arrays]
        check(case.apply, *case.arrays, shapes=shapes, isa=dice.pick(*TARGETS), tolerance=2e-5)


def scattered(dice, array):
    """A layout with permuted axes and gaps, and the array in it. The gaps hold NaN."""
    strides, span = [0] * array.ndim, dice.pick(1, 1, 1, 2)
    for axis in dice.rng.permutation(array.ndim):
        strides[axis], span = span, span * array.shape[axis] + dice.pick(0, 0, 3)
    layout = Layout(array.shape, array.dtype, strides=strides)
    memory = fenced(np.full(layout.span, np.nan if array.dtype.kind == "f" else 1, array.dtype))
    steps = [stride * array.itemsize for stride in strides]
    view = np.lib.stride_tricks.as_strided(memory, array.shape, steps)
    view[...] = array
    return layout, view


@pytest.mark.parametrize("kind", CASES)
def test_on_any_strides(kind):
    for dice, case in uses(kind, 1):
        graph, feed = build(case.apply, *case.arrays)
        expected, inner = graph.reference(feed), graph.to_ir()
        blank = {key: np.full_like(array, 77) for key, array in expected.items()}
        placed = {key: scattered(dice, array) for key, array in (feed | blank).items()}
        inner = IRGraph(inner.inputs, inner.outputs, {key: p[0] for key, p in placed.items()})
        program = compile_graph(inner, threads=2, target=TARGETS[dice.pick(*TARGETS)].hosted())
        got = program.run({k: placed[k][1] for k in feed}, out={k: placed[k][1] for k in blank})
        for key, array in expected.items():
            assert_close(got[key], array, 2e-5)


REDUCING = [kind for kind in CASES if any(word in kind for word in ("Norm", "Soft", "ReduceM"))]


@pytest.mark.parametrize("kind", [*REDUCING, "BiasAddBackward", "PReLUBackward", "Dropout"])
def test_on_empty_tensors(kind):
    class Emptying(Dice):
        def shape(self, least=0, most=4):
            return self.pick((0, 2, 3), (2, 2, 0, 3))

    case = CASES[kind](Emptying(zlib.crc32(kind.encode())))
    check(case.apply, *case.arrays)


@pytest.mark.parametrize("kind", ["Interpolate", "MaxPool", "GroupNorm", "BatchNormInference"])
def test_on_a_blocked_input(kind):
    class Blocking(Dice):
        def channels(self, least=2):
            return "NCX", (2, 6, 7, 9), 6

    case = CASES[kind](Blocking(3))
    graph, feed = build(case.apply, *case.arrays)
    inner, blocked = graph.to_ir(), Layout((2, 6, 7, 9), "f32", "aBCd4c4b")
    context = PlanContext(host(), 2, {})
    plain = [TensorView.constant(array) for array in case.arrays]
    views = [context.reordered(plain[0], blocked), *plain[1:]]
    context.views.update(zip(inner.inputs.values(), views, strict=True))
    result, expected = inner.outputs["y0"], graph.reference(feed)["y0"]
    kernels = context.plan(partial(plan_generic, Region(inner.nodes, (result,))))
    out, got = TensorView.external(Layout(result.shape, "f32")), np.empty(result.shape, "f4")
    kernels += context.plan_copy(context.view(result), out)
    Schedule(kernels, [out.buffer], host(), 2).run([address_of(got)], {})
    assert_close(got, expected)


@fusion.define()
def gathered():
    return fusion.having() >> fusion.having(ops.GatherND)


@pytest.mark.parametrize("kind", ["GroupNorm", "MaxPoolBackward", "AvgPoolBackward"])
def test_at_coordinates_that_come_from_data(kind):
    """These formulas divide their coordinates."""
    case = CASES[kind](Dice(zlib.crc32(kind.encode()), 0))

    def picked(*inputs):
        whole = case.apply(*inputs)
        whole = whole[0] if isinstance(whole, tuple | list) else whole
        return ops.GatherND()(whole, np.argwhere(np.ones(whole.shape)))

    graph, feed = build(picked, *case.arrays)
    program = opweld.compile(graph, fusions=fusion.select(gathered))
    assert fused(program) == [f"{kind} + GatherND"]
    assert_close(program.run(feed)["y0"], graph.reference(feed)["y0"], 2e-5)
