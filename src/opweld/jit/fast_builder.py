"""llvmlite's builder, with the commonest instructions written straight as text.

llvmlite makes a checked, named object for each and prints it later, which is half of the time that
tracing takes. LLVM checks the text anyway.
"""

import itertools
from collections.abc import Callable, Sequence
from typing import Any

from llvmlite import ir


class Numbering:
    """Names a function's values, in place of llvmlite's scope."""

    def __init__(self) -> None:
        self._numbers = itertools.count()

    def register(self, name: str = "", deduplicate: bool = False) -> str:
        return f"v{next(self._numbers)}"


class _Line:
    """An instruction, as far as llvmlite looks at one."""

    __slots__ = ("_reference", "_text", "type")

    def __init__(self, kind: ir.Type, reference: str, text: str) -> None:
        self.type, self._reference, self._text = kind, reference, text

    def get_reference(self) -> str:
        return self._reference

    def __str__(self) -> str:
        return self._text


def _typed(*values: Any) -> str:
    return ", ".join([f"{value.type!s} {value.get_reference()}" for value in values])


def _binary(opcode: str) -> Callable[["FastBuilder", Any, Any], _Line]:
    return lambda self, a, b: self._line(a.type, f"{opcode} {_typed(a)}, {b.get_reference()}")


class FastBuilder(ir.IRBuilder):  # type: ignore[misc]
    add, sub, mul, fadd, fsub, fmul = map(_binary, ("add", "sub", "mul", "fadd", "fsub", "fmul"))

    def call(self, callee: Any, args: Sequence[Any], *options: Any) -> Any:
        if not isinstance(callee, ir.Function) or isinstance(callee.ftype.return_type, ir.VoidType):
            return super().call(callee, args, *options)
        kind = callee.ftype.return_type
        return self._line(kind, f"call {kind!s} {callee.get_reference()}({_typed(*args)})")

    def load(self, pointer: Any, align: int, typ: ir.Type) -> _Line:
        return self._line(typ, f"load {typ!s}, {_typed(pointer)}, align {align}")

    def gep(self, pointer: Any, indices: Sequence[Any], source_etype: ir.Type) -> _Line:
        text = f"getelementptr {source_etype!s}, {_typed(pointer, *indices)}"
        return self._line(pointer.type, text)

    def select(self, condition: Any, a: Any, b: Any) -> _Line:
        return self._line(a.type, f"select {_typed(condition, a, b)}")

    def insert_element(self, vector: Any, value: Any, lane: Any) -> _Line:
        return self._line(vector.type, f"insertelement {_typed(vector, value, lane)}")

    def _line(self, kind: ir.Type, text: str) -> _Line:
        reference = f"%{self._block.scope.register()}"
        line = _Line(kind, reference, f"{reference} = {text}")
        self._insert(line)
        return line
