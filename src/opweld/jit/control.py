"""Loops, conditions and the variables that live across them.

Control flow is structured, so each join knows which variables are in scope and writes their phis
itself. Kernel authors never see one, and no LLVM pass has to find them.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from opweld.jit.trace import builder, current
from opweld.jit.values import Int, Operand, Val, align, const
from opweld.tensor.dtypes import boolean, s64


class Var:
    """A value that changes in a loop or under a condition. It lives until its block ends."""

    def __init__(self, initial: Int) -> None:
        self._value = word(initial).settled()
        current().variables.append(self)

    @property
    def value(self) -> Val:
        return self._value

    @value.setter
    def value(self, new: Operand) -> None:
        self._value = align(new, self._value)[0].settled()


def word(value: Int) -> Val:
    return const(value, s64) if isinstance(value, int) else value


@contextmanager
def block() -> Iterator[None]:
    """End the life of the variables made inside, which spares later loops from carrying them."""
    variables, addresses = current().variables, current().addresses
    count, known = len(variables), len(addresses)
    yield
    del variables[count:]
    while len(addresses) > known:
        addresses.popitem()


@contextmanager
def when(condition: Val | bool) -> Iterator[None]:
    """Run the block if the scalar `condition` holds."""
    if condition is True:
        with block():
            yield
        return
    code, variables = builder(), list(current().variables)
    start, before = code.block, [v.value for v in variables]
    body, after = code.append_basic_block(), code.append_basic_block()
    code.cbranch(
        condition.ir if isinstance(condition, Val) else const(False, boolean).ir, body, after
    )
    code.position_at_end(body)
    with block():
        yield
    end = code.block
    code.branch(after)
    code.position_at_end(after)
    for variable, old in zip(variables, before, strict=True):
        if variable.value is not old:
            variable.value = _phi((old, start), (variable.value, end))


@contextmanager
def repeat(condition: Callable[[], Val]) -> Iterator[None]:
    """Run the block, and again for as long as `condition()` holds after it."""
    code, variables = builder(), list(current().variables)
    start, body = code.block, code.append_basic_block()
    code.branch(body)
    code.position_at_end(body)
    phis = [_phi((variable.value, start)) for variable in variables]
    for variable, phi in zip(variables, phis, strict=True):
        variable.value = phi
    with block():
        yield
    again, after = condition(), code.append_basic_block()
    for variable, phi in zip(variables, phis, strict=True):
        phi.ir.add_incoming(variable.value.ir, code.block)
    code.cbranch(again.ir, body, after)
    code.position_at_end(after)


@contextmanager
def loop(start: Int, stop: Int, step: Int = 1) -> Iterator[Val]:
    """`for i in range(start, stop, step)`, with a positive step."""
    known = isinstance(start, int) and isinstance(stop, int)
    if known and isinstance(step, int) and start < stop <= start + step:
        with block():
            yield word(start)
        return
    with when(start < stop):
        i = Var(start)
        with repeat(lambda: i.value < stop):
            yield i.value
            i.value += step


def _phi(*sources: tuple[Val, Any]) -> Val:
    phi = builder().phi(sources[0][0].ir.type)
    for value, origin in sources:
        phi.add_incoming(value.ir, origin)
    return Val(phi, sources[0][0].dtype)
