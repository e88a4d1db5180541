"""Find attention's structure by following one term of its result back through the formulas.

Ask for one of the second product's weights, and the formulas lead to the one score that it comes
from. The coordinates on the way tell which axis holds the keys and which operand the queries, so
no arrangement of transposes, reshapes and heads is a special case.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field

from opweld.formula.expr import Expr, Placeholder, Reduce, walk
from opweld.formula.field import At, Field
from opweld.ir.graph import Node, Value
from opweld.kernels.attention.flash import ScoreFunction
from opweld.kernels.common import Declined
from opweld.kernels.context import PlanContext
from opweld.kernels.region import compose
from opweld.ops.matmul import MatMul
from opweld.ops.movement import Slice
from opweld.ops.softmax import SoftMax
from opweld.tensor.dims import Index, indices_of
from opweld.tensor.dtypes import f32, f64


@dataclass(frozen=True, kw_only=True)
class AttentionChain:
    """result[out] = sum over `key` of weight(softmax(logit(sum over `feature` of q * k))) * v"""

    out: tuple[Index, ...]
    column: Index  # the one of `out` that only the values vary with
    key: Index
    feature: Index
    within_softmax: At  # where the term's weight lies
    q: Expr
    k: Expr
    v: Expr
    logit: ScoreFunction
    weight: ScoreFunction
    length: Expr | None  # of a ragged softmax: how many queries and keys count


@dataclass(frozen=True)
class AttentionOperands:
    """Whatever does not depend on the scores: formulas, and tensors in memory."""

    fields: dict[Value, Field]
    context: PlanContext

    def __getitem__(self, value: Value) -> Field:
        if value in self.fields:
            return self.fields[value]
        if not self.context.is_in_memory(value):
            raise Declined("the products and the softmax do not form a chain")
        return self.context.field(value)

    def after(self, anchor: Node, result: Field, nodes: Sequence[Node]) -> "AttentionOperands":
        """These, the anchor's result with any bias added, and the formulas of `nodes`."""
        dst, total = anchor.outputs[0], sum((self[bias] for bias in anchor.inputs[2:]), result)
        known = self.fields | {dst: total.astype(dst.dtype)}
        return AttentionOperands(compose(nodes, known, self.context), self.context)

    def matrix(self, product: Node, port: int) -> Field:
        """An operand of the product, after any transpose that the op asks for."""
        op, matrix = product.op, self[product.inputs[port]]
        assert isinstance(op, MatMul)
        return matrix.transpose((op.right if port else op.left)(range(matrix.rank), 0))


def follow_chain(
    anchors: Sequence[Node], between: Sequence[Sequence[Node]], operands: AttentionOperands
) -> AttentionChain:
    """`anchors` are a product, a softmax and a product, and `between` the ops in the two gaps."""
    first, softmax, second = anchors
    if any(node.inputs[0].dtype is f64 for node in anchors):
        raise Declined("the kernel computes in f32, not in f64")
    if any(isinstance(node.op, Slice) for node in between[1]):
        raise Declined("only a part of the softmax is used")
    probe = _CoordinateProbe("softmax")
    weights = operands.after(softmax, Field(softmax.outputs[0].shape, probe), between[1])
    port = 0 if second.inputs[0].producer in (softmax, *between[1]) else 1  # of the weights
    left, right = ((weights if p == port else operands).matrix(second, p) for p in (0, 1))
    out, key = tuple(map(Index, second.outputs[0].shape)), Index(left.shape[-1])
    factors = _factors(left, right, out, key)
    weight, within = probe.find_in(factors[port])
    if not _runs_over(softmax, within, key):
        raise Declined("the softmax does not run over the keys")

    probe = _CoordinateProbe("first product")
    logits = operands.after(first, Field(first.outputs[0].shape, probe), between[0])
    logit, at = probe.find_in(logits[softmax.inputs[0]][within])
    left, right = (operands.matrix(first, p) for p in (0, 1))
    feature = Index(left.shape[-1])
    q, k = sorted(_factors(left, right, at, feature), key=lambda x: key in x.indices)
    if key in q.indices:
        raise Declined("both operands of the first product vary with the key")
    v = factors[1 - port]
    if any(isinstance(x, Reduce) for x in walk([q, k, v, logit.result, weight.result])):
        raise Declined("an op around the products is a reduction")
    return AttentionChain(
        out=out,
        column=out[-1 - port],
        key=key,
        feature=feature,
        within_softmax=within,
        q=q,
        k=k,
        v=v,
        logit=logit,
        weight=weight,
        length=operands[softmax.inputs[1]][within] if len(softmax.inputs) > 1 else None,
    )


def _runs_over(softmax: Node, at: At, key: Index) -> bool:
    assert isinstance(softmax.op, SoftMax)
    axis, others = softmax.op.axis, list(at)
    along = others.pop(axis) == key or key.extent == 1 == softmax.inputs[0].shape[axis]
    return along and not any(key in indices_of(i) for i in others)


def _factors(left: Field, right: Field, at: At, depth: Index) -> tuple[Expr, Expr]:
    """One term of the element `at` of a matrix product."""
    *batch, row, column = at
    return left[(*batch, row, depth)[-left.rank :]], right[(*batch, depth, column)[-right.rank :]]


@dataclass
class _CoordinateProbe:
    """A field's element function that hands out placeholders, and records their coordinates."""

    name: str
    asked: dict[Expr, At] = field(default_factory=dict)

    def __call__(self, at: At) -> Expr:
        given = Placeholder(f32, (), f"{self.name} {len(self.asked)}")
        self.asked[given] = at
        return given

    def find_in(self, result: Expr) -> tuple[ScoreFunction, At]:
        found = [expr for expr in walk([result]) if expr in self.asked]
        if len(found) != 1 or any(isinstance(i, Expr) for i in self.asked[found[0]]):
            raise Declined(f"what follows the {self.name} does not read it element by element")
        return ScoreFunction(found[0], result), self.asked[found[0]]
