"""ONNX's neural-network layers."""

from typing import Any

from opweld import ops
from opweld.errors import require
from opweld.frontends.onnx.site import Site, axis_of, converts
from opweld.ir.graph import Value
from opweld.tensor.dims import product


def window(site: Site) -> dict[str, Any]:
    """The attributes that convolution and pooling share."""
    space = site[0].rank - 2
    pads, auto_pad = site.attribute("pads", [0] * 2 * space), site.attribute("auto_pad", "NOTSET")
    return {
        "strides": site.attribute("strides", [1] * space),
        "dilations": site.attribute("dilations", [1] * space),
        "pads_begin": pads[:space],
        "pads_end": pads[space:],
        "auto_pad": "none" if auto_pad in ("NOTSET", "") else auto_pad.lower(),
        "data_format": "NCX",
    }


@converts("Conv")
def conv(site: Site) -> Value:
    groups = site.attribute("group", 1)
    return ops.Convolution(**window(site), groups=groups, weights_format="OIX")(*site.values)


@converts("MaxPool", "AveragePool")
def pool(site: Site) -> Value:
    rounding = "ceil" if site.attribute("ceil_mode", 0) else "floor"
    shared = window(site) | {"kernel": site.attribute("kernel_shape"), "rounding_type": rounding}
    if site.op_type == "MaxPool":
        return ops.MaxPool(**shared)(site[0])
    return ops.AvgPool(**shared, exclude_pad=not site.attribute("count_include_pad", 0))(site[0])


@converts("GlobalAveragePool", "GlobalMaxPool")
def global_pool(site: Site) -> Value:
    kind = ops.ReduceMean if site.op_type == "GlobalAveragePool" else ops.ReduceMax
    return kind(axes=range(2, site[0].rank), keep_dims=True)(site[0])


@converts("MatMul")
def matmul(site: Site) -> Value:
    return site[0] @ site[1]


@converts("Gemm")
def gemm(site: Site) -> Value:
    require(site[0].rank == site[1].rank == 2, "A and B must be matrices")
    flips = {f"transpose_{x}": bool(site.attribute(f"trans{x.upper()}", 0)) for x in "ab"}
    alpha, beta = site.attribute("alpha", 1.0), site.attribute("beta", 1.0)
    result = ops.MatMul(**flips)(site[0], site[1])
    result = result if alpha == 1 else result * alpha
    if not site.has(2) or beta == 0:
        return result
    return result + (site[2] if beta == 1 else site[2] * beta)


@converts("Softmax")
def softmax(site: Site) -> Value:
    x = site[0]
    axis = axis_of(site.attribute("axis", -1 if site.opset >= 13 else 1), x.rank)
    if site.opset >= 13 or axis == x.rank - 1:
        return ops.SoftMax(axis=axis)(x)
    rows = x.reshape(
        *x.shape[:axis], product(x.shape[axis:])
    )  # older opsets flatten from the axis on
    return ops.SoftMax(axis=-1)(rows).reshape(*x.shape)


@converts("LayerNormalization")
def layer_norm(site: Site) -> Value:
    unit = ops.LayerNorm(
        begin_norm_axis=site.attribute("axis", -1),
        epsilon=site.attribute("epsilon", 1e-5),
        use_affine=False,
        keep_stats=False,
    )(site[0])
    return unit * site[1] + site[2] if site.has(2) else unit * site[1]
