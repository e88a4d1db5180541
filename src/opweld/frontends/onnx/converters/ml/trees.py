"""Tree ensembles: random forests and boosted trees."""

from dataclasses import replace

import numpy as np

from opweld import ops
from opweld.frontends.decompositions.tensors import cast, narrow
from opweld.frontends.onnx.context import NodeContext
from opweld.frontends.onnx.converters.ml.forests import ListedTrees, read_by_ids, read_by_positions
from opweld.frontends.onnx.converters.ml.operands import (
    converts_ml,
    listed,
    looked_up,
    samples,
    typed_list,
)
from opweld.frontends.onnx.converters.ml.scores import (
    TRANSFORMS,
    both_classes,
    exceeds,
    post_transform,
    transformed,
)
from opweld.ir.graph import Value
from opweld.ops.trees import NEUTRAL
from opweld.tensor.dtypes import Array, f32, f64

# In the order in which TreeEnsemble numbers them.
_FOLDS = {"AVERAGE": "add", "SUM": "add", "MIN": "minimum", "MAX": "maximum"}


@converts_ml("TreeEnsemble")
def tree_ensemble(context: NodeContext) -> Value:
    x = _samples(context)
    aggregate = context.choice("aggregate_function", dict(enumerate(_FOLDS)), 1)
    transform = context.choice("post_transform", dict(enumerate(TRANSFORMS)), 0)
    scores = _aggregated(x, read_by_positions(context, x.dtype), aggregate)
    return cast(transformed(scores, transform), context[0].dtype)


@converts_ml("TreeEnsembleRegressor")
def tree_regressor(context: NodeContext) -> Value:
    x, targets = _samples(context), context.count("n_targets")
    trees = read_by_ids(context, "target", targets, x.dtype)
    scores = _aggregated(x, trees, context.word("aggregate_function", _FOLDS, "SUM"))
    base = listed(context, "base_values", x.dtype.numpy, targets, 0)
    return cast(transformed(scores + base if base.size else scores, post_transform(context)), f32)


@converts_ml("TreeEnsembleClassifier")
def tree_classifier(context: NodeContext) -> list[Value]:
    x, labels = _samples(context), typed_list(context, "classlabels")
    trees, transform = read_by_ids(context, "class", len(labels), x.dtype), post_transform(context)
    lengths = (len(labels), 0) if len(labels) > 2 else (0, 1, len(labels))
    base = listed(context, "base_values", x.dtype.numpy, *lengths)
    if len(labels) == 2:
        winner, scores = _two_classes(x, trees, base, transform)
    else:
        winner, scores = _best_class(x, trees, base, transform)
    # ONNX Runtime gives 0 or 1 in place of an integer label, unless one score serves two classes.
    if len(labels) <= 2 and not _has_one_score(trees):
        labels = np.resize(labels, 2) if labels.dtype == object else np.arange(2)
    return [looked_up(context, labels, winner), cast(scores, f32)]


def _samples(context: NodeContext) -> Value:
    return samples(context, f64 if context[0].dtype is f64 else f32)


def _aggregated(x: Value, trees: ListedTrees, aggregate: str = "SUM") -> Value:
    """A target for which no leaf has a weight gets 0."""
    forest = trees.forest(fold := _FOLDS[aggregate])
    scores = ops.TreeEnsemble(forest=forest, fold=fold)(x)
    if fold != "add":
        return ops.Select()(ops.Equal()(scores, NEUTRAL[fold]), 0, scores)
    return scores / len(forest.roots) if aggregate == "AVERAGE" else scores


def _is_scored(x: Value, trees: ListedTrees) -> Value:
    """Whether a row reaches a weight for each class. For most models that is a constant."""
    always = trees.always_scored()
    if always[trees.target_ids].all():
        return Value.of(always[None])
    return ops.Less()(0, _aggregated(x, replace(trees, weights=np.ones_like(trees.weights))))


def _has_one_score(trees: ListedTrees) -> bool:
    return trees.targets == 2 and len(np.unique(trees.target_ids)) == 1


def _best_class(x: Value, trees: ListedTrees, base: Array, transform: str) -> tuple[Value, Value]:
    """A class with neither a weight nor a base value cannot win."""
    scores = candidates = _aggregated(x, trees) + base if base.size else _aggregated(x, trees)
    if not base.size and not (trees.weights > 0).all():
        candidates = ops.Select()(_is_scored(x, trees), scores, -np.inf)
    winner = exceeds(scores, 0) if trees.targets == 1 else ops.ArgMax(axis=1)(candidates)
    return winner, transformed(scores, transform)


def _two_classes(x: Value, trees: ListedTrees, base: Array, transform: str) -> tuple[Value, Value]:
    """ONNX Runtime's rules. Exporters list the second class's score under the first class.

    That score is taken for a probability if no weight is negative, and otherwise for a margin.
    """
    sums, is_scored = _aggregated(x, trees), _is_scored(x, trees)
    first, second = (narrow(sums, 1, at, 1) for at in (0, 1))
    has_first, has_second = (narrow(is_scored, 1, at, 1) for at in (0, 1))
    is_probability = _has_one_score(trees) and bool((trees.weights >= 0).all())
    if len(base) == 2:
        second = first + base[1]
        first = ops.Select()(has_second, -second, first + base[0])
    elif len(base) == 1:
        first = first + base
    first, second = ops.Select()(has_first, first, 0), ops.Select()(has_second, second, 0)
    scores = transformed(ops.Concat(axis=1)(first, second), transform)
    if len(base) < 2:
        scores = ops.Select()(has_second, scores, both_classes(first, transform, is_probability))
    return exceeds(ops.Select()(has_second, second, first), 0.5 if is_probability else 0), scores
