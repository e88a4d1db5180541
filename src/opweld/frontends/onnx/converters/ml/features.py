"""The ops that scale, fill in and select numeric features."""

import math

import numpy as np

from opweld import ops
from opweld.errors import require
from opweld.frontends.decompositions.tensors import cast, narrow, pad
from opweld.frontends.onnx.context import NodeContext
from opweld.frontends.onnx.converters.ml.operands import converts_ml, listed, typed_list
from opweld.ir.graph import Value
from opweld.tensor.dims import minimum, product
from opweld.tensor.dtypes import f32, f64, s64
from opweld.tensor.shapes import may_equal


@converts_ml("Scaler")
def scaler(context: NodeContext) -> Value:
    x = context.at_least(0, 1)
    x = x if x.dtype is f64 else cast(x, f32)
    scale = listed(context, "scale", x.dtype.numpy)
    offset = listed(context, "offset", x.dtype.numpy, len(scale))
    fits = len(scale) == 1 or may_equal(x.shape[-1], len(scale))
    require(fits, f"it has {len(scale)} scales; for input {x.type} it needs 1 or {x.shape[-1]}")
    return cast((x - offset) * scale, f32)


@converts_ml("Normalizer")
def normalizer(context: NodeContext) -> Value:
    """MAX is the greatest element, not the greatest magnitude. A norm of 0 changes nothing."""
    x = cast(context.ranked(0, 1, 2), f32)
    norms = {"MAX": ops.ReduceMax, "L1": ops.ReduceL1, "L2": ops.ReduceL2}
    norm = context.choice("norm", norms, "MAX")(axes=[-1], keep_dims=True)(x)
    return ops.Select()(ops.Equal()(norm, 0), x, x / norm)


@converts_ml("Binarizer")
def binarizer(context: NodeContext) -> Value:
    x = context[0]
    real = x if x.dtype.is_float else cast(x, f64)
    rule = "an input is NaN; impute missing values first"
    present = ops.Checked(rule=rule)(real, ops.Equal()(real, real))
    return cast(ops.Less()(context.attribute("threshold", 0.0), present), x.dtype)


@converts_ml("Imputer")
def imputer(context: NodeContext) -> Value:
    """Unless there is a value for each feature, the first serves them all."""
    x, values = context.at_least(0, 1), typed_list(context, "imputed_value")
    wanted = "float" if x.dtype.is_float else "int64"
    suits = values.dtype.kind == wanted[0]
    require(suits, f"input 0 is {x.type}, so it needs the attribute imputed_value_{wanted}s")
    if len(values) > 1 and context.fixed(x.shape[-1]) != len(values):
        values = values[:1]
    replaced = context.attribute(f"replaced_value_{wanted}", 0)
    is_missing = ops.IsNaN()(x) if math.isnan(replaced) else ops.Equal()(x, replaced)
    return ops.Select()(is_missing, cast(Value.of(values), x.dtype), x)


@converts_ml("ArrayFeatureExtractor")
def array_feature_extractor(context: NodeContext) -> Value:
    x, indices = context.at_least(0, 1), cast(context[1], s64)
    indices = ops.Bounded(most=x.shape[-1] - 1)(indices.reshape(indices.type.size))
    return ops.Gather(axis=-1)(x if x.rank > 1 else x.reshape(1, *x.shape), indices)


@converts_ml("FeatureVectorizer")
def feature_vectorizer(context: NodeContext) -> Value:
    """Each input is cut, or padded with zeros, to its stated width."""
    widths, parts = listed(context, "inputdimensions", np.int64, len(context.inputs)), []
    require(widths.min() >= 0, f"inputdimensions has {widths.min()}; a width cannot be negative")
    for index, width in enumerate(widths.tolist()):
        x = cast(context.at_least(index, 1), f32)
        x = x.reshape(1, *x.shape) if x.rank == 1 else x.reshape(x.shape[0], product(x.shape[1:]))
        kept = minimum(x.shape[1], width)
        parts.append(pad(narrow(x, 1, 0, kept), [0, 0], [0, width - kept]))
    return ops.Concat(axis=1)(*parts)
