"""The pattern language.

    op(MatMul, ...) >> optional(having(BiasAdd)) >> repeat(having(Pointwise), at_most=20)

`>>` goes on to a reader, `.of(...)` back to producers, `branches` to several readers, and `named`
with `resume` to any value seen before. Together they spell any connected graph.
"""

import operator
from collections.abc import Callable
from dataclasses import replace
from functools import reduce
from typing import Any

from opweld.errors import require
from opweld.ir.graph import Value
from opweld.ir.op import Op
from opweld.match.combinators import (
    Context,
    Either,
    Exposed,
    OneValue,
    ParallelRegion,
    Pattern,
    Repeat,
    Resume,
    checked,
)
from opweld.match.growth import Feeders, Subgraph
from opweld.match.one_op import OneOp, checked_kinds

__all__ = [
    "OneOp",
    "Pattern",
    "anything",
    "branches",
    "context",
    "either",
    "exposed",
    "feeders",
    "having",
    "named",
    "op",
    "optional",
    "repeat",
    "resume",
    "subgraph",
]

MOST_ROUNDS = 100  # each is a few frames of Python's stack


def op(kind: type[Op], **attributes: Any) -> OneOp:
    """An op that the match will replace, so the pattern must account for every attribute.

    Give each a value, a test of the node, or `...` if the replacement is right for any. An op
    with an optional input beyond those in `.of(...)`, such as a bias, does not match.
    """
    checked_kinds([kind])
    missing, unknown = kind.attributes.keys() - attributes, attributes.keys() - kind.attributes
    require(not unknown, f"{kind.__name__} has no attribute {', '.join(sorted(unknown))}")
    names = ", ".join(sorted(missing))
    require(not missing, f"a pattern for {kind.__name__} must account for {names}")
    plain = {k: tuple(v) if isinstance(v, list) else v for k, v in attributes.items()}
    return OneOp((kind,), plain)


def having(*kinds: type[Op], reads_match: bool = False) -> OneOp:
    """An op of one of these kinds or traits, or of any. It keeps its attributes as they are.

    With `reads_match`, its other inputs may be results of the match too, as in x * sigmoid(x).
    """
    return OneOp(checked_kinds(kinds) or (Op,), None, reads_match=reads_match)


def anything(test: Callable[[Value], object] | None = None) -> Pattern:
    """Any value, or any that passes the test."""
    return OneValue(test)


def named(name: str, test: Callable[[Value], object] | None = None) -> Pattern:
    """A value to refer to later. Every use of one name must meet the same value."""
    return OneValue(test, name)


def resume(name: str) -> Pattern:
    """Go on from a value that was named earlier."""
    return Resume(name)


def exposed() -> Pattern:
    """The value here may also be read outside the match, and is then one of its outputs."""
    return Exposed()


def either(*options: Pattern) -> Pattern:
    """The first option with which the whole pattern matches."""
    require(options, "either() needs at least one option")
    return Either(tuple(map(checked, options)))


def repeat(body: Pattern, *, at_least: int = 0, at_most: int) -> Pattern:
    """As many rounds as will match, giving them back one by one if the rest does not."""
    valid = 0 <= at_least <= at_most <= MOST_ROUNDS
    require(valid, f"repeat() needs 0 <= at_least <= at_most <= {MOST_ROUNDS}")
    return Repeat(checked(body), at_least, at_most)


def optional(body: Pattern) -> Pattern:
    return repeat(body, at_most=1)


def branches(first: Pattern, *others: Pattern) -> Pattern:
    """Each goes on from the entering value and ends in an output. The last one's value leaves."""
    *sides, last = map(checked, (first, *others))
    return reduce(operator.rshift, [*map(ParallelRegion, sides), last])


def context(body: Pattern) -> Pattern:
    """Ops that must come next, or within `.of(...)` before, but stay out of the match."""
    return Context(checked(body))


def subgraph(member: OneOp, *, at_most: int) -> Pattern:
    """Any graph of such ops that descends from the entering value."""
    return Subgraph(_member(member), at_most)


def feeders(member: OneOp, *, at_most: int) -> Pattern:
    """Any graph of such ops that feeds the match so far, and nothing else."""
    return Feeders(_member(member), at_most)


def _member(member: OneOp) -> OneOp:
    require(isinstance(member, OneOp), "a graph's member must be a single having() or op()")
    return replace(member, reads_match=True)
