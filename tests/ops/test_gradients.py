"""The references of the backward ops, and of their forward ops, against torch and its autograd."""

import numpy as np
import pytest

from opweld import ops
from opweld.ir.graph import KINDS
from tests.ops.cases import CASES, UNARY, Dice

torch = pytest.importorskip("torch")
F = torch.nn.functional


def draws(kind):
    for seed in range(8):
        case = CASES[kind](Dice(seed))
        yield case.op, [array.astype(np.float64) for array in case.arrays]


def agree(got, expected):
    assert len(got) == len(expected)
    for ours, theirs in zip(got, expected, strict=True):
        np.testing.assert_allclose(ours, theirs, rtol=1e-9, atol=1e-9, strict=True)


def differentiate(function, arrays, diff):
    """The function's value, and its gradient for each array."""
    leaves = [torch.tensor(array, requires_grad=True) for array in arrays]
    result = function(*leaves)
    gradients = torch.autograd.grad(result, leaves, torch.tensor(diff))
    return result.detach().numpy(), [gradient.numpy() for gradient in gradients]


def forward_of(op, kind, **more):
    return kind(**{k: v for k, v in vars(op).items() if k in kind.attributes} | more)


def channels_first(op, function):
    """`function`, which takes NCX data, on data in the op's format."""
    if op.data_format == "NCX":
        return function
    return lambda x, *rest: function(x.movedim(-1, 1), *rest).movedim(1, -1)


TORCH = {
    "Abs": lambda op, x: x.abs(),
    "Clamp": lambda op, x: x.clamp(op.min, op.max),
    "Elu": lambda op, x: F.elu(x, op.alpha),
    "GELU": lambda op, x: F.gelu(x, approximate="tanh" if op.mode == "gelu_tanh" else "none"),
    "HardSigmoid": lambda op, x: (op.alpha * x + op.beta).clamp(0, 1),
    "HardSwish": lambda op, x: F.hardswish(x),
    "Mish": lambda op, x: F.mish(x),
    "ReLU": lambda op, x: x.relu(),
    "Sigmoid": lambda op, x: x.sigmoid(),
    "SoftPlus": lambda op, x: F.softplus(x, op.beta, threshold=100),
    "Sqrt": lambda op, x: x.sqrt(),
    "Tanh": lambda op, x: x.tanh(),
}


@pytest.mark.parametrize("name", UNARY)
def test_functions_of_one_tensor(name):
    for op, (x, diff) in draws(f"{name}Backward"):
        y, gradients = differentiate(lambda x, op=op: TORCH[name](op, x), [x], diff)
        agree(forward_of(op, KINDS[name]).evaluate(x), [y])
        agree(op.evaluate(y if getattr(op, "use_dst", False) else x, diff), gradients)


@pytest.mark.parametrize(("name", "twin"), [("SoftMax", F.softmax), ("LogSoftmax", F.log_softmax)])
def test_softmax(name, twin):
    for op, (diff, x) in draws(f"{name}Backward"):
        y, gradients = differentiate(lambda x, op=op: twin(x, op.axis), [x], diff)
        agree(forward_of(op, KINDS[name]).evaluate(x)[:1], [y])
        agree(op.evaluate(diff, y), gradients)


def test_bias():
    for op, (diff,) in draws("BiasAddBackward"):
        bias = np.arange(diff.shape[1 if op.data_format == "NCX" else -1], dtype=float)
        add = channels_first(op, lambda x, b: x + b.reshape(-1, *[1] * (x.ndim - 2)))
        y, gradients = differentiate(add, [diff, bias], diff)
        agree(forward_of(op, ops.BiasAdd).evaluate(diff, bias), [y])
        agree(op.evaluate(diff), gradients[1:])


def test_prelu():
    for op, (x, slope, diff) in draws("PReLUBackward"):
        twin = (
            channels_first(op, F.prelu) if slope.ndim == 1 else lambda x, s: x.where(x > 0, x * s)
        )
        y, gradients = differentiate(twin, [x, slope], diff)
        agree(forward_of(op, ops.PReLU).evaluate(x, slope), [y])
        agree(op.evaluate(x, slope, diff), gradients)


def test_batch_norm():
    for op, (x, diff, gamma, beta, *_) in draws("BatchNormTrainingBackward"):
        if x.size == gamma.size:  # torch refuses one element for each channel
            continue
        mean, variance = torch.tensor(beta), torch.tensor(gamma)

        def twin(x, gamma, beta, op=op, running=(mean, variance)):
            return F.batch_norm(x, *running, gamma, beta, True, 0.1, op.epsilon)

        y, gradients = differentiate(channels_first(op, twin), [x, gamma, beta], diff)
        training = forward_of(op, ops.BatchNormForwardTraining, momentum=0.9)
        dst, running_mean, _, *statistics = training.evaluate(x, beta, gamma, gamma, beta)
        agree([dst, running_mean], [y, mean.numpy()])
        agree(forward_of(op, ops.BatchNormInference).evaluate(x, gamma, beta, *statistics), [y])
        agree(op.evaluate(x, diff, *statistics, gamma), gradients)


def test_layer_norm_and_rms_norm():
    for op, (x, diff, _, _, *affine) in draws("LayerNormBackward"):
        span = x.shape[op.begin_norm_axis :]

        def twin(x, *affine, op=op, span=span):
            return F.layer_norm(x, span, *(p.reshape(span) for p in affine), eps=op.epsilon)

        y, gradients = differentiate(twin, [x, *affine], diff)
        dst, *statistics = forward_of(op, ops.LayerNorm).evaluate(x, *affine)
        agree([dst], [y])
        agree(op.evaluate(x, diff, *statistics, *affine), gradients)
        gamma = [torch.tensor(p.reshape(span)) for p in affine[:1]]
        rms = F.rms_norm(torch.tensor(x), span, *gamma, eps=op.epsilon)
        agree(forward_of(op, ops.RMSNorm).evaluate(x, *affine[:1]), [rms.numpy()])


def test_group_norm():
    for op, arrays in draws("GroupNorm"):

        def twin(x, *affine, op=op):
            return torch.group_norm(x.contiguous(), op.groups, *affine, eps=op.epsilon)

        agree(
            op.evaluate(*arrays)[:1], [channels_first(op, twin)(*map(torch.tensor, arrays)).numpy()]
        )


@pytest.mark.parametrize("data_format", ["NCX", "NXC"])
@pytest.mark.parametrize("ceil", [False, True])
@pytest.mark.parametrize("mode", ["max", "dilated", "average", "exclude_pad"])
def test_pooling(mode, ceil, data_format):
    dice, window = Dice(1), {"kernel": (3, 2), "strides": (2, 3), "data_format": data_format}
    window |= {"pads_begin": (1, 1), "pads_end": (1, 1), "rounding_type": ("floor", "ceil")[ceil]}
    x, geometry = dice.data((2, 8, 10, 9)).astype(float).round(), ((3, 2), (2, 3), 1)
    if mode in ("max", "dilated"):
        dilations = (2, 2) if mode == "dilated" else (1, 1)
        pool = ops.MaxPool(**window, dilations=dilations)
        twin = channels_first(pool, lambda x: F.max_pool2d(x, *geometry, dilations, ceil))
        backward, before = forward_of(pool, ops.MaxPoolBackward), [x]
    else:
        pool = ops.AvgPool(**window, exclude_pad=mode == "exclude_pad")
        twin = channels_first(pool, lambda x: F.avg_pool2d(x, *geometry, ceil, mode == "average"))
        backward, before = forward_of(pool, ops.AvgPoolBackward, src_shape=x.shape), []
    diff = dice.data(pool.evaluate(x)[0].shape).astype(float)
    y, gradients = differentiate(twin, [x], diff)
    agree(pool.evaluate(x), [y])
    agree(backward.evaluate(*before, diff), gradients)


def test_interpolation():
    for op, (x, diff) in draws("InterpolateBackward"):
        corners = op.coordinate_transformation_mode == "align_corners" and op.mode != "nearest"
        op = op if corners else op.replace(coordinate_transformation_mode="half_pixel")
        sizes = diff.shape[2:] if op.data_format == "NCX" else diff.shape[1:-1]
        options = {
            "mode": ("linear", "bilinear", "trilinear")[x.ndim - 3],
            "align_corners": corners,
        }
        options = {"mode": "nearest-exact"} if op.mode == "nearest" else options
        twin = channels_first(op, lambda x, s=sizes, o=options: F.interpolate(x, s, **o))
        y, gradients = differentiate(twin, [x], diff)
        agree(forward_of(op, ops.Interpolate).evaluate(x), [y])
        agree(op.evaluate(x, diff), gradients)
