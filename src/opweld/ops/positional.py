"""Ops whose value at each element depends on where the element is: indices and random masks."""

from typing import Any

import numpy as np

from opweld.errors import require
from opweld.formula import operators as f
from opweld.formula.field import Field, coordinate
from opweld.ir.attributes import Axis
from opweld.ir.graph import TensorType
from opweld.ir.op import Pointwise
from opweld.ir.ports import Ports
from opweld.tensor.dims import Shape, product
from opweld.tensor.dtypes import ALL, FLOATS, Array, f32, f64, s64, u64
from opweld.tensor.shapes import may_equal, show

WORD = 0xFFFFFFFF
# Philox4x32-10, from Salmon and others, "Parallel random numbers: as easy as 1, 2, 3" (2011)
_MULTIPLIERS, _KEY_STEPS, _ROUNDS = (0xD2511F53, 0xCD9E8D57), (0x9E3779B9, 0xBB67AE85), 10


class GenIndex(Pointwise):
    """Each element's own coordinate along `axis`. Only the shape of `src` matters."""

    ports = Ports("src: T -> dst: s32", T=ALL)
    axis: Axis

    def formula(self, src: Field) -> Field:
        return coordinate(src.shape, self.axis)


class Dropout(Pointwise):
    """Zero each element with the given probability, and divide the rest by 1 - probability.

    The mask is oneDNN's: Philox of `seed`, `offset` and the element's row-major position. As
    there, with an offset of 0 only the seed's low 32 bits count, and each run of four elements
    shares one draw.
    """

    ports = Ports(
        "src: T, seed: I, offset: I, probability: f32 -> dst: T, mask?: u8", T=FLOATS, I=(s64, u64)
    )

    def check(self, src: TensorType, *scalars: TensorType) -> None:
        for port, tensor in zip(self.ports.inputs[1:], scalars, strict=True):
            found = f"{port.name} is {show(tensor.shape)}"
            require(may_equal(tensor.size, 1), f"{found}; it must hold one number")

    def output_shape(self, *inputs: TensorType) -> Any:
        return [inputs[0].shape] * 2

    def formula(self, src: Field, *scalars: Field) -> list[Field]:
        seed, offset, chance = (x.reshape(()) for x in scalars)
        position = positions(src.shape).astype(u64)
        draw = _draw(position, seed.astype(u64), offset.astype(u64), f.where, f.equal)
        bar = (f.clip(chance, 0, 1).astype(f64) * WORD).astype(s64)
        stays = draw.astype(s64) > bar
        scale = f.where(f.equal(chance, 1), 0, 1 / (1 - chance)).astype(f32)
        return [f.where(stays, src * scale, 0), stays]

    def reference(self, src: Array, *scalars: Array) -> list[Array]:
        seed, offset, chance = (x.reshape(()) for x in scalars)
        position = np.arange(src.size, dtype=np.uint64).reshape(src.shape)
        draw = _draw(position, seed.astype(np.uint64), offset.astype(np.uint64), np.where, np.equal)
        stays = np.asarray(draw > np.clip(chance, 0, 1) * WORD)
        return [np.where(stays, src * (0 if chance == 1 else 1 / (1 - chance)), 0), stays]


def positions(shape: Shape) -> Field:
    """Each element's own place in row-major order."""
    return coordinate([product(shape)], 0).reshape(shape)


def _draw(position: Any, seed: Any, offset: Any, where: Any, equal: Any) -> Any:
    """32 random bits for each position, on u64 fields or arrays."""
    block, plain = (position >> 2) << 2, equal(offset, 0)
    low = block & WORD
    counter = [
        where(plain, low, offset & WORD),
        where(plain, low + 1, offset >> 32),
        low,
        where(plain, low + 3, block >> 32),
    ]
    words = philox(counter, [seed & WORD, where(plain, seed & WORD, seed >> 32)])
    odd, upper = equal(position & 1, 1), equal(position & 2, 2)
    picked = where(upper, where(odd, words[3], words[2]), where(odd, words[1], words[0]))
    return where(plain, words[2], picked)


def philox(counter: list[Any], key: list[Any]) -> list[Any]:
    """Four random words from four of counter and two of key, each 32 bits in a u64."""
    for _ in range(_ROUNDS):
        a, b = (counter[0] & WORD) * _MULTIPLIERS[0], (counter[2] & WORD) * _MULTIPLIERS[1]
        counter = [(b >> 32) ^ counter[1] ^ key[0], b, (a >> 32) ^ counter[3] ^ key[1], a]
        key = [word + step for word, step in zip(key, _KEY_STEPS, strict=True)]
    return [word & WORD for word in counter]
