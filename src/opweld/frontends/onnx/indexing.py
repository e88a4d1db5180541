"""ONNX's gathers, scatters and other ops that go by position."""

from opweld import ops
from opweld.errors import require
from opweld.frontends.decompositions.tensors import (
    axis_of,
    cast,
    iota,
    number,
    pick,
    triangle,
    unsqueeze,
)
from opweld.frontends.onnx.files import element_type
from opweld.frontends.onnx.shapes import moved
from opweld.frontends.onnx.site import Site, converts
from opweld.frontends.onnx.symbolic import Tensor
from opweld.ir.graph import Value
from opweld.tensor.dtypes import s64
from opweld.tensor.shapes import may_equal, may_fit

_FOLDS = {"none": "none", "add": "add", "mul": "multiply", "max": "maximum", "min": "minimum"}


@converts("Gather")
def gather(site: Site) -> Tensor:
    axis, indices = site.attribute("axis", 0), site[1]
    if indices.constant is None:
        return ops.Gather(axis=axis)(site[0], indices)
    if indices.rank == 0 and not site.is_symbolic:  # one slice is a view
        x, index = site[0], indices.scalar
        size = x.shape[axis_of(axis, x.rank)]
        inside = may_fit(index + 1, size) and may_fit(-index, size)
        require(inside, f"index {index} is out of range for an axis of {size}")
        return pick(x, axis, index + size if index < 0 else index)
    return moved(ops.Gather(axis=axis), site.tensor(0), indices)


@converts("GatherElements")
def gather_elements(site: Site) -> Value:
    return ops.GatherElements(axis=site.attribute("axis", 0))(site[0], site[1])


@converts("GatherND")
def gather_nd(site: Site) -> Value:
    site.fixed(site.at_least(1, 1).shape[-1])
    return ops.GatherND(batch_axes=site.attribute("batch_dims", 0))(site[0], site[1])


def _fold(site: Site) -> str:
    name = site.attribute("reduction", "none")
    return _FOLDS.get(name) or site.refuse(f"the reduction {name!r} is not supported")


@converts("ScatterElements", "Scatter")
def scatter_elements(site: Site) -> Value:
    fold = _fold(site)
    return ops.ScatterElements(axis=site.attribute("axis", 0), reduction=fold)(*site.values)


@converts("ScatterND")
def scatter_nd(site: Site) -> Value:
    site.fixed(site.at_least(1, 1).shape[-1])
    return ops.ScatterND(reduction=_fold(site))(*site.values)


@converts("TensorScatter")
def tensor_scatter(site: Site) -> Value:
    cache, update = site[0], site.ranked(1, site[0].rank)
    axis = axis_of(site.attribute("axis", -2), cache.rank)
    positions = iota(update.shape[axis], cache.rank - axis - 1)
    if site.has(2):
        positions = positions + site[2].reshape(-1, *[1] * (cache.rank - 1))
    if site.word("mode", ("linear", "circular"), "linear") == "circular":
        positions = ops.Remainder()(positions, number(cache.shape[axis]))
    return ops.ScatterElements(axis=axis)(cache, ops.Expand(shape=update.shape)(positions), update)


@converts("ReverseSequence")
def reverse_sequence(site: Site) -> Value:
    time, batch = site.attribute("time_axis", 0), site.attribute("batch_axis", 1)
    require({time, batch} == {0, 1}, f"its axes are {time} and {batch}; they must be 0 and 1")
    x = site.at_least(0, 2)
    lengths = site[1].reshape(-1, *[1] * (x.rank - batch - 1))
    step = iota(x.shape[time], x.rank - time - 1)
    source = ops.Select()(ops.Less()(step, lengths), lengths - 1 - step, step)
    return ops.GatherElements(axis=time)(x, ops.Expand(shape=x.shape)(source))


@converts("OneHot")
def one_hot(site: Site) -> Value:
    indices, depth = cast(site[0], s64), site.size(1)
    if isinstance(depth, float):
        require(0 < depth < 2**63, f"depth is {depth}; it must be a count")
        depth = int(depth)
    axis = axis_of(site.attribute("axis", -1), indices.rank + 1)
    if site.opset >= 11:
        indices = ops.Select()(ops.Less()(indices, 0), indices + number(depth), indices)
    hot = ops.Equal()(unsqueeze(indices, axis), iota(depth, indices.rank - axis))
    return ops.Select()(hot, pick(site[2], 0, 1), pick(site[2], 0, 0))


@converts("Trilu")
def trilu(site: Site) -> Value:
    diagonal = site[1] if site.has(1) else number(0)
    require(may_equal(diagonal.type.size, 1), f"k is {diagonal.type}; it must be one number")
    return triangle(site[0], site.flag("upper", True), cast(diagonal, s64).reshape())


@converts("EyeLike")
def eye_like(site: Site) -> Value:
    (rows, columns), code = site.ranked(0, 2).shape, site.attribute("dtype", None)
    eye = ops.Equal()(iota(rows, 1) + site.attribute("k", 0), iota(columns))
    return cast(eye, site[0].dtype if code is None else element_type(code))
