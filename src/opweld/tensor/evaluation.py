"""The value of a `Dim`, once its atoms have values: numbers, other `Dim`s or traced values."""

from collections.abc import Callable, Mapping
from typing import Any

from opweld.tensor.dims import Argument, Atom, Call, Dim, Symbol, maximum, minimum, terms_of


def evaluate(dim: Dim, value_of: Callable[[Atom], Any]) -> Any:
    """The polynomial's value in any arithmetic: ints, other `Dim`s, arrays or traced values."""
    total: Any = 0
    for atoms, factor in terms_of(dim).items():
        term: Any = factor
        for atom in atoms:
            term = value_of(atom) * term
        total = term + total
    return total


def substitute(dim: Dim, values: Mapping[Any, Dim]) -> Dim:
    """Replace some atoms and simplify."""
    calls: dict[Atom, Dim] = {}

    def value_of(atom: Atom) -> Dim:
        if atom in values:
            return values[atom]
        if isinstance(atom, Call) and atom not in calls:
            sides = evaluate(atom.left, value_of), evaluate(atom.right, value_of)
            calls[atom] = _CALLS[atom.function](*sides)
        return calls.get(atom, atom)

    return dim if isinstance(dim, int) else evaluate(dim, value_of)


def resolve(dim: Dim, sizes: Callable[[Atom], int]) -> int:
    """The number that `dim` is, given the size of each symbol."""
    if isinstance(dim, int):
        return dim
    if isinstance(dim, Symbol):
        return sizes(dim)
    calls: dict[Atom, Dim] = {}

    def value_of(atom: Atom) -> Dim:
        if not isinstance(atom, Call):
            return resolve(atom.value, sizes) if isinstance(atom, Argument) else sizes(atom)
        if atom not in calls:
            sides = evaluate(atom.left, value_of), evaluate(atom.right, value_of)
            calls[atom] = _CALLS[atom.function](*sides)
        return calls[atom]

    value: int = evaluate(dim, value_of)
    return value


def _floor_by_size(dividend: Dim, size: Dim) -> Dim:
    """An unknown divisor is a size. If it turns out negative, it counts as an empty one."""
    return 0 if isinstance(size, int) and size <= 0 else dividend // size


_CALLS: dict[str, Callable[[Dim, Dim], Dim]] = {
    "floor": _floor_by_size,
    "min": minimum,
    "max": maximum,
}
