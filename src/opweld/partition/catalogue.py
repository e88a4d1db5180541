"""Every built-in fusion.

A pattern only groups ops. Each keeps its attributes and no kernel is named, so one pattern serves
every number type and post-op. A second pattern is what to try if no kernel takes the first.
"""

from opweld.analysis.dequantization import is_conversion, is_per_tensor_int8_product
from opweld.ir.op import Op, Pointwise, View
from opweld.match.patterns import (
    OneOp,
    Pattern,
    anything,
    branches,
    context,
    either,
    exposed,
    feeders,
    having,
    named,
    optional,
    repeat,
    subgraph,
)
from opweld.ops.binary import Add, Binary, Maximum, Minimum, Multiply, Select, Subtract
from opweld.ops.cast import Cast, Reorder
from opweld.ops.channels import BiasAdd
from opweld.ops.convolution import Convolution
from opweld.ops.fourier import DFT, SlidingFrames
from opweld.ops.indexing import Gather
from opweld.ops.interpolation import Interpolate
from opweld.ops.matmul import MatMul
from opweld.ops.movement import Concat, StaticReshape, StaticTranspose
from opweld.ops.normalization import Norm
from opweld.ops.pooling import Pool
from opweld.ops.positional import Dropout
from opweld.ops.quantization import DequantizeOp, QuantizeOp
from opweld.ops.reduction import ReduceSum, Reduction
from opweld.ops.softmax import LogSoftmax, SoftMax, SoftMaxBackward
from opweld.ops.transposed import BackwardDataLike
from opweld.ops.unary import Exp, ReLU
from opweld.ops.unary_backward import ReLUBackward
from opweld.partition import conditions as c
from opweld.partition.definition import Fusion, Tier, define

# oneDNN's longest chain is a bias, a batch norm, 20 post-ops, a cast and a quantisation. More in
# one kernel would only spill registers.
MOST_OPS = 24
MOST_REPEATED = 8  # producers that a norm computes again in each of its passes

# ---- What feeds an op ----

views = repeat(having(View), at_most=3)
conversions = repeat(having(View, Cast).where(is_conversion).given(c.is_unshared), at_most=3)
dequantized = having(DequantizeOp).given(c.is_unshared) >> conversions
operand = optional(dequantized)
prepared = anything(c.is_source) >> repeat(having(View, QuantizeOp), at_most=4)
weights = either(
    optional(prepared) >> dequantized,
    having(Cast).where(c.widens).given(c.is_unshared) >> views,
    anything(),
)


def producers(*kinds: type[Op], at_most: int = MOST_OPS) -> Pattern:
    """Formulas compose, so these are computed where they are read, and never stored."""
    return feeders(having(*kinds).given(c.is_read_in_step).given(c.runs_as_often), at_most=at_most)


cheap_producers = producers(
    *(Add, Subtract, Multiply, Maximum, Minimum, Select, BiasAdd, ReLU, ReLUBackward),
    *(Cast, DequantizeOp, Gather),
    at_most=MOST_REPEATED,
)

# ---- What follows an op ----

follower = having(Pointwise).exposing(1).given(c.keeps_shape).given(c.runs_as_often)  # 1: a mask
# Dequantisation belongs to its reader, so it comes along only if that is a post-op too.
post_op = follower.but(DequantizeOp)
dequantizing_follower = follower.given(c.leaves_dequantize_to_products).of(rest=operand)
post_ops = subgraph(dequantizing_follower, at_most=MOST_OPS) >> anything(c.is_not_dequantized)
# A result that others read too can still be prepared for the next product, as in pre-activation.
second_result = optional(
    exposed()
    >> subgraph(post_op.given(c.reads_nothing_new), at_most=MOST_OPS)
    >> context(having(MatMul, Convolution, DequantizeOp))
)


def product(kind: type[Op]) -> OneOp:
    return having(kind).of(operand, weights, rest=operand)


def with_post_ops(kind: type[Op]) -> list[Pattern]:
    return [
        product(kind) >> post_ops >> second_result,
        having(kind) >> subgraph(post_op, at_most=MOST_OPS),
    ]


# ---- One kernel ----


@define(Tier.BLOCK, kind="sdp")
def attention() -> list[Pattern]:
    """Scaled, masked, causal, multi-query or grouped-query, with dropout and statistics."""
    step = having(View, DequantizeOp, Cast, Select, Gather).where(c.leaves_rows_whole)
    head = repeat(step.given(c.is_unshared), at_most=6)
    between = subgraph(having(Pointwise, StaticTranspose, StaticReshape), at_most=MOST_OPS)
    softmax = between >> having(SoftMax).exposing(1) >> between
    mix = either(having(MatMul).of(anything(), head), having(MatMul).at(1).of(head))
    tail = post_ops >> views >> repeat(having(Reorder, Cast, QuantizeOp), at_most=3)
    of_floats = having(MatMul).where(lambda node: not is_per_tensor_int8_product(node))
    reshaped_mask = feeders(having(StaticReshape).of(anything(c.is_source)), at_most=2)
    return [
        having(MatMul).of(head, head) >> softmax >> mix >> tail >> reshaped_mask,
        of_floats >> softmax >> having(MatMul) >> post_ops,
    ]


@define(Tier.ANCHORED, kind="convolution_post_ops")
def convolution() -> list[Pattern]:
    return with_post_ops(Convolution)


@define(Tier.ANCHORED, kind="convtranspose_post_ops")
def transposed_convolution() -> list[Pattern]:
    return with_post_ops(BackwardDataLike)


@define(Tier.ANCHORED, kind="matmul_post_ops")
def matmul() -> list[Pattern]:
    return with_post_ops(MatMul)


@define(Tier.ANCHORED, kind="pooling_post_ops")
def pooling() -> Pattern:
    requantized = optional(views >> having(QuantizeOp))
    return having(Pool).of(operand) >> post_ops >> requantized >> second_result


@define(Tier.ANCHORED, kind="interpolate_post_ops")
def interpolation() -> Pattern:
    return having(Interpolate).of(operand) >> post_ops


@define(Tier.ANCHORED)
def normalization() -> Pattern:
    norm = having(Norm, SoftMax, LogSoftmax).but(Pointwise).exposing(1, 2, 3, 4)
    return norm >> post_ops >> second_result >> cheap_producers


@define(Tier.ANCHORED, kind="reduction_post_ops")
def reduction() -> list[Pattern]:
    """The first pattern is any norm or softmax that is spelled out in simple ops."""
    on_rows = having(Pointwise, Reduction).but(DequantizeOp).given(c.stays_in_rows)
    rows = subgraph(on_rows.given(c.runs_as_often), at_most=MOST_OPS)
    return [
        having(Reduction).where(c.reduces_rows) >> rows >> producers(Pointwise, Gather),
        having(Reduction) >> post_ops >> producers(Pointwise, Gather),
    ]


@define(Tier.ANCHORED)
def short_time_fourier() -> Pattern:
    """The frames overlap, so they are read from the signal and never stored."""
    return having(SlidingFrames) >> having(DFT)


@define(Tier.ANCHORED)
def concat() -> list[Pattern]:
    """A plain one runs no kernel if its producers write straight into it."""
    return [having(Concat).of(rest=dequantized) >> post_ops, having(Concat)]


@define(Tier.ANCHORED)
def formula() -> Pattern:
    """Any other op that the general kernel runs: gathers, padding, gradients, a user's ops."""
    anchor = having().but(Pointwise, View, Concat).where(c.has_formula).exposing(1, 2)
    return anchor >> post_ops >> producers(Gather)


@define(Tier.CHAIN, kind="unary_post_ops")
def pointwise() -> Pattern:
    """Any graph of pointwise ops of one shape, with any number of results: sums, reorders, ..."""
    rest = subgraph(post_op.exposing(), at_most=MOST_OPS)
    return having(Pointwise).exposing() >> rest >> producers(Pointwise)


@define(Tier.CHAIN)
def view() -> Pattern:
    """Channel shuffle and the like: only the layout changes."""
    return repeat(having(View), at_least=1, at_most=MOST_OPS)


# ---- Blocks, which a framework hands over whole and which run as several kernels ----


@define(Tier.BLOCK, kind="sdp", grouping=True)
def attention_backward() -> Pattern:
    converted = repeat(having(Dropout, Cast), at_most=2)
    gradient = having(MatMul).at(None) >> optional(having(ReduceSum))
    scores = having(MatMul) >> subgraph(having(Pointwise).but(Exp), at_most=MOST_OPS)
    of_weights = having(MatMul) >> converted
    excess = having(Subtract).of(of_weights, having(Multiply) >> having(ReduceSum))
    of_logits = either(
        having(Multiply).of(anything(), excess), having(SoftMaxBackward).at(1).of(of_weights)
    )
    of_scores = of_logits >> exposed() >> optional(having(Binary)) >> converted
    return (
        scores
        >> having(Exp)
        >> branches(converted >> gradient, of_scores >> branches(gradient, gradient))
    )


@define(Tier.BLOCK, kind="matmul_post_ops", grouping=True)
def gated_mlp() -> Pattern:
    projection = having(MatMul).of(named("x"), weights, rest=operand)
    gating = having(Multiply).of(anything(), projection >> optional(having(BiasAdd)))
    return projection >> post_ops >> gating >> optional(having(Cast)) >> product(MatMul) >> post_ops


@define(Tier.BLOCK, kind="matmul_post_ops", grouping=True)
def scaled_matmul() -> Pattern:
    """Only on inputs, since any other binary op is better as its producer's post-op."""
    scaling = having(Binary).of(rest=anything(c.is_source))
    return scaling >> post_ops >> product(MatMul) >> post_ops


@define(Tier.BLOCK, kind="residual_conv_blocks", grouping=True)
def residual_block() -> Pattern:
    x = named("x") >> operand
    step = having(Convolution).of(anything(), weights) >> repeat(having(Pointwise), at_most=5)
    shortcut = having(Add).of(anything(), x >> optional(step))
    return x >> repeat(step, at_least=2, at_most=3) >> shortcut >> post_ops


@define(Tier.BLOCK, kind="convolution_post_ops", grouping=True)
def convolution_depthwise() -> Pattern:
    return product(Convolution) >> post_ops >> product(Convolution).where(c.is_grouped) >> post_ops


@define(Tier.BLOCK, kind="matmul_post_ops", grouping=True)
def broadcast_matmul() -> Pattern:
    """Post-ops that broadcast a product, as a tensor of shape [1] does that of two vectors."""
    growing = having(Pointwise).at(None).of(rest=operand).given(c.broadcasts_against_inputs)
    stage = repeat(post_op.at(None), at_most=MOST_OPS) >> growing
    return product(MatMul) >> repeat(stage, at_least=1, at_most=4) >> post_ops


CATALOGUE = tuple(value for value in globals().values() if isinstance(value, Fusion))
