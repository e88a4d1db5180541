"""What is constant: whatever no run-time input can reach, and so can be computed while compiling.

The rule is the same for the values of a graph and for the kernels of a program.
"""

from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, MutableMapping
from typing import Generic, TypeVar
from weakref import WeakKeyDictionary

from opweld.ir.graph import Value

T = TypeVar("T", bound=Hashable)


class ConstantAnalysis(Generic[T]):
    """Each item is looked into once. Dependencies may form cycles."""

    def __init__(
        self, sources: Callable[[T], Iterable[T] | None], answers: MutableMapping[T, bool]
    ) -> None:
        """`sources` gives what an item depends on, or None if it is itself a run-time input.
        `answers` is the empty table that results are kept in."""
        self._sources, self._is_constant = sources, answers

    def __call__(self, item: T) -> bool:
        if item not in self._is_constant:
            self._analyse(item)
        return self._is_constant[item]

    def _analyse(self, root: T) -> None:
        """Collect what `root` depends on, and then spread "varies" forward from the inputs."""
        found, pending = {root: True}, [root]
        dependents, varying = defaultdict[T, list[T]](list), list[T]()
        while pending:
            sources = self._sources(item := pending.pop())
            if sources is None:
                varying.append(item)
            for source in sources or ():
                known = self._is_constant.get(source)
                if known is False:
                    varying.append(item)
                elif known is None:
                    dependents[source].append(item)
                    if source not in found:
                        found[source] = True
                        pending.append(source)
        while varying:
            found[item := varying.pop()] = False
            varying += dependents.pop(item, [])
        self._is_constant.update(found)


def _operands(value: Value) -> Iterable[Value] | None:
    if value.producer:
        return value.producer.inputs
    return None if value.constant is None else ()


# Whether a value depends on the contents of no graph input. It may still depend on their sizes.
is_constant = ConstantAnalysis(_operands, WeakKeyDictionary())
