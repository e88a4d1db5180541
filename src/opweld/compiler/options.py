"""How to compile a model."""

from __future__ import annotations

import sys
from collections.abc import Callable, Collection, Hashable, Iterable, Mapping
from numbers import Integral
from typing import TYPE_CHECKING, Any, NamedTuple

from opweld.errors import require
from opweld.runtime.limits import thread_count
from opweld.support.imports import importing

if TYPE_CHECKING:
    from opweld.partition.registry import Fusion

COMPRESSIONS = ("bf16", "int8", "int4")
FPMATH_MODES = ("strict", "bf16", "f16", "tf32", "any")

Progress = Callable[[int, int], None]  # kernels compiled, and kernels in all


class Options(NamedTuple):
    """Saved programs store these by name, so a new one needs a default that changes nothing."""

    threads: int | None = None  # if the caller left it open, so does a pickle
    weights: str | None = None
    activations: str | None = None
    fpmath_mode: str | None = None
    skip_padding: bool = False
    state: tuple[tuple[Any, Any], ...] = ()  # inputs, each with the output that it is fed from
    last_rows: tuple[Any, ...] = ()  # outputs of which only the last position is wanted
    seed: int | None = None
    outputs: tuple[Any, ...] | None = None
    without: tuple[str, ...] = ()  # built-in fusions and rewrites
    fusions: list[Fusion] | None = None  # only if the list is not the built-in one, less some

    @classmethod
    def of(cls, fusions: Iterable[Fusion] | None = None, **given: Any) -> Options:
        """From a caller's arguments, and the fusions that are registered now."""
        options = cls(**given)
        if options.threads is not None:
            options = options._replace(threads=thread_count(options.threads))
        if (seed := options.seed) is not None:
            valid = isinstance(seed, Integral) and 0 <= seed < 2**63
            require(valid, f"seed is {seed!r}; it must be a whole number from 0 to 2**63 - 1")
            options = options._replace(seed=int(seed))
        require(
            options.weights in (None, *COMPRESSIONS),
            f"weights is {options.weights!r}; it must be one of {', '.join(COMPRESSIONS)}",
        )
        valid = options.activations in (None, "int8")
        require(valid, f"activations is {options.activations!r}; it must be int8 or None")
        mode, modes = options.fpmath_mode, ", ".join(FPMATH_MODES)
        require(mode in (None, *FPMATH_MODES), f"fpmath_mode is {mode!r}; use one of {modes}")
        skips = options.skip_padding
        require(skips in (False, True), f"skip_padding is {skips!r}; it must be True or False")
        options = options._replace(state=_pairs(given.get("state")))
        if (outputs := options.outputs) is not None:
            valid = (
                isinstance(outputs, Collection)
                and not isinstance(outputs, str)
                and len(outputs) > 0
                and all(isinstance(name, Hashable) for name in outputs)
            )
            require(valid, f"outputs is {outputs!r}; it must be a list of one or more names")
            kept = dict(options.state).values()
            options = options._replace(outputs=tuple(dict.fromkeys([*outputs, *kept])))
        if fusions is None and "opweld.partition.registry" not in sys.modules:
            return options  # nothing can have been registered, and a stored program needs no more
        with importing():
            from opweld.partition.registry import chosen, left_out
        if (without := left_out(listed := chosen(fusions))) is None:
            return options._replace(fusions=listed)
        return options._replace(without=without)

    @property
    def of_code(self) -> Options:
        """Those that a compiled program cannot be run without."""
        return self._replace(threads=None, seed=None)


def _pairs(state: object) -> tuple[tuple[Any, Any], ...]:
    if state is None:
        return ()
    fix = "it must be a dict from input names to output names"
    valid = isinstance(state, Mapping) and all(isinstance(x, Hashable) for x in state.values())
    require(valid, f"state is a {type(state).__name__}; {fix}")
    assert isinstance(state, Mapping)
    return tuple(state.items())
