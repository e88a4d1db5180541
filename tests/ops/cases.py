"""Random uses of ops: for each kind, a function from a random source to an op and its inputs."""

from dataclasses import dataclass

import numpy as np

from opweld import ops
from opweld.errors import InvalidError
from opweld.ir.graph import KINDS, TensorType
from opweld.ops.trees import Forest
from opweld.tensor.dtypes import f32, f64

SIZES = (1, 2, 3, 4, 5, 8, 17, 35)  # below, at and beyond a vector, with tails
CASES = {}


@dataclass
class Case:
    op: object
    arrays: list
    outputs: list | None = None  # their types, if not the default ones

    def apply(self, *values):
        return self.op.node(values, self.outputs).outputs


class Dice:
    def __init__(self, *seed):
        self.rng = np.random.default_rng(seed)

    def pick(self, *options):
        return options[self.rng.integers(len(options))]

    def flag(self):
        return self.pick(False, True)

    def ints(self, low, high, count):
        return self.rng.integers(low, high + 1, count).tolist()

    def shape(self, least=0, most=4):
        rank = self.pick(*range(least, most + 1))
        shape = [self.pick(*SIZES[:5]) for _ in range(rank)]
        if rank:
            shape[self.axis(rank)] = self.pick(*SIZES[3:])
        return tuple(shape)

    def axis(self, rank):
        return self.pick(*range(-rank, rank))

    def data(self, shape):
        return np.asarray(self.rng.standard_normal(shape, np.float32) * np.float32(2))

    def positive(self, shape):
        return np.asarray(abs(self.data(shape)) + np.float32(0.25))

    def shrunk(self, shape):
        """A shape that broadcasts to this one."""
        return tuple(self.pick(1, n, n) for n in shape[self.pick(*range(len(shape) + 1)) :])

    def channels(self, least=2):
        """A format, a shape in it, and the number of channels."""
        data_format, shape = self.pick("NCX", "NXC"), self.shape(least, 5)
        return data_format, shape, shape[1 if data_format == "NCX" else -1]


def case(*kinds):
    def register(make):
        for kind in kinds:
            CASES[kind] = lambda dice, kind=kind: make(KINDS[kind], dice)

    return register


def result_shape(op, *arrays):
    return op.infer([TensorType(f32, array.shape) for array in arrays])[0].shape


def scalar_attributes(kind, dice):
    choices = {
        "alpha": dice.pick(0.1, 0.75),
        "beta": dice.pick(0.5, 2.0, -1.0, 3.0, 1.3),
        "min": -1.0,
        "max": dice.pick(0.5, 6.0),
        "mode": dice.pick("gelu_erf", "gelu_tanh"),
        "use_dst": dice.flag(),
    }
    return {name: choices[name] for name in kind.attributes}


UNARY = [
    "Abs",
    "Clamp",
    "Elu",
    "GELU",
    "HardSigmoid",
    "HardSwish",
    "Mish",
    "ReLU",
    "Sigmoid",
    "SoftPlus",
    "Sqrt",
    "Tanh",
]


@case(*UNARY, *["Exp", "LeakyReLU", "Log", "Pow", "Reciprocal", "Reorder", "Round", "Square"])
def unary(kind, dice):
    data = dice.positive if kind.__name__ in ("Log", "Pow", "Sqrt") else dice.data
    return Case(kind(**scalar_attributes(kind, dice)), [data(dice.shape())])


@case(*(f"{name}Backward" for name in UNARY))
def unary_backward(kind, dice):
    shape, data = dice.shape(), dice.positive if kind.__name__ == "SqrtBackward" else dice.data
    return Case(kind(**scalar_attributes(kind, dice)), [data(shape), dice.data(shape)])


@case(
    *[
        "Add",
        "Subtract",
        "Multiply",
        "Divide",
        "Maximum",
        "Minimum",
        "SquaredDifference",
        "GreaterEqual",
    ]
)
def binary(kind, dice):
    shape, mode = dice.shape(), dice.pick("numpy", "numpy", "none")
    shapes = [dice.shrunk(shape) if mode == "numpy" and dice.flag() else shape for _ in "ab"]
    return Case(kind(auto_broadcast=mode), list(map(dice.data, shapes)))


@case("Select")
def select(kind, dice):
    shape = dice.shape()
    cond = np.asarray(dice.data(dice.shrunk(shape)) > 0)
    return Case(kind(), [cond, dice.data(shape), dice.data(dice.shrunk(shape))])


@case("TypeCast")
def type_cast(kind, dice):
    return Case(kind(), [dice.data(dice.shape()).astype(np.float16)], [f32])


@case("GenIndex", "SoftMax", "LogSoftmax", "SoftMaxBackward", "LogSoftmaxBackward")
def along_axis(kind, dice):
    shape = dice.shape(1)
    arrays = [dice.data(shape) for _ in kind.ports.inputs]
    outputs = [None] * dice.pick(1, len(kind.ports.outputs))
    return Case(kind(axis=dice.axis(len(shape))), arrays, outputs)


@case("RaggedSoftMax")
def ragged(kind, dice):
    *outer, size = dice.shape(1, 3)
    lengths = dice.rng.integers(1, size + 2, (*outer[-1:], 1, 1))
    return Case(kind(), [dice.data((*outer, size, size)), lengths])


@case("Dropout")
def dropout(kind, dice):
    seed, offset = dice.pick(7, -3, 2**40 + 1), dice.pick(0, 5, 2**35)
    scalars = np.array(seed), np.array([offset]), np.array(dice.pick(0, 0.3, 1), np.float32)
    return Case(kind(), [dice.data(dice.shape()), *scalars], [None, None])


@case("RangeLimit")
def range_limit(kind, dice):
    data = np.float32([[1, np.nan, 3], [-2, -1, np.nan], [np.nan] * 3])
    return Case(kind(axes=[1], upper=dice.flag()), [data])


@case(*(f"Reduce{name}" for name in ("L1", "L2", "Max", "Mean", "Min", "Prod", "Sum")))
def reduction(kind, dice):
    shape = dice.shape(1)
    axes = [a - dice.pick(0, len(shape)) for a in range(len(shape)) if dice.pick(0, 1, 1)]
    data = dice.data(shape)
    data = 1 + data / 16 if kind.__name__ == "ReduceProd" else data
    return Case(kind(axes=axes, keep_dims=dice.flag()), [data])


@case("BiasAdd", "BiasAddBackward")
def bias(kind, dice):
    data_format, shape, channels = dice.channels()
    arrays = [dice.data(shape), dice.data(channels)]
    return Case(kind(data_format=data_format), arrays[: len(kind.ports.inputs)])


@case("PReLU", "PReLUBackward")
def prelu(kind, dice):
    data_format, shape, channels = dice.channels()
    op, slope = kind(data_format=data_format), dice.pick((channels,), (1,), dice.shrunk(shape))
    if kind.__name__ == "PReLU" and dice.flag():
        op, slope = op.replace(per_channel_broadcast=False), dice.shrunk(shape)
    elif len(slope) == 1:
        slope = (dice.pick(1, channels),)
    arrays = [dice.data(shape), dice.data(slope), dice.data(shape)]
    return Case(op, arrays[: len(kind.ports.inputs)])


@case("BatchNormInference", "BatchNormForwardTraining", "BatchNormTrainingBackward")
def batch_norm(kind, dice):
    data_format, shape, channels = dice.channels()
    least = sum(not port.optional for port in kind.ports.inputs)
    ports = kind.ports.inputs[: dice.pick(*range(least, 6))]
    arrays = [dice.data(shape) if p.variable == "T" else dice.positive(channels) for p in ports]
    op = kind(epsilon=0.125, data_format=data_format)
    op = op.replace(momentum=0.9) if "momentum" in kind.attributes else op
    return Case(op, arrays, [None] * len(kind.ports.outputs))


@case("LayerNorm", "RMSNorm", "LayerNormBackward")
def trailing_norm(kind, dice):
    shape, affine = dice.shape(1), dice.flag()
    axis = dice.axis(len(shape))
    choices = {"keep_stats": dice.flag(), "use_affine": affine, "begin_norm_axis": axis}
    op = kind(epsilon=0.125, **{k: v for k, v in choices.items() if k in kind.attributes})
    span = dice.pick(shape[axis:], (int(np.prod(shape[axis:])),))
    shapes = {"mean": shape[:axis], "variance": shape[:axis], "gamma": span, "beta": span}
    ports = [port for port in kind.ports.inputs if affine or not port.optional]
    return Case(op, [dice.positive(shapes.get(port.name, shape)) for port in ports])


@case("GroupNorm")
def group_norm(kind, dice):
    (data_format, shape, channels), affine = dice.channels(), dice.flag()
    groups = dice.pick(*(n for n in range(1, channels + 1) if channels % n == 0))
    flags = {"use_affine": affine, "keep_stats": dice.flag()}
    op = kind(groups=groups, data_format=data_format, epsilon=0.125, **flags)
    return Case(op, [dice.data(shape), *(dice.data(channels) for _ in range(2 * affine))])


@case("MaxPool", "AvgPool", "MaxPoolBackward", "AvgPoolBackward")
def pool(kind, dice):
    data_format, shape, _ = dice.channels(3)
    rank, name = len(shape) - 2, kind.__name__
    attributes = {
        "kernel": dice.ints(1, 4, rank),
        "strides": dice.ints(1, 3, rank),
        "dilations": dice.pick([], dice.ints(1, 2, rank)),
        "pads_begin": dice.ints(0, 2, rank),
        "pads_end": dice.ints(0, 2, rank),
        "auto_pad": dice.pick("none", "none", "none", "same_upper", "same_lower", "valid"),
        "rounding_type": dice.pick("floor", "ceil"),
        "data_format": data_format,
    } | ({"exclude_pad": dice.flag()} if name.startswith("Avg") else {})
    src = dice.data(shape).round()  # so that maxima tie
    try:
        diff = dice.data(result_shape(getattr(ops, name[:7])(**attributes), src))
    except InvalidError:  # the window does not fit
        return CASES[name](dice)
    if name == "AvgPoolBackward":
        return Case(kind(src_shape=shape, **attributes), [diff])
    return Case(kind(**attributes), [src, diff][: len(kind.ports.inputs)])


@case("Interpolate", "InterpolateBackward")
def interpolate(kind, dice):
    data_format, shape, _ = dice.channels(3)
    rank = len(shape) - 2
    scales = [dice.pick(1, 1.5, 2, 3) for _ in range(rank)]
    attributes = {
        "mode": dice.pick("nearest", "linear"),
        "coordinate_transformation_mode": dice.pick("half_pixel", "align_corners"),
        "data_format": data_format,
    } | dice.pick({"sizes": dice.ints(1, 20, rank)}, {"scales": scales})
    src = dice.data(shape)
    diff = dice.data(result_shape(ops.Interpolate(**attributes), src))
    return Case(kind(**attributes), [src, diff][: len(kind.ports.inputs) - 1])


@case("NonZero")
def nonzero(kind, dice):
    src = dice.data(dice.shape()).round()
    return Case(kind(count=max(np.count_nonzero(src) + dice.pick(0, 0, -2, 3), 0)), [np.array(src)])


@case("RandomUniform", "RandomNormal")
def random(kind, dice):
    dtype = dice.pick(f32, f64) if kind.__name__ == "RandomUniform" else f32
    return Case(kind(shape=dice.shape()), [dice.rng.integers(-(2**63), 2**63, 3)], [dtype])


def random_forest(rng, trees, features, targets, width, depth=3):
    """Full trees, with every kind of test."""
    inner, branches, leaves = 2**depth - 1, trees * (2**depth - 1), trees * 2**depth
    tree, child = np.arange(trees)[:, None, None], np.arange(1, 2 * inner + 1).reshape(inner, 2)
    leaf = branches + tree * (inner + 1) + child - inner
    return Forest(
        roots=np.arange(trees) * inner,
        features=rng.integers(features, size=branches),
        thresholds=rng.standard_normal(branches, np.float32).round(),
        tests=rng.integers(16, size=branches),
        children=np.where(child < inner, tree * inner + child, leaf).reshape(branches, 2),
        first_targets=rng.integers(targets - width + 1, size=leaves),
        weights=rng.standard_normal((leaves, width), np.float32),
        targets=targets,
    )


@case("TreeEnsemble")
def tree_ensemble(kind, dice):
    (rows, features, targets), fold = dice.shape(3, 3), dice.pick("add", "minimum", "maximum")
    width = dice.pick(1, targets) if fold == "add" else targets
    forest = random_forest(dice.rng, dice.pick(1, 3, 11), features, targets, width)
    return Case(kind(forest=forest, fold=fold), [dice.data((rows, features)).round()])


def coupled_pairs(rows, classes, _=None):
    """Matrices whose minimum is at known probabilities, which differ from row to row."""
    p = 1 + np.arange(rows * classes, dtype=np.float32).reshape(rows, classes, 1) % 7
    r = p / (p + p.mT) * ~np.eye(classes, dtype=bool)
    return np.where(np.eye(classes, dtype=bool), (r * r).sum(1, keepdims=True), -r * r.mT)


@case("PairwiseCoupling")
def pairwise_coupling(kind, dice):
    return Case(kind(), [coupled_pairs(*dice.shape(2, 2))])


@case("SearchSorted")
def search_sorted(kind, dice):
    rows, size, queries = dice.shape(3, 3)
    return Case(kind(), [np.sort(dice.data((rows, size)).round()), dice.data((rows, queries))])


@case("Checked")
def checked(kind, dice):
    shape = dice.shape()
    return Case(kind(rule="it holds"), [dice.data(shape), np.ones(dice.shrunk(shape), bool)])


@case("SortRows")
def sort_rows(kind, dice):
    return Case(kind(), [dice.data(dice.shape(2, 2)).round()])


@case("NonMaxSuppression")
def suppression(kind, dice):
    images, classes, size = dice.shape(3, 3)
    tensors = [dice.data((images, size, 4)), dice.data((images, classes, size)).round()]
    scalars = [np.array(dice.pick(2, 99)), *(np.array(x, np.float32) for x in (0.2, -1))]
    op = kind(limit=dice.pick(3, size), centered=dice.flag())
    return Case(op, [*tensors, *scalars[: dice.pick(2, 3)]])
