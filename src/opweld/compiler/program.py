"""What `opweld.compile` returns."""

from __future__ import annotations

import os
from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, Protocol

from opweld.errors import InvalidError, UnsupportedError
from opweld.ir.graph import Key, TensorType
from opweld.runtime.timeline import recording, steady_sizes
from opweld.support.imports import importing
from opweld.tensor.dtypes import Array
from opweld.tensor.size_text import SizeSpeller, sized_text

if TYPE_CHECKING:
    from opweld.compiler.report.explanation import Explanation
    from opweld.compiler.report.profile import Profile
    from opweld.compiler.state import State
    from opweld.runtime.executable import Step


def no_state() -> InvalidError:
    return InvalidError("this program keeps no state; compile it with state={input: output}")


class Origin(Protocol):
    """What a program was made from."""

    def reduce(self) -> tuple[Any, ...]:
        """What the program's `__reduce__` returns."""

    def save(self, program: Program, path: str | os.PathLike[str], isa: str | None) -> None: ...


class Program:
    """Made by `opweld.compile`. Any number of threads may run it at once, and it pickles."""

    origin: Origin | None = None

    def __init__(self, inputs: dict[Key, TensorType], outputs: dict[Key, TensorType]) -> None:
        self.inputs, self.outputs = inputs, outputs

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

    def new_state(self, initial: Mapping[Any, object] | None = None) -> State:
        """The memory of one conversation or stream, for a program compiled with `state=`.

        Tensors begin as in `initial`, or else as zeros, with no positions where they grow.
        """
        raise no_state()

    def run(
        self,
        inputs: Mapping[Any, object],
        out: Mapping[Any, Array] | None = None,
        state: State | None = None,
    ) -> dict[Any, Array]:
        """Compute the outputs, into the arrays of `out` where it has them, and advance `state`.

        Results belong to the caller: a later run never overwrites them.
        """
        raise NotImplementedError

    def profile(
        self, inputs: Mapping[Any, object], seconds: float = 1.0, state: State | None = None
    ) -> Profile:
        """Run for about that long, and say where the time went. Print the result."""
        return self._profile(lambda: self.run(inputs, state=state), seconds)

    def _profile(self, run: Callable[[], object], seconds: float) -> Profile:
        with importing():
            from opweld.compiler.report.profile import profile  # only now: it plans kernels
        run()  # so that the explanation is of the program that these inputs get
        return profile(run, self.steps, self.explanation, seconds)

    def explanation_for(self, inputs: Mapping[Any, object]) -> Explanation:
        """Run once, and explain the program that ran, with the sizes of that run as numbers."""
        with recording() as timelines:
            self.run(inputs)
        return self.explanation.at(steady_sizes(timelines))

    def explain(self) -> str:
        """Each partition with its pattern, kernels and layouts, and each refusal with why."""
        return str(self.explanation)

    def save(self, path: str | os.PathLike[str], isa: str | None = None) -> None:
        """Write one file for `opweld.load`, with the model and all that has been compiled so far.

        With `isa`, such as "avx2", the code is for any CPU with that instruction set.
        """
        self._origin("saved").save(self, path, isa)

    def __reduce__(self) -> tuple[Any, ...]:
        return self._origin("pickled").reduce()

    def _origin(self, verb: str) -> Origin:
        if self.origin is None:
            raise UnsupportedError(f"only a program that `opweld.compile` made can be {verb}")
        return self.origin

    def __repr__(self) -> str:
        speller = SizeSpeller({str(key): kind.shape for key, kind in self.inputs.items()}, {})
        ports = sized_text(lambda: f"{self.inputs} -> {self.outputs}")
        return f"<opweld.Program {speller.text(ports)}>"

    def _repr_html_(self) -> str:
        return self.explanation._repr_html_()
