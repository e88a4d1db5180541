"""The statements that bind sizes, choose a branch and repeat a body."""

from collections.abc import Sequence
from copy import copy
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from opweld.control.blocks import Environment, HostOp
from opweld.errors import InvalidError, OpweldError, UnsupportedError, require
from opweld.ir.containers import ANY_RANK, VARIES
from opweld.ir.graph import TensorType
from opweld.runtime.limits import memory_limit
from opweld.runtime.stopping import current_stop
from opweld.support.recent import ByShape
from opweld.tensor.dims import Atom, Shape, Sym
from opweld.tensor.dtypes import Array
from opweld.tensor.evaluation import resolve
from opweld.tensor.shapes import show

ARRAY_BYTES = 256  # what an array costs beside its elements, which counts when a loop keeps many
_MOST_WORD = 2**63 - 1


@dataclass(frozen=True, kw_only=True, eq=False)
class ReadSizes(HostOp):
    """Bind symbols to elements of a small integer tensor, by their flat positions."""

    symbols: dict[int, Atom]

    def run(self, environment: Environment, operands: list[Any]) -> Sequence[Any]:
        numbers = operands[0].ravel().tolist()
        for position, symbol in self.symbols.items():
            environment.sizes[symbol] = min(int(numbers[position]), _MOST_WORD)
        return ()


@dataclass(frozen=True, kw_only=True, eq=False)
class BindShapes(HostOp):
    """Bind `symbols` to the sizes that they stand for in each operand's shape."""

    shapes: tuple[Shape, ...]
    symbols: frozenset[Atom]
    _known: ByShape[dict[Atom, int]] = field(default_factory=ByShape)

    def run(self, environment: Environment, operands: list[Any]) -> Sequence[Any]:
        found = tuple([array.shape for array in operands])
        if (sizes := self._known.get(found)) is None:
            sizes = self._known.keep(found, self._sizes(found))
        environment.sizes.update(sizes)
        return ()

    def _sizes(self, found: Sequence[tuple[int, ...]]) -> dict[Atom, int]:
        sizes: dict[Atom, int] = {}
        for given, shape in zip(found, self.shapes, strict=True):
            pairs = list(zip(shape, given, strict=False))
            fits = len(given) == len(shape) and all(isinstance(a, Sym) or a == b for a, b in pairs)
            require(fits, f"it gives a tensor of {show(given)}, not {show(shape)}")
            sizes |= {dim: n for dim, n in pairs if isinstance(dim, Atom) and dim in self.symbols}
        return sizes


@dataclass(frozen=True, kw_only=True, eq=False)
class DrawKey(HostOp):
    """A key for a counter-based generator, which no other draw or run has.

    `seed` is the op's own. It makes the op repeatable even if the program has no seed.
    """

    seed: int | None

    def run(self, environment: Environment, operands: list[Any]) -> Sequence[Any]:
        seed, run = environment.random_stream
        if self.seed is not None:
            seed = self.seed ^ max(seed, 0)
        environment.draws += 1
        return (np.array([seed, run, environment.draws], np.int64),)


@dataclass(frozen=True, kw_only=True, eq=False)
class Raise(HostOp):
    """Stands for code that could not be imported, which matters only if a run reaches it."""

    error: OpweldError

    def run(self, environment: Environment, operands: list[Any]) -> Sequence[Any]:
        raise copy(self.error)


class Branch(HostOp):
    """Run the first block if the operand is true, and else the second."""

    def run(self, environment: Environment, operands: list[Any]) -> Sequence[Any]:
        return self.blocks[0 if _only(operands[0], "the condition") else 1].run(environment, ())


@dataclass(frozen=True, kw_only=True, eq=False)
class Iterate(HostOp):
    """Run a body at most `count` times, for as long as a condition holds.

        operands:  count, condition, *carried
        the body:  iteration, *carried  ->  condition, *carried, *rows
        results:   *carried, *the rows of all iterations, stacked

    With two blocks, the first is the body of the first iteration alone.
    """

    rows: tuple[TensorType, ...]

    def run(self, environment: Environment, operands: list[Any]) -> Sequence[Any]:
        count, condition, *carried = operands
        body, kept, nbytes = self.blocks[0], list[list[Array]](), 0
        for iteration in range(_only(count, "the count")):
            if not _only(condition, "the condition"):
                break
            current_stop.get().check()
            condition, *results = body.run(environment, [np.array(iteration, np.int64), *carried])
            body, carried = self.blocks[-1], results[: len(carried)]
            if self.rows:
                kept.append(rows := results[len(carried) :])
                nbytes += sum([2 * row.nbytes + ARRAY_BYTES for row in rows])
                if nbytes > memory_limit():
                    held = f"after {iteration + 1:,} iterations its outputs need {nbytes:,} bytes"
                    raise UnsupportedError(f"{held}, more than there is memory")
        if not kept:
            return [*carried, *(_no_rows(row, environment) for row in self.rows)]
        return [*carried, *map(_stacked, zip(*kept, strict=True))]


def _only(array: Array, role: str) -> Any:
    if array.size != 1:
        raise InvalidError(f"{role} has shape {show(array.shape)}; it must be one number")
    return array.item()


def _stacked(rows: Sequence[Array]) -> Array:
    shapes = dict.fromkeys(row.shape for row in rows)
    found = " and ".join(map(show, list(shapes)[:2]))
    require(len(shapes) == 1, f"an output has shapes {found}; it must be alike in each iteration")
    return np.array(rows)


def _no_rows(row: TensorType, environment: Environment) -> Array:
    assert row.shape != ANY_RANK
    sizes = {**environment.sizes, VARIES: 0}
    return np.empty((0, *(resolve(size, sizes.__getitem__) for size in row.shape)), row.dtype.numpy)
