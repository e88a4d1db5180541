"""Support vector machines, as LIBSVM lays them out, and the distances between rows."""

import numpy as np

from opweld import ops
from opweld.errors import require
from opweld.frontends.decompositions.tensors import cast, number, unsqueeze
from opweld.frontends.onnx.context import NodeContext, converts
from opweld.frontends.onnx.converters.ml.operands import (
    converts_ml,
    listed,
    looked_up,
    samples,
    typed_list,
    weight_rows,
)
from opweld.frontends.onnx.converters.ml.scores import both_classes, post_transform, transformed
from opweld.ir.graph import Value
from opweld.tensor.dtypes import Array, f32
from opweld.tensor.shapes import may_equal

_LEAST_PROBABILITY = 1e-7  # LIBSVM's, for one class against another


@converts("com.microsoft.CDist")
def distances(context: NodeContext) -> Value:
    a, b = context.ranked(0, 2), context.ranked(1, 2)
    require(may_equal(a.shape[1], b.shape[1]), f"{a.type} and {b.type} need equally many columns")
    is_squared = context.choice("metric", {"sqeuclidean": True, "euclidean": False}, "sqeuclidean")
    return _squared_distances(a, b) if is_squared else ops.Sqrt()(_squared_distances(a, b))


@converts_ml("SVMRegressor")
def svm_regressor(context: NodeContext) -> Value:
    """ONNX Runtime applies no post transform here."""
    x = samples(context)
    if context.attribute("n_supports", 0):
        kernels = _kernels(context, x, count := context.count("n_supports"))
        score = kernels @ listed(context, "coefficients", np.float32, count)[:, None]
    else:
        score = x @ weight_rows(context, "coefficients", 1, x).T
    score = score + listed(context, "rho", np.float32, 1)
    if context.flag("one_class"):
        return ops.Select()(ops.Less()(0, score), number(1, f32), -1)
    return score


@converts_ml("SVMClassifier")
def svm_classifier(context: NodeContext) -> list[Value]:
    """Each pair of classes votes. The votes give the label, even where there are probabilities."""
    labels, transform = typed_list(context, "classlabels"), post_transform(context)
    if not listed(context, "vectors_per_class", np.int64).any():
        winner, scores = _without_vectors(context, len(labels))
        return [looked_up(context, labels, winner), transformed(scores, transform)]
    require(len(labels) > 1, "it has one label; support vectors need at least two classes")
    margins = _margins(context, len(labels))
    first, second = np.eye(len(labels), dtype=np.float32)[np.array(_pairs(len(labels)))]
    votes = cast(ops.Less()(0, margins), f32) @ (first - second) + second.sum(0)
    if listed(context, "prob_a").size:
        scores = transformed(_probabilities(context, margins, len(labels)), transform)
    elif len(labels) == 2:
        scores = both_classes(margins, transform, is_probability=transform != "NONE")
    else:
        scores = transformed(margins, transform)
    return [looked_up(context, labels, ops.ArgMax(axis=1)(votes)), scores]


def _pairs(classes: int) -> tuple[Array, ...]:
    """The first and the second class of each pair, in LIBSVM's order."""
    return np.triu_indices(classes, 1)


def _without_vectors(context: NodeContext, classes: int) -> tuple[Value, Value]:
    """Of two classes, ONNX Runtime picks the second if either score is high."""
    x, rho = samples(context), listed(context, "rho")
    require(rho.size, "attribute rho is missing")
    weights = weight_rows(context, "coefficients", classes, x)
    scores = x @ weights.T + rho[:1]
    winner = ops.ArgMax(axis=1)(scores)
    if classes == 2:
        best = ops.ReduceMax(axes=[1])(scores)
        is_high = ops.LessEqual()(0.5, best) if weights.min() >= 0 else ops.Less()(0, best)
        winner = ops.Select()(is_high, 1, winner)
    return winner, scores


def _margins(context: NodeContext, classes: int) -> Value:
    """[rows, pairs]. A support vector has a coefficient against each class but its own."""
    counts = listed(context, "vectors_per_class", np.int64, classes)
    require(counts.min() >= 0, f"vectors_per_class has {counts.min()}; it cannot be negative")
    vectors = sum(counts.tolist())
    rho = listed(context, "rho", np.float32, classes * (classes - 1) // 2)
    given = listed(context, "coefficients", np.float32, (classes - 1) * vectors)
    given = given.reshape(classes - 1, vectors).T
    owner, (first, second) = np.repeat(np.arange(classes), counts)[:, None], _pairs(classes)
    weights = np.select([owner == first, owner == second], [given[:, second - 1], given[:, first]])
    return _kernels(context, samples(context), vectors) @ weights + rho


def _kernels(context: NodeContext, x: Value, count: int) -> Value:
    """The kernel function of each row with each support vector."""
    kind = context.word("kernel_type", ("LINEAR", "POLY", "RBF", "SIGMOID"), "LINEAR")
    gamma, shift, degree = listed(context, "kernel_params", np.float32, 3, 0).tolist() or [0.0] * 3
    vectors = weight_rows(context, "support_vectors", count, x)
    if kind == "RBF":
        return ops.Exp()(_squared_distances(x, Value.of(vectors)) * -gamma)
    if kind == "LINEAR":
        return x @ vectors.T
    inner = x @ vectors.T * gamma + shift
    return ops.Pow(beta=degree)(inner) if kind == "POLY" else ops.Tanh()(inner)


def _squared_distances(a: Value, b: Value) -> Value:
    """From differences, since a matrix product would cancel for rows that are close."""
    return ops.ReduceSum(axes=[2])(ops.SquaredDifference()(unsqueeze(a, 1), b))


def _probabilities(context: NodeContext, margins: Value, classes: int) -> Value:
    """Platt's sigmoid gives r[i, j], the probability of class i against j. Those are coupled."""
    first, second = _pairs(classes)
    slope, shift = (listed(context, name, np.float32, len(first)) for name in ("prob_a", "prob_b"))
    wins = ops.Sigmoid()(-(margins * slope + shift))
    wins = ops.Clamp(min=_LEAST_PROBABILITY, max=1 - _LEAST_PROBABILITY)(wins)
    pair = np.zeros((classes, classes), np.int64)
    pair[first, second] = pair[second, first] = np.arange(len(first))
    wins, is_diagonal = ops.Gather(axis=1)(wins, pair), np.eye(classes, dtype=bool)
    r = ops.Select()(is_diagonal, 0, ops.Select()(np.tri(classes, dtype=bool), 1 - wins, wins))
    against = r.transpose(0, 2, 1)
    squares = ops.ReduceSum(axes=[2], keep_dims=True)(against * against)
    return ops.PairwiseCoupling()(ops.Select()(is_diagonal, squares, -(r * against)))
