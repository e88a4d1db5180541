"""The half of `opweld.Graph` that is built from ops on logical tensors, with `add_op`."""

from opweld.errors import InvalidError
from opweld.frontends.onednn.op_list import OpList
from opweld.frontends.onednn.operation import Operation


class OpBuilder:
    """Collects operations in any order. `next_id` is above the id of every one of them."""

    def __init__(self) -> None:
        self._ops: dict[int, Operation] = {}
        self.next_id = 0

    @property
    def is_empty(self) -> bool:
        return not self._ops

    def add(self, operation: Operation) -> Operation:
        if (other := self._ops.setdefault(operation.id, operation)) is not operation:
            raise InvalidError(f"{operation}: {other} already has that id")
        self.next_id = max(self.next_id, operation.id + 1)
        return operation

    def op_list(self) -> OpList:
        return OpList(self._ops.values())
