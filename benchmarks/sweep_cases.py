"""The single ops and small patterns of the sweep.

An input is a type such as `f32[n=8, 64]`. A size with a name is fixed in one variant of the case
and free in the other. Any other operand is a constant.
"""

import re
from dataclasses import dataclass

import numpy as np
import onnx

TYPES = {"f32": np.float32, "f64": np.float64, "f16": np.float16, "s64": np.int64, "u8": np.uint8}
TYPES |= {"s32": np.int32, "s8": np.int8, "bool": np.bool_}
MOST_INDEX = 100  # integer inputs are below this, so that they can be indices


@dataclass(frozen=True)
class Case:
    name: str
    nodes: str  # in ONNX's text syntax; the last one makes the outputs
    operands: dict

    @property
    def inputs(self):
        """Each with its number type, and the name and the number of each size."""
        texts = {name: x for name, x in self.operands.items() if isinstance(x, str)}
        return {
            name: (TYPES[text.split("[")[0]], re.findall(r"(?:(\w+)=)?(\d+)(?=[,\]])", text))
            for name, text in texts.items()
        }

    @property
    def has_free_sizes(self):
        return any(name for _, sizes in self.inputs.values() for name, _ in sizes)

    def feed(self):
        rng = np.random.default_rng(0)

        def array(dtype, sizes):
            shape = [int(size) for _, size in sizes]
            if np.issubdtype(dtype, np.floating):
                return rng.standard_normal(shape).astype(dtype)
            return rng.integers(0, 2 if dtype is np.bool_ else MOST_INDEX, shape).astype(dtype)

        return {name: array(*kind) for name, kind in self.inputs.items()}

    def model(self, free):
        nodes = onnx.parser.parse_graph(f"g () => () {{ {self.nodes} }}").node
        inputs = [
            onnx.helper.make_tensor_value_info(
                name,
                onnx.helper.np_dtype_to_tensor_dtype(np.dtype(dtype)),
                [symbol if symbol and free else int(size) for symbol, size in sizes],
            )
            for name, (dtype, sizes) in self.inputs.items()
        ]
        constants = [
            onnx.numpy_helper.from_array(np.asarray(x), name)
            for name, x in self.operands.items()
            if name not in self.inputs
        ]
        outputs = map(onnx.helper.make_empty_tensor_value_info, nodes[-1].output)
        graph = onnx.helper.make_graph(nodes, self.name, inputs, list(outputs), constants)
        opsets = [onnx.helper.make_opsetid("", 21)]
        model = onnx.helper.make_model(graph, ir_version=10, opset_imports=opsets)
        return onnx.shape_inference.infer_shapes(model).SerializeToString()


CASES = []


def case(name, nodes, **operands):
    CASES.append(Case(name, nodes, operands))


def weights(*shape, dtype=np.float32):
    return (np.random.default_rng(1).standard_normal(shape) / 8).astype(dtype)


def floats(*numbers):
    return np.array(numbers, np.float32)


def image(channels, side, batch=1):
    return f"f32[n={batch}, {channels}, h={side}, w={side}]"


def convolution(inputs, outputs, kernel, side, stride=1, groups=1, dilation=1, axes=2):
    pads = [kernel // 2 * dilation] * 2 * axes
    options = f"strides={[stride] * axes}, dilations={[dilation] * axes}, pads={pads}"
    sizes = ", ".join(f"s{axis}={side}" for axis in range(axes))
    case(
        f"Conv{axes}d {inputs}>{outputs} k{kernel} s{stride} g{groups} d{dilation} at {side}",
        f"y = Conv<{options}, group={groups}>(x, w, b)",
        x=f"f32[n=1, {inputs}, {sizes}]",
        w=weights(outputs, inputs // groups, *[kernel] * axes),
        b=weights(outputs),
    )


def transposed(inputs, outputs, kernel, side, stride, groups=1, axes=2):
    pads = [(kernel - stride) // 2] * 2 * axes
    sizes = ", ".join(f"s{axis}={side}" for axis in range(axes))
    case(
        f"ConvTranspose{axes}d {inputs}>{outputs} k{kernel} s{stride} g{groups} at {side}",
        f"y = ConvTranspose<strides={[stride] * axes}, pads={pads}, group={groups}>(x, w)",
        x=f"f32[n=1, {inputs}, {sizes}]",
        w=weights(inputs, outputs // groups, *[kernel] * axes),
    )


ROWS, VOLUME = "f32[m=512, n=1024]", "f32[a=32, b=128, c=256]"

# ---- Pointwise ----
ACTIVATIONS = "Relu Sigmoid Tanh Exp Erf Gelu Softplus HardSwish Mish Sin Floor Elu"
for op in ACTIVATIONS.split():
    case(op, f"y = {op}(x)", x=ROWS)
case("Log", "a = Abs(x) y = Log(a)", x=ROWS)
case("Pow by 2.5", "a = Abs(x) y = Pow(a, e)", x=ROWS, e=floats(2.5))
case("Div by a column", "y = Div(x, z)", x=ROWS, z="f32[m=512, 1]")
case("Add to rows of 3", "y = Add(x, z)", x="f32[m=100000, 3]", z="f32[3]")
case("Mul, outer", "y = Mul(x, z)", x="f32[m=512, 1]", z="f32[1, n=512]")
case("Where", "y = Where(c, x, z)", c="bool[m=512, n=1024]", x=ROWS, z=ROWS)
case("Mod of integers", "y = Mod(x, k)", x="s64[n=200000]", k=[7])
case("Cast u8 to f32", "y = Cast<to=1>(x)", x="u8[m=512, n=1024]")
case("Cast f32 to s64", "y = Cast<to=7>(x)", x=ROWS)
case("Add in f16", "y = Add(x, x)", x="f16[m=512, n=1024]")
case("PRelu", "y = PRelu(x, s)", x=image(32, 112), s=weights(32, 1, 1))
case("QuantizeLinear", "y = QuantizeLinear(x, s)", x=ROWS, s=np.float32(0.1))
case("DynamicQuantizeLinear", "y, s, z = DynamicQuantizeLinear(x)", x=ROWS)

# ---- Reductions and norms ----
for op in ("ReduceSum", "ReduceMax"):
    for axes in ([0], [1], [2], [0, 2], [0, 1, 2]):
        case(f"{op} over {axes}", f"y = {op}(x, axes)", x=VOLUME, axes=axes)
case("ReduceSum down a table", "y = ReduceSum(x, axes)", x="f32[m=4096, n=256]", axes=[0])
case("ReduceSum down 3 columns", "y = ReduceSum(x, axes)", x="f32[m=100000, 3]", axes=[0])
case("ReduceMean of rows of 4", "y = ReduceMean(x, axes)", x="f32[m=100000, 4]", axes=[1])
case("ReduceL2", "y = ReduceL2(x, axes)", x=ROWS, axes=[1])
case("ReduceLogSumExp", "y = ReduceLogSumExp(x, axes)", x=ROWS, axes=[1])
for axis in (0, 1):
    case(f"ArgMax over {axis}", f"y = ArgMax<axis={axis}>(x)", x=ROWS)
    case(f"Softmax over {axis}", f"y = Softmax<axis={axis}>(x)", x=ROWS)
    case(f"CumSum over {axis}", "y = CumSum(x, axis)", x=ROWS, axis=axis)
case("CumSum of integers", "y = CumSum(x, axis)", x="s64[m=32, n=4096]", axis=1)
case("CumSum of a vector", "y = CumSum(x, axis)", x="f32[n=200000]", axis=0)
case("Softmax of rows of 3", "y = Softmax(x)", x="f32[m=50000, 3]")
case("Softmax over channels", "y = Softmax<axis=1>(x)", x=image(21, 128))
case("LogSoftmax", "y = LogSoftmax(x)", x="f32[m=16, 32000]")
case("LayerNorm", "y = LayerNormalization(x, g)", x="f32[m=512, 768]", g=weights(768))
SCALES = {"g": weights(64), "b": weights(64)}
case("InstanceNorm", "y = InstanceNormalization(x, g, b)", x=image(64, 64), **SCALES)
case("GroupNorm", "y = GroupNormalization<num_groups=8>(x, g, b)", x=image(64, 64), **SCALES)
case("LRN", "y = LRN<size=5>(x)", x=image(64, 56))

# ---- Selection ----
for k, m, n in [(1, 8, 50000), (10, 4, 50000), (50, 1, 250000), (1000, 1, 200000)]:
    case(f"TopK {k} of {n}", "v, i = TopK(x, k)", x=f"f32[m={m}, n={n}]", k=[k])
for k, m, n in [(20, 256, 1024), (2, 4096, 8), (20000, 1, 20000), (300, 64, 300)]:
    case(f"TopK {k} of {n}", "v, i = TopK(x, k)", x=f"f32[m={m}, n={n}]", k=[k])
case("TopK down columns", "v, i = TopK<axis=0>(x, k)", x=ROWS, k=[5])
case("NonZero", "y = NonZero(x)", x="bool[m=512, n=512]")
case("Gather rows", "y = Gather(t, i)", t=weights(1000, 384), i="s64[m=8, n=128]")
case("Gather columns", "y = Gather<axis=1>(x, i)", x=ROWS, i="s64[k=300]")
case("GatherElements", "y = GatherElements<axis=1>(x, i)", x=ROWS, i="s64[m=512, k=256]")
case("GatherND", "y = GatherND(x, i)", x="f32[128, 128, 16]", i="s64[k=10000, 2]")
PLACES = {"x": ROWS, "i": "s64[m=512, k=64]", "u": "f32[m=512, k=64]"}
case("ScatterElements", 'y = ScatterElements<axis=1, reduction="add">(x, i, u)', **PLACES)
PLACES = {"x": "f32[128, 256]", "i": "s64[k=2000, 1]", "u": "f32[k=2000, 256]"}
case("ScatterND", 'y = ScatterND<reduction="add">(x, i, u)', **PLACES)
case("OneHot", "y = OneHot(i, d, v)", i="s64[n=4096]", d=100, v=floats(0, 1))

# ---- Movement ----
for mode in ("constant", "reflect", "edge", "wrap"):
    nodes = f'y = Pad<mode="{mode}">(x, p)'
    case(f"Pad, {mode}", nodes, x=image(32, 128), p=[0, 0, 3, 3] * 2)
    case(f"Pad a signal, {mode}", nodes, x="f32[2, n=160000]", p=[0, 200] * 2)
for kind in ("f32", "f16", "u8"):
    case(f"Transpose {kind}", "y = Transpose(x)", x=f"{kind}[m=1024, n=1024]")
case("Transpose heads", "y = Transpose<perm=[0,2,1,3]>(x)", x="f32[b=4, n=128, 12, 64]")
case("Transpose 3 channels in", "y = Transpose<perm=[0,2,3,1]>(x)", x=image(3, 384))
case("Transpose 3 channels out", "y = Transpose<perm=[2,0,1]>(x)", x="u8[h=480, w=640, 3]")
COLUMNS = dict.fromkeys("abcd", "f32[m=50000, 1]")
case("Concat of columns", "y = Concat<axis=1>(a, b, c, d)", **COLUMNS)
case("Concat of channels", "y = Concat<axis=1>(a, b)", a=image(32, 80), b=image(64, 80))
case("Split into columns", "a, b, c, d = Split<axis=1, num_outputs=4>(x)", x="f32[m=50000, 4]")
case("Slice by 2", "y = Slice(x, s, e, a, k)", x=ROWS, s=[0], e=[1 << 30], a=[1], k=[2])
case("Slice backwards", "y = Slice(x, s, e, a, k)", x=ROWS, s=[-1], e=[-(1 << 30)], a=[1], k=[-1])
case("Tile", "y = Tile(x, r)", x="f32[m=256, n=32]", r=[4, 8])
case("Expand", "y = Expand(x, s)", x="f32[m=512, 1]", s=[1, 512])
case("DepthToSpace", 'y = DepthToSpace<blocksize=2, mode="CRD">(x)', x=image(64, 80))
case("SpaceToDepth", "y = SpaceToDepth<blocksize=2>(x)", x="f32[n=1, 16, 160, 160]")
case("Trilu", "y = Trilu(x)", x=ROWS)

# ---- Resizing and pooling ----
for mode, scale in [("nearest", 2), ("nearest", 0.5), ("nearest", 1.5), ("cubic", 2)]:
    nodes = f'y = Resize<mode="{mode}">(x, , s)'
    case(f"Resize {mode} by {scale}", nodes, x=image(32, 80), s=floats(1, 1, scale, scale))
for channels, side, scale in [(32, 80, 2), (32, 160, 0.5), (3, 640, 0.35), (21, 32, 8)]:
    operands = {"x": image(channels, side), "s": floats(1, 1, scale, scale)}
    case(f"Resize linear by {scale}", 'y = Resize<mode="linear">(x, , s)', **operands)
case("GridSample", "y = GridSample(x, g)", x=image(16, 64), g="f32[n=1, a=64, b=64, 2]")
for op, kernel, stride, channels, side in [
    *(("MaxPool", k, 1, 256, 20) for k in (5, 9, 13)),
    ("MaxPool", 2, 2, 64, 112),
    ("MaxPool", 3, 2, 64, 112),
    ("MaxPool", 9, 1, 1, 480),
    ("AveragePool", 2, 2, 64, 112),
    ("AveragePool", 3, 1, 192, 35),
    ("AveragePool", 3, 2, 64, 56),
    ("AveragePool", 7, 1, 3, 256),
]:
    window = f"kernel_shape={[kernel] * 2}, strides={[stride] * 2}, pads={[(kernel - 1) // 2] * 4}"
    case(
        f"{op} k{kernel} s{stride} of {channels}", f"y = {op}<{window}>(x)", x=image(channels, side)
    )
case("GlobalAveragePool", "y = GlobalAveragePool(x)", x=image(1024, 7, batch=4))
case("GlobalMaxPool", "y = GlobalMaxPool(x)", x=image(64, 56))

# ---- Products ----
for m, k, n in [(256, 768, 768), (1, 1024, 1024), (2048, 512, 1), (4096, 16, 16), (8, 4096, 8)]:
    a = f"f32[m={m}, {k}]"
    case(f"MatMul {m}x{k}x{n}", "y = MatMul(a, b)", a=a, b=weights(k, n))
    case(f"MatMul {m}x{k}x{n} of inputs", "y = MatMul(a, b)", a=a, b=f"f32[{k}, n={n}]")
for batch, m, k, n in [(512, 1, 64, 64), (512, 64, 64, 1), (4096, 3, 3, 3), (24, 128, 64, 128)]:
    operands = {"a": f"f32[b={batch}, {m}, {k}]", "b": f"f32[b={batch}, {k}, {n}]"}
    case(f"MatMul {batch} of {m}x{k}x{n}", "y = MatMul(a, b)", **operands)
case("MatMul by a vector", "y = MatMul(a, b)", a=ROWS, b="f32[n=1024]")
case("Gemm of a row, transposed", "y = Gemm<transB=1>(a, b)", a="f32[1, n=1024]", b=ROWS)
case("MatMul in f64", "y = MatMul(a, b)", a="f64[m=256, 256]", b="f64[256, n=256]")
case("MatMulInteger", "y = MatMulInteger(a, b)", a="u8[m=128, 768]", b=np.ones((768, 768), "i1"))
case("Einsum of rows", 'y = Einsum<equation="bd,bd->b">(a, b)', a=ROWS, b=ROWS)
case("Einsum, outer", 'y = Einsum<equation="bi,bj->bij">(a, a)', a="f32[b=128, 64]")
case("Einsum, similarity", 'y = Einsum<equation="id,jd->ij">(a, a)', a="f32[m=512, 128]")
ATTENTION = "t = Transpose<perm=[0,2,1]>(k) s = MatMul(q, t) p = Softmax(s) y = MatMul(p, v)"
for heads, length, width in [(12, 128, 64), (8, 1024, 32), (256, 49, 32)]:
    operands = dict.fromkeys("qkv", f"f32[{heads}, n={length}, {width}]")
    case(f"Attention {heads}x{length}x{width}", ATTENTION, **operands)

# ---- Convolutions ----
convolution(64, 64, 3, 56)
convolution(3, 32, 3, 224, stride=2)
convolution(3, 64, 7, 224, stride=2)
convolution(256, 64, 1, 56)
convolution(32, 1, 3, 128)
convolution(64, 3, 3, 128)
convolution(1, 32, 5, 128)
convolution(1, 1, 7, 256)
convolution(64, 64, 3, 32, dilation=4)
convolution(96, 96, 3, 56, groups=96)
convolution(96, 96, 7, 28, groups=96)
convolution(96, 96, 5, 56, stride=2, groups=96)
convolution(3, 3, 11, 256, groups=3)
convolution(32, 64, 3, 56, groups=32)
for groups in (64, 32, 16):
    convolution(128, 128, 3, 28, groups=groups)
convolution(1, 64, 10, 16000, stride=5, axes=1)
convolution(32, 1, 7, 16000, axes=1)
convolution(1, 1, 63, 48000, axes=1)
convolution(128, 128, 7, 500, dilation=3, axes=1)
convolution(256, 256, 31, 200, groups=256, axes=1)
convolution(16, 16, 3, 16, axes=3)
transposed(64, 32, 4, 32, stride=2)
transposed(24, 1, 2, 160, stride=2)
transposed(64, 3, 4, 64, stride=2)
transposed(32, 32, 4, 40, stride=2, groups=32)
transposed(128, 64, 16, 200, stride=8, axes=1)
transposed(514, 1, 512, 100, stride=128, axes=1)

# ---- Signals and sequences ----
for rows, length in [(16, 4096), (256, 512), (1, 65536), (64, 400)]:
    case(f"DFT of {length}", "y = DFT(x)", x=f"f32[m={rows}, {length}, 1]")
case("STFT", "y = STFT(x, hop, w)", x="f32[1, n=16000, 1]", hop=128, w=weights(512))
for op, gates in [("LSTM", 4), ("GRU", 3)]:
    matrices = {"w": weights(1, gates * 128, 64), "r": weights(1, gates * 128, 128)}
    for batch in (1, 16):
        nodes = f"y = {op}<hidden_size=128>(x, w, r)"
        case(f"{op}, batch {batch}", nodes, x=f"f32[t=50, b={batch}, 64]", **matrices)
