"""Ensembles of decision trees."""

from dataclasses import dataclass
from typing import Literal

import numpy as np

from opweld.errors import require
from opweld.ir.graph import TensorType
from opweld.ir.op import Op
from opweld.ir.ports import Ports
from opweld.tensor.dims import Shape
from opweld.tensor.dtypes import Array, f32, f64
from opweld.tensor.shapes import may_fit, show

# How a feature can compare with a threshold. A branch's test is the sum of those that pass it.
BELOW, EQUAL, ABOVE, MISSING = 1, 2, 4, 8

NEUTRAL = {"add": 0.0, "minimum": np.inf, "maximum": -np.inf}


@dataclass(frozen=True, kw_only=True, eq=False, repr=False)
class Forest:
    """The tables of some trees. Nodes are numbered with all branches first, and then all leaves.

    The tables are checked here, once, so a kernel can follow them without checks.
    """

    roots: Array  # [trees]
    features: Array  # [branches]
    thresholds: Array  # [branches]
    tests: Array  # [branches]
    children: Array  # [branches, 2]: where to go if the test fails, and if it passes
    first_targets: Array  # [leaves]: a leaf has weights for consecutive targets, from this one on
    weights: Array  # [leaves, width]
    targets: int

    def __post_init__(self) -> None:
        branches, leaves = len(self.features), len(self.weights)
        shapes = self.thresholds.shape, self.tests.shape, self.children.shape
        alike = shapes == ((branches,), (branches,), (branches, 2))
        alike &= self.first_targets.shape == (leaves,) and self.weights.ndim == 2
        require(alike, "its tables differ in length; each needs an entry for every branch or leaf")
        require(self.roots.size, "it has no trees; it needs at least one")
        check_range("root", self.roots, branches + leaves)
        check_range("child", self.children, branches + leaves)
        check_range("feature", self.features, 2**31)
        check_range("target", self.first_targets, self.targets - self.weights.shape[1] + 1)
        require(not self._has_cycle(), "a branch leads back to itself; a path must end in a leaf")

    def _has_cycle(self) -> bool:
        """Kahn's algorithm removes branches that have no parent left, and only cycles remain."""
        branches = len(self.children)
        parents = np.bincount(self.children.ravel(), minlength=branches)
        free = np.flatnonzero(parents[:branches] == 0)
        while free.size:
            reached, times = np.unique(self.children[free], return_counts=True)
            parents[reached] -= times
            free = reached[(parents[reached] == 0) & (reached < branches)]
        return bool(parents.any())

    def __repr__(self) -> str:
        return f"<{len(self.roots)} trees with {len(self.weights)} leaves>"


def check_range(noun: str, numbers: Array, count: int) -> None:
    if (wrong := numbers[(numbers < 0) | (numbers >= count)]).size:
        require(False, f"{noun} {wrong[0]} is out of range; it must be from 0 to {count - 1}")


class TreeEnsemble(Op):
    """For each row of `src` [rows, features], the `fold` of the weights of the leaves that it
    reaches in the trees of `forest`, in their order. The result is [rows, targets].
    """

    ports = Ports("src: T -> dst: T", T=(f32, f64))
    forest: Forest
    fold: Literal["add", "minimum", "maximum"] = "add"

    def output_shape(self, src: TensorType) -> Shape:
        require(src.rank == 2, f"src is {show(src.shape)}; it must be a matrix")
        last = int(self.forest.features.max(initial=0))
        found = f"a tree reads feature {last}, but src is {show(src.shape)}"
        require(may_fit(last + 1, src.shape[1]), f"{found}; it needs {last + 1} columns")
        return src.shape[0], self.forest.targets

    def reference(self, src: Array) -> Array:
        forest, rows = self.forest, np.arange(len(src))[:, None]
        scores = np.full((len(src), forest.targets), NEUTRAL[self.fold])
        for root in forest.roots:
            leaves = self._leaves(src, root)
            at = rows, forest.first_targets[leaves, None] + np.arange(forest.weights.shape[1])
            scores[at] = getattr(np, self.fold)(scores[at], forest.weights[leaves])
        return scores

    def _leaves(self, src: Array, root: int) -> Array:
        forest, nodes = self.forest, np.full(len(src), root)
        while (rows := np.flatnonzero(nodes < len(forest.features))).size:
            at = nodes[rows]
            x, threshold = src[rows, forest.features[at]], forest.thresholds[at]
            orders = [x < threshold, x == threshold, x > threshold]
            passes = np.select(orders, [BELOW, EQUAL, ABOVE], MISSING) & forest.tests[at] != 0
            nodes[rows] = forest.children[at, passes.astype(int)]
        return np.asarray(nodes - len(forest.features))
