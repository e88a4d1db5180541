"""Valid Graph JSON, and ways to spoil it that keep it JSON."""

import copy
import json
import zlib
from contextlib import suppress
from functools import cache
from pathlib import Path

from opweld import ops
from opweld.errors import UnsupportedError
from opweld.ir.graph import KINDS
from opweld.tensor.dtypes import ALL
from tests.frontends.fuzzing import EDGES, REALS
from tests.helpers import build, normal
from tests.ops.cases import CASES, Dice

INTEGERS = [*EDGES, 2**63, 2**64, 10**30, 10**400, *range(-3, 6), *range(-1, 4)]
WORDS = ["", "NCX", "NXC", "OIX", "XIO", "SAME_UPPER", "VALID", "ceil", "per_channel", "per_group"]
WORDS += ["linear", "\ud800", "any", "undef", "opaque", "constant", "host_scalar"]
STRANGE = [None, True, 1.5, -1, "x", [], {}, [[]], [None], [[1], [2, 3]], [1.5], ["1"], {"a": 1}]


@cache
def seeds():
    found = [Path(__file__).with_name("saved.json").read_text()]
    for kind, make in CASES.items():
        case = make(Dice(zlib.crc32(kind.encode())))
        with suppress(UnsupportedError):  # Graph JSON cannot hold a forest
            found.append(build(case.apply, *case.arrays)[0].dumps())
    return found + [build(block, *arrays)[0].dumps() for block, arrays in _blocks()] * 8


def _blocks():
    x, image = normal(1, 2, 3, 4), normal(1, 6, 6, 4)
    window = {"strides": (1, 1), "pads_begin": (1, 1), "pads_end": (1, 1), "dilations": (1, 1)}
    scores = ops.MatMul(transpose_b=True)
    quantize, dequantize = ops.Quantize(scales=[0.5]), ops.Dequantize(scales=[0.5])
    yield lambda q, k, v: ops.SoftMax(axis=-1)(scores(q, k)) @ v, [x] * 3
    yield lambda a, b: dequantize(quantize(a, dtype="u8")) @ b + a, [x, normal(4, 4)]
    filters = [image, normal(3, 3, 4, 4)]
    yield lambda a, w: ops.ReLU()(ops.Convolution(**window)(a, w)), filters
    yield lambda a, w: ops.ReLU()(ops.ConvTranspose(**window)(a, w)), filters


def mutant(rng):
    document = json.loads(rng.choice(seeds()))
    for _ in range(rng.choice([1, 1, 2, 3])):
        rng.choice(CHANGES)(document["graph"], rng)
    if rng.random() < 0.15:
        _anything(document, rng)
    return json.dumps(document)


def _anything(document, rng):
    """Drop one entry, or give it a value of another type."""
    places, pending = [], [document]
    while pending:
        if isinstance(item := pending.pop(), dict | list):
            keys = list(item) if isinstance(item, dict) else range(len(item))
            places += [(item, key) for key in keys]
            pending += [item[key] for key in keys]
    item, key = rng.choice(places)
    item[key] = rng.choice(STRANGE)
    if rng.random() < 0.2:
        del item[key]


def _changed(value, rng):
    """Another value of the same type."""
    if not isinstance(value, list):
        return rng.choice({str: WORDS, float: REALS + INTEGERS}.get(type(value), INTEGERS))
    at, new = rng.randrange(len(value) or 1), _changed(value[0] if value else 0, rng)
    middle = rng.choice([[new]] * 6 + [[], [new] * 2, [new] * 9, [new] * 70])
    return rng.choice([value[:at] + middle + value[at + 1 :]] * 5 + [[new] * len(value), []])


def _attribute(entries, rng):
    op = rng.choice(entries)
    known = getattr(KINDS.get(op["kind"]), "attributes", {})
    if names := [*known, *op["attrs"]]:
        name = rng.choice(names)
        default = getattr(known.get(name), "default", None)
        usual = default if type(default) in (int, float, str) else rng.choice([0, [1, 1], [1.0]])
        entry = op["attrs"].setdefault(name, {"value": usual})
        entry["value"] = _changed(entry["value"], rng)


def _tensor(entries, rng):
    """Every description of one tensor, alike. Results are mostly left to inference."""
    described = [tensor for op in entries for tensor in op["inputs"] + op["outputs"]]
    if not described:
        return
    chosen, made = rng.choice(described), {t["id"] for op in entries for t in op["outputs"]}
    shape = _changed(chosen["shape"], rng)
    letters = "".join(rng.sample("abcdefghijkl"[: len(shape)], min(len(shape), 12)))
    tag = rng.choice([letters, letters.replace("a", "A") + f"{rng.choice(EDGES)}a"])
    change = rng.choice(
        [{"shape": shape, "stride": [-(2**63)]}] * 5
        + [{"stride": _changed(chosen["stride"], rng)}] * 2
        + [{"dtype": rng.choice([*map(str, ALL), "undef"])}] * 2
        + [{"layout_type": "opaque", "layout_tag": tag}]
        + [{"layout_type": rng.choice(WORDS[-5:])}, {"property_type": rng.choice(WORDS[-5:])}]
    )
    forget = "shape" in change and rng.random() < 0.8
    for tensor in described:
        if tensor["id"] == chosen["id"]:
            tensor.update(change)
        elif forget and tensor["id"] in made:
            tensor.update(shape=[-(2**63)])


def _every_size(entries, rng):
    """One size changes wherever it occurs, so that the tensors still agree."""
    described = [tensor for op in entries for tensor in op["inputs"] + op["outputs"]]
    old = rng.choice([1, *(size for tensor in described for size in tensor["shape"])])
    new = rng.choice([0, 1, -1, rng.choice(EDGES), rng.choice(EDGES)])
    for tensor in described:
        tensor.update(shape=[new if n == old else n for n in tensor["shape"]], stride=[-(2**63)])


def _wiring(entries, rng):
    """Makes cycles, two producers, and too many or too few inputs and outputs."""
    side = rng.choice(entries)[rng.choice(["inputs", "inputs", "outputs"])]
    described = [tensor for op in entries for tensor in op["inputs"] + op["outputs"]]
    at = rng.randrange(len(side) + 1)
    new = copy.deepcopy(rng.sample(described, min(len(described), rng.randrange(2))))
    for tensor in new:
        tensor["id"] = rng.choice([tensor["id"], 99])
    side[at : at + rng.randrange(2)] = new


def _kind(entries, rng):
    op = rng.choice(entries)
    op["kind"] = rng.choice([*sorted(KINDS), *["End", "Wildcard", "Reorder"] * 5])
    op["attrs"] = rng.choice([op["attrs"], {}])


CHANGES = [_attribute] * 4 + [_tensor] * 4 + [_every_size] * 2 + [_wiring, _kind]
