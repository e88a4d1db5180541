"""Check a caller's inputs against a graph, and learn its symbolic sizes from them."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np

from opweld.errors import InvalidError, require
from opweld.ir.containers import Container, is_optional, is_sequence
from opweld.ir.graph import IRGraph, Key, TensorType, Value
from opweld.ir.nearest_sizes import nearest_sizes, symbols_of
from opweld.ir.text import as_text, string
from opweld.support.imports import importing
from opweld.tensor.dims import Atom, Computed, Shape, Symbol, SymbolValues, atoms_of
from opweld.tensor.dtypes import Array, DType
from opweld.tensor.evaluation import resolve, substitute
from opweld.tensor.shapes import Assumption, show
from opweld.tensor.size_text import is_meaningful

MOST_LISTED = 12  # names in a message
MOST_SHAPES = 3  # of inputs in a message: a decoder has dozens


class ShapeError(InvalidError):
    """The sizes do not suit this graph, though they might suit the model that it came from.

    Most such errors only lead to another program, so the `advice` is worked out when it is read.
    """

    def __init__(
        self,
        message: str,
        rule: Assumption | None = None,
        sizes: SymbolValues | None = None,
        signature: "Signature | None" = None,
    ) -> None:
        super().__init__(message)
        self.rule, self.sizes, self.signature = rule, sizes or {}, signature

    @property
    def advice(self) -> str:
        """A clause to end a message with, or nothing."""
        return self.signature.advice(self.rule, self.sizes) if self.signature and self.rule else ""

    def __str__(self) -> str:
        message, advice = super().__str__(), self.advice
        return message.removesuffix(advice) + advice  # `blaming` copies it into the message


class Signature:
    def __init__(self, graph: IRGraph) -> None:
        self.inputs = {key: value.type for key, value in graph.inputs.items()}
        self.assumptions = graph.assumptions
        self._has_containers = any(isinstance(kind, Container) for kind in self.inputs.values())
        # Inputs of one shape are checked together, and a decoder has dozens.
        self._alike: dict[Shape, list[int]] = {}
        self._sources: dict[Atom, tuple[int, int]] = {}  # the input and axis that give each symbol
        for at, tensor in enumerate(self.inputs.values()):
            if not isinstance(tensor, Container):
                self._alike.setdefault(tensor.shape, []).append(at)
                for axis, dim in enumerate(tensor.shape):
                    if isinstance(dim, Symbol):
                        self._sources.setdefault(dim, (at, axis))

    @classmethod
    def of(
        cls, inputs: Mapping[Key, TensorType], assumptions: Sequence[Assumption] = ()
    ) -> "Signature":
        values = {key: Value(tensor) for key, tensor in inputs.items()}
        return cls(IRGraph(values, {}, assumptions=assumptions))

    def accept(
        self, inputs: Mapping[Key, object], sizes: SymbolValues | None = None
    ) -> tuple[list[Array], SymbolValues]:
        """A segment of a larger program is given its `sizes`."""
        arrays = self.arrays(inputs)
        if sizes is None:
            sizes = self.symbols(map(shape_of, arrays))
        self.check(sizes)
        return arrays, sizes

    def arrays(self, inputs: Mapping[Key, object]) -> list[Array]:
        """The inputs in order, as arrays of the right types."""
        if type(inputs) is not dict and not isinstance(inputs, Mapping):  # the first is faster
            names, kind = _listed(self.inputs), type(inputs).__name__
            raise InvalidError(f"inputs must be a dict with the keys {names}, not a {kind}")
        if inputs.keys() != self.inputs.keys():
            check_names(inputs, self.inputs, "input")
            missing = [f"{k!r} ({t})" for k, t in self.inputs.items() if k not in inputs]
            raise InvalidError(f"missing input {', '.join(missing)}")
        if self._has_containers:
            return [_as_any(key, inputs[key], kind) for key, kind in self.inputs.items()]
        return [as_array(key, inputs[key], tensor.dtype) for key, tensor in self.inputs.items()]

    def symbols(self, input_shapes: Iterable[tuple[int, ...]]) -> dict[Atom, int]:
        """The value of each symbol, given the shape of each input."""
        shapes = list(input_shapes)
        try:
            sizes = {symbol: shapes[at][axis] for symbol, (at, axis) in self._sources.items()}
        except IndexError:
            raise self._mismatch(shapes, {}) from None
        for shape, positions in self._alike.items():
            wanted = tuple([resolve(dim, sizes.__getitem__) for dim in shape])
            if any([shapes[at] != wanted for at in positions]):  # noqa: C419 - a list is faster
                raise self._mismatch(shapes, sizes)
        return sizes

    def check(self, sizes: SymbolValues) -> None:
        """Raise the error for the first assumption that does not hold."""
        for rule in self.assumptions:
            if not rule.holds(sizes):
                raise self.refusal(rule, sizes)

    def refusal(self, rule: Assumption, sizes: SymbolValues) -> ShapeError:
        """The error for a broken rule: the inputs that it is about, and the numbers in it."""
        left, right = (resolve(side, sizes.__getitem__) for side in (rule.left, rule.right))
        if rule.exact and rule.pin:  # the numbers of a guess are often truths, not sizes
            need = "another case than the one that was compiled"
        elif rule.exact:
            need = f"equal sizes, but gets {left} and {right}"
        elif isinstance(rule.left, int):
            need = f"a size of at least {left}, but gets {right}"
        else:
            need = f"a size of at most {right}, but gets {left}"
        symbols = symbols_of(rule)
        facts = [f"{s} is {sizes[s]}" for s in symbols if s not in self._given]
        if shapes := self.shapes(symbols, sizes):
            facts.insert(0, having_shapes(shapes))
        lead = f"{' and '.join(facts)}, where " if facts else ""
        return ShapeError(f"{lead}{rule.origin} needs {need}", rule, dict(sizes), self)

    def advice(self, rule: Assumption, sizes: SymbolValues) -> str:
        """The nearest shapes that meet the assumptions, if the inputs alone break this one."""
        if not all(symbol in self._given for symbol in symbols_of(rule)):
            return ""
        known = {symbol: sizes[symbol] for symbol in self._given if symbol in sizes}
        choices = []
        for found in nearest_sizes(self.assumptions, known, known):
            changed = [symbol for symbol in found if found[symbol] != sizes[symbol]]
            choices.append(self.shapes(changed, found))
        if not choices or not all(choices):
            return ""
        culprits = self.shapes(symbols_of(rule), sizes).keys()
        texts = [
            show(*each.values())
            if len(each) == 1 and each.keys() == culprits
            else " with ".join(f"{key!r} {show(shape)}" for key, shape in each.items())
            for each in choices
        ]
        subject = "shape that works is" if len(texts) == 1 else "shapes that work are"
        return f"; the nearest {subject} {' and '.join(texts)}"

    @property
    def _given(self) -> list[Atom]:
        """The symbols that the caller's inputs fix."""
        return [symbol for symbol in self._sources if not isinstance(symbol, Computed)]

    def shapes(self, symbols: Iterable[Atom], sizes: SymbolValues) -> dict[Key, Shape]:
        """Those of the inputs that give these symbols."""
        inputs, given = list(self.inputs.items()), self._given
        sources = sorted({self._sources[symbol][0] for symbol in symbols if symbol in given})
        chosen = (inputs[at] for at in sources)
        return {key: tuple(substitute(n, sizes) for n in kind.shape) for key, kind in chosen}

    def _mismatch(self, shapes: list[tuple[int, ...]], sizes: SymbolValues) -> InvalidError:
        pairs = zip(self.inputs.items(), shapes, strict=True)
        given = [(key, t, shape) for (key, t), shape in pairs if not isinstance(t, Container)]
        for key, tensor, shape in given:
            if len(shape) != tensor.rank:
                return InvalidError(misshapen(key, shape, tensor.shape))
        key, tensor, shape, dim = next(
            (key, tensor, shape, dim)
            for key, tensor, shape in given
            for dim, size in zip(tensor.shape, shape, strict=True)
            if resolve(dim, sizes.__getitem__) != size
        )
        if isinstance(dim, int):
            return ShapeError(misshapen(key, shape, tensor.shape))
        wanted = tuple(resolve(size, sizes.__getitem__) for size in tensor.shape)
        others = self.shapes(atoms_of(dim), sizes)
        others.pop(key, None)
        because = f" when {having_shapes(others)}" if others else ""
        return ShapeError(misshapen(key, shape, wanted) + because)


def having_shapes(shapes: Mapping[Key, Shape]) -> str:
    """As in "input 'x' has shape [2, 3]"."""
    clauses = [f"input {key!r} has shape {show(shape)}" for key, shape in shapes.items()]
    more = f" (of {len(clauses)} inputs)" if len(clauses) > MOST_SHAPES else ""
    return " and ".join(clauses[:MOST_SHAPES]) + more


def where_it_fails(shapes: Mapping[Key, Shape]) -> str:
    """The start of an error that the model raises for inputs of these shapes."""
    return f"{having_shapes(shapes)}, where the model fails: " if shapes else ""


def shape_of(given: Any) -> tuple[int, ...]:
    """A sequence or an absent optional has none."""
    return getattr(given, "shape", ())


def check_names(given: Iterable[Key], known: Mapping[Key, object], noun: str) -> None:
    for key in given:
        if key not in known:
            with importing():
                from difflib import get_close_matches
            close = get_close_matches(str(key), [k for k in known if isinstance(k, str)], 1)
            hint = f" (did you mean {close[0]!r}?)" if close else ""
            choices = f"the {noun}s are {_listed(known)}"
            raise InvalidError(f"there is no {noun} {key!r}{hint}; {choices}")


def _as_any(key: Key, value: Any, kind: TensorType) -> Any:
    if value is None and is_optional(kind):
        return None
    if not is_sequence(kind):
        return as_array(key, value, kind.dtype)
    require(isinstance(value, list | tuple), f"input {key!r} is a {kind}; give a list of arrays")
    return tuple(as_array(key, item, kind.dtype) for item in value)


def as_array(key: Key, value: Any, dtype: DType) -> Array:
    """An array of the given type. Other types are converted where that loses nothing."""
    if dtype is string:
        return as_text(key, value)
    if type(value) is np.ndarray and value.dtype == dtype.numpy:
        return value
    masked = isinstance(value, np.ndarray) and hasattr(value, "mask")  # numpy.ma is slow to import
    require(not masked, f"input {key!r} is a masked array; say what to put there with .filled()")
    try:
        array = _numpy(value)
        require(array.dtype.kind in "biufV", f"it holds {array.dtype}")
        with np.errstate(all="ignore"):
            converted = array.astype(dtype.numpy, copy=False)
            # Python's floats have no width of their own, so they may round.
            literal = dtype.is_float and not hasattr(value, "dtype")
            lossless = converted is array or literal or _same_values(array, converted)
    except (TypeError, ValueError, RuntimeError, BufferError, OverflowError) as error:
        raise InvalidError(f"input {key!r} is not an array of numbers: {error}") from None
    require(
        lossless,
        f"input {key!r} is {array.dtype}, and its values do not fit {dtype}; "
        f"convert it with .astype('{dtype.numpy}')",
    )
    return converted


def _same_values(given: Array, converted: Array) -> bool:
    """NumPy compares a 64-bit integer with a float as two floats, so the way back counts too."""
    if given.itemsize < 8 and np.can_cast(given.dtype, converted.dtype):
        return True
    same = (converted == given) & (converted.astype(given.dtype) == given)
    return bool(np.all(same | ((converted != converted) & (given != given))))


def _numpy(value: Any) -> Array:
    if hasattr(value, "detach"):
        value = value.detach()  # torch shares no tensor that needs gradients
        value = value.float() if "bfloat16" in str(value.dtype) else value  # NumPy lacks it
    foreign = hasattr(value, "__dlpack__") and not isinstance(value, np.ndarray)
    return np.from_dlpack(value) if foreign else np.asarray(value)


def misshapen(key: Key, shape: Shape, wanted: Shape) -> str:
    sizes = ["?" if isinstance(n, Symbol) and not is_meaningful(n) else n for n in wanted]
    return f"{having_shapes({key: shape})}, but the model takes {show(sizes)}"


def _listed(keys: Iterable[Key]) -> str:
    names = list(map(repr, keys))
    more = [f"and {len(names) - MOST_LISTED:,} more"] * (len(names) > MOST_LISTED)
    return ", ".join(names[:MOST_LISTED] + more) or "none"
