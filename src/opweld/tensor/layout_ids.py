"""Opaque layout ids: a number that stands for a layout, for as long as the process lives.

The low bits of an id name the backend that owns the layout, and the rest count that backend's
layouts.
"""

import numbers

from opweld.errors import InvalidError
from opweld.support.locks import new_lock
from opweld.tensor.layout import Layout
from opweld.tensor.shapes import brief

BACKEND_BITS = 4
BACKENDS = {1: "cpu"}  # none is 0, so that a zeroed field is never a valid id
_CPU = 1

_lock = new_lock()
_ids: dict[Layout, int] = {}
_layouts: dict[int, Layout] = {}


def layout_id(layout: Layout) -> int:
    """The id of this layout and of every layout equal to it."""
    if not isinstance(layout, Layout):
        raise InvalidError(f"only a Layout has a layout id, not {brief(layout)}")
    if not isinstance(layout.nbytes, int):
        raise InvalidError(f"{layout} has unknown sizes, and so no layout id")
    with _lock:
        found = _ids.setdefault(layout, len(_ids) << BACKEND_BITS | _CPU)
        _layouts.setdefault(found, layout)
    return found


def layout_of(id: int) -> Layout:
    """The layout that an id stands for."""
    if not isinstance(id, numbers.Integral) or id not in _layouts:
        rule = "an id is valid only in the process that made it"
        raise InvalidError(f"no layout has the id {brief(id)}; {rule}")
    return _layouts[id]


def backend_of(id: int) -> str:
    """The name of the backend that owns a layout id."""
    layout_of(id)
    return BACKENDS[id % (1 << BACKEND_BITS)]
