"""Plan product, softmax and product, with whatever lies around them, as one attention kernel.

The planner asks for one element of the second product's weights, and follows the formulas back to
the one score that it comes from. The coordinates on the way tell which axis holds the keys and
which operand the queries, so no arrangement of transposes, reshapes and heads is a special case.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field

from opweld.formula.expr import Convert, Expr, Given, Load, Reduce, substitute, walk
from opweld.formula.field import At, Field, stored
from opweld.ir.graph import Node, Value
from opweld.ir.op import Pointwise, View
from opweld.kernels.axes import as_load
from opweld.kernels.brgemm import tallest
from opweld.kernels.epilogue import held
from opweld.kernels.flash import FEW_ROWS, STATS, Attention, Formula
from opweld.kernels.general import plan_general
from opweld.kernels.masks import mask_of
from opweld.kernels.movement import plan_views
from opweld.kernels.planning import Declined
from opweld.kernels.region import Region, Steps, compose
from opweld.kernels.scope import Store
from opweld.kernels.streamed import VECTORS_PER_ROW, plan_streamed
from opweld.ops.matmul import MatMul
from opweld.ops.movement import Slice
from opweld.ops.softmax import SoftMax
from opweld.tensor import dims
from opweld.tensor.dims import Call, Dim, Index, ceil_div, estimate, indices_of, product, unflatten
from opweld.tensor.dtypes import f32

VECTORS = 2  # in a row of a tile: more would waste lanes on short sequences
L1_SHARE = 2  # a panel of values takes at most this part of L1
L2_SHARE = 2  # and a task's queries, scores and results this part of L2
MOST_KEYS = 256  # in a block: more would leave room for fewer rows
FEWEST_ROWS = 24  # in a task: with fewer, packing costs about as much as multiplying
CAUSAL_SHARE = 8  # a causal task wastes half a square of its rows, so it has 1 for this many keys
TASKS_PER_THREAD = 3  # enough to even out the threads

MIX = Given(f32, (), "mix")


def plan_attention(region: Region, steps: Steps) -> bool:
    products, softmaxes = region.of_kind(MatMul), region.of_kind(SoftMax)
    if len(products) != 2 or len(softmaxes) != 1:
        return False
    if any(value.rank < 2 for node in products for value in node.inputs[:2]):
        raise Declined("an operand is a vector")
    anchors = [products[0], softmaxes[0], products[1]]
    before, *between, after = _stages(region.nodes, anchors)
    trace = _Trace(_operands(before, steps), steps)
    trace.follow(anchors, between)

    (dst,) = products[1].outputs
    count = next((i for i, node in enumerate(after) if not _is_post_op(node, dst)), len(after))
    needed = {*region.outputs, *(value for node in after[count:] for value in node.inputs)}
    trace.store(products[1], after[:count], needed)
    stats = trace.store_stats(softmaxes[0], needed)
    assert isinstance(softmaxes[0].op, SoftMax)
    steps.kernels.append(_kernel(trace, softmaxes[0].op.mode, stats))
    for node in after[count:]:
        rest = Region((node,), node.outputs)
        _ = plan_views(rest, steps) or plan_general(rest, steps)
    if any(value not in steps.places for value in region.outputs):
        raise Declined("a value that the kernel does not keep is needed outside it")
    return True


def _stages(nodes: Sequence[Node], anchors: Sequence[Node]) -> list[list[Node]]:
    """The other ops, by the last anchor that they descend from. Those of none come first."""
    stages: list[list[Node]] = [[] for _ in range(len(anchors) + 1)]
    stage: dict[Node | None, int] = {node: n + 1 for n, node in enumerate(anchors)}
    for node in nodes:
        if node not in anchors:
            stage[node] = max((stage.get(value.producer, 0) for value in node.inputs), default=0)
            stages[stage[node]].append(node)
    return stages


def _is_post_op(node: Node, dst: Value) -> bool:
    return isinstance(node.op, Pointwise) and all(v.shape == dst.shape for v in node.outputs)


def _operands(nodes: Sequence[Node], steps: Steps) -> dict[Value, Field]:
    """Views become layouts where they can. The rest, such as shared heads, become formulas."""
    fields: dict[Value, Field] = {}
    for node in nodes:
        if isinstance(node.op, View) and node.inputs[0] not in fields:
            place, (dst,) = steps.strided(node.inputs[0]), node.outputs
            if layout := node.op.view(place.layout, dst.shape):
                steps.places[dst] = place.viewed(layout)
                continue
        compose([node], fields, steps)
    return fields


@dataclass
class _Probe:
    """Stands for a value that the kernel holds, and learns where that is read."""

    name: str
    asked: dict[Expr, At] = field(default_factory=dict)

    def __call__(self, at: At) -> Expr:
        given = Given(f32, (), f"{self.name} {len(self.asked)}")
        self.asked[given] = at
        return given

    def find_in(self, result: Expr) -> tuple[Formula, At]:
        found = [expr for expr in walk([result]) if expr in self.asked]
        if len(found) != 1 or any(isinstance(i, Expr) for i in self.asked[found[0]]):
            raise Declined(f"what follows the {self.name} does not read it element by element")
        return Formula(found[0], result), self.asked[found[0]]


class _Trace:
    """The formulas of one element of the result, which lies at `out`."""

    def __init__(self, operands: dict[Value, Field], steps: Steps) -> None:
        self.operands, self.steps = operands, steps
        self.stores: list[Store] = []

    def follow(self, anchors: Sequence[Node], between: Sequence[Sequence[Node]]) -> None:
        (first, softmax, second), steps = anchors, self.steps
        assert isinstance(softmax.op, SoftMax)
        if any(isinstance(node.op, Slice) for node in between[1]):
            raise Declined("only a part of the softmax is used")
        weights, probe = self._probed(softmax.outputs[0], between[1])
        port = int(second.inputs[0] not in weights.keys() - self.operands.keys())
        left, right = (
            self._matrix(second, p, weights if p == port else self.operands) for p in (0, 1)
        )
        self.out, self.key = tuple(map(Index, second.outputs[0].shape)), Index(left.shape[-1])
        self.column = self.out[-1 - port]
        factors = _factors(left, right, self.out, self.key)
        self.v, (self.weight, self.at) = factors[1 - port], probe.find_in(factors[port])

        axis, others = softmax.op.axis, list(self.at)
        single = self.key.extent == 1 == softmax.inputs[0].shape[axis]
        over_keys = others.pop(axis) == self.key or single
        if not over_keys or any(self.key in indices_of(i) for i in others):
            raise Declined("the softmax does not run over the keys")

        (scores,), probe = first.outputs, _Probe("first product")
        total = self._biased(first, Field(scores.shape, probe)).astype(scores.dtype)
        logits = compose(between[0], self.operands | {scores: total}, steps)
        self.logit, at = probe.find_in(self._field(softmax.inputs[0], logits)[self.at])
        left, right = (self._matrix(first, p, self.operands) for p in (0, 1))
        self.feature = Index(left.shape[-1])
        self.q, self.k = _factors(left, right, at, self.feature)
        if self.key in self.q.indices:
            self.q, self.k = self.k, self.q
        if self.key in self.q.indices:
            raise Declined("both operands of the first product vary with the key")

    def store(self, second: Node, post_ops: Sequence[Node], needed: set[Value]) -> None:
        """Results go where they are wished, at any strides: next to the products that is free."""
        (dst,), steps = second.outputs, self.steps
        total = self._biased(second, held(MIX, dst.shape, self.out)).astype(dst.dtype)
        fields = compose(post_ops, self.operands | {dst: total}, steps)
        natural = sorted(range(dst.rank), key=lambda axis: self.out[axis] is self.column)
        for value in (v for node in (second, *post_ops) for v in node.outputs if v in needed):
            wish = steps.wishes.get(value)
            place = steps.allot(value, wish.layout.order if wish and wish.buffer else natural)
            self.stores.append(Store(as_load(stored(place)[self.out]), fields[value][self.out]))

    def store_stats(self, softmax: Node, needed: set[Value]) -> Store | None:
        for stats in needed.intersection(softmax.outputs[1:]):
            wish = self.steps.wishes.get(stats)
            place = self.steps.allot(stats, wish.layout.order if wish else range(stats.rank))
            return Store(as_load(stored(place)[self.at]), STATS)
        return None

    def _probed(self, value: Value, nodes: Sequence[Node]) -> tuple[dict[Value, Field], _Probe]:
        probe = _Probe("softmax")
        result = Field(value.shape, probe).astype(value.dtype)
        return compose(nodes, self.operands | {value: result}, self.steps), probe

    def _field(self, value: Value, fields: dict[Value, Field]) -> Field:
        if value not in fields and value.constant is None and value not in self.steps.places:
            raise Declined("the products and the softmax do not form a chain")
        return fields[value] if value in fields else self.steps.field(value)

    def _matrix(self, node: Node, port: int, fields: dict[Value, Field]) -> Field:
        assert isinstance(node.op, MatMul)
        matrix = self._field(node.inputs[port], fields)
        return matrix.transpose((node.op.right if port else node.op.left)(range(matrix.rank), 0))

    def _biased(self, node: Node, total: Field) -> Field:
        return sum((self._field(bias, self.operands) for bias in node.inputs[2:]), total)


def _factors(left: Field, right: Field, at: At, depth: Index) -> tuple[Expr, Expr]:
    """One term of the element `at` of a matrix product."""
    *batch, row, column = at
    return left[(*batch, row, depth)[-left.rank :]], right[(*batch, depth, column)[-right.rank :]]


def _kernel(trace: _Trace, mode: str, stats: Store | None) -> Attention:
    target, key = trace.steps.target, trace.key
    batch, row, renaming = _rows([i for i in trace.out if i is not trace.column], trace.k, trace.v)

    def renamed(expr: Expr) -> Expr:
        if any(isinstance(part, Reduce) for part in walk([expr])):
            raise Declined("an op between the products is a reduction")
        return substitute([expr], renaming)[0]

    def moved(store: Store) -> Store:
        return Store(as_load(renamed(store.to)), renamed(store.value))

    logit, weight = (Formula(f.given, renamed(f.result)) for f in (trace.logit, trace.weight))
    plain, few = _only_rounds(weight), isinstance(row.extent, int) and row.extent <= FEW_ROWS
    mask = mask_of(logit.result, logit.given, key) if plain and not few else None
    height, width = tallest(VECTORS, target), VECTORS * target.lanes
    height = max(min(height, row.extent), 1) if isinstance(row.extent, int) else height
    grain = VECTORS_PER_ROW * target.lanes
    block = min(target.l1_bytes // L1_SHARE // (4 * width), MOST_KEYS) // grain * grain
    keys = block if plain else ceil_div(key.extent, width) * width
    row_bytes = 4 * (keys + trace.feature.extent + trace.column.extent)
    most = target.l2_bytes // L2_SHARE // dims.maximum(row_bytes, 1)
    if mask is not None and row in mask.indices:
        most = dims.minimum(most, dims.maximum(key.extent // CAUSAL_SHARE, 2 * FEWEST_ROWS))
    rows = _task_rows(row.extent, most, product(i.extent for i in batch), trace.steps.threads)
    tiles = ceil_div(rows, height)
    return Attention(
        batch=batch,
        row=row,
        q=renamed(trace.q),
        k=plan_streamed(renamed(trace.k), trace.feature, key, target.lanes),
        v=plan_streamed(renamed(trace.v), key, trace.column, target.lanes),
        logit=logit,
        mask=mask,
        mode=mode,
        weight=None if plain else weight,
        mix=MIX,
        stores=tuple(map(moved, trace.stores)),
        stats=stats and moved(stats),
        height=height,
        width=width,
        rows=(tiles if isinstance(tiles, int) else dims.Argument(tiles)) * height,
        keys=keys,
    )


def _task_rows(rows: Dim, most: Dim, heads: Dim, threads: int) -> Dim:
    """Each task packs all keys and values, so there are no more than the threads need."""
    for_threads = ceil_div(TASKS_PER_THREAD * threads, dims.maximum(heads, 1)) if threads > 1 else 1
    for_cache = ceil_div(rows, dims.maximum(most, FEWEST_ROWS))
    parts = dims.maximum(for_cache, dims.minimum(for_threads, rows // FEWEST_ROWS))
    return dims.maximum(ceil_div(rows, dims.maximum(parts, 1)), 1)


def _only_rounds(weight: Formula) -> bool:
    """Rounding weights to a 16-bit float is skipped: they stay in f32, which is nearer."""
    expr = weight.result
    while isinstance(expr, Convert) and expr.stored.is_float and expr.stored.bits >= 16:
        expr = expr.args[0]
    return expr is weight.given


def _rows(
    outer: Sequence[Index], k: Expr, v: Expr
) -> tuple[tuple[Index, ...], Index, dict[Index, Dim]]:
    """The batch, one index for all that shares keys and values, and `outer` in terms of those.

    Keys that are read at `head // group` split the heads, so that a group shares each panel.
    """
    loads = [expr for expr in walk([k, v]) if isinstance(expr, Load)]
    renaming: dict[Index, Dim] = {}
    parts: list[Index] = []
    for index in outer:
        floors = (a for x in loads for a in dims.atoms_of(x.offset) if isinstance(a, Call))
        size = next((a.right for a in floors if (a.function, a.left) == ("floor", index)), 1)
        size = size if isinstance(size, int) and index.extent % size == 0 else 1
        parts += [Index(index.extent // size), Index(size)]
        renaming[index] = parts[-2] * size + (parts[-1] if size > 1 else 0)
    varying = frozenset().union(*(expr.indices for expr in substitute([k, v], renaming)))
    # The longest goes outermost, so that a task's rows are neighbours under a causal mask. Only
    # that one may be of unknown size, or finding a row's coordinates would take a division.
    shared = [index for index in parts if index not in varying]
    shared.sort(key=lambda i: (isinstance(i.extent, int), -estimate(i.extent)))
    shared = shared[:1] + [index for index in shared[1:] if isinstance(index.extent, int)]
    row = Index(product(index.extent for index in shared))
    digits = dict(zip(shared, unflatten(row, [index.extent for index in shared]), strict=True))
    batch = tuple(index for index in parts if index not in shared)
    return batch, row, {index: dims.substitute(dim, digits) for index, dim in renaming.items()}
