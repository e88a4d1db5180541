"""ONNX's pointwise ops and reductions."""

import math
import operator
from functools import reduce

from opweld import ops
from opweld.errors import UnsupportedError
from opweld.frontends.onnx.files import element_type
from opweld.frontends.onnx.site import Site, Symbolic, Tensor, converts, of_sizes
from opweld.ir.graph import KINDS, Value
from opweld.tensor.dims import at_most

_SAME = ("Abs", "Erf", "Exp", "IsNaN", "Log", "Sigmoid", "Sqrt", "Tanh")
_DIRECT = {name: name for name in _SAME} | {"Relu": "ReLU", "Where": "Select"}
_BINARY = {
    "Add": ("Add", operator.add),
    "Sub": ("Subtract", operator.sub),
    "Mul": ("Multiply", operator.mul),
    "Div": ("Divide", operator.floordiv),
}


@converts(*_DIRECT)
def direct(site: Site) -> Value:
    return KINDS[_DIRECT[site.op_type]]()(*site.values)


@converts(*_BINARY)
def binary(site: Site) -> Tensor:
    kind, on_sizes = _BINARY[site.op_type]
    if site.is_symbolic:
        a, b = site.known(0), site.known(1)
        # Div truncates, which is the floor only where nothing is negative.
        if site.op_type != "Div" or all(at_most(0, size) for size in (*a.flat, *b.flat)):
            return of_sizes(on_sizes(a, b), site.tensor(0).type.dtype)
    return KINDS[kind]()(*site.values)


@converts("Max", "Min", "Sum")
def variadic(site: Site) -> Value:
    return reduce(
        KINDS[{"Max": "Maximum", "Min": "Minimum", "Sum": "Add"}[site.op_type]](), site.values
    )


@converts("Pow")
def power(site: Site) -> Value:
    base, exponent = site[0], site[1]
    if exponent.scalar is None or exponent.rank > base.rank:
        raise UnsupportedError("the exponent must be one constant")
    return ops.Pow(beta=exponent.scalar)(base)


@converts("Clip")
def clip(site: Site) -> Value:
    if site.opset < 11:
        return ops.Clamp(min=site.attribute("min", -math.inf), max=site.attribute("max", math.inf))(
            site[0]
        )
    above = ops.Maximum()(site[0], site[1]) if site.has(1) else site[0]
    return ops.Minimum()(above, site[2]) if site.has(2) else above


@converts("Gelu")
def gelu(site: Site) -> Value:
    mode = {"none": "gelu_erf", "tanh": "gelu_tanh"}[site.attribute("approximate", "none")]
    return ops.GELU(mode=mode)(site[0])


@converts("Cast")
def cast(site: Site) -> Tensor:
    tensor, dtype = site.tensor(0), element_type(site.attribute("to"))
    if (dtype.is_float and dtype.bits == 8) or dtype.bits == 4:
        raise UnsupportedError(f"casts to {dtype} are not supported")
    if isinstance(tensor, Symbolic) and dtype.is_integer and dtype.bits >= 32:
        return Symbolic(tensor.items, dtype)
    return tensor if tensor.type.dtype is dtype else ops.Cast()(site[0], dtype=dtype)


@converts("ReduceMax", "ReduceMean", "ReduceMin", "ReduceSum")
def reduction(site: Site) -> Value:
    axes = site.ints(1, "axes", [])
    if not axes and not site.attribute("noop_with_empty_axes", 0):
        axes = list(range(site[0].rank))
    return KINDS[site.op_type](axes=axes, keep_dims=bool(site.attribute("keepdims", 1)))(site[0])
