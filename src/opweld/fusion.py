"""Extend the compiler with your own ops and patterns, and check the result. See docs/fusion.md."""

from collections.abc import Iterable, Mapping
from typing import Any

from opweld.compiler.verify import Verdict
from opweld.formula import operators as maths
from opweld.frontends.instance import instance
from opweld.ir.op import Pointwise, View
from opweld.match.patterns import (
    anything,
    branches,
    context,
    either,
    exposed,
    feeders,
    having,
    named,
    op,
    optional,
    repeat,
    resume,
    subgraph,
)
from opweld.ops.custom import pointwise
from opweld.partition.catalogue import post_ops
from opweld.partition.definition import Fusion, Tier, define, replacing
from opweld.partition.registry import disable, enable, register, rewrites, select

__all__ = [
    "Fusion",
    "Pointwise",
    "Tier",
    "View",
    "anything",
    "branches",
    "context",
    "define",
    "disable",
    "either",
    "enable",
    "exposed",
    "feeders",
    "having",
    "maths",
    "named",
    "op",
    "optional",
    "pointwise",
    "post_ops",
    "register",
    "repeat",
    "replacing",
    "resume",
    "rewrites",
    "select",
    "subgraph",
    "verify",
]


def verify(
    source: object,
    inputs: Mapping[Any, object],
    *,
    fusions: Iterable[Fusion] | None = None,
    tolerance: float | None = None,
) -> Verdict:
    """Compile a model, and compare it with the op-by-op reference on these inputs.

    The verdict is true if they agree. If not, its `culprit` is the first op that differs.
    """
    return instance(source, inputs).verify(fusions, tolerance)
