"""Find sizes near those of a run at which a graph's assumptions hold, for an error to suggest."""

from collections.abc import Collection, Sequence

from opweld.tensor.dims import Atom, Symbol, SymbolValues, atoms_of
from opweld.tensor.shapes import Assumption

NEAR = 256  # sizes that are tried one by one; it is above the total stride of any usual network
FARTHEST = 1 << 24  # beyond `NEAR`, the distance doubles up to this


def symbols_of(rule: Assumption) -> list[Symbol]:
    atoms = {atom: None for side in (rule.left, rule.right) for atom in atoms_of(side)}
    return [atom for atom in atoms if isinstance(atom, Symbol)]


def nearest_sizes(
    rules: Sequence[Assumption], sizes: SymbolValues, free: Collection[Atom]
) -> list[dict[Atom, int]]:
    """The nearest smaller sizes and the nearest larger ones, where there are any.

    Only the `free` symbols change. Rules about other symbols are left out.
    """
    symbols = {rule: symbols_of(rule) for rule in rules}
    symbols = {rule: own for rule, own in symbols.items() if all(s in free for s in own)}
    found = (_repaired(symbols, dict(sizes), direction) for direction in (-1, 1))
    return [each for each in found if each and each != sizes]


def _repaired(
    symbols: dict[Assumption, list[Symbol]], sizes: dict[Atom, int], direction: int
) -> dict[Atom, int] | None:
    """Mend each broken rule by the least move of one symbol that suits all its rules."""
    for broken, candidates in symbols.items():
        if broken.holds(sizes):
            continue
        moves = {}
        for symbol in candidates:
            rules = [broken, *(rule for rule, own in symbols.items() if symbol in own)]
            if distance := _distance(rules, sizes, symbol, direction):
                moves[symbol] = distance
        if not moves:
            return None
        symbol = min(moves, key=moves.__getitem__)
        sizes[symbol] += direction * moves[symbol]
    return sizes


def _distance(
    rules: Sequence[Assumption], sizes: SymbolValues, symbol: Atom, direction: int
) -> int | None:
    """Near sizes are tried in turn, which finds a multiple. Bisection finds a distant limit."""

    def works(distance: int) -> bool:
        trial = {**sizes, symbol: sizes[symbol] + direction * distance}
        return all(rule.holds(trial) for rule in rules)

    farthest = FARTHEST if direction > 0 else sizes[symbol] - 1
    if near := next(filter(works, range(1, min(NEAR, farthest) + 1)), None):
        return near
    low = NEAR
    while low < farthest:
        if works(high := min(2 * low, farthest)):
            while high - low > 1:
                middle = (low + high) // 2
                low, high = (low, middle) if works(middle) else (middle, high)
            return high
        low = high
    return None
