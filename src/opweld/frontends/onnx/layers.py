"""ONNX's convolutions, pooling and products."""

from typing import Any

from opweld import ops
from opweld.errors import require
from opweld.frontends.decompositions.einsum import einsum
from opweld.frontends.decompositions.tensors import cast, full, iota, number, pad, widened
from opweld.frontends.onnx.site import Site, converts
from opweld.ir.graph import Value
from opweld.ir.op import Op
from opweld.tensor.dims import Dim, product
from opweld.tensor.dtypes import FLOATS, boolean, f32
from opweld.tensor.shapes import may_match, may_stretch, show


def window(site: Site) -> dict[str, Any]:
    """The attributes that convolution and pooling share."""
    space = site.at_least(0, 3).rank - 2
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
    return convolution(site, site[1])(*site.values)


def _check_kernel(site: Site, weights: Value) -> None:
    stated, kernel = tuple(site.attribute("kernel_shape", [])), weights.shape[2:]
    found = f"kernel_shape is {show(stated)}, but the weights' kernel is {show(kernel)}"
    require(not stated or may_match(stated, kernel), found)


def convolution(site: Site, weights: Value) -> Op:
    _check_kernel(site, weights)
    return ops.Convolution(**window(site), groups=site.count("group", 1), weights_format="OIX")


@converts("ConvTranspose")
def conv_transpose(site: Site) -> Value:
    """Where the output's size is stated, the pads follow from it. Negative ones add zeros."""
    x, weights, shared = site[0], site.ranked(1, site[0].rank), window(site)
    _check_kernel(site, weights)
    extra = site.attribute("output_padding", [0] * (x.rank - 2))
    sizes, mode = x.shape[2:], shared["auto_pad"]
    strides, dilations = shared["strides"], shared["dilations"]
    wanted = site.attribute("output_shape", [])[-len(sizes) :]
    for name, entries in ("strides", strides), ("dilations", dilations), ("output_padding", extra):
        require(len(entries) == len(sizes), f"{name} is {entries}; it needs {len(sizes)} entries")
    if not wanted and mode.startswith("same"):
        wanted = [size * stride for size, stride in zip(sizes, strides, strict=True)]
    if wanted:
        require(len(wanted) == len(sizes), f"output_shape {wanted} needs {len(sizes)} entries")
        axes = zip(sizes, strides, weights.shape[2:], dilations, extra, strict=True)
        whole = [s * (n - 1) + (k - 1) * d + 1 + more for n, s, k, d, more in axes]
        totals = [site.fixed(have - want) for have, want in zip(whole, wanted, strict=True)]
        extra = [more + max(-total, 0) for more, total in zip(extra, totals, strict=True)]
        before = [(max(total, 0) + (mode != "same_upper")) // 2 for total in totals]
        after = [max(total, 0) - first for total, first in zip(totals, before, strict=True)]
        shared |= {"pads_begin": before, "pads_end": after, "auto_pad": "none"}
    groups = site.count("group", 1)
    op = ops.ConvTranspose(**shared, groups=groups, output_padding=extra, weights_format="IOX")
    return op(*site.values)


def _pooling(site: Site) -> dict[str, Any]:
    rounding = "ceil" if site.flag("ceil_mode") else "floor"
    return window(site) | {"kernel": site.attribute("kernel_shape"), "rounding_type": rounding}


@converts("MaxPool")
def max_pool(site: Site) -> list[Value]:
    """The second output counts through the whole tensor, not through one channel."""
    x, attributes = site[0], _pooling(site)
    if site.output_count == 1:
        return [ops.MaxPool(**attributes)(x)]
    (batch, channels, *space), ones = x.shape, [1] * (x.rank - 2)
    places = ops.MaxPoolPositions(**attributes)(x if x.dtype in FLOATS else cast(x, f32))
    empty = ops.Less()(places, 0)
    if site.flag("storage_order"):  # the spatial axes count as if they were reversed
        numbers = iota(product(space)).reshape(*space[::-1]).transpose(*range(x.rank - 2)[::-1])
        places = ops.Gather()(numbers.reshape(product(space)), places)
    starts = iota(batch * channels).reshape(batch, channels, *ones) * number(product(space))
    return [ops.MaxPool(**attributes)(x), ops.Select()(empty, number(-1), places + starts)]


@converts("AveragePool")
def average_pool(site: Site) -> Value:
    return ops.AvgPool(**_pooling(site), exclude_pad=not site.flag("count_include_pad"))(site[0])


@converts("LpPool")
def lp_pool(site: Site) -> Value:
    """The mean of a window times its size, once padding has made every window whole."""
    x, p, op = site[0], site.count("p", 2), ops.AvgPool(**_pooling(site), exclude_pad=False)
    op.infer([widened(x).type])  # checks the window
    slides = op.geometry(x.shape)  # type: ignore[attr-defined]
    before: list[Dim] = [0, 0, *(slide.before for slide in slides)]
    after: list[Dim] = [0, 0, *(slide.reach - slide.size - slide.before for slide in slides)]
    none = [0] * len(slides)
    op = op.replace(pads_begin=none, pads_end=none, auto_pad="none", rounding_type="floor")
    mean = op(pad(ops.Pow(beta=p)(ops.Abs()(widened(x))), before, after))
    return cast(ops.Pow(beta=1 / p)(mean * product(site.attribute("kernel_shape"))), x.dtype)


@converts("GlobalAveragePool", "GlobalMaxPool")
def global_pool(site: Site) -> Value:
    kind = ops.ReduceMean if site.op_type == "GlobalAveragePool" else ops.ReduceMax
    return kind(axes=range(2, site[0].rank), keep_dims=True)(site[0])


@converts("GlobalLpPool")
def global_lp_pool(site: Site) -> Value:
    x, p = site[0], site.count("p", 2)
    powers = ops.Pow(beta=p)(ops.Abs()(widened(x)))
    total = ops.ReduceSum(axes=range(2, x.rank), keep_dims=True)(powers)
    return cast(ops.Pow(beta=1 / p)(total), x.dtype)


@converts("MatMul")
def matrix_product(site: Site) -> Value:
    return site[0] @ site[1]


@converts("Gemm")
def gemm(site: Site) -> Value:
    flips = {"transpose_a": site.flag("transA"), "transpose_b": site.flag("transB")}
    alpha, beta = site.attribute("alpha", 1.0), site.attribute("beta", 1.0)
    result = ops.MatMul(**flips)(site[0], site.ranked(1, 2))
    result = result if alpha == 1 else result * alpha
    if not site.has(2) or beta == 0:
        return result
    fits = may_stretch(site[2].shape, result.shape)
    require(fits, f"C is {show(site[2].shape)}, which does not broadcast to {show(result.shape)}")
    return result + (site[2] if beta == 1 else site[2] * beta)


@converts("Einsum")
def einstein(site: Site) -> Value:
    return einsum(site.attribute("equation"), site.values)


@converts("Dropout")
def dropout(site: Site) -> list[Value]:
    x = site[0]
    if site.has(2) and site.known(2).any() and (not site.has(1) or site.known(1).any()):
        site.refuse("dropping at random is not supported; export the model in inference mode")
    return [x, cast(full(x.shape, True, boolean), boolean if site.opset >= 10 else x.dtype)]
