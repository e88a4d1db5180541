"""Turn the inputs that stand for attributes, such as a reduction's axes, into attributes."""

from collections.abc import Mapping
from itertools import combinations

from opweld.errors import InvalidError, require
from opweld.frontends.onednn.operation import Operation, attribute_inputs
from opweld.ir.graph import Key, TensorType
from opweld.ir.op import Op
from opweld.ir.signature import as_array
from opweld.tensor.dtypes import s64
from opweld.tensor.logical import LogicalTensor, Partial


def settled(
    operation: Operation, src: TensorType, dst: LogicalTensor, constants: Mapping[Key, object]
) -> Op:
    """The op with each such attribute set: from a constant, or else from the output's shape."""
    op, changes = operation.op, {}
    for at, name in attribute_inputs(operation).items():
        id = operation.inputs[at].id
        if id in constants:
            array = as_array(id, constants[id], s64)
            require(array.ndim < 2, f"input {id} gives {name}, so it must be a list of integers")
            changes[name] = tuple(array.reshape(-1).tolist())
        elif (implied := _implied(op, name, src, dst.shape)) is not None:
            changes[name] = implied
        else:
            raise InvalidError(
                f"{name} comes from input {id}, and the output's shape ({dst.type}) does not "
                f"tell its value; compile with constants={{{id}: ...}}"
            )
    return op.replace(**changes)


def _implied(op: Op, name: str, src: TensorType, dst: Partial | None) -> Partial | None:
    if dst is None or None in dst:
        return None
    if name == "axes":
        return _reduced_axes(op, src, dst)
    if name == "sizes":
        return (dst[2:] if vars(op)["data_format"] == "NCX" else dst[1:-1]) or None
    return dst or None


def _reduced_axes(op: Op, src: TensorType, dst: Partial) -> Partial | None:
    """The axes that give this shape, unless others would give it with other values."""
    if not isinstance(src.size, int):
        return None
    every = (axes for n in range(1, src.rank + 1) for axes in combinations(range(src.rank), n))
    fitting = [axes for axes in every if op.replace(axes=axes).output_shape(src) == dst]
    meanings = {tuple(axis for axis in axes if src.shape[axis] != 1) for axes in fitting}
    return fitting[0] if len(meanings) == 1 else None
