"""Shapes and pads that oneDNN works out for itself. The expected values are oneDNN 3.13's."""

import numpy as np
import pytest

import opweld
from opweld import Graph, OpweldError
from opweld.onednn import LogicalTensor
from tests.helpers import assert_close, normal

RESPONSE, TAPS = [1, 2, 3, 4], [1, 10, 100, 1000]


def tensor(id, shape=None):
    return LogicalTensor(id, "f32", shape)


def results(graph, feed):
    """Of the reference, of the whole program, and of the graph's only partition."""
    (part,) = graph.partitions()
    found = graph.reference(feed), opweld.compile(graph).run(feed), part.compile().execute(feed)
    return [array for outputs in found for array in outputs.values()]


def layer(kind, arrays, size, **attrs):
    """A graph of one op with one channel and a stride of 2, and its inputs."""
    feed = {id: np.float32([[array]]) for id, array in enumerate(arrays)}
    given = {"strides": [2], "pads_begin": [0], "pads_end": [0], "data_format": "NCX"}
    if "Conv" in kind:
        given |= {"dilations": [1], "weights_format": "IOX" if "Transpose" in kind else "OIX"}
    graph, inputs = Graph(), [tensor(id, array.shape) for id, array in feed.items()]
    graph.add_op(kind, inputs, [tensor(8, size and (1, 1, size))], given | attrs)
    return graph, feed


def spread(taps, before, size):
    """Each pixel of the response adds a copy of the taps, two places after the last one."""
    image = np.convolve(np.kron(RESPONSE, [1, 0]), TAPS[:taps])
    return np.pad(image, (0, size))[before : before + size].tolist()


def expect(wanted, graph, feed):
    assert [array.ravel().tolist() for array in results(graph, feed)] == [wanted] * 3


@pytest.mark.parametrize("pads", [(0, 0), (0, -1), (2, 3)])
def test_valid_ignores_the_pads_of_a_gradient_whose_last_row_no_window_reads(pads):
    feed = {0: normal(1, 3, 14, 14), 1: normal(3, 2, 1, 1)}
    attrs = {"strides": [2, 2], "dilations": [1, 1], "auto_pad": "VALID"}
    attrs |= {"pads_begin": [pads[0]] * 2, "pads_end": [pads[1]] * 2, "dst_shape": [1, 2, 28, 28]}
    attrs |= {"data_format": "NCX", "weights_format": "OIX"}
    graph, inputs = Graph(), [tensor(id, array.shape) for id, array in feed.items()]
    graph.add_op("ConvolutionBackwardData", inputs, [tensor(2)], attrs)
    wanted = np.zeros((1, 2, 28, 28), np.float32)
    wanted[..., ::2, ::2] = np.einsum("nohw,oi->nihw", feed[0], feed[1][..., 0, 0])
    for found in results(graph, feed):
        assert_close(found, wanted)


IMAGE = list(range(1, 9))
ONE_TAP = {
    "Convolution": ([IMAGE, [2]], {}, [2, 6, 10, 14]),
    "ConvolutionBackwardWeights": ([IMAGE, RESPONSE], {"weights_shape": [1, 1, 1]}, [50]),
    "ConvTranspose": ([RESPONSE, [2]], {}, [2, 0, 4, 0, 6, 0, 8]),
    "ConvTransposeBackwardData": ([IMAGE, [2]], {}, [2, 6, 10, 14]),
    "ConvTransposeBackwardWeights": ([RESPONSE, IMAGE], {"weights_shape": [1, 1, 1]}, [50]),
    "MaxPool": ([IMAGE], {"kernel": [1]}, [1, 3, 5, 7]),
    "MaxPoolBackward": ([IMAGE, RESPONSE], {"kernel": [1]}, [1, 0, 2, 0, 3, 0, 4, 0]),
    "AvgPool": ([IMAGE], {"kernel": [1], "exclude_pad": False}, [1, 3, 5, 7]),
    "AvgPoolBackward": (
        [RESPONSE],
        {"kernel": [1], "exclude_pad": False, "src_shape": [1, 1, 8]},
        [1, 0, 2, 0, 3, 0, 4, 0],
    ),
}


@pytest.mark.parametrize("kind", ONE_TAP)
def test_pads_may_be_negative_only_where_they_are_ignored(kind):
    arrays, attrs, wanted = ONE_TAP[kind]
    attrs = attrs | {"pads_begin": [3], "pads_end": [-1]}
    for mode in ("VALID", "SAME_UPPER", "SAME_LOWER"):
        expect(wanted, *layer(kind, arrays, None, auto_pad=mode, **attrs))
    with pytest.raises(OpweldError, match=f"{kind}.*pads cannot be negative"):
        layer(kind, arrays, None, **attrs)


@pytest.mark.parametrize(
    ("mode", "taps", "size", "before"),
    [
        ("None", 3, 9, 0),
        ("VALID", 1, 7, 0),
        ("SAME_UPPER", 3, 7, 1),
        ("SAME_UPPER", 3, 8, 0),
        ("SAME_LOWER", 4, 7, 2),
        ("SAME_LOWER", 4, 8, 1),
    ],
)
def test_output_padding_moves_no_pad_of_a_convolutions_gradient(mode, taps, size, before):
    attrs = {"auto_pad": mode, "output_padding": [1], "dst_shape": [1, 1, size]}
    graph, feed = layer("ConvolutionBackwardData", [RESPONSE, TAPS[:taps]], None, **attrs)
    expect(spread(taps, before, size), graph, feed)


@pytest.mark.parametrize("attrs", [{}, {"dst_shape": [10]}, {"dst_shape": [1, 1, 9]}])
def test_a_declared_output_takes_the_place_of_dst_shape(attrs):
    expect(spread(3, 0, 10), *layer("ConvolutionBackwardData", [RESPONSE, TAPS[:3]], 10, **attrs))


DECLARED = [  # auto_pad, taps, the image's size, and the pad before it
    ("None", 3, 10, 0),
    ("VALID", 1, 8, 0),
    ("SAME_UPPER", 3, 9, 0),
    ("SAME_UPPER", 4, 9, 1),
    ("SAME_LOWER", 3, 9, 1),
]


@pytest.mark.parametrize(
    ("mode", "taps", "size", "before", "extra"),
    [*((*row, 0) for row in DECLARED), ("VALID", 3, 9, 0, 1), ("SAME_LOWER", 3, 8, 1, 1)],
)
def test_a_declared_output_sets_the_output_padding(mode, taps, size, before, extra):
    attrs = {"auto_pad": mode, "output_padding": [extra]}
    graph, feed = layer("ConvTranspose", [RESPONSE, TAPS[:taps]], size, **attrs)
    graph.add_op("ReLU", [tensor(8, (1, 1, size))], [tensor(9)])
    expect(spread(taps, before, size), graph, feed)


def test_a_partition_takes_the_size_that_it_is_compiled_for():
    graph, feed = layer("ConvTranspose", [RESPONSE, TAPS[:3]], None)
    compiled = graph.partitions()[0].compile([], [tensor(8, (1, 1, 10))])
    assert compiled.execute(feed)[8].ravel().tolist() == spread(3, 0, 10)


@pytest.mark.parametrize("size", [8, 11])
def test_a_declared_output_that_other_inputs_would_give_is_refused(size):
    with pytest.raises(OpweldError, match=r"ConvTranspose.*the op gives f32\[1, 1, 9\]"):
        layer("ConvTranspose", [RESPONSE, TAPS[:3]], size)


@pytest.mark.parametrize(("mode", "taps", "size", "before"), DECLARED)
def test_the_weights_of_such_a_layer_have_a_gradient(mode, taps, size, before):
    image = np.arange(1, size + 1)
    padded = np.pad(image, (before, taps))
    wanted = [padded[tap : tap + 8 : 2] @ RESPONSE for tap in range(taps)]
    attrs = {"auto_pad": mode, "weights_shape": [1, 1, taps]}
    expect(wanted, *layer("ConvTransposeBackwardWeights", [RESPONSE, image], None, **attrs))


@pytest.mark.parametrize(
    ("left", "right", "bias", "factor"),
    [
        *(((128,), (128,), None, factor) for factor in [(), (1,), (5,), (1, 1)]),
        *(((128,), (128,), bias, factor) for bias in [(), (1,)] for factor in [(), (1,)]),
        *(((8,), (8, 5), (5,), factor) for factor in [(), (1,), (5,), (1, 5), (5, 1)]),
        *(((5, 8), (8,), (1,), factor) for factor in [(), (1,), (5,), (1, 1), (5, 1)]),
        ((1, 8), (8, 5), None, (1, 1, 5)),
    ],
)
def test_post_ops_that_broadcast_a_product_share_its_partition(left, right, bias, factor):
    shapes = {0: left, 1: right, 2: bias, 3: factor}
    feed = {id: normal(*shape, seed=id) for id, shape in shapes.items() if shape is not None}
    *operands, other = (tensor(id, shapes[id]) for id in feed)
    graph = Graph()
    graph.add_op("MatMul", operands, [tensor(4)])
    graph.add_op("Abs", [tensor(4)], [tensor(5)])
    graph.add_op("Multiply", [other, tensor(5)], [tensor(6)])
    graph.add_op("Square", [tensor(6)], [tensor(7)])
    product = feed[0].astype(float) @ feed[1]
    scaled = abs(product + feed.get(2, 0)).reshape(product.shape) * feed[3]
    wanted = np.asarray(scaled**2, np.float32)
    assert graph.partitions()[0].kind == "matmul_post_ops"
    for found in results(graph, feed):
        assert_close(found, wanted)
