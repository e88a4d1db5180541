"""Text with sizes in it, which can be spelled again once more is known of them.

A kernel or a layout describes itself with an ordinary f-string. `sized_text` notes which `Dim`s
went into it, so a report can later put the numbers of a run in their place, or short names.
"""

from __future__ import annotations

import itertools
import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

from opweld.tensor.dims import (
    Argument,
    Atom,
    Call,
    Dim,
    Shape,
    Sym,
    Symbol,
    SymbolValues,
    atoms_of,
    formula_text,
    spelling,
)
from opweld.tensor.evaluation import resolve, substitute

# Longer sizes get a name. These fit `ceil(sequence_length/16)`, and a batch times two such sizes.
LONGEST_CALL, LONGEST_SIZE = 28, 48
_MARK = "\0"  # on both sides of a size's number, while a text is being captured


class SizedText(str):
    """`parts` are texts and sizes in turn, and begin and end with a text."""

    parts: Sequence[Any]

    def __new__(cls, parts: Sequence[Any], spell: Callable[[Sym], str] = repr) -> SizedText:
        words = list(parts)
        for at in range(1, len(parts), 2):
            word, before, after = spell(parts[at]), parts[at - 1], parts[at + 1]
            is_listed = before.endswith(("[", ", ")) and after.startswith(("]", ","))
            words[at] = word if is_listed or not _has_operator(word) else f"({word})"
        return cls.of("".join(words), parts)

    @classmethod
    def of(cls, text: str, parts: Sequence[Any]) -> SizedText:
        made = str.__new__(cls, text)
        made.parts = parts
        return made

    def __radd__(self, before: str) -> SizedText:
        return SizedText.of(before + str(self), (before + self.parts[0], *self.parts[1:]))

    def __reduce__(self) -> tuple[Any, ...]:
        return SizedText.of, (str(self), self.parts)


def sized_text(describe: Callable[[], str]) -> str:
    """What `describe` returns, as a `SizedText` if it formats any unknown size."""
    sizes: list[Sym] = []

    def mark(size: Sym) -> str:
        plain = _without_arguments(size)
        if isinstance(plain, int) or plain.indices:
            return repr(plain)
        sizes.append(plain)
        return f"{_MARK}{len(sizes) - 1}{_MARK}"

    token = spelling.set(mark)
    try:
        text = describe()
    finally:
        spelling.reset(token)
    if not sizes:
        return text
    pieces = enumerate(re.split(f"{_MARK}([0-9]+){_MARK}", text))
    return SizedText(tuple(sizes[int(piece)] if at % 2 else piece for at, piece in pieces))


def is_meaningful(symbol: Symbol) -> bool:
    """Exporters make up names such as `DynamicDimension.1` and `unk__612`, which say nothing."""
    return not re.search(r"DynamicDimension|^unk__|^[0-9]+$", symbol.name)


class SizeSpeller:
    """Spells each size as its number in `values`, or else as a short formula or a name.

    A made-up symbol is called after the input and axis that give it, as in `x[2]`. `definitions`
    has the formula of each name that has been given to a long size.
    """

    def __init__(self, inputs: Mapping[str, Shape], values: SymbolValues) -> None:
        self.definitions: dict[str, str] = {}
        self._values, self._texts = values, dict[Sym, str]()
        self._spelled: dict[Sym, str] = {}
        taken = set()
        for name, shape in inputs.items():
            for axis, size in enumerate(shape):
                if isinstance(size, Symbol):
                    taken.add(size.name)
                    if not is_meaningful(size):
                        self._texts.setdefault(size, f"{name}[{axis}]")
        self._names = (name for n in itertools.count(1) if (name := f"d{n}") not in taken)

    def text(self, text: str) -> str:
        return SizedText(text.parts, self.size) if isinstance(text, SizedText) else text

    def texts(self, texts: Iterable[str]) -> tuple[str, ...]:
        return tuple(map(self.text, texts))

    def size(self, size: Sym) -> str:
        if size not in self._spelled:
            try:
                self._spelled[size] = str(resolve(size, self._values.__getitem__))
            except KeyError:
                rest = substitute(size, self._values) if self._values else size
                self._spelled[size] = self._unknown(rest)
        return self._spelled[size]

    def _unknown(self, size: Dim) -> str:
        if isinstance(size, int):
            return str(size)
        # The innermost calls come first, so that a name is defined before it is used.
        calls = (a for a in atoms_of(size) if isinstance(a, Call) and a not in self._texts)
        for call in sorted(calls, key=lambda call: call.depth):
            self._texts[call] = self._short(call.text(self._atom), LONGEST_CALL)
        if isinstance(size, Atom):
            return self._atom(size)
        if size not in self._texts:
            self._texts[size] = self._short(formula_text(size, self._atom), LONGEST_SIZE)
        return self._texts[size]

    def _atom(self, atom: Atom) -> str:
        return self._texts.get(atom) or repr(atom)

    def _short(self, formula: str, longest: int) -> str:
        if len(formula) <= longest:
            return formula
        self.definitions[name := next(self._names)] = formula
        return name


def _without_arguments(size: Sym) -> Dim:
    arguments = (atom for atom in atoms_of(size) if isinstance(atom, Argument))
    values = {
        a: a.value if isinstance(a.value, int) else _without_arguments(a.value) for a in arguments
    }
    return substitute(size, values) if values else size


def _has_operator(formula: str) -> bool:
    """Whether it has a space outside all brackets."""
    depths = itertools.accumulate((c == "(") - (c == ")") for c in formula)
    return any(c == " " and not depth for c, depth in zip(formula, depths, strict=True))
