"""The fusions that apply unless a compile names its own."""

from collections.abc import Iterable
from difflib import get_close_matches

from opweld.errors import InvalidError, require
from opweld.partition.catalogue import CATALOGUE
from opweld.partition.definition import Engine, Fusion

__all__ = ["Fusion", "chosen", "disable", "enable", "register", "select"]

_registered = {fusion.name: fusion for fusion in CATALOGUE}
_disabled: set[str] = set()


def register(fusion: Fusion) -> Fusion:
    """Use a fusion in every later compile, in place of an earlier one of yours with its name."""
    (fusion,) = _checked([fusion])
    taken = _registered.get(fusion.name) in CATALOGUE and fusion not in CATALOGUE
    require(not taken, f"{fusion.name!r} is a built-in fusion; give yours another name")
    _registered[fusion.name] = fusion
    _disabled.discard(fusion.name)
    return fusion


def disable(*names: str) -> None:
    """Leave these fusions out of every later compile."""
    _disabled.update(_known(names))


def enable(*names: str) -> None:
    _disabled.difference_update(_known(names))


def select(*extra: Fusion, without: Iterable[str] = ()) -> list[Fusion]:
    """The enabled fusions, with some more and without some, for `fusions=` of one compile."""
    unwanted = _disabled.union(_known([without] if isinstance(without, str) else without))
    fusions = {name: f for name, f in _registered.copy().items() if name not in unwanted}
    return _by_priority((fusions | {f.name: f for f in _checked(extra)}).values())


def chosen(fusions: Iterable[Fusion] | None, engine: Engine = "cpu") -> list[Fusion]:
    """What a `fusions=` argument comes to on an engine, in the order that they choose in."""
    given = select() if fusions is None else _by_priority(_checked(fusions))
    return [fusion for fusion in given if fusion.engine in ("any", engine)]


def _by_priority(fusions: Iterable[Fusion]) -> list[Fusion]:
    return sorted(fusions, key=lambda fusion: -fusion.priority)


def _checked(fusions: Iterable[Fusion]) -> list[Fusion]:
    listed = isinstance(fusions, Iterable) and not isinstance(fusions, str)
    require(listed, f"fusions is {fusions!r}; it must be a list, as from opweld.fusion.select()")
    fusions = list(fusions)
    for fusion in fusions:
        if not isinstance(fusion, Fusion):
            raise InvalidError(f"{fusion!r} is not a fusion; make one with opweld.fusion.define()")
    return fusions


def _known(names: Iterable[str]) -> list[str]:
    names = list(names)
    for name in names:
        if name not in _registered:
            close = get_close_matches(str(name), _registered, 1)
            hint = f" (did you mean {close[0]!r}?)" if close else ""
            known = ", ".join(_registered)
            raise InvalidError(f"there is no fusion {name!r}{hint}; the fusions are {known}")
    return names
