"""The statements on text and maps. They move and look up, and compute nothing."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from opweld.control.blocks import Environment, HostOp


@dataclass(frozen=True, kw_only=True, eq=False)
class FindText(HostOp):
    """The position that each string has in a vocabulary, or else `unknown`."""

    positions: dict[str, int]
    unknown: int

    def run(self, environment: Environment, operands: list[Any]) -> Sequence[Any]:
        (text,) = operands
        found = [self.positions.get(word, self.unknown) for word in text.ravel().tolist()]
        return (np.array(found, np.int64).reshape(text.shape),)


@dataclass(frozen=True, kw_only=True, eq=False)
class TakeText(HostOp):
    """The strings at some positions, which count through all the other operands in turn."""

    def run(self, environment: Environment, operands: list[Any]) -> Sequence[Any]:
        positions, *sources = operands
        words = sources[0].ravel() if len(sources) == 1 else np.concatenate(sources, axis=None)
        return (words[positions.ravel()].reshape(positions.shape),)


@dataclass(frozen=True, kw_only=True, eq=False)
class LabelRows(HostOp):
    """A dict for each row of a matrix, from the label of each column to its entry."""

    labels: tuple[str | int, ...]

    def run(self, environment: Environment, operands: list[Any]) -> Sequence[Any]:
        return ([dict(zip(self.labels, row, strict=True)) for row in operands[0].tolist()],)
