"""Walk an ensemble of decision trees.

    parallel for each block of 64 rows:                              a task
        for each group of 8 trees:                                   they stay in the cache
            for each row:
                until all 8 walks are at leaves:                     a leaf leads to itself
                    move each walk down one level, with no branch on data
                fold the 8 leaves into the row's scores, in the order of the trees

Each level of a walk is a chain of dependent loads, so 8 walks are in flight to hide their latency.
With fewer than 5 trees, the walks are of several rows.
"""

from dataclasses import dataclass
from functools import reduce
from operator import add

import numpy as np

from opweld.formula.expr import Expr, Load, as_load
from opweld.formula.field import stored
from opweld.jit.control import Var, block, loop, repeat, when, word
from opweld.jit.memory import Pointer
from opweld.jit.values import Int, Val, const, larger, select, smaller
from opweld.kernels.codegen.emitter import Emitter
from opweld.kernels.context import PlanContext
from opweld.kernels.region import Region
from opweld.kernels.sequential.kernel import only_node
from opweld.ops.trees import ABOVE, BELOW, EQUAL, MISSING, NEUTRAL, Forest, TreeEnsemble
from opweld.runtime.frame import Frame
from opweld.runtime.kernel import Kernel
from opweld.tensor.dims import Dim, Index, ceil_div
from opweld.tensor.dtypes import Array, DType, s32, s64
from opweld.tensor.memory import Buffer, TensorView

WALKS = 8  # each holds its node in a register, and x86 has 15
ROWS_PER_TASK = 64  # enough to amortise loading a group of trees into the cache

# A node is a record of four 32-bit words. A leaf has its first target in place of a test.
_WORDS = 4
_FEATURE, _IF_FAILED, _IF_PASSED, _TEST = range(_WORDS)
_FIRST_TARGET = _TEST

_FOLDS = {"add": add, "minimum": smaller, "maximum": larger}
_COMPARISONS = {BELOW: Val.__lt__, BELOW + EQUAL: Val.__le__}  # those that exporters write


@dataclass(frozen=True, kw_only=True)
class TreeWalk(Kernel):
    row: Index
    feature: Index
    target: Index
    element: Expr  # src[row, feature]
    result: Load  # dst[row, target]
    roots: Buffer
    nodes: Buffer
    thresholds: Buffer
    weights: Buffer
    dtype: DType
    trees: int  # a multiple of `group`
    group: int
    branches: int
    width: int  # the weights of a leaf
    shared_test: int | None  # if all branches have the same one
    fold: str
    lanes: int

    @property
    def tasks(self) -> Dim:
        return ceil_div(self.row.extent, ROWS_PER_TASK)

    @property
    def writes(self) -> tuple[Buffer, ...]:
        return (self.result.buffer,)

    def describe(self) -> str:
        return f"{self.row.extent} rows through {self.trees} trees, {self.group} at a time"

    def emit(self, frame: Frame, task: Val) -> None:
        first, together = task * ROWS_PER_TASK, WALKS // self.group
        end = smaller(first + ROWS_PER_TASK, frame.value(self.row.extent))
        with loop(first, end) as row, loop(0, frame.value(self.target.extent)) as target:
            self._scores(frame, row)[target] = const(NEUTRAL[self.fold], self.dtype)
        with loop(0, self.trees, self.group) as tree, loop(first, end, together) as row:
            roots = [frame.pointer(self.roots, s32)[tree + i].to(s64) for i in range(self.group)]
            rows = [row, *(smaller(row + i, end - 1) for i in range(1, together))]
            leaves = self._walk(frame, [(each, root) for each in rows for root in roots])
            for i in range(together):
                with when(i == 0 or row + i < end):
                    for leaf in leaves[i * self.group : (i + 1) * self.group]:
                        self._fold_leaf(frame, leaf, self._scores(frame, row + i))

    def _walk(self, frame: Frame, starts: list[tuple[Val, Val]]) -> list[Val]:
        """The leaf that each pair of a row and a root leads to."""
        with block():
            nodes = [Var(root) for _, root in starts]
            with repeat(lambda: reduce(smaller, [node.value for node in nodes]) < self.branches):
                for (row, _), node in zip(starts, nodes, strict=True):
                    node.value = self._child(frame, row, node.value)
            return [node.value for node in nodes]

    def _child(self, frame: Frame, row: Val, node: Val) -> Val:
        record = frame.pointer(self.nodes, s32) + node * _WORDS
        at = {self.row: row, self.feature: record[_FEATURE].to(s64)}
        x = Emitter(frame).bind(at)[self.element]
        threshold = frame.pointer(self.thresholds, self.dtype)[node]
        if self.shared_test in _COMPARISONS:
            passes = _COMPARISONS[self.shared_test](x, threshold)
        else:
            outcome = const(MISSING, s32)
            orders = {BELOW: x < threshold, EQUAL: x.equals(threshold), ABOVE: x > threshold}
            for order, holds in orders.items():
                outcome = select(holds, order, outcome)
            passes = (outcome & record[_TEST]).differs(0)
        return record[passes.to(s64) + _IF_FAILED].to(s64)

    def _fold_leaf(self, frame: Frame, leaf: Val, scores: Pointer) -> None:
        weights = frame.pointer(self.weights, self.dtype) + (leaf - self.branches) * self.width
        if self.width != self.target.extent:
            scores += frame.pointer(self.nodes, s32)[leaf * _WORDS + _FIRST_TARGET].to(s64)

        def fold(at: Int, lanes: int) -> None:
            old, new = (scores + at).load(lanes), (weights + at).load(lanes)
            (scores + at).store(_FOLDS[self.fold](old, new))

        rest = self.width % self.lanes
        if whole := self.width - rest:
            with loop(0, whole, self.lanes) as at:
                fold(at, self.lanes)
        if rest:
            fold(whole, rest)

    def _scores(self, frame: Frame, row: Val) -> Pointer:
        return Emitter(frame).bind({self.row: row, self.target: word(0)}).pointer(self.result)


def plan_trees(region: Region, context: PlanContext) -> list[Kernel] | None:
    if not (node := only_node(region, TreeEnsemble)):
        return None
    op = node.op
    assert isinstance(op, TreeEnsemble)
    (src,), (dst,), forest = node.inputs, node.outputs, op.forest
    (row, feature), target = map(Index, src.shape), Index(forest.targets)
    groups = -(-len(forest.roots) // WALKS)
    group = -(-len(forest.roots) // groups)

    # The last group is filled with trees that are one more leaf, whose weights change nothing.
    nodes = _records(forest)
    roots = np.append(forest.roots, np.full(-len(forest.roots) % group, len(nodes) - 1))
    weights = np.pad(forest.weights, [(0, 1), (0, 0)], constant_values=NEUTRAL[op.fold])
    tests = np.unique(forest.tests).tolist()
    return [
        TreeWalk(
            row=row,
            feature=feature,
            target=target,
            element=stored(context.strided(src))[row, feature],
            result=as_load(stored(context.allocate(dst, (0, 1)))[row, target]),
            roots=_table(roots, s32),
            nodes=_table(nodes, s32),
            thresholds=_table(np.pad(forest.thresholds, (0, len(weights))), src.dtype),
            weights=_table(weights, src.dtype),
            dtype=src.dtype,
            trees=len(roots),
            group=group,
            branches=len(forest.features),
            width=weights.shape[1],
            shared_test=tests[0] if len(tests) == 1 else None,
            fold=op.fold,
            lanes=context.target.lanes,
        )
    ]


def _records(forest: Forest) -> Array:
    """Those of the branches, of the leaves, and of one more leaf."""
    first_targets = np.append(forest.first_targets, 0)
    own = len(forest.features) + np.arange(len(first_targets))
    branches = np.column_stack([forest.features, forest.children, forest.tests])
    return np.vstack([branches, np.column_stack([np.zeros_like(own), own, own, first_targets])])


def _table(array: Array, dtype: DType) -> Buffer:
    return TensorView.constant(np.ascontiguousarray(array, dtype.numpy)).buffer
