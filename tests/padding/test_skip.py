"""Skipping the padding changes no real token, and no result that is made from them."""

import numpy as np
import pytest

import opweld
from opweld import ops
from opweld.ir.interpreter import run_reference
from opweld.tensor.dtypes import boolean, f32, s64

HEADS, WIDTH, LENGTH, WORDS = 2, 8, 40, 50
HIDDEN, LEAST = HEADS * WIDTH, float(np.finfo(np.float32).min)
APPLIED = "skip_padding: only the tokens that matter are computed"


def masks():
    """Right and left padding, holes, an empty row, a full one, and one token."""
    at = np.arange(LENGTH)
    rows = [at < 7, at >= 5, at % 3 == 1, at < 0, at >= 0, at == 33]
    return np.array(rows).astype(np.int64)


class Encoder:
    """Two layers, in the spellings that exporters use."""

    def __init__(
        self,
        masking="add",
        shape=("batch", "length"),
        merged=False,
        embedded=False,
        after=lambda p: p,
    ):
        self.after = after  # what is done to the weights of attention
        self.rng, self.graph, self.merged = np.random.default_rng(0), opweld.Graph(), merged
        self.mask = self.graph.input("mask", shape, s64)
        (batch, length), self.masking = self.mask.shape, masking
        if embedded:
            x = self.graph.input("x", (*shape, HIDDEN))
        else:
            x = ops.Gather()(self.weights(WORDS, HIDDEN), self.graph.input("ids", shape, s64))
        self.position = ops.Iota(count=length)(dtype=s64)
        x += ops.Gather()(self.weights(LENGTH, HIDDEN), self.position)
        self.table = self.weights(2 * LENGTH, HEADS)
        for _ in range(2):
            x = x.reshape(batch * length, HIDDEN) if merged else x
            x = ops.RMSNorm()(x + self.attention(x) @ self.weights(HIDDEN, HIDDEN))
            x = ops.Tanh()(x @ self.weights(HIDDEN, HIDDEN)).reshape(batch, length, HIDDEN)
        self.states = x

    def weights(self, *shape):
        return self.rng.standard_normal(shape, np.float32) / 3

    def attention(self, x):
        batch, length = self.mask.shape
        heads = (batch * HEADS,) if self.merged else (batch, HEADS)
        q, k, v = (
            (x @ self.weights(HIDDEN, HIDDEN))
            .reshape(batch, length, HEADS, WIDTH)
            .transpose(0, 2, 1, 3)
            .reshape(*heads, length, WIDTH)
            for _ in range(3)
        )
        scores = ops.MatMul(transpose_b=True)(q, k).reshape(batch, HEADS, length, length)
        logits = self.masked(scores / 2).reshape(*heads, length, length)
        mixed = (self.after(ops.SoftMax(axis=-1)(logits)) @ v).reshape(batch, HEADS, length, WIDTH)
        return mixed.transpose(0, 2, 1, 3).reshape(x.shape)

    def masked(self, scores):
        batch, length = self.mask.shape
        keys, gaps = self.mask.reshape(batch, 1, 1, length), self.position.reshape(length, 1)
        seen, gaps = ops.Cast()(keys, dtype=boolean), gaps - self.position
        if self.masking == "relative":
            scores += ops.Gather()(self.table, gaps + LENGTH).transpose(2, 0, 1)
        if self.masking == "two masks":
            scores -= ops.Cast()(ops.Less()(gaps, 0), dtype=f32) * -LEAST
        if self.masking == "causal":
            seen = ops.And()(seen, ops.GreaterEqual()(gaps, 0))
        if self.masking in ("select", "causal"):
            return ops.Select()(seen, scores, LEAST)
        return scores + (1 - ops.Cast()(keys, dtype=f32)) * (
            -1e4 if self.masking == "old" else LEAST
        )

    def ending(self, how):
        x, (batch, length) = self.states, self.mask.shape
        share = ops.Cast()(self.mask, dtype=f32).reshape(batch, length, 1)
        count = ops.ReduceSum(axes=[1])(self.mask)
        total = ops.Maximum()(ops.ReduceSum(axes=[1])(share), 1)
        last = ops.Iota(count=batch)(dtype=s64) * ops.Sizes(values=(length,))(dtype=s64) + count - 1
        first = ops.Slice(starts=(0, 0, 0), shape=(batch, 1, HIDDEN), steps=(1, 1, 1))
        return {
            "states": x,
            "mean": ops.ReduceSum(axes=[1])(x * share) / total,
            "max": ops.ReduceMax(axes=[1])(ops.Select()(ops.Less()(0, share), x, -9.0)),
            "weighted": share.transpose(0, 2, 1) @ x,
            "first": first(x) @ self.weights(HIDDEN, 3),
            "second": ops.Gather(axis=1)(x, np.array(1)),
            "last": ops.Gather()(x.reshape(batch * length, HIDDEN), last),
            "unmasked mean": ops.ReduceMean(axes=[1])(x, name="pool"),
        }[how]

    def compiled(self, *endings, **options):
        for how in endings:
            self.graph.output(how, self.ending(how))
        return opweld.compile(self.graph, **options)

    def check(self, program, mask, has_zeros=True):
        given = {"mask": mask, "ids": self.rng.integers(0, WORDS, mask.shape)}
        given["x"] = self.weights(*mask.shape, HIDDEN)
        feed = {name: given[name] for name in program.inputs}
        expected = run_reference(self.graph.to_ir(), feed)
        if has_zeros and "states" in expected:
            expected["states"] = expected["states"] * mask[..., None]
        for name, got in program.run(feed).items():
            np.testing.assert_allclose(got, expected[name], atol=2e-5, err_msg=name)


@pytest.mark.parametrize("masking", ["add", "old", "select", "relative", "causal"])
def test_real_tokens_keep_their_values_and_the_others_are_zeros(masking):
    model = Encoder(masking)
    program = model.compiled("states", skip_padding=True)
    assert APPLIED in program.explain() and "each sequence at its own length" in program.explain()
    for mask in (masks(), masks()[:1], masks()[3:4], masks()[:, :2], masks()[:0]):
        model.check(program, mask)


@pytest.mark.parametrize("shape", [masks().shape, ("batch", "length")])
def test_axes_that_a_reshape_has_merged(shape):
    model = Encoder("relative", shape, merged=True)
    program = model.compiled("states", "mean", skip_padding=True)
    assert APPLIED in program.explain()
    model.check(program, masks())


@pytest.mark.parametrize("ending", ["mean", "max", "weighted", "first", "second", "last"])
def test_padding_that_reaches_no_output_is_skipped_unasked(ending):
    """A picked token counts even if it is padding, or if its whole row is."""
    model = Encoder("causal" if ending == "first" else "add")
    program = model.compiled(ending)
    assert APPLIED in program.explain()
    model.check(program, masks())


@pytest.mark.parametrize(
    "after, applies",
    [
        (lambda p: p * 0.9, True),
        (lambda p: p + 0.01, False),
        (lambda p: ops.Maximum()(p, 0.01), False),
    ],
)
def test_hidden_keys_must_keep_a_weight_of_zero(after, applies):
    model = Encoder(after=after)
    program = model.compiled("mean")
    assert (APPLIED in program.explain()) == applies
    model.check(program, masks())


@pytest.mark.filterwarnings("ignore:overflow")
def test_an_earlier_mask_counts_too():
    """With left padding, the picked token then sees no key."""
    model = Encoder("two masks")
    model.check(model.compiled("second"), masks())


def test_cross_attention_between_equal_lengths_is_left_alone():
    graph = opweld.Graph()
    x, memory = (graph.input(name, (2, 6, 8)) for name in ("x", "memory"))
    scores = ops.MatMul(transpose_b=True)(x, memory)
    logits = ops.Select()(graph.input("seen", (2, 1, 6), boolean), scores, LEAST)
    graph.output("y", ops.SoftMax(axis=-1)(logits) @ memory)
    assert "are different tokens" in opweld.compile(graph, skip_padding=True).explain()


def test_a_mask_of_ten_thousand_hides_nothing_unasked():
    model = Encoder("old")
    program = model.compiled("mean")
    model.check(program, masks()[:3])


def test_padded_rows_are_computed_unless_it_is_asked():
    model = Encoder()
    program = model.compiled("states")
    assert "skip_padding" not in program.explain()
    model.check(program, masks(), has_zeros=False)


def test_float_tokens_are_skipped_only_on_request_and_then_nan_stays_put():
    model = Encoder(embedded=True)
    assert "skip_padding" not in model.compiled("mean").explain()
    program, x = model.compiled(skip_padding=True), model.weights(*masks().shape, HIDDEN)
    clean = program.run({"x": x, "mask": masks()})["mean"]
    x[0, 0] = x[1, 0] = np.nan  # a real token, and padding
    spoilt = program.run({"x": x, "mask": masks()})["mean"]
    assert np.isnan(spoilt[0]).all()
    np.testing.assert_array_equal(spoilt[1:], clean[1:])


def test_it_says_which_op_needs_the_padding():
    model = Encoder()
    program = model.compiled("states", "unmasked mean", skip_padding=True)
    assert "since ReduceMean 'pool' needs the padded tokens too" in program.explain()
    model.check(program, masks(), has_zeros=False)


def test_it_says_when_there_is_no_mask():
    graph = opweld.Graph()
    graph.output("y", graph.input("x", (2, 3)) + 1)
    assert "no self-attention with a mask" in opweld.compile(graph, skip_padding=True).explain()
    with pytest.raises(opweld.OpweldError, match="skip_padding is 'yes'"):
        opweld.compile(graph, skip_padding="yes")


@pytest.mark.parametrize("shape", [(0, 5), (2, 0)])
def test_a_fixed_size_of_zero(shape):
    model = Encoder(shape=shape)
    model.graph.output("states", model.states)
    got = model.compiled(skip_padding=True).run(
        dict.fromkeys(["mask", "ids"], np.zeros(shape, int))
    )
    assert got["states"].shape == (*shape, HIDDEN)


def test_it_is_right_without_the_attention_kernel():
    model = Encoder()
    fusions = opweld.fusion.select(without=["attention"])
    model.check(model.compiled("states", skip_padding=True, fusions=fusions), masks())


def test_it_is_saved_and_loaded(tmp_path):
    model = Encoder()
    model.compiled("states", skip_padding=True).save(tmp_path / "model.opweld")
    model.check(opweld.load(tmp_path / "model.opweld"), masks())


def test_an_id_out_of_range_is_blamed_on_the_models_own_input():
    program = Encoder().compiled("states", skip_padding=True)
    with pytest.raises(opweld.OpweldError, match=r"^input 'ids', read by Gather"):
        program.run({"mask": masks(), "ids": np.full(masks().shape, WORDS)})
