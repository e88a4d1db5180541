"""What each op means, a family a file. Every op is available here under its name."""

import importlib
import pkgutil
from collections.abc import Callable

from opweld.ir.graph import KINDS
from opweld.ir.op import Op

for _family in pkgutil.iter_modules(__path__):
    importlib.import_module(f"{__name__}.{_family.name}")

__all__ = sorted(KINDS)


def __getattr__(name: str) -> Callable[..., Op]:
    if name not in KINDS:
        raise AttributeError(f"opweld has no op {name!r}")
    return KINDS[name]
