"""Random small torch functions, compiled with free sizes and compared with eager.

    python -m tests.frontends.torch.generator --count 200 --seed 0

Each function runs at several sizes, with bounds checks, under each guess for a free size. It must
give eager's values and strides, and leave nothing to torch.
"""

import argparse
import faulthandler
import math
import os
import random
import sys
import traceback
from contextlib import contextmanager
from dataclasses import dataclass, field
from types import SimpleNamespace
from unittest import mock

import torch
from torch import nn
from torch.nn import functional as F

import opweld.torch
from opweld.frontends.torch import programs, segment
from opweld.frontends.torch.backend import _graphs
from opweld.tensor import estimates
from tests.frontends.torch.common import assert_same, compiled

GUESSES = (1, 64, 4096)
MOST_ELEMENTS = 1 << 21  # of any tensor, which keeps eager's share of the time small
TOLERANCE = 1e-4  # sums have up to a million terms


@dataclass
class Case:
    """The body of a function of `x0`, and the inputs to call it with."""

    inputs: list[torch.Tensor]
    lines: list[str] = field(default_factory=list)
    weights: dict[str, torch.Tensor] = field(default_factory=dict)

    @property
    def source(self):
        return "\n    ".join(["def forward(self, x0):", *self.lines])

    def module(self):
        scope = {"torch": torch, "F": F}
        exec(self.source, scope)
        made = type("Generated", (nn.Module,), {"forward": scope["forward"]})()
        for name, weight in self.weights.items():
            made.register_parameter(name, nn.Parameter(weight))
        return made

    def __str__(self):
        weights = [f"# self.{name}: {tuple(w.shape)}" for name, w in self.weights.items()]
        inputs = [f"# x0: {tuple(x.shape)}, strides {x.stride()}" for x in self.inputs]
        return "\n".join([self.source, *weights, *inputs])


class Tensor:
    """A variable of the function, with its value for each input."""

    def __init__(self, name, values):
        self.name, self.values, self.rank = name, values, values[0].ndim

    def __str__(self):
        return self.name

    def fixed(self, axis):
        """The axis's size, if every input gives it the same one."""
        sizes = {value.shape[axis] for value in self.values}
        return sizes.pop() if len(sizes) == 1 else None


class Builder:
    """Adds a step if eager can run it on every input."""

    def __init__(self, seed):
        self.random = random.Random(seed)
        self.pick, self.noise = self.random.choice, torch.Generator().manual_seed(seed)
        self.case = Case(self._inputs())
        self.tensors = [Tensor("x0", self.case.inputs)]

    def _inputs(self):
        """Most cases have inputs large enough for any window. The others have tiny ones too."""
        between, spatial = self.random.randint, self.pick([1, 1, 2, 2, 2, 3])
        channels = self.pick([1, 2, 3, 4, 8, 16, 17])
        least, most = {1: (300, 5000), 2: (20, 90), 3: (6, 20)}[spatial]
        shapes = [[batch, channels] for batch in (between(2, 3), between(2, 5), 1)]
        shapes = [shape + [between(least, most) for _ in range(spatial)] for shape in shapes]
        if self.random.random() < 0.6:
            shapes.append([between(2, 9), channels, *(between(2, 9) for _ in range(spatial))])
        if self.random.random() < 0.4:
            shapes.append([2, channels, *(between(2, 9) for _ in range(spatial))])
            shapes[-1][self.pick([0, -1, -1, 2])] = self.pick([0, 1, 1])
        elif spatial == 2:
            shapes[1][2:] = self.random.sample([least, between(1000, 2000)], 2)
        self.random.shuffle(shapes)
        inputs = [torch.randn(shape, generator=self.noise) for shape in shapes]
        if self.random.random() < 0.3:
            inputs = [x.movedim(1, -1).contiguous().movedim(-1, 1) for x in inputs]
        return inputs

    def weight(self, *shape):
        name = f"w{len(self.case.weights)}"
        scale = math.prod(shape[1:]) ** -0.5
        self.case.weights[name] = torch.randn(shape, generator=self.noise) * scale
        return f"self.{name}"

    def axis(self, x):
        return self.random.randrange(x.rank)

    def each(self, count, *choices):
        return tuple(self.pick(choices) for _ in range(count))

    def step(self):
        x = self.tensors[-1] if self.random.random() < 0.75 else self.pick(self.tensors)
        weights = dict(self.case.weights)
        expression = self.pick(STEPS)(self, x) if x.rank else None
        if values := expression and self._evaluated(expression):
            self.tensors.append(Tensor(f"x{len(self.tensors)}", values))
            self.case.lines.append(f"{self.tensors[-1]} = {expression}")
        else:
            self.case.weights = weights

    def _evaluated(self, expression):
        def on(device, at):
            weights = {name: w.to(device) for name, w in self.case.weights.items()}
            scope = {x.name: x.values[at].to(device) for x in self.tensors}
            return eval(
                expression, scope | {"torch": torch, "F": F, "self": SimpleNamespace(**weights)}
            )

        inputs = range(len(self.case.inputs))
        try:
            if not 0 < max(on("meta", at).numel() for at in inputs) <= MOST_ELEMENTS:
                return None
            return [on("cpu", at) for at in inputs]
        except Exception:  # torch refuses sizes with errors of many types
            return None


def convolution(b, x):
    if not 3 <= x.rank <= 5 or not (channels := x.fixed(1)) or channels > 256:
        return None
    n = x.rank - 2
    windows = {1: (1, 3, 7, 16, 100, 256), 2: (1, 2, 3, 3, 7, 16), 3: (1, 2, 3)}[n]
    kernel = b.each(n, *windows)
    strides = tuple(b.pick([1, 2, 3, max(k // 2, 1), k]) for k in kernel)
    pads = tuple(b.pick([0, 0, k // 2]) for k in kernel)
    groups = b.pick([1, 1, channels, math.gcd(channels, 2)])
    width = b.pick([1, 3, 8, 20, 64]) if groups == 1 else b.pick([1, 2])
    if channels * width * math.prod(kernel) > 1 << 16:
        return None
    options = f"stride={strides}, padding={pads}, groups={groups}"
    if b.random.random() < 0.2 and math.prod(kernel) <= 16:
        return f"F.conv_transpose{n}d({x}, {b.weight(channels, width, *kernel)}, {options})"
    weights = b.weight(groups * width, channels // groups, *kernel)
    bias = b.pick([True, False]) and b.weight(groups * width)
    return f"F.conv{n}d({x}, {weights}, {bias or None}, dilation={b.each(n, 1, 1, 2)}, {options})"


def pool(b, x):
    if not 3 <= x.rank <= 5:
        return None
    n = x.rank - 2
    kernel = b.each(n, *{1: (2, 3, 9, 70, 200), 2: (1, 2, 3, 5, 13), 3: (1, 2, 3)}[n])
    strides = tuple(b.pick([1, 2, k, k + 1]) for k in kernel)
    pads = tuple(b.pick([0, k // 2]) for k in kernel)
    window = f"{kernel}, {strides}, {pads}, ceil_mode={b.pick([False, False, True])}"
    return f"F.{b.pick(['max', 'avg'])}_pool{n}d({x}, {window})"


def crop(b, x):
    part = b.pick([":-1", "1:", "1:-1", "::2", "3::5", ":50", "-7:", "70:", "2:-70:3", "0", "-1"])
    return f"{x}[{':, ' * b.axis(x)}{part}]"


def repeat(b, x):
    counts = [1] * x.rank
    counts[b.axis(x)] = b.pick([2, 3, 8])
    spread = f"{x}.repeat_interleave({max(counts)}, {b.axis(x)})"
    return b.pick([f"{x}.repeat({counts})", f"{x}.tile({counts})", spread])


def pad(b, x):
    mode = b.pick(["constant", "constant", "reflect", "replicate", "circular"])
    if mode == "constant":
        return f"F.pad({x}, {b.each(2 * b.axis(x) + 2, 0, 0, 1, 2, 9, -1)}, value=0.5)"
    return f"F.pad({x}, {b.each(2 * x.rank - 4, 0, 1, 2, 5)}, {mode!r})"


def interpolate(b, x):
    if not 3 <= x.rank <= 5:
        return None
    smooth = {3: ["linear"], 4: ["bilinear", "bicubic"], 5: ["trilinear"]}[x.rank]
    mode = b.pick(["nearest", "nearest-exact", *smooth])
    scaled = f"scale_factor={b.each(x.rank - 2, 2.0, 0.5, 1.3, 1 / 3, 3.0, 1.0)}"
    sized = f"size={b.each(x.rank - 2, 1, 5, 16, 33)}"
    target = b.pick([scaled, sized, f"{scaled}, recompute_scale_factor=True"])
    corners = b.pick([True, False]) if mode in smooth else None
    return f"F.interpolate({x}, {target}, mode={mode!r}, align_corners={corners})"


def split(b, x):
    axis = b.axis(x)
    rest = f"{x}.shape[{axis}] - 1"
    halves = f"{x}.chunk(2, {axis})[{b.pick([0, 1])}]"
    return b.pick([halves, f"{x}.split([1, {rest}], {axis})[1]", f"F.glu({x}, {axis})"])


def join(b, x):
    parts = ", ".join(map(str, [x, *b.each(b.pick([1, 2]), x, *b.tensors)]))
    return f"torch.{b.pick(['cat', 'cat', 'stack'])}([{parts}], {b.axis(x)})"


def rearrange(b, x):
    order, axis = b.random.sample(range(x.rank), x.rank), b.axis(x)
    calls = [f"permute({order})", f"permute({order}).contiguous()", f"flip({axis})"]
    calls += [f"flatten({axis})", f"roll({b.pick([1, -3])}, {axis})", f"transpose({axis}, -1)"]
    return f"{x}.{b.pick(calls)}"


def reduction(b, x):
    axes = b.random.sample(range(x.rank), b.pick([1, 1, min(2, x.rank)]))
    folded = f"{x}.{b.pick(['sum', 'mean', 'amax'])}({axes}, keepdim={b.pick([True, False])})"
    return b.pick([folded, folded, f"{x}.tanh().softmax({axes[0]})", f"{x}.cumsum({axes[0]})"])


def product(b, x):
    if (depth := x.fixed(-1)) and depth <= 4096:
        return f"F.linear({x}, {b.weight(b.pick([1, 5, 32, 70]), depth)})"
    if x.rank > 1 and max(value.shape[-1] * value.shape[-2] for value in x.values) < 1 << 17:
        return b.pick([f"{x} @ {x}.mT", f"{x}.mT @ {x}"]) + " / 64"
    return None


def pointwise(b, x):
    other = b.pick(b.tensors)
    unary = [f"{x}.relu()", f"({x} / 8).sigmoid()", f"F.gelu({x})", f"{x} * 0.5 + 1"]
    binary = [f"{x} + {other}", f"{x} * {other}", f"torch.maximum({x}, {other})"]
    return b.pick(unary + binary)


STEPS = [convolution, convolution, convolution, pool, pool, crop, crop, repeat, pad, interpolate]
STEPS += [split, join, rearrange, rearrange, reduction, product, pointwise, pointwise]


@torch.no_grad()
def generate(seed):
    b = Builder(seed)
    length = b.random.randint(2, 6)
    while len(b.case.lines) < length:
        b.step()
    *earlier, last = b.tensors[1:]
    others = b.random.sample(earlier, min(len(earlier), b.pick([0, 1, 2])))
    # A view alone would need no kernel.
    b.case.lines.append(f"return {', '.join([f'{last} * 2', *map(str, others)])},")
    return b.case


@contextmanager
def guessing(size):
    """Plan every program anew for this guess. torch's graphs are kept, as they take the longest."""
    opweld.torch.refresh()
    for graph in _graphs.values():
        for each in graph.segments:
            each._unpacked.clear()
    uncached = mock.patch.object(programs, "disk_cache", SimpleNamespace(most_bytes=lambda: 0))
    with mock.patch.object(estimates, "TYPICAL_SIZE", size), uncached:
        yield


def no_detour(*_, **__):
    raise AssertionError(f"torch ran a segment: {opweld.torch.left_to_torch()}")


def significant_strides(x):
    """No stride of an empty tensor is ever used, nor that of an axis with one element."""
    return [step for size, step in zip(x.shape, x.stride(), strict=True) if size > 1 and x.numel()]


@torch.no_grad()
@mock.patch.dict(os.environ, OPWELD_CHECK_BOUNDS="1")
@mock.patch.object(segment, "fx", SimpleNamespace(Interpreter=no_detour))
def check(case, guesses=GUESSES):
    torch.compiler.reset()
    model = case.module()
    fast = compiled(model, dynamic=True, fullgraph=True)
    for guess in guesses:
        with guessing(guess):
            for x in case.inputs:
                try:
                    got, expected = fast(x), model(x)
                    assert_same(got, expected, TOLERANCE)
                    strides = [list(map(significant_strides, ys)) for ys in (got, expected)]
                    assert strides[0] == strides[1], f"strides are {strides[0]}, not {strides[1]}"
                    assert not opweld.torch.left_to_torch(), opweld.torch.left_to_torch()
                    assert "segment 0" in opweld.torch.explain(), "nothing was compiled"
                except Exception as error:
                    error.add_note(f"at {tuple(x.shape)}, with a guessed size of {guess}\n{case}")
                    raise


def main(arguments=None):
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--count", type=int, default=100, help="how many functions")
    parser.add_argument("--seed", type=int, default=0, help="of the first function")
    options, failures = parser.parse_args(arguments), 0
    for seed in range(options.seed, options.seed + options.count):
        print(f"seed {seed}", end="\r", file=sys.stderr, flush=True)  # in case of a crash
        try:
            check(generate(seed))
        except Exception as error:
            failures += 1
            print(
                f"seed {seed} fails:", "".join(traceback.format_exception_only(error)), flush=True
            )
    print(f"{failures} of {options.count} functions fail")
    return int(failures > 0)


if __name__ == "__main__":
    faulthandler.enable()
    sys.exit(main())
