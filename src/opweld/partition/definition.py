"""What a fusion is: a named pass of the partitioner."""

import inspect
import pkgutil
import sys
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from enum import IntEnum
from typing import Any, Literal, TypeAlias

from opweld.errors import InvalidError, blaming, require
from opweld.ir.graph import Value
from opweld.match.combinators import OneValue, checked
from opweld.match.patterns import Pattern
from opweld.match.rewrite import Rule

Engine: TypeAlias = Literal["any", "cpu", "gpu"]


class Tier(IntEnum):
    """Priorities. Higher ones choose first, and among equals the order of declaration decides."""

    CHAIN = 10  # only pointwise ops, or only views
    ANCHORED = 20  # one op and its post-ops
    BLOCK = 30  # several heavy ops
    USER = 40


@dataclass(frozen=True, eq=False, repr=False)
class Fusion:
    """Of several patterns, the first that matches wins. If no kernel takes it, the next may."""

    name: str
    priority: int
    kind: str  # of the partitions that it makes
    patterns: tuple[Pattern, ...]
    engine: Engine = "any"
    # A match is a unit for the caller of `partitions()`, but not one kernel: `compile` skips it.
    grouping: bool = False
    replacement: Callable[..., Value | None] | None = None  # what `compile` puts in a match's place
    module: str = ""  # where it is defined, under its name

    def __post_init__(self) -> None:
        with blaming(f"fusion {self.name!r}"):
            require(
                isinstance(self.priority, int), f"priority is {self.priority!r}, not an integer"
            )
            engines = ("any", "cpu", "gpu")
            require(self.engine in engines, f"engine is {self.engine!r}, not one of {engines}")
            require(self.patterns, "it has no pattern")
            for pattern in self.patterns:
                require(checked(pattern).first_kinds, "its pattern matches no op")
            self.rules  # noqa: B018 - making a rule checks that it ignores no attribute

    @property
    def rules(self) -> list[Rule]:
        return [Rule(p, self.replacement) for p in self.patterns] if self.replacement else []

    def __reduce__(self) -> tuple[Any, ...]:
        """By name, as functions are pickled."""
        found = getattr(sys.modules.get(self.module), self.name, None) is self
        fix = "define it at the top level of a module that the other process can import"
        require(found, f"fusion {self.name!r} cannot be pickled; {fix}")
        return pkgutil.resolve_name, (f"{self.module}:{self.name}",)

    def __repr__(self) -> str:
        return f"<Fusion {self.name}, priority {self.priority:d}, kind {self.kind}>"


class DisabledRewrite(Fusion):
    """An entry of a `fusions=` list that matches nothing, and turns off the rewrite of its name.

    The list names the rewrites that are off, not those that are on, so that any list of plain
    fusions runs them all. The choice goes wherever the list goes, into pickles too.
    """

    def __init__(self, name: str) -> None:
        super().__init__(name, priority=0, kind="", patterns=())

    def __post_init__(self) -> None:
        """Unlike a fusion, it needs no pattern."""

    def __reduce__(self) -> tuple[Any, ...]:
        return DisabledRewrite, (self.name,)

    def __repr__(self) -> str:
        return f"<rewrite {self.name}, turned off>"


def define(
    priority: int = Tier.USER,
    *,
    kind: str = "misc_post_ops",
    engine: Engine = "any",
    grouping: bool = False,
) -> Callable[[Callable[[], Pattern | Sequence[Pattern]]], Fusion]:
    """Make a fusion, under a function's name, of the pattern or the patterns that it returns."""
    require(not callable(priority), "write @define(), with the parentheses")

    def decorate(make: Callable[[], Pattern | Sequence[Pattern]]) -> Fusion:
        made = make()
        patterns = tuple(made) if isinstance(made, Sequence) else (made,)
        return Fusion(
            name=make.__name__,
            priority=priority,
            kind=kind,
            patterns=patterns,
            engine=engine,
            grouping=grouping,
            module=make.__module__,
        )

    return decorate


def replacing(
    pattern: Pattern, priority: int = Tier.USER
) -> Callable[[Callable[..., Value | None]], Fusion]:
    """Make a fusion that replaces each match by the value that a function builds.

    The function gets the named values as keywords, and may return None to leave a match alone.
    """
    names = {part.name for part in checked(pattern).walk() if isinstance(part, OneValue)} - {""}

    def decorate(build: Callable[..., Value | None]) -> Fusion:
        made = Fusion(
            name=build.__name__,
            priority=priority,
            kind="misc_post_ops",
            patterns=(pattern,),
            replacement=build,
            module=build.__module__,
        )
        signature = inspect.signature(build)
        try:
            signature.bind(**dict.fromkeys(names))
        except TypeError:
            given = ", ".join(sorted(names)) or "nothing"
            taken = ", ".join(sorted(signature.parameters)) or "nothing"
            raise InvalidError(
                f"the pattern names {given}, but {made.name} takes {taken}"
            ) from None
        return made

    return decorate
