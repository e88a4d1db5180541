"""Build a block while a model is imported: its statements, and the symbols that they bind."""

from __future__ import annotations

from collections import ChainMap, Counter
from collections.abc import Hashable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace

from opweld.control.blocks import Block, HostOp, Statement
from opweld.control.sequences import KnownSequence, OnContainers, make_sequence
from opweld.control.statements import BindShapes, ReadSizes
from opweld.ir.containers import VARIES, Container
from opweld.ir.graph import Key, TensorType, Value, next_serial
from opweld.tensor.dims import Atom, Computed, Dim, Sym, at_most, atoms_of
from opweld.tensor.shapes import Assumption, assuming

_HOPELESS = "hopeless"  # the pin that a broken hope sets


@dataclass
class ImportState:
    """What the builders of all of a model's blocks share.

    A *pin* gives a computed size as a number. The block checks it, as it does any assumption.
    """

    pins: Mapping[str, int]
    names: Counter[str] = field(default_factory=Counter)
    node_count: int = 0
    deciding: list[Value] = field(default_factory=list)  # read as sizes or as conditions
    identities: dict[Hashable, int] = field(default_factory=dict)  # of values, for `sizes.py`


class BlockBuilder:
    def __init__(self, state: ImportState, outer: BlockBuilder | None = None) -> None:
        self.state = state
        self.origin: str = outer.origin if outer else "the model"
        self.statements: list[Statement] = []
        self.assumptions: list[Assumption] = []  # all of the block's own, in order
        # What has been worked out here holds in nested blocks too, but not after this one.
        self.memo: ChainMap[Hashable, object] = outer.memo.new_child() if outer else ChainMap()
        self._first_serial, self._attached = next_serial(), 0
        self._symbols: set[Atom] = set()

    def nested(self) -> BlockBuilder:
        return BlockBuilder(self.state, self)

    @contextmanager
    def converting(self, origin: str) -> Iterator[None]:
        """Attribute what is made and assumed meanwhile to one op of the model."""
        outer, self.origin = self.origin, origin
        self.state.node_count += 1
        try:
            with assuming(origin, passes_on=False) as found:
                yield
        finally:
            self.origin = outer
        self.assumptions += found

    # ---- Sizes ----

    def new_name(self) -> str:
        """One such as "nonzero2", which each import of the model gives to the same size."""
        stem = self.origin.split()[0].lower()
        self.state.names[stem] += 1
        return f"{stem}{self.state.names[stem]}"

    def new_symbol(self, nonnegative: bool = True) -> Computed:
        self._symbols.add(symbol := Computed(self.new_name(), nonnegative))
        return symbol

    def read(self, value: Value, positions: Sequence[int], nonnegative: bool) -> list[Dim]:
        """Some elements of an integer tensor, by their flat positions, as sizes."""
        symbols = [self.new_symbol(nonnegative) for _ in positions]
        self.state.deciding.append(value)
        self._append(ReadSizes(symbols=dict(zip(positions, symbols, strict=True))), [value])
        return [self._pinned(symbol) for symbol in symbols]

    def guess(self, name: str, size: Dim, likely: int) -> int:
        """Go on as if `size` were this number. A run that finds another has it pinned to that."""
        number = self.state.pins.get(name, likely)
        self.assumptions.append(Assumption(size, number, True, self.origin, pin=name))
        return number

    def hopes(self, a: Dim, b: Dim) -> bool:
        """Go on as if `a <= b`. A run that finds otherwise gets a program that hopes nothing."""
        if at_most(a, b):
            return True
        if _HOPELESS in self.state.pins or isinstance(a - b, int):
            return False
        self.assumptions.append(Assumption(a, b, False, self.origin, pin=_HOPELESS))
        return True

    def _pinned(self, symbol: Computed) -> Dim:
        return self.guess(symbol.name, symbol, 0) if symbol.name in self.state.pins else symbol

    def exported(self, kind: TensorType) -> TensorType:
        """The type as it is seen outside this block, where its own symbols mean nothing."""

        def is_local(size: Dim) -> bool:
            return isinstance(size, Sym) and not self._symbols.isdisjoint(atoms_of(size))

        return replace(kind, shape=tuple(VARIES if is_local(n) else n for n in kind.shape))

    # ---- Statements ----

    def emit(
        self,
        op: HostOp,
        operands: Sequence[Value],
        types: Sequence[TensorType],
        new_symbols: Sequence[Computed] = (),
    ) -> list[Value]:
        """Add a statement. Its results bind `new_symbols`, and one for each size that `VARIES`."""
        operands = list(map(self._stored, operands))
        at = len(self.statements)
        self._append(op, operands)
        results = self.parameters(types, new_symbols)
        self.statements[at] = replace(self.statements[at], results=tuple(results))
        return results

    def parameters(
        self, types: Sequence[TensorType], new_symbols: Sequence[Computed] = ()
    ) -> list[Value]:
        """Values that come from outside any graph, with a statement that takes their shapes."""
        named = {
            at: tuple(self.new_symbol() if size == VARIES else size for size in kind.shape)
            for at, kind in enumerate(types)
            if not isinstance(kind, Container)
        }
        pairs = (zip(types[at].shape, shape, strict=True) for at, shape in named.items())
        fresh = [new for pair in pairs for old, new in pair if old == VARIES]
        symbols = [symbol for symbol in (*new_symbols, *fresh) if isinstance(symbol, Computed)]
        values = [Value(kind) for kind in types]
        if named:
            op = BindShapes(shapes=tuple(named.values()), symbols=frozenset(symbols))
            self._append(op, [values[at] for at in named])
        pinned: dict[Dim, Dim] = {symbol: self._pinned(symbol) for symbol in symbols}
        for at, shape in named.items():
            values[at].type = replace(types[at], shape=tuple(pinned.get(n, n) for n in shape))
        return values

    def finish(self, inputs: Mapping[Key, Value], outputs: Mapping[Key, Value]) -> Block:
        outputs = {key: self._stored(value) for key, value in outputs.items()}
        return Block(
            inputs=dict(inputs),
            statements=tuple(self.statements),
            outputs=outputs,
            assumptions=tuple(self.assumptions[self._attached :]),
            first_serial=self._first_serial,
        )

    def _stored(self, value: Value) -> Value:
        if not isinstance(value, KnownSequence):
            return value
        return self.emit(OnContainers(function=make_sequence), value.items, [value.type])[0]

    def _append(self, op: HostOp, operands: Sequence[Value]) -> None:
        made, self._attached = tuple(self.assumptions[self._attached :]), len(self.assumptions)
        self.statements.append(
            Statement(op=op, operands=tuple(operands), origin=self.origin, assumptions=made)
        )
