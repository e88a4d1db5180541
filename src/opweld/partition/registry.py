"""The fusions and rewrites that apply unless a compile names its own.

Both are turned off by name. If a registered fusion has a rewrite's name, the name means the fusion.
"""

from collections.abc import Iterable
from difflib import get_close_matches

from opweld.errors import InvalidError, require
from opweld.partition.catalogue import CATALOGUE
from opweld.partition.definition import DisabledRewrite, Engine, Fusion
from opweld.passes.catalogue import OPTIONAL, REQUIRED

__all__ = [
    "Fusion",
    "built_in",
    "chosen",
    "disable",
    "enable",
    "left_out",
    "register",
    "rewrites",
    "select",
]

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
    """Leave these fusions or rewrites out of every later compile."""
    _disabled.update(_known(names))


def enable(*names: str) -> None:
    """Undo `disable`."""
    _disabled.difference_update(_known(names))


def rewrites() -> list[str]:
    """The names of the built-in rewrites that can be turned off, in the order that they run in."""
    return list(OPTIONAL)


def select(*extra: Fusion, without: Iterable[str] = ()) -> list[Fusion]:
    """The enabled fusions, with some more and without some, for `fusions=` of one compile.

    `without` may name rewrites too. The list has an entry for each rewrite that is turned off.
    """
    unwanted = _disabled.union(_known([without] if isinstance(without, str) else without))
    fusions = {name: f for name, f in _registered.copy().items() if name not in unwanted}
    fusions |= {fusion.name: fusion for fusion in _checked(extra)}
    off = [DisabledRewrite(n) for n in OPTIONAL if n in unwanted and n not in _registered]
    return _by_priority([*fusions.values(), *off])


def chosen(fusions: Iterable[Fusion] | None, engine: Engine = "cpu") -> list[Fusion]:
    """What a `fusions=` argument comes to on an engine, in the order that they choose in."""
    given = select() if fusions is None else _by_priority(_checked(fusions))
    return [fusion for fusion in given if fusion.engine in ("any", engine)]


def built_in(without: Iterable[str] = ()) -> list[Fusion]:
    """What a compile gets if nothing is registered. A name that is no longer known is ignored."""
    unwanted = set(without)
    fusions = [fusion for fusion in CATALOGUE if fusion.name not in unwanted]
    return chosen([*fusions, *(DisabledRewrite(name) for name in OPTIONAL if name in unwanted)])


def left_out(fusions: list[Fusion]) -> tuple[str, ...] | None:
    """The names for which `built_in` gives this list, if there are any such."""
    off = [fusion.name for fusion in fusions if isinstance(fusion, DisabledRewrite)]
    names = (*(fusion.name for fusion in built_in() if fusion not in fusions), *off)
    kept, usual = (
        [fusion for fusion in each if not isinstance(fusion, DisabledRewrite)]
        for each in (fusions, built_in(names))
    )
    return names if kept == usual else None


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
        if name in _registered or name in OPTIONAL:
            continue
        if name in REQUIRED:
            raise InvalidError(f"the rewrite {name!r} cannot be turned off: {REQUIRED[name]}")
        if name == "compress_weights":
            raise InvalidError(f"the rewrite {name!r} runs only on request; leave `weights` unset")
        close = get_close_matches(str(name), [*_registered, *OPTIONAL], 1)
        hint = f" (did you mean {close[0]!r}?)" if close else ""
        known = f"the fusions are {', '.join(_registered)}; the rewrites are {', '.join(OPTIONAL)}"
        raise InvalidError(f"there is no fusion {name!r}{hint}; {known}")
    return names
