"""Read the two layouts in which ONNX lists trees, as a `Forest`."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from opweld.errors import InvalidError, require
from opweld.frontends.bounds import too_large
from opweld.frontends.onnx.context import NodeContext
from opweld.frontends.onnx.converters.ml.operands import listed
from opweld.ops.trees import ABOVE, BELOW, EQUAL, MISSING, NEUTRAL, Forest, check_range
from opweld.runtime.limits import memory_limit
from opweld.tensor.dtypes import Array, DType

# In the order in which TreeEnsemble numbers them. NaN differs from everything.
_TESTS = {
    "BRANCH_LEQ": BELOW + EQUAL,
    "BRANCH_LT": BELOW,
    "BRANCH_GTE": ABOVE + EQUAL,
    "BRANCH_GT": ABOVE,
    "BRANCH_EQ": EQUAL,
    "BRANCH_NEQ": BELOW + ABOVE + MISSING,
    "BRANCH_MEMBER": EQUAL,
}
_MEMBER = list(_TESTS).index("BRANCH_MEMBER")


@dataclass(frozen=True, kw_only=True)
class ListedTrees:
    """Trees whose weights are a list, each entry with a leaf and a target."""

    branches: dict[str, Array]  # the fields of a `Forest`, from its roots to its children
    tree_of_leaf: Array
    leaves: Array
    target_ids: Array
    weights: Array
    targets: int

    def __post_init__(self) -> None:
        require(self.targets < 2**31, f"it has {self.targets} targets; the most is {2**31 - 1}")
        check_range("target", self.target_ids, self.targets)

    def forest(self, fold: str = "add") -> Forest:
        """Every leaf gets as many weights as the widest needs, which for boosted trees is one."""
        first = np.full(len(self.tree_of_leaf), self.targets)
        np.minimum.at(first, self.leaves, self.target_ids)
        width = 1 + int((self.target_ids - first[self.leaves]).max(initial=0))
        first = np.minimum(first, self.targets - width)
        if (needed := len(first) * width * self.weights.itemsize) > memory_limit():
            raise too_large("the table of its leaves", needed)
        table = np.full((len(first), width), NEUTRAL[fold], self.weights.dtype)
        at = self.leaves, self.target_ids - first[self.leaves]
        with np.errstate(all="ignore"):
            getattr(np, fold).at(table, at, self.weights)
        return Forest(**self.branches, first_targets=first, weights=table, targets=self.targets)

    def always_scored(self) -> Array:
        """For each target, whether some tree has a weight for it in every leaf."""
        entries = np.unique(self.leaves * self.targets + self.target_ids)
        leaves, targets = np.divmod(entries, self.targets)
        pairs = self.tree_of_leaf[leaves] * self.targets + targets
        pairs, counts = np.unique(pairs, return_counts=True)
        trees, targets = np.divmod(pairs, self.targets)
        is_whole = counts == np.bincount(self.tree_of_leaf)[trees]
        return np.isin(np.arange(self.targets), targets[is_whole])


def read_by_ids(context: NodeContext, stem: str, targets: int, dtype: DType) -> ListedTrees:
    """Branches and leaves are in one list, each known by the id of its tree and its own id.

    A tree's first node is its root. Weights are in the attributes whose names begin with `stem`.
    """
    modes = context.attribute("nodes_modes")
    if unknown := set(modes) - {"LEAF", *list(_TESTS)[:_MEMBER]}:
        known = ", ".join(list(_TESTS)[:_MEMBER])
        raise InvalidError(f"nodes_modes has {min(unknown)!r}; a mode is LEAF or one of {known}")
    tests = np.array([_TESTS.get(mode, 0) for mode in modes], np.int64)
    names = "treeids", "nodeids", "featureids", "falsenodeids", "truenodeids"
    trees, ids, features, *children = (_column(context, name, len(modes)) for name in names)
    thresholds = _column(context, "values", len(modes), dtype.numpy)
    is_branch, branches = tests != 0, np.count_nonzero(tests)
    numbers = np.where(is_branch, is_branch.cumsum(), branches + (~is_branch).cumsum()) - 1
    number_of = dict(zip(_keys(trees, ids), numbers.tolist(), strict=True))
    require(len(number_of) == len(modes), "two nodes of a tree have one id; each needs its own")

    def numbered(trees: Array, ids: Array) -> Array:
        try:
            return np.array([number_of[key] for key in _keys(trees, ids)], np.int64)
        except KeyError as error:
            tree, node = error.args[0]
            raise InvalidError(f"tree {tree} has no node {node}; export the model again") from None

    weights = listed(context, f"{stem}_weights", dtype.numpy)
    names_of_weights = (f"{stem}_{name}" for name in ("treeids", "nodeids", "ids"))
    *owners, target_ids = (listed(context, n, np.int64, len(weights)) for n in names_of_weights)
    leaves = numbered(*owners) - branches  # old exporters give weights to branches too
    _, firsts, tree_numbers = np.unique(trees, return_index=True, return_inverse=True)
    tests, thresholds = _with_missing(context, tests, thresholds)
    return ListedTrees(
        branches={
            "roots": numbers[np.sort(firsts)],
            "features": features[is_branch],
            "thresholds": thresholds[is_branch],
            "tests": tests[is_branch],
            "children": np.stack([numbered(trees[is_branch], c[is_branch]) for c in children], 1),
        },
        tree_of_leaf=tree_numbers[~is_branch],
        leaves=leaves[leaves >= 0],
        target_ids=target_ids[leaves >= 0],
        weights=weights[leaves >= 0],
        targets=targets,
    )


def read_by_positions(context: NodeContext, dtype: DType) -> ListedTrees:
    """Branches and leaves have a list each. A test for a set becomes a chain of equality tests."""
    modes = listed(context, "nodes_modes", np.int64)
    weights = listed(context, "leaf_weights", dtype.numpy)
    check_range("mode", modes, len(_TESTS))
    count, sets = len(modes), _sets(context, int((modes == _MEMBER).sum()), dtype)
    lengths = np.ones(count, np.int64)
    lengths[modes == _MEMBER] = [len(members) for members in sets]
    starts, source = lengths.cumsum() - lengths, np.repeat(np.arange(count), lengths)

    def children(side: str) -> Array:
        ids, is_leaf = (_column(context, side + name, count) for name in ("nodeids", "leafs"))
        check_range("leaf", ids[is_leaf != 0], len(weights))
        check_range("child", ids[is_leaf == 0], count)
        return np.where(is_leaf, len(source) + ids, starts[np.where(is_leaf, 0, ids)])[source]

    if_failed = np.arange(len(source)) + 1
    if_failed[starts + lengths - 1] = children("false")[starts]
    thresholds = _column(context, "splits", count, dtype.numpy)[source]
    thresholds[modes[source] == _MEMBER] = np.concatenate([[], *sets])
    tests = np.array(list(_TESTS.values()))[modes[source]]
    tests, thresholds = _with_missing(context, tests, thresholds, source)
    check_range("root", roots := listed(context, "tree_roots", np.int64), count)
    return ListedTrees(
        branches={
            "roots": starts[roots],
            "features": _column(context, "featureids", count)[source],
            "thresholds": thresholds,
            "tests": tests,
            "children": np.stack([if_failed, children("true")], 1),
        },
        tree_of_leaf=np.zeros(len(weights), np.int64),  # this layout does not say
        leaves=np.arange(len(weights)),
        target_ids=listed(context, "leaf_targetids", np.int64, len(weights)),
        weights=weights,
        targets=context.count("n_targets"),
    )


def _sets(context: NodeContext, count: int, dtype: DType) -> list[Array]:
    """Each ends in NaN. An empty one keeps it, as a member that nothing equals."""
    values = listed(context, "membership_values", dtype.numpy)
    sets = np.split(values, np.flatnonzero(np.isnan(values)) + 1)
    sets = [part[:-1] if len(part) > 1 and np.isnan(part[-1]) else part for part in sets]
    sets = [part for part in sets if part.size]
    require(len(sets) == count, f"membership_values has {len(sets)} sets; it needs {count}")
    return sets


def _with_missing(
    context: NodeContext, tests: Array, thresholds: Array, source: Array | None = None
) -> tuple[Array, Array]:
    """Tests that say where NaN goes, and thresholds that are not NaN themselves.

    `source` gives the node of the file that each test comes from.
    """
    count = len(tests) if source is None else len(np.unique(source))
    passes = listed(context, "nodes_missing_value_tracks_true", np.int64, count, 0)
    is_nan = np.isnan(thresholds)
    tests = np.where(is_nan, np.where(tests & MISSING, tests | EQUAL, 0), tests)
    if passes.size:
        tests |= MISSING * ((passes if source is None else passes[source]) != 0)
    return tests, np.where(is_nan, 0, thresholds)


def _column(context: NodeContext, name: str, count: int, dtype: Any = np.int64) -> Array:
    return listed(context, f"nodes_{name}", dtype, count)


def _keys(trees: Array, ids: Array) -> list[tuple[int, int]]:
    return list(zip(trees.tolist(), ids.tolist(), strict=True))
