"""Transposed convolution and the gradients: references against torch, kernels against those."""

import itertools
from types import SimpleNamespace

import numpy as np
import pytest
from hypothesis import assume, given, settings
from hypothesis import strategies as st

from opweld import OpweldError, ops
from opweld.jit.target import TARGETS, host
from opweld.kernels.gemm.kernel import Gemm
from opweld.lowering.lower import lower
from tests.helpers import assert_close, build, check, fused, normal

torch = pytest.importorskip("torch")

isas = st.sampled_from(sorted(TARGETS))


@st.composite
def layers(draw, transposed):
    """The attributes and tensors of a layer, and what torch makes of them."""
    rank, groups = draw(st.integers(1, 3)), draw(st.sampled_from([1, 1, 2, 9]))

    def each(low, high):
        return np.array([draw(st.integers(low, high)) for _ in range(rank)])

    kernel, dilations, strides = each(1, 4), each(1, 3), each(1, 4 if rank == 1 else 2)
    before, after, extra, space = each(0, 3), each(0, 3), each(0, 2), each(1, 6)
    auto_pad = draw(st.sampled_from(["none", "none", "same_upper", "same_lower", "valid"]))
    first, leading = draw(st.booleans()), draw(st.booleans())
    attributes = {
        "strides": strides,
        "dilations": dilations,
        "pads_begin": before,
        "pads_end": after,
        "auto_pad": auto_pad,
        "groups": groups,
        "data_format": "NCX" if first else "NXC",
        "weights_format": [["XIO", "OIX"], ["XOI", "IOX"]][transposed][leading],
        **({"output_padding": extra} if transposed else {}),
    }
    width = (kernel - 1) * dilations + 1
    space = space if transposed else space + width - 1
    if auto_pad != "none":
        rest = strides if transposed else (space - 1) % strides + 1
        total = np.maximum(width - rest, 0) * (auto_pad != "valid")
        before = (total + (auto_pad == "same_lower")) // 2
        after = total - before
    inputs, outputs = draw(st.sampled_from([(1, 1), (1, 1), (2, 1), (3, 17), (8, 8), (19, 5)]))
    filters = (inputs * groups, outputs) if transposed else (outputs * groups, inputs)
    arrays = normal(draw(st.integers(1, 2)), inputs * groups, *space), normal(*filters, *kernel)
    src, weights = (torch.tensor(a, dtype=torch.float64, requires_grad=True) for a in arrays)

    def padded(tensor, before, after):
        return torch.nn.functional.pad(tensor, np.c_[before, after][::-1].ravel().tolist())

    assume(not transposed or min((space - 1) * strides + width + extra - before - after) > 0)
    image, zeros = src if transposed else padded(src, before, after), [0] * rank
    dst = torch.convolution(
        image, weights, None, strides.tolist(), zeros, dilations.tolist(), transposed, zeros, groups
    )
    dst = padded(padded(dst, zeros, extra), -before, -after) if transposed else dst
    diff_dst = torch.tensor(normal(*dst.shape, seed=1), dtype=torch.float64)
    diff_src, diff_weights = torch.autograd.grad(dst, (src, weights), diff_dst)

    data = {"src": src, "dst": dst, "diff_src": diff_src, "diff_dst": diff_dst}
    tensors = {k: x if first else x.movedim(1, -1) for k, x in data.items()}
    for name, x in {"weights": weights, "diff_weights": diff_weights}.items():
        tensors[name] = x if leading else x.permute(*range(2, rank + 2), 1, 0)
    arrays = {name: x.detach().float().contiguous().numpy() for name, x in tensors.items()}
    return SimpleNamespace(attributes=attributes, channel=1 if first else rank + 1, **arrays)


def problem(kind, x):
    """The op, its inputs and its expected result."""
    op = getattr(ops, kind)
    if kind.endswith("Weights"):
        return op(**x.attributes, weights_shape=x.weights.shape), x.src, x.diff_dst, x.diff_weights
    if kind == "ConvTranspose":
        return op(**x.attributes), x.src, x.weights, x.dst
    shape = {"dst_shape": x.src.shape} if kind == "ConvolutionBackwardData" else {}
    return op(**x.attributes, **shape), x.diff_dst, x.weights, x.diff_src


KINDS = [
    *("ConvTranspose", "ConvTransposeBackwardData", "ConvTransposeBackwardWeights"),
    *("ConvolutionBackwardData", "ConvolutionBackwardWeights"),
]


@pytest.mark.parametrize("kind", KINDS)
@given(data=st.data())
def test_the_reference_is_torchs(kind, data):
    op, first, second, expected = problem(kind, data.draw(layers("Transpose" in kind)))
    graph, feed = build(op, first, second)
    assert_close(graph.reference(feed)["y0"], expected)


@pytest.mark.parametrize("kind", KINDS)
@settings(max_examples=settings().max_examples // 2)
@given(data=st.data(), isa=isas, symbolic=st.booleans())
def test_the_kernels_match_the_reference(kind, data, isa, symbolic):
    layer = data.draw(layers("Transpose" in kind))
    op, first, second, _ = problem(kind, layer)

    def shape(array, name):
        free = symbolic and array is not layer.weights
        return [
            f"{name}{a}" if free and a != layer.channel else n for a, n in enumerate(array.shape)
        ]

    check(op, first, second, shapes=[shape(first, "a"), shape(second, "b")], isa=isa)


@settings(max_examples=settings().max_examples // 4)
@given(layers(transposed=True))
def test_a_transposed_convolution_takes_a_bias_and_post_ops(layer):
    op, bias = ops.ConvTranspose(**layer.attributes), normal(layer.dst.shape[layer.channel])

    def block(x, skip):
        return ops.ReLU()(op(x, layer.weights, bias) + skip)

    titles = fused(check(block, layer.src, layer.diff_dst))
    assert titles[0] == "ConvTranspose + Add + ReLU" or "Col2Im + Add + Add + ReLU" in titles


def plain(kind, **changes):
    """In one dimension, with a stride of 2."""
    leading = "IOX" if "Transpose" in kind else "OIX"
    geometry = {"strides": [2], "dilations": [1], "pads_begin": [0], "pads_end": [0]}
    return getattr(ops, kind)(
        **geometry | {"data_format": "NCX", "weights_format": leading} | changes
    )


def test_no_inserted_zero_is_multiplied():
    op = plain("ConvTranspose", strides=[4], pads_begin=[4], pads_end=[4])
    graph, _ = build(lambda x: op(x, normal(16, 24, 8)), normal(1, 16, 51))
    kernels = [k for k in lower(graph.to_ir(), host(), 1).kernels if isinstance(k, Gemm)]
    assert [(k.space.m, k.space.k_steps) for k in kernels] == [(50, 2 * 16)] * 4


IMAGE, FILTERS, RESPONSE = (1, 4, 7), (6, 4, 3), (1, 6, 3)
OPERANDS = {
    "ConvTranspose": ([RESPONSE, FILTERS], {}),
    "ConvTransposeBackwardData": ([IMAGE, FILTERS], {}),
    "ConvTransposeBackwardWeights": ([RESPONSE, IMAGE], {"weights_shape": FILTERS}),
    "ConvolutionBackwardData": ([RESPONSE, FILTERS], {"dst_shape": IMAGE}),
    "ConvolutionBackwardWeights": ([IMAGE, RESPONSE], {"weights_shape": FILTERS}),
}
SHARED_RULES = [  # attributes that trip a rule, attributes that just pass, and the complaint
    ({"pads_end": [-1]}, {"pads_end": [0]}, "cannot be negative"),
    ({"groups": 0}, {"groups": 1}, "groups is 0"),
    ({"dilations": [0]}, {"dilations": [1]}, "must be positive"),
    ({"strides": [2, 2]}, {"strides": [2]}, "one entry for each"),
    ({"pads_begin": []}, {"pads_begin": [], "auto_pad": "valid"}, "one entry for each"),
]
RULES = [
    *((kind, *rule) for kind, rule in itertools.product(KINDS, SHARED_RULES)),
    (KINDS[0], {"output_padding": [-1]}, {"output_padding": [0]}, "cannot be negative"),
    (KINDS[0], {"output_padding": [1, 1]}, {"output_padding": [0] * 12}, "needs 1 entries"),
    (KINDS[0], {"pads_end": [7]}, {"pads_end": [6]}, "leaves no output"),
    (KINDS[0], {"groups": 4}, {"groups": 3}, "do not split"),
    (KINDS[0], {"weights_format": "OIX"}, {"weights_format": "IOX"}, "one of 'IOX', 'XOI'"),
    (KINDS[2], {"weights_shape": None}, {}, "needs weights_shape"),
    (KINDS[2], {"weights_shape": (6, 4, 4)}, {"weights_shape": (6, 4, 2)}, r"src is \[1, 6, 3\]"),
    (KINDS[3], {"dst_shape": None}, {}, "needs dst_shape"),
    (KINDS[3], {"dst_shape": (1, 4, 9)}, {"dst_shape": (1, 4, 8)}, r"diff_dst is \[1, 6, 3\]"),
    (KINDS[3], {"dst_shape": (4, 7)}, {}, "one rank"),
    (KINDS[4], {"weights_shape": None}, {}, "needs weights_shape"),
    (KINDS[4], {"weights_shape": (5, 4, 3)}, {}, r"with \[1, 5, 3\]"),
]


@pytest.mark.parametrize(("kind", "bad", "good", "complaint"), RULES)
def test_rules(kind, bad, good, complaint):
    shapes, needed = OPERANDS[kind]
    arrays = [normal(*shape) for shape in shapes]
    with pytest.raises(OpweldError, match=f"{kind}.*{complaint}"):
        build(plain(kind, **needed | bad), *arrays)
    build(plain(kind, **needed | good), *arrays)


@pytest.mark.parametrize(
    ("shapes", "complaint"),
    [([(1, 5, 3), FILTERS], "5 channels are not 6"), ([RESPONSE, FILTERS, (6,)], r"not \[4\]")],
)
def test_operands_must_fit(shapes, complaint):
    with pytest.raises(OpweldError, match=complaint):
        build(plain("ConvTranspose"), *(normal(*shape) for shape in shapes))
    build(plain("ConvTranspose"), normal(*RESPONSE), normal(*FILTERS), normal(4))


@pytest.mark.parametrize("kind", KINDS[2:])
def test_the_shape_may_come_as_an_input(kind):
    shapes, needed = OPERANDS[kind]
    (wanted,) = needed.values()
    program = check(
        lambda a, b: plain(kind)(a, b, np.array(wanted, np.int32)), *(normal(*s) for s in shapes)
    )
    assert program.outputs["y0"].shape == wanted


def test_strides_with_too_many_phases_are_refused_at_once():
    op = ops.ConvTranspose(strides=(3, 2**20), dilations=(1, 1), pads_begin=(0, 0), pads_end=(0, 0))
    graph, _ = build(op, normal(1, 2, 2, 1), normal(1, 1, 1, 1))
    with pytest.raises(OpweldError, match=r"^ConvTranspose.*strides multiply to 3,145,728"):
        lower(graph.to_ir(), host(), 1)
