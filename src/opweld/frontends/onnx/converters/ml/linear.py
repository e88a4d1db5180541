"""Linear models."""

import numpy as np

from opweld import ops
from opweld.errors import require
from opweld.frontends.onnx.context import NodeContext
from opweld.frontends.onnx.converters.ml.operands import (
    converts_ml,
    listed,
    looked_up,
    samples,
    typed_list,
    weight_rows,
)
from opweld.frontends.onnx.converters.ml.scores import (
    both_classes,
    exceeds,
    post_transform,
    transformed,
)
from opweld.ir.graph import Value


@converts_ml("LinearRegressor")
def linear_regressor(context: NodeContext) -> Value:
    return transformed(_scores(context, context.count("targets", 1)), post_transform(context))


@converts_ml("LinearClassifier")
def linear_classifier(context: NodeContext) -> list[Value]:
    """Two classes may share one row of coefficients."""
    labels, transform = typed_list(context, "classlabels"), post_transform(context)
    count = len(listed(context, "intercepts")) or len(labels)
    scores, classes = _scores(context, count), max(count, 2)
    require(len(labels) == classes, f"it has {len(labels)} labels; it needs {classes}")
    if count == 1:
        winner, scores = exceeds(scores, 0), both_classes(scores, transform, is_probability=True)
    else:
        winner, scores = ops.ArgMax(axis=1)(scores), transformed(scores, transform)
    return [looked_up(context, labels, winner), scores]


def _scores(context: NodeContext, count: int) -> Value:
    x, intercepts = samples(context), listed(context, "intercepts", np.float32, count, 0)
    products = x @ weight_rows(context, "coefficients", count, x).T
    return products + intercepts if intercepts.size else products
