"""Valid ONNX models, and ways to spoil them that keep the file readable."""

import math
from contextlib import suppress
from functools import cache

import numpy as np
import onnx
from onnx import helper, numpy_helper

from opweld.errors import InvalidError, UnsupportedError
from opweld.frontends.onnx import Model
from opweld.frontends.onnx.context import CONVERTERS
from tests.frontends.fuzzing import EDGES, REALS
from tests.frontends.onnx.node_cases import cases_by_op
from tests.frontends.onnx.writing import model

MOST_SEED_BYTES = 4000
WORDS = [
    "",
    "x",
    "SAME_UPPER",
    "VALID",
    "reflect",
    "edge",
    "wrap",
    "cubic",
    "linear",
    "add",
    "Relu",
]
WORDS += ["tf_crop_and_resize", "reverse", "ij,jk", "...->", "ii->i", "a,b->c", b"\xff"]

# What the node tests lack: functions, shape arithmetic and the com.microsoft ops.
WRITTEN = [
    """(float[n, 4] x) => (y) { t = local.Twice <k = 2.0> (x)  y = local.Outer (t) }
    <domain: "local", opset_import: ["" : 18]>
    Twice <k> (a) => (b) { c = Constant <value_float: float = @k> ()  b = Mul (a, c) }
    <domain: "local", opset_import: ["" : 18, "local" : 1]>
    Outer (a) => (b) { t = local.Twice <k = 3.0> (a)  b = Relu (t) }""",
    """(float[n, m, 4] x) => (y, r) <int64[1] i = {0}, int64[1] rest = {-1}, int64 one = {1}> {
    s = Shape (x)  b = Gather (s, i)  c = Concat <axis = 0> (b, rest)  f = Reshape (x, c)
    d = Mul (s, s)  e = Div (d, s)  w = Expand (b, i)  p = ReduceProd <keepdims = 0> (s)
    r = Range (one, p, one)  z = ConstantOfShape (b)  u = Unsqueeze (z, rest)  y = Add (f, u) }""",
    """(float[1, 2, 4] x, float[4] g) => (y) {
    a = com.microsoft.SkipLayerNormalization <epsilon = 0.1> (x, x, g, g)
    b = com.microsoft.BiasGelu (a, g)  c = com.microsoft.QuickGelu <alpha = 1.5> (b)
    y = com.microsoft.BiasSplitGelu (c, g) }""",
    """(float[1, 2, 4] x, float[4, 12] w, float[12] b, int32[1, 2] m) => (y) {
    y = com.microsoft.Attention <num_heads = 2, qkv_hidden_sizes = [4, 4, 4]> (x, w, b, m) }""",
    """(float[1, 2, 4] x, float[12] b, int32[1] m) => (y) {
    y = com.microsoft.MultiHeadAttention <num_heads = 2, scale = 0.5> (x, x, x, b, m) }""",
    """(float[1, 1, 8] q, float[1, 1, 4] k, float[1, 1, 2, 4] p, int32[1] n, float[8, 2] c) => (y)
    <int32 total = {3}> { y, keys, values = com.microsoft.GroupQueryAttention
    <num_heads = 2, kv_num_heads = 1, do_rotary = 1> (q, k, k, p, p, n, total, c, c) }""",
    """(float[1, 2, 8] x, int64[1, 2] i, float[4, 2] c) => (y) {
    y = com.microsoft.RotaryEmbedding <num_heads = 2> (x, i, c, c) }""",
    """(int32[1, 2] i, float[5, 4] t, float[4] g) => (y, n) {
    y, n = com.microsoft.EmbedLayerNormalization (i, i, t, t, t, g, g, i) }""",
    """(float[2, 16] x, uint8[3, 1, 8] w, float[3] s) => (y) {
    y = com.microsoft.MatMulNBits <K = 16, N = 3, bits = 4, block_size = 16> (x, w, s) }""",
    """(float[1, 2, 3, 3] x, float[2, 2, 1, 1] w, float[3, 3] m) => (y, z) {
    c = com.microsoft.FusedConv <activation = "Clip", activation_params = [0.0, 6.0]> (x, w)
    y = com.microsoft.FusedMatMul <alpha = 2.0, transBatchA = 1> (c, m)
    z = com.microsoft.FusedGemm <activation = "LeakyRelu", activation_alpha = 0.1> (m, m) }""",
]


@cache
def seeds():
    """Lists of serialised models, one list an op, so that every op is as likely."""
    found = [[model(text).SerializeToString()] for text in WRITTEN]
    for cases in cases_by_op().values():
        models = (_with_weights(case) for case in cases if "_expanded" not in case.name)
        small = [data for data in models if 0 < len(data) <= MOST_SEED_BYTES]
        found += [small] if small else []
    return found


def _with_weights(case):
    """Small inputs after the first become weights, since they decide shapes."""
    made = onnx.ModelProto.FromString(case.model.SerializeToString())
    with suppress(InvalidError, UnsupportedError):
        Model(made)
        for at, (info, given) in enumerate(
            zip(made.graph.input, case.data_sets[0][0], strict=True)
        ):
            if not info.type.HasField("tensor_type"):
                continue
            is_tensor = isinstance(given, onnx.TensorProto)
            array = numpy_helper.to_array(given) if is_tensor else np.asarray(given)
            if array.size <= 8 and (at or array.ndim == 0 or array.dtype == np.int64):
                made.graph.initializer.append(numpy_helper.from_array(array, info.name))
        return made.SerializeToString()
    return b""


def seed(rng):
    return rng.choice(rng.choice(seeds()))


def mutant(rng):
    made = onnx.ModelProto.FromString(seed(rng))
    for _ in range(rng.choice([1, 1, 2, 3])):
        rng.choice(CHANGES)(made, rng)
    return made


def _node(made, rng):
    bodies = [made.graph, *made.functions]
    bodies += [a.g for node in made.graph.node for a in node.attribute if a.g.node]
    return rng.choice([node for body in bodies for node in body.node])


def _edit(items, new, rng):
    """Change, drop, add or shuffle entries of a repeated field."""
    found, at = list(items), rng.randrange(len(items) or 1)
    match rng.randrange(8):
        case 0:
            del found[at : at + rng.choice([1, 1, 99])]
        case 1:
            found[at:at] = [new] * rng.choice([1, 1, 1, 2, 70])
        case 2:
            rng.shuffle(found)
        case 3:
            found = [new] * len(found)
        case _:
            found[at : at + 1] = [new]
    items[:] = found


def _integer(rng):
    return rng.choice(EDGES) if rng.random() < 0.6 else rng.randrange(-3, 6)


def _attribute_value(made, rng):
    """Of the right type, for an attribute that the node has or may have."""
    node = _node(made, rng)
    if onnx.defs.has(node.op_type) and rng.random() < 0.5:
        known = sorted(onnx.defs.get_schema(node.op_type).attributes.items())
        absent = [item for item in known if all(a.name != item[0] for a in node.attribute)]
        for name, declared in rng.sample(absent, min(len(absent), 1)):
            node.attribute.add(name=name, type=int(declared.type))
    if not node.attribute:
        return _weight_values(made, rng)
    attribute, word = rng.choice(node.attribute), rng.choice(WORDS)
    word = word if isinstance(word, bytes) else word.encode()
    match helper.AttributeProto.AttributeType.Name(attribute.type):
        case "INT":
            attribute.i = _integer(rng)
        case "FLOAT":
            attribute.f = rng.choice(REALS)
        case "STRING":
            attribute.s = word
        case "INTS":
            _edit(attribute.ints, _integer(rng), rng)
        case "FLOATS":
            _edit(attribute.floats, rng.choice(REALS), rng)
        case "STRINGS":
            _edit(attribute.strings, word, rng)
        case "TENSOR":
            _edit(attribute.t.dims, _integer(rng), rng)
        case "GRAPH":
            side = rng.choice([attribute.g.input, attribute.g.output])
            side.pop() if side and rng.random() < 0.5 else side.add(name=_name(made, rng))


def _attribute_kind(made, rng):
    if attributes := _node(made, rng).attribute:
        at = rng.randrange(len(attributes))
        match rng.randrange(5):
            case 0:
                del attributes[at]
            case 1:
                attributes[at].ref_attr_name = "k"
            case 2:
                attributes.append(attributes[at])
            case _:
                attributes[at].type = rng.randrange(15)


def _name(made, rng):
    names = [info.name for info in made.graph.input]
    return rng.choice(["", "unheard", *names * 2, *_node(made, rng).output])


def _wiring(made, rng):
    """Makes cycles, duplicate names, and too many or too few inputs and outputs."""
    node = _node(made, rng)
    _edit(rng.choice([node.input, node.input, node.output]), _name(made, rng), rng)


def _names(made, rng):
    infos = [*made.graph.input, *made.graph.output, *made.graph.initializer]
    rng.choice(infos).name = _name(made, rng)


def _input_shape(made, rng):
    if made.graph.input:
        dims = rng.choice(made.graph.input).type.tensor_type.shape.dim
        sizes = [dim.dim_param or dim.dim_value for dim in dims]
        _edit(sizes, rng.choice([_integer(rng), _integer(rng), 0, 1, "n", "m"]), rng)
        del dims[:]
        for size in sizes:
            dims.add(**{"dim_param" if isinstance(size, str) else "dim_value": size})


def _input_type(made, rng):
    code = rng.randrange(-1, 26)
    for info in made.graph.input:
        if rng.random() < 0.7:
            info.type.tensor_type.elem_type = code


def _weight_values(made, rng):
    if not made.graph.initializer:
        return _input_shape(made, rng)
    tensor = rng.choice(made.graph.initializer)
    if tensor.external_data:
        return
    with suppress(Exception):  # an earlier change may have damaged it
        array = numpy_helper.to_array(tensor)
        dtype = rng.choice([array.dtype] * 6 + [np.dtype(code) for code in "f?lLb"])
        items = array.reshape(-1).tolist()
        _edit(items, rng.choice(REALS) if dtype.kind == "f" else _integer(rng), rng)
        with np.errstate(all="ignore"):
            new = np.array(items).astype(dtype)
        shapes = [array.shape] * 6 * (new.size == array.size) + [(-1,), (-1,), (1, -1)]
        tensor.CopyFrom(numpy_helper.from_array(new.reshape(rng.choice(shapes)), tensor.name))


def _weight_storage(made, rng):
    if made.graph.initializer:
        tensor = rng.choice(made.graph.initializer)
        match rng.randrange(4):
            case 0:
                _edit(tensor.dims, _integer(rng), rng)
            case 1:
                tensor.data_type = rng.randrange(-1, 26)
            case 2:
                tensor.segment.begin = 1
            case 3:
                tensor.data_location = tensor.EXTERNAL
                places = ["data", "data", "data", "", ".", "absent", "a\0b", "../data", "n" * 300]
                tensor.external_data.add(key="location", value=rng.choice(places))
                for key in ("offset", "length"):
                    value = rng.choice([0, 8, "x", "", "1.5", _integer(rng)])
                    tensor.external_data.add(key=key, value=str(value))


def _enormous_constant(made, rng):
    """In place of an input: it costs the file nothing."""
    node, shape = _node(made, rng), [rng.choice(EDGES) for _ in range(rng.randrange(1, 3))]
    if node.input:
        node.input[rng.randrange(len(node.input))] = name = f"filled{len(made.graph.node)}"
        fill = numpy_helper.from_array(np.ones(1, rng.choice("fl")))
        made.graph.initializer.append(numpy_helper.from_array(np.array(shape), f"{name}.shape"))
        made.graph.node.insert(
            0, helper.make_node("ConstantOfShape", [f"{name}.shape"], [name], value=fill)
        )


def _sizes_as_input(made, rng):
    """So that converters meet symbolic sizes where they expect data or numbers."""
    node, name = _node(made, rng), f"sizes{len(made.graph.node)}"
    if node.input:
        node.input[rng.randrange(len(node.input))] = name
        shape = [rng.choice(["n", "m", 1, 2]) for _ in range(rng.randrange(4))]
        made.graph.input.append(helper.make_tensor_value_info(f"{name}.of", 1, shape))
        made.graph.node.insert(
            0, helper.make_node(rng.choice(["Shape", "Size"]), [f"{name}.of"], [name])
        )


def _all_constant(made, rng):
    """So that the importer folds the model."""
    given = {tensor.name for tensor in made.graph.initializer}
    for info in made.graph.input:
        tensor = info.type.tensor_type
        shape = [dim.dim_value for dim in tensor.shape.dim]
        if info.name not in given and 0 <= math.prod(shape) < 2000:
            with suppress(KeyError, ValueError, NotImplementedError):
                ones = np.ones(shape, helper.tensor_dtype_to_np_dtype(tensor.elem_type))
                made.graph.initializer.append(numpy_helper.from_array(ones, info.name))


def _all_sizes(made, rng):
    """One size changes wherever it occurs, so that the inputs still agree."""
    dims = [dim for info in made.graph.input for dim in info.type.tensor_type.shape.dim]
    old, new = rng.choice([1, *(dim.dim_value for dim in dims)]), rng.choice([0, 1, _integer(rng)])
    for dim in (dim for dim in dims if dim.dim_value == old):
        setattr(dim, *(("dim_value", new) if new > -1 else ("dim_param", "n")))


def _op(made, rng):
    names = [f"{function.domain}.{function.name}" for function in made.functions]
    node = _node(made, rng)
    node.domain, _, node.op_type = rng.choice(names or sorted(CONVERTERS)).rpartition(".")
    if rng.random() < 0.7:
        del node.attribute[:]


def _opset(made, rng):
    entry = rng.choice([e for body in (made, *made.functions) for e in body.opset_import])
    entry.version = rng.choice([rng.randrange(6, 25)] * 4 + [_integer(rng)])


CHANGES = [_attribute_value] * 5 + [_input_shape] * 5 + [_weight_values] * 4 + [_wiring] * 2
CHANGES += [_all_constant, _all_sizes] * 3 + [_sizes_as_input] * 2
CHANGES += [_attribute_kind, _names, _input_type, _weight_storage, _enormous_constant, _op, _opset]
