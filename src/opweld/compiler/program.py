"""What `opweld.compile` returns."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, TypeAlias

from opweld.errors import UnsupportedError
from opweld.ir.graph import Key, TensorType
from opweld.support.imports import importing
from opweld.tensor.dtypes import Array

if TYPE_CHECKING:
    from opweld.compiler.report.explanation import Explanation
    from opweld.compiler.report.profile import Profile
    from opweld.runtime.executable import Step

Pickler: TypeAlias = Callable[[], tuple[Any, ...]]  # gives what `__reduce__` returns


class Program:
    """Made by `opweld.compile`. Any number of threads may run it at once, and it pickles."""

    def __init__(
        self,
        inputs: dict[Key, TensorType],
        outputs: dict[Key, TensorType],
        pickler: Pickler | None,
    ) -> None:
        self.inputs, self.outputs, self._pickler = inputs, outputs, pickler

    @property
    def explanation(self) -> Explanation:
        """What `explain` prints, as data."""
        raise NotImplementedError

    @property
    def steps(self) -> Sequence[Step]:
        """Its kernels, in the order of the explanation."""
        raise NotImplementedError

    def freeze(self) -> None:
        """Forbid compiling from now on. A run that needs a further program is then an error."""

    def run(
        self, inputs: Mapping[Any, object], out: Mapping[Any, Array] | None = None
    ) -> dict[Any, Array]:
        """Compute the outputs, into the arrays of `out` where it has them.

        Results belong to the caller: a later run never overwrites them.
        """
        raise NotImplementedError

    def profile(self, inputs: Mapping[Any, object], seconds: float = 1.0) -> Profile:
        """Run for about that long, and say where the time went. Print the result."""
        with importing():
            from opweld.compiler.report.profile import profile  # only now: it plans kernels
        self.run(inputs)  # so that the explanation is of the program that these inputs get
        titles = [entry.title for entry in self.explanation.entries for _ in entry.kernels]
        return profile(lambda: self.run(inputs), self.steps, titles, seconds)

    def explain(self) -> str:
        """Each partition with its pattern, kernels and layouts, and each refusal with why."""
        return str(self.explanation)

    def __reduce__(self) -> tuple[Any, ...]:
        if self._pickler is None:
            raise UnsupportedError("only a program that `opweld.compile` made can be pickled")
        return self._pickler()

    def __repr__(self) -> str:
        return f"<opweld.Program {self.inputs} -> {self.outputs}>"

    def _repr_html_(self) -> str:
        return self.explanation._repr_html_()
