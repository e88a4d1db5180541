"""Einstein summation, as one matrix product for each operand after the first."""

import re
from collections.abc import Sequence
from dataclasses import dataclass

from opweld import ops
from opweld.errors import require
from opweld.frontends.decompositions.tensors import narrow
from opweld.ir.graph import Value
from opweld.tensor.dims import Dim, product
from opweld.tensor.shapes import broadcast, may_equal, show

_TERM = r"[a-zA-Z]*(\.\.\.[a-zA-Z]*)?"


@dataclass(frozen=True)
class _Term:
    value: Value
    labels: str

    def sizes(self, labels: str) -> list[Dim]:
        return [self.value.shape[self.labels.index(label)] for label in labels]

    def arranged(self, labels: str) -> Value:
        return self.value.transpose(*map(self.labels.index, labels))

    def keeping(self, needed: str) -> "_Term":
        """Summed over every other label."""
        axes = [axis for axis, label in enumerate(self.labels) if label not in needed]
        kept = "".join(label for label in self.labels if label in needed)
        return _Term(ops.ReduceSum(axes=axes)(self.value), kept) if axes else self

    def without_repeats(self) -> "_Term":
        """A label that occurs twice takes the diagonal."""
        for label in self.labels:
            if self.labels.count(label) > 1:
                first, last = self.labels.index(label), self.labels.rindex(label)
                others = [axis for axis in range(len(self.labels)) if axis not in (first, last)]
                moved = self.value.transpose(*others, first, last)
                *outer, size, again = moved.shape
                require(may_equal(size, again), f"label {label} is both {size} and {again} long")
                line = _diagonal(moved.reshape(*outer, size * size), size)
                labels = "".join(self.labels[axis] for axis in others) + label
                return _Term(line, labels).without_repeats()
        return self


def _diagonal(flat: Value, size: Dim) -> Value:
    if isinstance(size, int):
        return narrow(flat, -1, 0, size, size + 1)
    return ops.Gather(axis=-1)(flat, ops.Iota(count=size)() * ops.Sizes(values=[size + 1])())


def einsum(equation: str, operands: Sequence[Value]) -> Value:
    inputs, output = _parse(equation.replace(" ", ""), operands)
    terms = [_Term(x, labels).without_repeats() for x, labels in zip(operands, inputs, strict=True)]
    result = terms[0]
    for position, term in enumerate(terms[1:], 2):
        later = output + "".join(inputs[position:])
        a, b = result.keeping(later + term.labels), term.keeping(later + result.labels)
        result = _contract(a, b, later)
    return result.keeping(output).arranged(output)


def _contract(a: _Term, b: _Term, needed: str) -> _Term:
    batch = "".join(x for x in a.labels if x in b.labels and x in needed)
    depth = "".join(x for x in a.labels if x in b.labels and x not in needed)
    rows = "".join(x for x in a.labels if x not in b.labels)
    columns = "".join(x for x in b.labels if x not in a.labels)
    summed = broadcast(tuple(a.sizes(depth)), tuple(b.sizes(depth)))

    def matrices(term: _Term, own: str) -> Value:
        shape = (*term.sizes(batch + own), *summed)
        whole = ops.Expand(shape=shape)(term.arranged(batch + own + depth))
        return whole.reshape(*term.sizes(batch), product(term.sizes(own)), product(summed))

    left, right = matrices(a, rows), matrices(b, columns)
    right = right.transpose(*range(len(batch)), -1, -2)
    result = left @ right if depth else left * right
    shape = (*result.shape[:-2], *a.sizes(rows), *b.sizes(columns))
    return _Term(result.reshape(*shape), batch + rows + columns)


def _parse(equation: str, operands: Sequence[Value]) -> tuple[list[str], str]:
    """The labels of each operand and of the result. The axes of "..." get labels of their own."""
    valid = re.fullmatch(rf"{_TERM}(,{_TERM})*(->{_TERM})?", equation)
    left, arrow, output = equation.partition("->")
    terms = left.split(",")
    require(valid and len(terms) == len(operands), f"{equation!r} does not suit the operands")
    spare = [x.rank - len(t.replace("...", "")) for x, t in zip(operands, terms, strict=True)]
    dots = "".join(chr(0x100 + axis) for axis in range(max(spare)))
    inputs = [t.replace("...", dots[len(dots) - n :]) for t, n in zip(terms, spare, strict=True)]
    for labels, term, x in zip(inputs, terms, operands, strict=True):
        require(len(labels) == x.rank, f"{term!r} does not label the axes of {show(x.shape)}")
    if not arrow:
        output = "..." + "".join(sorted(x for x in left if x.isalpha() and left.count(x) == 1))
    output = output.replace("...", dots)
    known = all(output.count(x) == 1 and x in "".join(inputs) for x in output)
    require(known, f"in {equation!r}, each label of the result must be an operand's, and only once")
    return inputs, output
