"""How a program lays out its weights, so that later programs of the model can do the same.

The best layout depends on the rows that a weight meets. Only programs that agree on one can share
the packed copy, so a planner takes an earlier program's choice over its own. Every choice is
correct for any weight, so a glance at the contents is enough to recognise one.
"""

from collections import defaultdict
from collections.abc import Container, Hashable, Iterable
from typing import Any, TypeVar

from opweld.analysis.constants import is_constant
from opweld.ir.graph import IRGraph, Value

T = TypeVar("T")

SAMPLED_ELEMENTS = 16  # consecutive ones, so that a mapped file is hardly read


class WeightLayouts:
    def __init__(self, earlier: Iterable["WeightLayouts"] = ()) -> None:
        self._chosen: list[tuple[Hashable, Any]] = []
        self._earlier = defaultdict[Hashable, list[Any]](list)
        for program in earlier:
            for key, choice in program._chosen:
                self._earlier[key].append(choice)

    def choose(
        self, weights: Value, question: Hashable, best: T, allowed: Container[T] | None = None
    ) -> T:
        """`best`, unless earlier programs gave only other answers to this question."""
        if not is_constant(weights):
            return best
        key = _sample(weights), question
        held: list[T] = [x for x in self._earlier.get(key, ()) if allowed is None or x in allowed]
        choice = held[0] if held and best not in held else best
        self._chosen.append((key, choice))
        return choice


def _sample(weights: Value) -> Hashable:
    """The shape and the first elements of the largest constant that the weights are made from."""
    sources = (value for node in IRGraph({}, {0: weights}).nodes for value in node.inputs)
    arrays = [value.constant for value in (weights, *sources) if value.constant is not None]
    largest = max(arrays, key=lambda array: array.size, default=None)
    return None if largest is None else (largest.shape, largest.flat[:SAMPLED_ELEMENTS].tobytes())
