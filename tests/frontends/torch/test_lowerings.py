"""Families of ATen ops against eager torch, forward and backward. Each family is one graph."""

import pytest
import torch
from torch import nn
from torch.nn import functional as F

from tests.frontends.torch.common import check


def randn(*shape):
    return torch.randn(shape, requires_grad=True)


def test_functions_of_one_tensor():
    names = "abs atan ceil cos erf exp expm1 floor neg reciprocal round sigmoid sign sin tanh trunc"
    positive = "log log1p log2 log10 rsqrt sqrt exp2"
    functions = [getattr(torch, name) for name in names.split()]
    functions += [lambda x, name=name: getattr(torch, name)(x * x + 1) for name in positive.split()]
    check(lambda x: [function(x) for function in functions], torch.randn(3, 9))


def test_activations():
    functions = [F.relu, F.relu6, F.gelu, F.silu, F.mish, F.elu, F.selu, F.hardswish, F.hardsigmoid]
    functions += [F.leaky_relu, F.softplus, F.glu, torch.tanh, torch.sigmoid]
    functions += [lambda x: F.gelu(x, approximate="tanh"), lambda x: x.clamp(-1, 2) ** 3]
    check(lambda x: [function(x * 3) for function in functions], randn(3, 10))


def test_types_are_promoted_as_in_torch():
    def mixed(x, n, flags, double):
        arithmetic = (
            n / 3,
            n // -3,
            n % 4,
            n.fmod(4),
            n * 0.5,
            x + n,
            torch.sub(n, flags * 1, alpha=3),
        )
        logic = n > 0.5, x != n, flags & (n <= 2), ~flags, torch.logical_or(x, n), x.isnan()
        casts = (x * 100).to(torch.int8), x.bool(), x * double, x.double() + 1, n.sin(), flags.sum()
        return (
            arithmetic,
            logic,
            casts,
            torch.where(flags, x, 2),
            2**x,
            x.abs() ** x,
            n.clamp(min=1),
        )

    n = torch.arange(-9, 9).reshape(2, 9)
    check(mixed, torch.randn(2, 9), n, torch.rand(9) > 0.5, torch.tensor(0.1, dtype=torch.float64))


def test_reductions():
    def reduced(x):
        sums = x.sum(), x.sum((0, -1), keepdim=True), x.mean(1), x.var(1), x.std(), x.logsumexp(-1)
        extremes = x.amax((0, 1)), x.min(), x.max(1), x.argmin(), x.argmax(2, keepdim=True)
        others = (x > 2).any(), (x > -1).all(1), x.cumsum(1), x.norm(3, -1), F.normalize(x)
        return sums, extremes, others, x.softmax(1), x.log_softmax(-1), x.detach().prod(0)

    check(reduced, randn(2, 5, 9))


def test_views_and_copies():
    def moved(x):
        a, b, c = x.split([1, 3, 2], 1)
        views = x[1, -4:5:2], x[:, -1], x.permute(2, 0, 1).flatten(1), x.flip(0, 2), x[:, 9:].sum()
        joined = torch.cat([c, a, b, x.new_empty(0)], 1), torch.stack([a, a]), x.repeat(2, 1, 2, 1)
        padded = [F.pad(x, (2, -1, 0, 1), value=3), F.pad(x, (2, 1), "reflect"), x.roll(2, 1)]
        written = x.clone()
        written[:, 1:3] = 5
        written[0] += 1
        return [y * 2 for y in (*views, *joined, *padded, written, x.tril(), *x.unbind(0))]

    check(moved, randn(2, 6, 5))


def test_tensors_from_nothing():
    def made(x):
        steps = torch.arange(5), torch.arange(1.5, -3, -0.7), torch.linspace(0, 1, 5), torch.eye(3)
        return steps, x.new_ones(2, 3), torch.full_like(x, 2), x + torch.tensor([1.0, 2, 3])

    check(made, torch.randn(3))


def test_indexing():
    def picked(x, i, j):
        read = x[i], x[:, i - 3], x[i, :, j], x[:, i, j], x[:, i[:, None], j], x.index_select(1, j)
        rows = i.expand(4, 5, 3)
        scattered = x.gather(2, rows), x.scatter_add(2, rows, x[..., :3]), x.scatter(2, rows, 1.5)
        put = x.index_put((j,), x[0, 0]), x.index_add(1, i, x[:, :3]), x.masked_fill(x > 0, 2)
        return read, scattered, put, F.embedding(i, x[0], padding_idx=0)

    check(picked, randn(4, 5, 6), torch.tensor([2, 0, 2]), torch.tensor([3, 1, 0]))


def test_products():
    def products(a, b, v):
        plain = (
            F.linear(a, b[0].T, b[0, 0]),
            a @ b,
            a[0] @ v,
            v @ v,
            torch.einsum("bij,bjk->ik", a, b),
        )
        return plain, torch.baddbmm(b[0, 0], a, b, beta=0.5, alpha=2)

    check(products, randn(2, 3, 7), randn(2, 7, 5), randn(7))


def test_what_eager_computes_exactly_is_exact():
    def exact(codes, integers, doubles, twos, tens):
        scaled = [torch.addmm(x, x, x, alpha=2, beta=3) for x in (integers, doubles)]
        return codes // 3, codes // -5, *scaled, twos.log2(), tens.log10()

    codes, integers = torch.arange(-128, 128, dtype=torch.int8), torch.tensor([[2**20 + 1]])
    doubles = torch.tensor([[1 + 2**-24]], dtype=torch.float64)
    twos, tens = 2.0 ** torch.arange(-126, 128), 10.0 ** torch.arange(11)
    check(exact, codes, integers, doubles, twos, tens, tolerance=0)


def test_convolutions():
    def convolved(x, w, b):
        return (
            F.conv2d(x, w, b, stride=2, padding=(1, 2), groups=2),
            F.conv1d(x[..., 0], w[:, :1, 0], dilation=2, groups=4),
            F.conv_transpose2d(x, w, b[:2], stride=(2, 3), padding=1, output_padding=(1, 0)),
        )

    check(convolved, randn(2, 4, 7, 6), randn(4, 2, 3, 3), randn(4))


def test_pooling_and_resizing():
    def pooled(x):
        greatest = F.max_pool2d(x.relu(), 3, 2, 1), F.max_pool1d(x[0], 2)
        found = F.max_pool2d(x[0], 2, (2, 3), dilation=2, ceil_mode=True, return_indices=True)
        means = F.avg_pool2d(x, 3, 2, 1, True, False), F.adaptive_avg_pool2d(x, (4, 3))
        resized = F.interpolate(x, scale_factor=2), F.interpolate(x, (5, 11), mode="bilinear")
        return greatest, found, means, resized

    check(pooled, randn(2, 3, 8, 9))


def test_normalisations():
    def normalized(x, w, b, mean, variance):
        layers = F.layer_norm(x, (6,), w, b), F.layer_norm(x, (6, 6)), F.layer_norm(x, (6,), w)
        batches = (
            F.batch_norm(x, mean, variance, w, b),
            F.batch_norm(x, None, None, w, training=True),
        )
        return layers, batches, F.group_norm(x, 2, w, b), F.instance_norm(x), F.rms_norm(x, (6,), w)

    check(normalized, randn(3, 6, 6), randn(6), randn(6), torch.randn(6), torch.rand(6) + 1)


def test_losses():
    def losses(x, y, labels):
        classes = F.cross_entropy(x, labels), F.cross_entropy(x, labels, label_smoothing=0.1)
        return classes, F.mse_loss(x, y), F.binary_cross_entropy_with_logits(x, y.sigmoid())

    check(losses, randn(4, 5), randn(4, 5), torch.tensor([1, -100, 4, 0]))


@pytest.mark.parametrize("training", [False, True])
def test_attention(training):
    def attended(q, k, v, mask):
        attend = F.scaled_dot_product_attention
        shared = attend(q, k[:, :2], v[:, :2], is_causal=True, enable_gqa=True)
        return attend(q, k, v, scale=0.3), attend(q, k, v, mask), shared

    mask = torch.rand(5, 7) > 0.4
    mask[2] = False
    tensors = (randn(2, 4, length, 8).requires_grad_(training) for length in (5, 7, 7))
    check(attended, *tensors, mask)


@torch.no_grad()
def test_torchs_fused_transformer_layers():
    options = [{}, {"norm_first": True, "activation": "gelu"}]
    first, second = (
        nn.TransformerEncoderLayer(8, 2, 12, batch_first=True, **o).eval() for o in options
    )

    def encoded(x, padding, later):
        attended = first.self_attn(x, x, x, key_padding_mask=padding)
        return first(x, src_key_padding_mask=padding), second(x, later), attended

    padding, later = torch.arange(5) >= torch.tensor([[5], [3]]), torch.ones(5, 5).triu(1).bool()
    check(encoded, torch.randn(2, 5, 8), padding, later)


def test_a_free_size_may_be_divided_by_a_shorter_one():
    check(lambda x: (x[1:] * 2).roll(1, 0), torch.randn(9), dynamic=True)
