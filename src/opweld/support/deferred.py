"""A part of a pickle that is unpickled only when it is first used."""

import pickle
from typing import Any, Generic, TypeVar

from opweld.support.cached import cached_property
from opweld.support.imports import importing

T = TypeVar("T")


class Deferred(Generic[T]):
    """For what a run does not need, and what would cost time or imports to load."""

    def __init__(self, value: T) -> None:
        vars(self)["value"] = value

    @cached_property
    def value(self) -> T:
        with importing():
            found: T = pickle.loads(vars(self)["pickled"])
        return found

    def __getstate__(self) -> dict[str, Any]:
        return {"pickled": vars(self).get("pickled") or pickle.dumps(self.value)}
