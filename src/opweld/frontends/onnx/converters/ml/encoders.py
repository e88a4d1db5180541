"""The ops that look up categories and labels, which may be numbers or text."""

import numpy as np

from opweld import ops
from opweld.control.text import FindText, LabelRows
from opweld.errors import require
from opweld.frontends.decompositions.tensors import cast, iota, number, unsqueeze
from opweld.frontends.onnx.context import NodeContext
from opweld.frontends.onnx.converters.ml.operands import (
    DOMAIN,
    converts_ml,
    listed,
    looked_up,
    samples,
    typed_list,
)
from opweld.ir.graph import TensorType, Value
from opweld.ir.text import Maps, constant_of, string
from opweld.tensor.dtypes import Array, f32, s64
from opweld.tensor.shapes import may_equal

_DEFAULTS = {"O": ("default_string", "_Unused"), "f": ("default_float", -0.0)}


@converts_ml("LabelEncoder")
def label_encoder(context: NodeContext) -> Value:
    """Of equal keys the first counts."""
    version = context.opsets.get(DOMAIN, 1)
    if version == 1:
        words = np.array(context.attribute("classes_strings"), object)
        return _either_way(context, words, np.arange(len(words)))
    keys, values = typed_list(context, "keys"), typed_list(context, "values")
    require(len(keys) == len(values), f"it has {len(keys)} keys, but {len(values)} values")
    return _mapped(context, keys[::-1], values[::-1], finds_nan=version >= 4)


@converts_ml("CategoryMapper")
def category_mapper(context: NodeContext) -> Value:
    words = np.array(context.attribute("cats_strings"), object)
    return _either_way(context, words, listed(context, "cats_int64s", np.int64, len(words)))


@converts_ml("OneHotEncoder")
def one_hot_encoder(context: NodeContext) -> Value:
    x, categories = context[0], typed_list(context, "cats")
    positions = _positions(context, x if x.dtype is string else cast(x, s64), categories)
    if not context.flag("zeros", True):
        rule = "a category is unknown; export with handle_unknown='ignore' to encode it as zeros"
        positions = ops.Checked(rule=rule)(positions, ops.Less()(positions, len(categories)))
    return cast(ops.Equal()(unsqueeze(positions, -1), iota(len(categories))), f32)


@converts_ml("ZipMap")
def zip_map(context: NodeContext) -> Value:
    scores, labels = samples(context), typed_list(context, "classlabels")
    fits = may_equal(scores.shape[1], len(labels))
    require(fits, f"input 0 is {scores.type}; it needs a column for each of {len(labels)} labels")
    kind = Maps(f32, (), keys=constant_of(labels).dtype)
    return context.builder.emit(LabelRows(labels=tuple(labels.tolist())), [scores], [kind])[0]


def _either_way(context: NodeContext, words: Array, numbers: Array) -> Value:
    if context[0].dtype is string:
        return _mapped(context, words, numbers)
    return _mapped(context, numbers, words)


def _mapped(context: NodeContext, keys: Array, values: Array, finds_nan: bool = False) -> Value:
    name, fallback = _DEFAULTS.get(values.dtype.kind, ("default_int64", -1))
    default = context.attribute("default_tensor", None)
    if default is None:
        default = np.array(context.attribute(name, fallback)).astype(values.dtype)
    suits = default.size == 1 and default.dtype == values.dtype
    require(suits, f"default_tensor must be one element of the values' type, {values.dtype}")
    positions = _positions(context, context[0], keys, finds_nan)
    return looked_up(context, np.append(values, default), positions)


def _positions(context: NodeContext, x: Value, keys: Array, finds_nan: bool = False) -> Value:
    """The last position of each element among the keys, or else the number of keys."""
    wanted = constant_of(keys).dtype
    require(x.dtype is wanted, f"input 0 is {x.type}; it must be {wanted}, as its keys are")
    if x.dtype is string:
        op = FindText(positions={key: at for at, key in enumerate(keys)}, unknown=len(keys))
        return context.builder.emit(op, [x], [TensorType(s64, x.shape)])[0]
    order, is_nan = np.argsort(keys, kind="stable"), np.isnan(keys)
    order, positions = order[~is_nan[order]], ops.Expand(shape=x.shape)(number(len(keys)))
    if order.size:
        passed = ops.SearchSorted()(keys[None, order], x.reshape(1, x.type.size)).reshape(x.shape)
        nearest = ops.Gather()(order, ops.Maximum()(passed - 1, 0))
        positions = ops.Select()(ops.Equal()(ops.Gather()(keys, nearest), x), nearest, positions)
    if finds_nan and is_nan.any():
        positions = ops.Select()(ops.IsNaN()(x), int(np.flatnonzero(is_nan)[-1]), positions)
    return positions
