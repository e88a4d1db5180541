"""ONNX's ops that make, measure and rearrange tensors."""

import numpy as np

from opweld import ops
from opweld.errors import UnsupportedError, require
from opweld.frontends.onnx.site import Site, Symbolic, Tensor, as_value, axis_of, converts, of_sizes
from opweld.ir.graph import Value
from opweld.ir.op import Op
from opweld.tensor.dims import Dim, Shape, at_most, ceil_div, maximum, minimum, product
from opweld.tensor.shapes import broadcast, may_equal, may_fit

ENDLESS = 2**31 - 1  # exporters write this, or more, for "to the end"


def moved(op: Op, *tensors: Tensor) -> Tensor:
    """Apply an op that only moves elements, to sizes as well as to values."""
    if all(isinstance(t, Symbolic) or t.constant is not None for t in tensors):
        if any(isinstance(t, Symbolic) for t in tensors):
            (result,) = op.infer([t.type for t in tensors])
            if all(isinstance(size, int) for size in result.shape):
                arrays = [t.items if isinstance(t, Symbolic) else t.constant for t in tensors]
                return of_sizes(op.reference(*arrays), result.dtype)
    return op(*map(as_value, tensors))


def reshaped(tensor: Tensor, shape: Shape | list[Dim]) -> Tensor:
    return moved(ops.StaticReshape(shape=shape, special_zero=False), tensor)


@converts("Constant")
def constant(site: Site) -> Value:
    ((name, value),) = site.attributes.items()
    if name not in ("value", "value_int", "value_ints", "value_float", "value_floats"):
        raise UnsupportedError(f"a constant given as {name} is not supported")
    return Value.of(np.asarray(value, np.float32 if "float" in name else None))


@converts("Identity")
def identity(site: Site) -> Tensor:
    return site.tensor(0)


@converts("Shape")
def shape(site: Site) -> Tensor:
    return of_sizes(
        site.tensor(0).type.shape[site.attribute("start", 0) : site.attribute("end", None)]
    )


@converts("ConstantOfShape")
def constant_of_shape(site: Site) -> Value:
    fill = site.attribute("value", np.zeros(1, np.float32)).reshape(())
    return ops.Expand(shape=site.sizes(0))(fill)


@converts("Reshape")
def reshape(site: Site) -> Tensor:
    op = ops.StaticReshape(shape=site.sizes(1), special_zero=not site.attribute("allowzero", 0))
    return moved(op, site.tensor(0))


@converts("Flatten")
def flatten(site: Site) -> Tensor:
    sizes, axis = site.tensor(0).type.shape, site.attribute("axis", 1)
    require(abs(axis) <= len(sizes), f"axis {axis} is out of range for rank {len(sizes)}")
    return reshaped(site.tensor(0), (product(sizes[:axis]), product(sizes[axis:])))


@converts("Unsqueeze")
def unsqueeze(site: Site) -> Tensor:
    sizes, axes = list(site.tensor(0).type.shape), site.ints(1, "axes")
    for axis in sorted(axis_of(axis, len(sizes) + len(axes)) for axis in axes):
        sizes.insert(axis, 1)
    return reshaped(site.tensor(0), sizes)


@converts("Squeeze")
def squeeze(site: Site) -> Tensor:
    sizes = site.tensor(0).type.shape
    if (axes := site.ints(1, "axes", None)) is None:
        axes = [
            axis
            for axis, size in enumerate(sizes)
            if size == 1 or (not may_fit(2, size) and size != 0)
        ]
    gone = {axis_of(axis, len(sizes)) for axis in axes}
    require(all(may_equal(sizes[axis], 1) for axis in gone), "only axes of length 1 can go")
    return reshaped(site.tensor(0), [size for axis, size in enumerate(sizes) if axis not in gone])


@converts("Transpose")
def transpose(site: Site) -> Tensor:
    order = site.attribute("perm", range(site.tensor(0).type.rank)[::-1])
    return moved(ops.StaticTranspose(order=order), site.tensor(0))


@converts("Expand")
def expand(site: Site) -> Tensor:
    tensor = site.tensor(0)
    return moved(ops.Expand(shape=broadcast(tensor.type.shape, tuple(site.sizes(1)))), tensor)


@converts("Concat")
def concat(site: Site) -> Tensor:
    return moved(
        ops.Concat(axis=site.attribute("axis")), *map(site.tensor, range(len(site.inputs)))
    )


@converts("Gather")
def gather(site: Site) -> Tensor:
    op, indices = ops.Gather(axis=site.attribute("axis", 0)), site[1]
    return op(site[0], indices) if indices.constant is None else moved(op, site.tensor(0), indices)


@converts("Slice")
def slice_(site: Site) -> Tensor:
    sizes = site.tensor(0).type.shape
    firsts, lasts = site.sizes(1, "starts"), site.sizes(2, "ends")
    axes = site.ints(3, "axes", list(range(len(firsts))))
    ranges: list[tuple[Dim, Dim, int]] = [(0, size, 1) for size in sizes]
    for axis, first, last, step in zip(
        axes, firsts, lasts, site.ints(4, default=[1] * len(axes)), strict=True
    ):
        require(step != 0, "a step cannot be 0")
        size = sizes[axis_of(axis, len(sizes))]
        low, high = (0, size) if step > 0 else (-1, size - 1)
        start, stop = _clamped(first, size, 0, high), _clamped(last, size, low, high)
        ranges[axis] = (
            start,
            maximum(ceil_div((stop - start) * (1 if step > 0 else -1), abs(step)), 0),
            step,
        )
    starts, counts, steps = zip(*ranges, strict=True)
    return moved(ops.Slice(starts=starts, shape=counts, steps=steps), site.tensor(0))


def _clamped(bound: Dim, size: Dim, low: Dim, high: Dim) -> Dim:
    """A slice's bound as a position. Where sizes are unknown, it is assumed to need no clamping."""
    if isinstance(bound, int) and abs(bound) >= ENDLESS:
        return high if bound > 0 else low
    if at_most(bound, -1) or (
        not isinstance(bound, int) and at_most(bound, 0) and may_fit(bound, -1)
    ):
        bound = bound + size
    if isinstance(bound, int) and isinstance(size, int):
        return minimum(maximum(bound, low), high)
    return low if not may_fit(low, bound) else bound if may_fit(bound, high) else high
