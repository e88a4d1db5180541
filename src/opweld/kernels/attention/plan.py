"""Plan product, softmax and product, with whatever lies around them, as one attention kernel."""

import math
from collections.abc import Sequence
from dataclasses import replace

from opweld.analysis.dequantization import is_per_tensor_int8_product
from opweld.formula.expr import Convert, Expr, Load, substitute, walk
from opweld.formula.field import Field, stored
from opweld.ir.graph import Node, Value
from opweld.ir.op import Pointwise, View
from opweld.kernels.attention.analysis import AttentionChain, AttentionOperands, follow_chain
from opweld.kernels.attention.flash import (
    FEW_ROWS,
    OUTPUT,
    STATS,
    AttentionMerge,
    FlashAttention,
    KeySplit,
    ScoreFunction,
    partial_pitch,
)
from opweld.kernels.attention.kv_operand import VECTORS_PER_ROW, KVOperand, plan_kv_operand
from opweld.kernels.attention.masks import mask_of
from opweld.kernels.codegen.plan import Store
from opweld.kernels.common import Declined, as_argument, if_at_most
from opweld.kernels.context import PlanContext
from opweld.kernels.epilogue import in_registers
from opweld.kernels.microkernel.brgemm import tallest
from opweld.kernels.microkernel.dots import BF16_MODES
from opweld.kernels.region import Region, compose
from opweld.kernels.views import plan_views_or_generic
from opweld.ops.matmul import MatMul
from opweld.ops.softmax import SoftMax
from opweld.runtime.kernel import Kernel
from opweld.tensor import dims, evaluation
from opweld.tensor.dims import Call, Dim, Index, ceil_div, product, unflatten
from opweld.tensor.dtypes import bf16
from opweld.tensor.estimates import estimate
from opweld.tensor.memory import Buffer

VECTORS = 2  # in a row of a tile: more would waste lanes on short sequences
L1_SHARE = 2  # a panel of values takes at most 1/2 of L1
L2_SHARE = 2  # and a task's queries, scores and results 1/2 of L2
MOST_KEYS = 256  # in a block: more would leave room for fewer rows
FEWEST_ROWS = 24  # in a task: with fewer, packing costs about as much as multiplying
CAUSAL_SHARE = 8  # a causal task of r rows wastes r*r/2 scores, so r is about keys / this
MOST_TOGETHER = 4  # rows whose sums fit the registers
BLOCKS_PER_PART = 2  # of a cache that is split among tasks
TASKS_PER_THREAD = 3  # enough to even out the threads


def plan_attention(region: Region, context: PlanContext) -> list[Kernel] | None:
    products, softmaxes = region.of_kind(MatMul), region.of_kind(SoftMax)
    if len(products) != 2 or len(softmaxes) != 1:
        return None
    if any(value.rank < 2 for node in products for value in node.inputs[:2]):
        raise Declined("an operand is a vector")
    if is_per_tensor_int8_product(products[0]):
        raise Declined("queries and keys are 8-bit codes, which integer kernels multiply exactly")
    anchors = _, softmax, second = products[0], softmaxes[0], products[1]
    before, *between, after = _stages(region.nodes, anchors)
    operands = _operands(before, context)
    chain = follow_chain(anchors, between, operands)

    (dst,) = second.outputs
    count = next((i for i, node in enumerate(after) if not _is_post_op(node, dst)), len(after))
    post_ops, tail = after[:count], after[count:]
    needed = {*region.outputs, *(value for node in tail for value in node.inputs)}
    results = operands.after(second, in_registers(OUTPUT, dst.shape, chain.out), post_ops)
    natural = sorted(range(dst.rank), key=lambda axis: chain.out[axis] is chain.column)
    stores = [
        Store.at(_allocated(value, natural, context)[chain.out], results[value][chain.out])
        for node in (second, *post_ops)
        for value in node.outputs
        if value in needed
    ]
    stats = [
        Store.at(_allocated(value, range(value.rank), context)[chain.within_softmax], STATS)
        for value in needed.intersection(softmax.outputs[1:])
    ]
    assert isinstance(softmax.op, SoftMax)
    kernels = _with_keys_split(_kernel(chain, softmax.op.mode, stores, stats, context))
    for node in tail:  # mostly views, into which the kernel has already written
        kernels += plan_views_or_generic(Region((node,), node.outputs), context)
    if any(value not in context.views for value in region.outputs):
        raise Declined("a value that the kernel does not keep is needed outside it")
    return kernels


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


def _operands(nodes: Sequence[Node], context: PlanContext) -> AttentionOperands:
    """Views become layouts where they can. The rest, such as shared heads, become formulas."""
    fields: dict[Value, Field] = {}
    for node in nodes:
        if isinstance(node.op, View) and node.inputs[0] not in fields:
            view, (dst,) = context.strided(node.inputs[0]), node.outputs
            if layout := node.op.view(view.layout, dst.shape):
                context.views[dst] = view.viewed(layout)
                continue
        fields = compose([node], fields, context)
    return AttentionOperands(fields, context)


def _allocated(value: Value, order: Sequence[int], context: PlanContext) -> Field:
    """A result goes into its hinted buffer at any strides: beside the products, that is free."""
    hint = context.hints.get(value)
    return stored(context.allocate(value, hint.layout.order if hint and hint.buffer else order))


def _kernel(
    chain: AttentionChain,
    mode: str,
    stores: Sequence[Store],
    stats: Sequence[Store],
    context: PlanContext,
) -> FlashAttention:
    target, key = context.target, chain.key
    batch, row, renaming = _rows([i for i in chain.out if i is not chain.column], chain.k, chain.v)

    def renamed(expr: Expr) -> Expr:
        return substitute([expr], renaming)[0]

    def moved(stores: Sequence[Store]) -> tuple[Store, ...]:
        return tuple(Store.at(renamed(s.to), renamed(s.value)) for s in stores)

    logit, weight = (ScoreFunction(f.given, renamed(f.result)) for f in (chain.logit, chain.weight))
    # Unless the weights are changed after the softmax, it can be computed online, block by block.
    is_online, has_few_rows = _only_rounds(weight), dims.at_most(row.extent, FEW_ROWS)
    mask = mask_of(logit.result, logit.given, key) if is_online and not has_few_rows else None
    length = None if chain.length is None else renamed(chain.length)
    if length is not None and (row in length.indices or row.extent % key.extent != 0):
        raise Declined("sequences of different lengths share their keys")
    mr, nr = tallest(VECTORS, target), VECTORS * target.lanes
    mr = max(min(mr, row.extent), 1) if isinstance(row.extent, int) else mr
    grain = VECTORS_PER_ROW * target.lanes
    block = min(target.l1_bytes // L1_SHARE // (4 * nr), MOST_KEYS) // grain * grain
    keys = max(block, grain) if is_online else ceil_div(key.extent, nr) * nr

    # The rows of a task: as many as fit L2, but fewer under a causal mask or to feed the threads.
    row_bytes = 4 * (keys + chain.feature.extent + chain.column.extent)
    most = target.l2_bytes // L2_SHARE // dims.maximum(row_bytes, 1)
    if mask is not None and row in mask.indices:
        most = dims.minimum(most, dims.maximum(key.extent // CAUSAL_SHARE, 2 * FEWEST_ROWS))
    group = math.gcd(*dims.terms_of(row.extent).values()) or 1
    heads = product(index.extent for index in batch)
    tiles = ceil_div(_task_rows(row.extent, most, heads, context.threads), mr)

    def operand(element: Expr, depth: Index, column: Index, left: Expr) -> KVOperand:
        may_round = context.fpmath_mode in BF16_MODES or (_is_bf16(left) and _is_bf16(element))
        plan = plan_kv_operand(renamed(element), depth, column, target.lanes)
        return replace(plan, in_pairs=may_round and "bf16" in target.dots)

    return FlashAttention(
        batch=batch,
        row=row,
        q=renamed(chain.q),
        k=operand(chain.k, chain.feature, key, chain.q),
        v=operand(chain.v, key, chain.column, weight.result),
        logit=logit,
        mask=mask,
        length=length,
        mode=mode,
        weight=None if is_online else weight,
        stores=moved(stores),
        stats=moved(stats),
        mr=mr,
        nr=nr,
        rows=(tiles if isinstance(tiles, int) else dims.Argument(tiles)) * mr,
        keys=keys,
        together=group if group <= MOST_TOGETHER else 1,
    )


def _with_keys_split(kernel: FlashAttention) -> list[Kernel]:
    """Where the parts begin depends on sizes alone, so the threads change no bit."""
    rows, keys = kernel.row.extent, kernel.k.column.extent
    if kernel.weight or kernel.length is not None or not isinstance(kernel.keys, int):
        return [kernel]
    each = BLOCKS_PER_PART * kernel.keys
    if dims.at_most(keys, each) or dims.at_most(keys, rows) or dims.at_most(FEWEST_ROWS, rows):
        return [kernel]
    parts = if_at_most(rows, FEWEST_ROWS - 1, dims.maximum(ceil_div(keys, each), 1), 1)
    pitch = partial_pitch(kernel.v.column.extent, kernel.k.lanes)
    size = parts * product(kernel.grid) * dims.minimum(rows, FEWEST_ROWS) * pitch
    split = KeySplit(parts=as_argument(parts), keys=each, partials=Buffer("temporary", 4 * size))
    kernel = replace(kernel, split=split)
    return [kernel, AttentionMerge(attention=kernel, split=split)]


def _task_rows(rows: Dim, most: Dim, heads: Dim, threads: int) -> Dim:
    """Each task packs all keys and values, so there are no more than the threads need."""
    for_threads = ceil_div(TASKS_PER_THREAD * threads, dims.maximum(heads, 1)) if threads > 1 else 1
    for_cache = ceil_div(rows, dims.maximum(most, FEWEST_ROWS))
    parts = dims.maximum(for_cache, dims.minimum(for_threads, rows // FEWEST_ROWS))
    return dims.maximum(ceil_div(rows, dims.maximum(parts, 1)), 1)


def _is_bf16(element: Expr) -> bool:
    return isinstance(element, Load | Convert) and element.stored is bf16


def _only_rounds(weight: ScoreFunction) -> bool:
    """Rounding weights to a 16-bit float can wait, or be skipped, since f32 is nearer."""
    expr = weight.result
    while isinstance(expr, Convert) and expr.stored.is_float and expr.stored.bits >= 16:
        expr = expr.operand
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
    return (
        batch,
        row,
        {index: evaluation.substitute(dim, digits) for index, dim in renaming.items()},
    )
