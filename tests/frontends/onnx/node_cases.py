"""Run ONNX's own node tests, and make the manual's table of ops from them.

`python -m tests.frontends.onnx.node_cases` rewrites docs/onnx-ops.md.
"""

import re
import warnings
from collections import Counter, defaultdict
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache
from pathlib import Path

import numpy as np
import onnx
from onnx.backend.test.loader import load_model_tests
from onnx.reference import ReferenceEvaluator

import opweld.backend
from opweld.errors import InvalidError, UnsupportedError

PAGE = Path(__file__).parents[3] / "docs" / "onnx-ops.md"


def by_onnx_runtime(model, feed):
    import onnxruntime

    return onnxruntime.InferenceSession(model.SerializeToString()).run(None, feed)


def by_onnx_evaluator(model, feed):
    return ReferenceEvaluator(model).run(None, feed)


def saturated(model, feed):
    low = -8 if model.graph.output[0].type.tensor_type.elem_type == onnx.TensorProto.INT4 else 0
    return [np.clip(np.trunc(feed["input"].astype(np.float32)), low, low + 15)]


def inverse_transform(model, feed):
    signal = np.fft.ifft(feed["x"].astype(np.float64) @ [1, 1j], axis=1)
    return [np.stack([signal.real, signal.imag], -1)]


@dataclass(frozen=True)
class Draws:
    """The witness of a random op: `check` takes the inputs, and each output of many runs."""

    check: Callable
    runs: int = 400

    def hold(self, prepared, case):
        for inputs, stored in case.data_sets:
            arrays = list(map(_array, inputs))
            runs = [[x.copy() for x in prepared.run(arrays)] for _ in range(self.runs)]
            outputs = [np.stack(output) for output in zip(*runs, strict=True)]
            for ours, like in zip(outputs, map(_array, stored), strict=True):
                assert (ours.dtype, ours.shape[1:]) == (like.dtype, like.shape), case.name
            self.check(*arrays, *outputs)


def assert_rate(hits, chance):
    """Hoeffding's inequality lets an element's true rate fail this once in 10^12 times."""
    assert np.isin(hits, (0, 1)).all()
    assert (abs(hits.mean(0) - chance) < np.sqrt(np.log(2e12) / 2 / len(hits))).all()


def dropped(x, ratio, _training, y, mask=None):
    kept = y != 0 if mask is None else mask
    assert_rate(kept, 1 - ratio)
    assert_rate(kept.ravel(), 1 - ratio)
    np.testing.assert_allclose(y, kept * x / (1 - ratio), 1e-6)


# Cases whose stored results are not what the graph means. Each is held to another witness.
DISPUTED = {
    r"attention_4d_causal_fp16_expanded": (
        "holds the rounding of a softmax done in f16 throughout; opweld agrees with ONNX Runtime",
        by_onnx_runtime,
    ),
    r"dft_inverse(_opset19)?": (
        "holds rounding noise where the result is 0; opweld agrees with NumPy in f64",
        inverse_transform,
    ),
    r"averagepool_3d_dilations_large_count_include_pad_is_1_ceil_mode_is_True": (
        "counts what overhangs the padding; opweld agrees with ONNX Runtime",
        by_onnx_runtime,
    ),
    r"cast(like)?_FLOAT(16)?_to_U?INT4(_expanded)?": (
        "expects 0 for values out of range, which ONNX leaves undefined; opweld saturates",
        saturated,
    ),
    r"logsoftmax_small_log_probability_float(32|64)_axis_-?\d_expanded(_ver18)?": (
        "expects more digits than the spelled-out graph keeps; opweld agrees with ONNX's evaluator",
        by_onnx_evaluator,
    ),
    r"bernoulli(_double|_seed)?": (
        "holds one draw of NumPy's generator; opweld gives 1 at the rate that the input states",
        Draws(lambda chance, y: assert_rate(y, chance)),
    ),
    r"bernoulli(_double|_seed)?_expanded": (
        "holds one draw of NumPy's generator; opweld gives 0 at that rate, as this graph says",
        Draws(lambda chance, y: assert_rate(y, 1 - chance)),
    ),
    r"training_dropout(_default)?(_mask)?": (
        "holds one draw of NumPy's generator; opweld drops at the stated rate and scales the rest",
        Draws(dropped),
    ),
}


@cache
def cases_by_op():
    """A case that spells an op out counts under that op."""
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        cases = {case.name: case for case in load_model_tests(kind="node")}
    found = defaultdict(list)
    for name, case in cases.items():
        nodes = cases.get(name.partition("_expanded")[0], case).model.graph.node
        found[nodes[-1].op_type].append(case)
    return dict(sorted(found.items()))


def outcome(case):
    """ "passed", "refused" or "disputed". A wrong result, or any other error, is raised."""
    witnesses = (w for name, (_, w) in DISPUTED.items() if re.fullmatch(f"test_{name}", case.name))
    witness = next(witnesses, None)
    try:
        prepared = opweld.backend.prepare(case.model, threads=1)
        results = [prepared.run(list(map(_array, inputs))) for inputs, _ in case.data_sets]
    except (InvalidError, UnsupportedError):
        return "refused"
    if isinstance(witness, Draws):
        witness.hold(prepared, case)
        return "disputed"
    for got, (inputs, stored) in zip(results, case.data_sets, strict=True):
        feed = dict(zip(prepared.program.inputs, map(_array, inputs), strict=True))
        expected = witness(case.model, feed) if witness else map(_array, stored)
        for ours, theirs, like in zip(got, expected, map(_array, stored), strict=True):
            assert isinstance(ours, list) == isinstance(like, list), case.name
            for a, b, c in zip(*map(_tensors, (ours, theirs, like)), strict=True):
                assert (a.dtype, a.shape) == (c.dtype, c.shape), case.name
                _compare(a, b, case)
    return "disputed" if witness else "passed"


def _tensors(x):
    return x if isinstance(x, list) else [] if x is None else [x]


def _array(x):
    if x is None or isinstance(x, list):
        return x and list(map(_array, x))
    return onnx.numpy_helper.to_array(x) if isinstance(x, onnx.TensorProto) else np.asarray(x)


def _compare(got, expected, case):
    """By the case's own tolerances, which ONNX's runner widens to two steps for bf16."""
    if got.dtype.kind in "biuO":
        return np.testing.assert_array_equal(got, expected, case.name)
    rtol = max(case.rtol, 2**-6) if got.dtype.name == "bfloat16" else case.rtol
    got, expected = got.astype(np.float64), expected.astype(np.float64)
    np.testing.assert_allclose(got, expected, rtol, case.atol, err_msg=case.name)


def row(op, counts):
    return f"| {op} | {counts['passed']} | {counts['refused']} | {counts['disputed']} |"


def tally(op):
    return Counter(map(outcome, cases_by_op()[op]))


def page():
    counts = {op: tally(op) for op in cases_by_op()}
    total = sum(counts.values(), Counter())
    disputes = "\n".join(f"- `{name}` {why}." for name, (why, _) in DISPUTED.items())
    rows = "\n".join(row(op, found) for op, found in counts.items())
    return f"""# ONNX ops

The test suite runs the {total.total():,} node tests of onnx {onnx.__version__}:
{total["passed"]:,} pass, {total["refused"]} are refused with an error,
and {total["disputed"]} are disputed. It also holds this page to that result.
`python -m tests.frontends.onnx.node_cases` rewrites the page.

Where an op both passes and refuses, the refusals are mostly strings, and the
2-bit, 4-bit float and `fnuz` types. [Models](models.md) lists the `com.microsoft` ops.

A disputed test runs, but its stored result is not exactly what the graph means:

{disputes}

| Op | Passed | Refused | Disputed |
|---|--:|--:|--:|
{rows}
"""


if __name__ == "__main__":
    PAGE.write_text(page())
