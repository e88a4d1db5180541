"""Plan product, pointwise ops, softmax, product and post-ops as one attention kernel."""

from opweld.formula.field import stored
from opweld.kernels.axes import as_load
from opweld.kernels.brgemm import tallest
from opweld.kernels.epilogue import follow, held, stores_of
from opweld.kernels.flash import MIX, SCORE, Attention
from opweld.kernels.matmul import left_of, right_of
from opweld.kernels.planning import Declined
from opweld.kernels.region import Region, Steps
from opweld.ops.matmul import MatMul
from opweld.ops.softmax import SoftMax
from opweld.tensor.dims import Index

VECTORS = 2  # of queries in a task: more would waste lanes on short sequences
L1_SHARE = 2  # a block of scores takes at most this part of L1


def plan_attention(region: Region, steps: Steps) -> bool:
    products, softmaxes = region.of_kind(MatMul), region.of_kind(SoftMax)
    if len(products) != 2 or len(softmaxes) != 1:
        return False
    (first, second), softmax, nodes = products, softmaxes[0], region.nodes
    middle, end = nodes.index(softmax), nodes.index(second)
    assert isinstance(softmax.op, SoftMax) and isinstance(second.op, MatMul)
    (scores,), (dst,) = first.outputs, second.outputs
    if nodes[0] is not first or end != middle + 1 or second.inputs[0] is not softmax.outputs[0]:
        raise Declined("the softmax does not feed the second product directly")
    if min(value.rank for node in products for value in node.inputs[:2]) < 2:
        raise Declined("an operand is a vector")
    if softmax.op.axis % scores.rank != scores.rank - 1 or second.op.transpose_a:
        raise Declined("the softmax does not run over the keys")
    if any(v.producer in nodes for v in second.inputs[1:]):
        raise Declined("the values depend on the scores")
    q, k, v = left_of(first, steps), right_of(first, steps), right_of(second, steps)
    if not (
        isinstance(q.shape[-1], int)
        and isinstance(v.shape[-1], int)
        and q.shape[-1]
        and v.shape[-1]
    ):
        raise Declined("the size of a head is unknown or zero")
    v = steps.contiguous_along(v, range(v.layout.rank))

    *batch, query, column = map(Index, dst.shape)
    key, feature = Index(scores.shape[-1]), Index(q.shape[-1])
    at = (*batch, query, key)[-scores.rank :]
    product = held(SCORE, scores.shape, at)
    product = product + steps.field(first.inputs[2]) if len(first.inputs) > 2 else product
    by_query = (*range(scores.rank - 2), scores.rank - 1, scores.rank - 2)
    logits = follow(scores, product, nodes[1:middle], by_query, steps)
    if softmax.inputs[0] not in logits:
        raise Declined("the softmax does not read the scores")

    out, order = (*batch, query, column), range(dst.rank)
    mix = held(MIX, dst.shape, out)
    mix = mix + steps.field(second.inputs[2]) if len(second.inputs) > 2 else mix
    stores = stores_of(
        region.outputs, follow(dst, mix, nodes[end + 1 :], order, steps), out, order, steps
    )

    target = steps.target
    height, width = tallest(VECTORS, target), VECTORS * target.lanes
    steps.kernels.append(
        Attention(
            batch=tuple(batch),
            query=query,
            key=key,
            feature=feature,
            column=column,
            q=stored(q)[(*batch, query, feature)[-q.layout.rank :]],
            k=as_load(stored(k)[(*batch, feature, key)[-k.layout.rank :]]),
            v=as_load(stored(v)[(*batch, key, column)[-v.layout.rank :]]),
            logit=logits[softmax.inputs[0]][at],
            mode=softmax.op.mode,
            stores=tuple(stores),
            lanes=target.lanes,
            height=height,
            width=width,
            keys=target.l1_bytes // L1_SHARE // (4 * width * height) * height,
        )
    )
    return True
