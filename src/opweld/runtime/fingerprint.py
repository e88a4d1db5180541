"""A kernel's cache key: its plan as text, with the buffers and run-time sizes left out.

Those are numbered in order of appearance and become the kernel's arguments, so all plans that
differ only in them share one piece of code.
"""

import dataclasses
from typing import Any

from opweld.formula.expr import Expr, walk
from opweld.jit import cache
from opweld.tensor.dims import Atom, Call, Index, Sym
from opweld.tensor.dtypes import DType
from opweld.tensor.memory import Buffer


class Fingerprint:
    def __init__(self, plan: object) -> None:
        self.arguments: dict[Buffer | Atom, int] = {}
        self._names: dict[object, str] = {}
        self._lines: list[str] = []
        self._classes: set[type] = set()
        self._lines.append(self._fields(plan))
        self.text = "\n".join(self._lines)
        self.determines_code = all(map(cache.covers, self._classes))

    def _spell(self, item: Any) -> str:
        if type(item) is int:  # the commonest cases come first
            return repr(item)
        self._classes.add(type(item))
        if isinstance(item, tuple):
            return f"({','.join(map(self._spell, item))})"
        if isinstance(item, Expr):
            if item not in self._names:
                for expr in walk([item]):
                    if expr not in self._names:
                        self._define(expr, self._fields(expr))
            return self._names[item]
        if isinstance(item, Index):
            return self._names.get(item) or self._define(item, f"index {self._spell(item.extent)}")
        if isinstance(item, Call):
            if item not in self._names:
                self._define(item, item.function + self._spell((item.left, item.right)))
            return self._names[item]
        if isinstance(item, (Buffer, Atom)):
            sign = "" if isinstance(item, Buffer) or item.nonnegative else "signed"
            return f"{sign}${self.arguments.setdefault(item, len(self.arguments))}"
        if isinstance(item, Sym):
            return "sum" + self._spell(tuple(item.terms.items()))
        if dataclasses.is_dataclass(item) and not isinstance(item, DType):
            return self._fields(item)
        assert item is None or isinstance(item, int | float | str | DType), item
        return repr(item)

    def _fields(self, item: Any) -> str:
        values = tuple(getattr(item, name) for name in item.__dataclass_fields__)
        self._classes.add(kind := type(item))
        return f"{kind.__module__}.{kind.__name__}{self._spell(values)}"

    def _define(self, item: object, text: str) -> str:
        self._names[item] = f"%{len(self._lines)}"
        self._lines.append(text)
        return self._names[item]
