"""Every fusion. A pattern only groups ops; each keeps its attributes, and no kernel is named."""

from opweld.ir.graph import Node
from opweld.ir.op import Pointwise
from opweld.match.patterns import Pattern, having, subgraph
from opweld.ops.convolution import Convolution
from opweld.ops.matmul import MatMul
from opweld.ops.normalization import LayerNorm
from opweld.ops.pooling import Pool
from opweld.ops.reduction import Reduction
from opweld.ops.softmax import SoftMax
from opweld.partition.registry import Tier, fusion

MOST_POST_OPS = 24


def keeps_shape(node: Node) -> bool:
    """A post-op that broadcast its input to a larger shape would repeat the work before it."""
    made = [value for value in node.inputs if value.producer]
    return any(value.shape == node.outputs[0].shape for value in made)


def over_last_axis(node: Node) -> bool:
    assert isinstance(node.op, SoftMax)
    return node.op.axis in (-1, node.inputs[0].rank - 1)


post_ops = subgraph(having(Pointwise).where(keeps_shape), at_most=MOST_POST_OPS)


@fusion(Tier.BLOCK, kind="sdp")
def attention() -> Pattern:
    scores = having(MatMul) >> post_ops
    return scores >> having(SoftMax).where(over_last_axis) >> having(MatMul) >> post_ops


@fusion(Tier.ANCHORED, kind="convolution_post_ops")
def convolution() -> Pattern:
    return having(Convolution) >> post_ops


@fusion(Tier.ANCHORED, kind="matmul_post_ops")
def matmul() -> Pattern:
    return having(MatMul) >> post_ops


@fusion(Tier.ANCHORED, kind="pooling_post_ops")
def pooling() -> Pattern:
    return having(Pool) >> post_ops


@fusion(Tier.ANCHORED, kind="reduction_post_ops")
def reduction() -> Pattern:
    return having(Reduction) >> post_ops


@fusion(Tier.ANCHORED, kind="misc_post_ops")
def normalization() -> Pattern:
    return having(LayerNorm, SoftMax) >> post_ops


@fusion(Tier.CHAIN, kind="pointwise_post_ops")
def pointwise() -> Pattern:
    return having(Pointwise) >> post_ops
