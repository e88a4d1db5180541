"""A finished list of operations: in order, and with one description of each tensor."""

import heapq
from collections import Counter, defaultdict
from collections.abc import Iterable
from typing import Any

from opweld.errors import InvalidError
from opweld.frontends.onednn.operation import Operation
from opweld.tensor.logical import LogicalTensor, Partial


class OpList:
    """`outputs` are the ids of the results: by default, what nothing reads or an End does."""

    def __init__(self, ops: Iterable[Operation], outputs: Iterable[int] | None = None) -> None:
        given = list(ops)
        self.producers: dict[int, Operation] = {}
        self.readers: dict[int, list[Operation]] = defaultdict(list)
        for op in given:
            for tensor in op.outputs:
                if (first := self.producers.get(tensor.id)) is not None:
                    raise InvalidError(f"tensor {tensor.id} has two producers: {first} and {op}")
                self.producers[tensor.id] = op
            for tensor in op.inputs:
                self.readers[tensor.id].append(op)
        self.ops = self._in_order(given)
        self.tensors = self._descriptions()
        self.inputs = [id for id in self.tensors if id not in self.producers]
        ended = {op.inputs[0].id for op in given if op.kind == "End"}
        results = (id for id in self.tensors if id in ended or id not in self.readers)
        self.outputs = list(results if outputs is None else outputs)

    def _in_order(self, ops: list[Operation]) -> list[Operation]:
        """Producers first, and otherwise by id, so that the order of adding changes nothing."""
        by_id = {op.id: op for op in ops}
        waiting = Counter(op.id for op in ops for t in op.inputs if t.id in self.producers)
        ready, ordered = sorted(by_id.keys() - waiting.keys()), []
        while ready:
            ordered.append(by_id.pop(heapq.heappop(ready)))
            for tensor in ordered[-1].outputs:
                for reader in self.readers.get(tensor.id, ()):
                    waiting[reader.id] -= 1
                    if not waiting[reader.id]:
                        heapq.heappush(ready, reader.id)
        if by_id:
            raise InvalidError(f"the graph has a cycle: {self._cycle(by_id)}")
        return ordered

    def _cycle(self, stuck: dict[int, Operation]) -> str:
        """Every op that could not be ordered reads another such, so walking back finds a cycle."""
        id, path = min(stuck), dict[int, int]()
        while id not in path:
            path[id] = len(path)
            sources = (self.producers.get(tensor.id) for tensor in stuck[id].inputs)
            id = next(source.id for source in sources if source and source.id in stuck)
        names = [str(stuck[member]) for member in [id, *reversed(list(path)[path[id] :])]]
        return " feeds ".join(names if len(names) < 8 else [*names[:4], "...", *names[-2:]])

    def _descriptions(self) -> dict[int, LogicalTensor]:
        found: dict[int, LogicalTensor] = {}
        for op in self.ops:
            for tensor in (*op.inputs, *op.outputs):
                first = found.setdefault(tensor.id, tensor)
                if first is tensor or first == tensor:
                    continue
                try:
                    found[tensor.id] = _merged(first, tensor)
                except InvalidError:
                    other = self.producers.get(tensor.id) or self.readers[tensor.id][0]
                    who = "" if other is op else f" as for {other}"
                    raise InvalidError(
                        f"tensor {tensor.id} is described in two ways: "
                        f"{op} has '{tensor}', not '{first}'{who}"
                    ) from None
        return found


def _merged(a: LogicalTensor, b: LogicalTensor) -> LogicalTensor:
    """One description may leave unknown what the other states."""
    laid_out = [t for t in (a, b) if t.layout_type in ("strided", "opaque")]
    layout = _either(*(t.layout_id or t.layout_type for t in laid_out or (a, b)), unknown="undef")
    strides = _entries(a.strides, b.strides) if layout == "strided" else None
    shape, property = _entries(a.shape, b.shape), _either(a.property, b.property, unknown="undef")
    dtype = _either(a.dtype, b.dtype)
    return LogicalTensor(a.id, dtype, shape, layout, strides=strides, property=property)


def _entries(a: Partial | None, b: Partial | None) -> Partial | None:
    if a is None or b is None or len(a) != len(b):
        found: Partial | None = _either(a, b)
        return found
    return tuple(map(_either, a, b))


def _either(*options: Any, unknown: object = None) -> Any:
    stated = {option for option in options if option != unknown}
    if len(stated) > 1:
        raise InvalidError("the descriptions contradict each other")
    return stated.pop() if stated else unknown
