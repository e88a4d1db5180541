"""Integers that may not be known until run time.

A `Dim` is an `int` or a `Sym`: a polynomial over named sizes, loop indices, floors, minima and
maxima. One algebra thus serves shapes (`batch * length`), strides and addresses. Polynomials are
kept in a normal form, so `==` means "provably equal", and a `Sym` that turns out constant is an
`int`.
"""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextvars import ContextVar
from functools import lru_cache
from typing import Any, Literal, TypeAlias, TypeVar, cast

from opweld.errors import InternalError
from opweld.support.cached import cached_property
from opweld.support.digests import digest

LONGEST_KEY = 200  # a longer one becomes a digest, since each nesting can multiply its length
DEEPEST_SHOWN = 4  # nested calls in a message, for the same reason
PROOF_DEPTH = 4  # calls that one proof may replace by their bounds; each can double its cases

F = TypeVar("F", bound=Callable[..., Any])

_serials = itertools.count()
# What `str` and f-strings make of a `Sym` while `size_text.sized_text` captures a text.
spelling: ContextVar[Callable[[Sym], str]] = ContextVar("spelling", default=repr)


def _remembered(function: F) -> F:
    """A model's layers ask the same few questions over and over."""
    return cast(F, lru_cache(1 << 12, typed=True)(function))


class Sym:
    """A sum of terms, each an integer times a product of atoms."""

    def __init__(self, terms: dict[Monomial, int], key: str) -> None:
        self.terms, self.key = terms, key

    def __hash__(self) -> int:
        return hash(self.key)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Sym) and self.key == other.key

    def __add__(self, other: Dim) -> Dim:
        if not isinstance(other, int | Sym):
            return NotImplemented
        return self if other == 0 else _added(self, other)

    def __mul__(self, other: Dim) -> Dim:
        if not isinstance(other, int | Sym):
            return NotImplemented
        return self if other == 1 else _multiplied(self, other)

    __radd__, __rmul__ = __add__, __mul__

    def __neg__(self) -> Dim:
        return self * -1

    def __sub__(self, other: Dim) -> Dim:
        return self + -other

    def __rsub__(self, other: Dim) -> Dim:
        return -self + other

    def __floordiv__(self, other: Dim) -> Dim:
        return _floor(self, other)

    def __rfloordiv__(self, other: Dim) -> Dim:
        return _floor(other, self)

    def __mod__(self, other: Dim) -> Dim:
        return self - self // other * other

    def __rmod__(self, other: Dim) -> Dim:
        return other - other // self * self

    def __repr__(self) -> str:
        return formula_text(self)

    def __str__(self) -> str:
        return spelling.get()(self)

    def __reduce__(self) -> tuple[Any, ...]:
        return _sum, (list(self.terms.items()),)

    @cached_property
    def indices(self) -> frozenset[Index]:
        """The loop indices that the value varies with."""
        return frozenset().union(*(atom.indices for atoms in self.terms for atom in atoms))


class Atom(Sym):
    """What polynomials are made of."""

    nonnegative = True
    depth = 0  # of the calls that are nested in it

    def __init__(self, key: str) -> None:
        self.key = key
        self.terms = {(self,): 1}

    @cached_property
    def indices(self) -> frozenset[Index]:
        return frozenset()

    def upper_bounds(self) -> Sequence[Dim]:
        return ()


Dim: TypeAlias = int | Sym
Shape: TypeAlias = tuple[Dim, ...]
SymbolValues: TypeAlias = Mapping[Atom, int]  # what the inputs of one run make of each symbol
Monomial: TypeAlias = tuple[Atom, ...]


class Symbol(Atom):
    """A size that the caller's inputs fix, such as the batch."""

    def __init__(self, name: str) -> None:
        super().__init__(f"s{name!r}")
        self.name = name

    def __repr__(self) -> str:
        return self.name

    def __reduce__(self) -> tuple[Any, ...]:
        return Symbol, (self.name,)


class Computed(Symbol):
    """A size that the program finds as it runs: a count, or an element of a tensor."""

    def __init__(self, name: str, nonnegative: bool = True) -> None:
        Atom.__init__(self, f"{'u' if nonnegative else 'v'}{name!r}")
        self.name, self.nonnegative = name, nonnegative

    def __reduce__(self) -> tuple[Any, ...]:
        return Computed, (self.name, self.nonnegative)


class Index(Atom):
    """A loop variable that runs from 0 up to `extent`."""

    def __init__(self, extent: Dim) -> None:
        super().__init__(f"i{next(_serials):015}")
        self.extent = extent

    def __repr__(self) -> str:
        return f"i{int(self.key[1:])}"

    @cached_property
    def indices(self) -> frozenset[Index]:
        return frozenset([self])

    def upper_bounds(self) -> Sequence[Dim]:
        return (self.extent - 1,)


class Argument(Atom):
    """A value kept out of a kernel's code, so that kernels differing only in it are shared."""

    def __init__(self, value: Dim) -> None:
        super().__init__(f"a{next(_serials):015}")
        self.value, self.nonnegative = value, at_most(0, value)

    def __repr__(self) -> str:
        return repr(self.value)

    def __reduce__(self) -> tuple[Any, ...]:
        return Argument, (self.value,)


class Call(Atom):
    """The floor of a quotient, a minimum or a maximum, where it does not simplify."""

    def __init__(
        self,
        function: Literal["floor", "min", "max"],
        left: Dim,
        right: Dim,
        nonnegative: bool | None = None,
    ) -> None:
        operands = f"{_key(left)},{_key(right)}"
        if len(operands) > LONGEST_KEY:
            operands = digest(operands)
        super().__init__(f"{function}({operands})")
        self.function, self.left, self.right = function, left, right
        inner = (atom for side in (left, right) for atoms in terms_of(side) for atom in atoms)
        self.depth = 1 + max((atom.depth for atom in inner), default=0)
        if nonnegative is None:
            signs = at_most(0, left), function == "floor" or at_most(0, right)
            nonnegative = any(signs) if function == "max" else all(signs)
        self.nonnegative = nonnegative

    def __repr__(self) -> str:
        return f"{self.function}(...)" if self.depth > DEEPEST_SHOWN else self.text(repr)

    @cached_property
    def is_ceiling(self) -> bool:
        """Whether it is a floor that is shorter as a quotient rounded up."""
        terms = len(terms_of(self.left - self.right + 1))
        return self.function == "floor" and terms < len(terms_of(self.left))

    def text(self, spell: Callable[[Atom], str]) -> str:
        """`spell` gives the text of the atoms in it."""
        left, right = self.left, self.right
        if self.function != "floor":
            return f"{self.function}({formula_text(left, spell)}, {formula_text(right, spell)})"
        if self.is_ceiling:
            return f"ceil({_operand(left - right + 1, spell)}/{_operand(right, spell)})"
        return f"{_operand(left, spell)} // {_operand(right, spell)}"

    def __reduce__(self) -> tuple[Any, ...]:
        return Call, (self.function, self.left, self.right, self.nonnegative)

    @cached_property
    def indices(self) -> frozenset[Index]:
        return indices_of(self.left) | indices_of(self.right)

    def upper_bounds(self) -> Sequence[Dim]:
        if self.function == "floor" and isinstance(self.left, Index):
            return ((self.left.extent - 1) // self.right,)
        return (self.left, self.right) if self.function == "min" else ()


def terms_of(dim: Dim) -> dict[Monomial, int]:
    return dim.terms if isinstance(dim, Sym) else {(): dim}


def indices_of(dim: Dim) -> frozenset[Index]:
    return dim.indices if isinstance(dim, Sym) else frozenset()


def atoms_of(dim: Dim) -> Iterator[Atom]:
    """Every atom once, those inside floors, minima and maxima included."""
    seen, pending = set[Atom](), [itertools.chain.from_iterable(terms_of(dim))]
    while pending:
        if (atom := next(pending[-1], None)) is None:
            pending.pop()
        elif atom not in seen:
            seen.add(atom)
            yield atom
            if isinstance(atom, Call):
                pending.append(itertools.chain(*terms_of(atom.left), *terms_of(atom.right)))


def is_computed(dim: Dim) -> bool:
    """Whether it depends on more than the shapes of the inputs."""
    return any(isinstance(atom, Computed) for atom in atoms_of(dim))


def product(dims: Iterable[Dim]) -> Dim:
    result: Dim = 1
    for dim in dims:
        result = result * dim
    return result


def ceil_div(dim: Dim, divisor: Dim) -> Dim:
    return (dim + divisor - 1) // divisor


def minimum(a: Dim, b: Dim) -> Dim:
    return a if at_most(a, b) else b if at_most(b, a) else Call("min", *_ordered(a, b))


def maximum(a: Dim, b: Dim) -> Dim:
    return b if at_most(a, b) else a if at_most(b, a) else Call("max", *_ordered(a, b))


@_remembered
def at_most(a: Dim, b: Dim) -> bool:
    """Whether `a <= b` can be proved. False also means "do not know"."""
    return _is_nonnegative(b - a, PROOF_DEPTH)


def _is_nonnegative(gap: Dim, depth: int) -> bool:
    if isinstance(gap, int):
        return gap >= 0
    return _by_signs(gap, depth) or (depth > 0 and not gap.indices and _by_cases(gap, depth))


def _by_signs(gap: Sym, depth: int) -> bool:
    for atoms, factor in gap.terms.items():
        if not all(atom.nonnegative for atom in atoms):
            return False
        if atoms and factor < 0:  # make this term as negative as it can be, and try again
            for at, atom in enumerate(atoms):
                others = factor * product(atoms[:at] + atoms[at + 1 :])
                tops = atom.upper_bounds() if atom.indices or depth > 0 else ()
                left = depth if atom.indices else depth - 1
                if any(_is_nonnegative(gap + others * (top - atom), left) for top in tops):
                    return True
            return False
    return gap.terms.get((), 0) >= 0


@_remembered
def _by_cases(gap: Sym, depth: int) -> bool:
    """Replace the outermost call that is a term by itself with what bounds it."""
    alone = (atoms[0] for atoms in gap.terms if len(atoms) == 1)
    calls = [atom for atom in alone if isinstance(atom, Call)]
    if not calls:
        return False
    call = max(calls, key=lambda atom: atom.depth)
    factor = gap.terms[(call,)]
    rest = gap - factor * call
    if call.function != "floor":
        cases = (_is_nonnegative(rest + factor * x, depth - 1) for x in (call.left, call.right))
        return any(cases) if (call.function == "max") == (factor > 0) else all(cases)
    if not isinstance(call.right, int):
        return False
    # A floor times its divisor is at most `slack` below the dividend. The gap is whole, so it
    # only has to be above -1.
    slack = call.right - 1
    bound = call.left - slack if factor > 0 else call.left
    return _is_nonnegative(rest * call.right + factor * bound + slack, depth - 1)


@_remembered
def stride_of(dim: Dim, index: Index) -> Dim | None:
    """How much `dim` grows when `index` grows by one, or None if that is not constant."""
    stride: Dim = 0
    for atoms, factor in terms_of(dim).items():
        others = [atom for atom in atoms if atom != index]
        if len(atoms) - len(others) > 1 or any(index in atom.indices for atom in others):
            return None
        if len(others) < len(atoms):
            stride = stride + factor * product(others)
    return stride


def static(dim: Dim) -> int:
    """The number that `dim` is, where the caller has made sure that it holds no symbol."""
    if not isinstance(dim, int):
        raise InternalError(f"the size {dim} is needed while compiling, but is not known")
    return dim


def unflatten(flat: Any, extents: Sequence[Any]) -> tuple[Any, ...]:
    """Row-major coordinates of a flat position, for `Dim`s or traced values."""
    coordinates = []
    for extent in reversed(extents[1:]):
        outer = flat // extent
        coordinates.append(flat - outer * extent)
        flat = outer
    return (flat, *reversed(coordinates)) if extents else ()


def formula_text(dim: Dim, spell: Callable[[Atom], str] = repr) -> str:
    """As one would write it, with the positive terms first. `spell` gives the text of an atom."""
    if isinstance(dim, int | Atom):
        return str(dim) if isinstance(dim, int) else spell(dim)
    text = ""
    for atoms, factor in sorted(dim.terms.items(), key=lambda term: term[1] < 0):
        if len(atoms) == 1 and isinstance(call := atoms[0], Call) and call.function == "floor":
            if call.right == -factor and dim == call.left + factor * call:
                return f"{_operand(call.left, spell)} % {-factor}"
        words = [str(abs(factor))] * (abs(factor) != 1 or not atoms)
        words += [_operand(atom, spell) for atom in atoms]
        text += f" {'-' if factor < 0 else '+'} {'*'.join(words)}"
    return text[3:] if text[1] == "+" else f"-{text[3:]}"


def _operand(dim: Dim, spell: Callable[[Atom], str]) -> str:
    """In brackets, unless it is a number, a name or the call of a function."""
    text = formula_text(dim, spell)
    value = dim.value if isinstance(dim, Argument) else dim
    if isinstance(value, Call) and value.function == "floor" and not value.is_ceiling:
        return f"({text})" if " " in text else text
    return text if isinstance(value, int | Atom) else f"({text})"


def _key(dim: Dim) -> str:
    return dim.key if isinstance(dim, Sym) else str(dim)


def _ordered(a: Dim, b: Dim) -> tuple[Dim, Dim]:
    return (a, b) if _key(a) <= _key(b) else (b, a)


@_remembered
def _added(a: Sym, b: Dim) -> Dim:
    return _sum([*a.terms.items(), *terms_of(b).items()])


@_remembered
def _multiplied(a: Sym, b: Dim) -> Dim:
    pairs = itertools.product(a.terms.items(), terms_of(b).items())
    return _sum((tuple(sorted(m + n, key=_key)), x * y) for (m, x), (n, y) in pairs)


def _sum(terms: Iterable[tuple[Monomial, int]]) -> Dim:
    total: dict[Monomial, int] = {}
    for atoms, factor in terms:
        total[atoms] = total.get(atoms, 0) + factor
    # The constant goes last, which both reads well and suits addressing modes.
    keyed = sorted(("*".join(map(_key, m)) or "~", m, f) for m, f in total.items() if f)
    if not keyed:
        return 0
    _, atoms, factor = keyed[0]
    if len(keyed) == 1 and (not atoms or (len(atoms) == 1 and factor == 1)):
        return atoms[0] if atoms else factor
    return Sym({m: f for _, m, f in keyed}, "+".join(f"{f}*{key}" for key, _, f in keyed))


@_remembered
def _floor(dividend: Dim, divisor: Dim) -> Dim:
    """Floor division. Dividing by an empty size gives 0, in generated code too."""
    if divisor == 0:
        return 0
    if isinstance(divisor, int) and divisor < 0:
        dividend, divisor = -dividend, -divisor
    if isinstance(dividend, int) and isinstance(divisor, int):
        return dividend // divisor
    quotient, rest = _divide(dividend, divisor)
    if rest == 0 or (at_most(0, rest) and at_most(rest, divisor - 1)):
        return quotient
    merged = _merged_floors(rest, divisor)
    return quotient + (Call("floor", rest, divisor) if merged is None else merged)


def _merged_floors(dividend: Dim, divisor: Dim) -> Dim | None:
    """`(a // b + c) // d` as `(a + b * c) // (b * d)`, so that a chain of strides is one floor."""
    terms = terms_of(dividend)
    inner = next(iter(terms))[0] if next(iter(terms)) else None
    if not isinstance(inner, Call) or inner.function != "floor" or inner.indices:
        return None
    offset, both = dividend - inner, inner.right * divisor
    if not isinstance(offset, int) or not isinstance(both, int) or both >= 1 << 31:
        return None
    return _floor(inner.left + inner.right * offset, both)


def _divide(dividend: Dim, divisor: Dim) -> tuple[Dim, Dim]:
    """Polynomial long division: a quotient and a rest, whatever their signs."""
    lead, scale = max(terms_of(divisor).items(), key=lambda term: len(term[0]))
    quotient: Dim = 0
    while True:
        for atoms, factor in terms_of(dividend).items():
            others = list(atoms)
            for atom in lead:
                if atom in others:
                    others.remove(atom)
            divides = len(others) + len(lead) == len(atoms) and (factor % scale == 0 or not atoms)
            if divides and factor // scale:
                part = factor // scale * product(others)
                quotient, dividend = quotient + part, dividend - part * divisor
                break
        else:
            return quotient, dividend
