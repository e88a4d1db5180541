"""Attributes as oneDNN spells them, to and from ops."""

from collections.abc import Mapping
from difflib import get_close_matches
from typing import Any, get_args

from opweld.errors import InvalidError, UnsupportedError, require
from opweld.ir.attributes import REQUIRED, Attribute
from opweld.ir.graph import KINDS
from opweld.ir.op import Op
from opweld.tensor.logical import MAX_RANK

# oneDNN fills a list that was never set with one neutral entry for each possible axis.
NEUTRAL = {"strides": 1, "dilations": 1, "pads_begin": 0, "pads_end": 0, "output_padding": 0}
TRUTHS = {"0": False, "1": True, "false": False, "true": True}


def current_kind(kind: str) -> str:
    """Before version 3, the gradients were called Backprop, and weights were filters."""
    kind = kind.replace("BackpropFilters", "BackwardWeights").replace("Backprop", "Backward")
    if kind not in KINDS:
        names = {name.lower(): name for name in KINDS}
        close = get_close_matches(kind.lower(), names, 1)
        hint = f"did you mean {names[close[0]]}?" if close else "use Wildcard for an op you run"
        raise InvalidError(f"there is no op kind {kind!r}; {hint}")
    return kind


def make_op(kind: str, attrs: Mapping[str, Any]) -> Op:
    cls = KINDS[current_kind(kind)]
    if kind == "Wildcard":  # whatever it carries is the caller's business
        return cls()
    given = {}
    for name, value in attrs.items():
        attribute = cls.attributes.get(name)
        if attribute and _is_unset(name, value):
            if attribute.default is not REQUIRED:
                continue
            value = value[: _spatial_rank(attrs)]
        given[name] = _plain(attribute, value) if attribute else value
    try:
        return cls(**given)
    except InvalidError as error:  # the caller names the op in full
        raise InvalidError(str(error).removeprefix(f"{cls.__name__}: ")) from None


def as_boolean(value: object) -> bool:
    require(str(value).lower() in TRUTHS, f"{value!r} is not true, false, 1 or 0")
    return TRUTHS[str(value).lower()]


def _is_unset(name: str, value: object) -> bool:
    filled = [NEUTRAL.get(name)] * MAX_RANK
    return isinstance(value, list | tuple) and list(value) == filled


def _spatial_rank(attrs: Mapping[str, Any]) -> int:
    lists = (attrs.get(name) for name in ("kernel", *NEUTRAL))
    return min(len(entries) for entries in lists if isinstance(entries, list | tuple))


def _plain(attribute: Attribute, value: Any) -> Any:
    if attribute.annotation is bool:
        return TRUTHS.get(str(value).lower(), value)
    if attribute.name == "auto_pad" and isinstance(value, str):
        return value.lower()
    return value


def spelled(op: Op) -> dict[str, dict[str, Any]]:
    """The attributes that are not at their defaults, each with oneDNN's name for its type."""
    attrs: dict[str, dict[str, Any]] = {}
    for name, attribute in op.attributes.items():
        value = getattr(op, name)
        if value is None or value == attribute.default:
            continue
        if name == "auto_pad":
            value = value.upper()
        entries = value if isinstance(value, tuple) else (value,)
        if not all(isinstance(entry, int | float | str) for entry in entries):
            raise UnsupportedError(f"attribute {name} is {value}, which Graph JSON cannot hold")
        kind = type(entries[0]) if entries else float if _has_floats(attribute.annotation) else int
        word = {bool: "bool", int: "s64", float: "f32", str: "string"}[kind]
        if isinstance(value, tuple):
            attrs[name] = {"type": f"{word}[]", "value": list(value)}
        else:
            attrs[name] = {"type": word, "value": int(value) if kind is bool else value}
    return attrs


def _has_floats(annotation: object) -> bool:
    return annotation is float or any(map(_has_floats, get_args(annotation)))
