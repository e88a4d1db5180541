"""One op of a graph, on logical tensors."""

from collections.abc import Container, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any

from opweld.errors import InvalidError, UnsupportedError, blaming, require
from opweld.frontends.onednn.attributes import make_op
from opweld.ir.graph import TensorType
from opweld.ir.op import Op
from opweld.ops.transposed import Adjoint, ConvTranspose
from opweld.tensor.dims import Symbol
from opweld.tensor.logical import LogicalTensor, as_id


@dataclass(frozen=True, repr=False)
class Operation:
    """What `Graph.add_op` returns. `op` holds the kind and the attributes."""

    id: int
    name: str
    op: Op
    inputs: tuple[LogicalTensor, ...]
    outputs: tuple[LogicalTensor, ...]

    @property
    def kind(self) -> str:
        return self.op.kind

    def __repr__(self) -> str:
        return _title(self.kind, self.name, self.id)


def make_operation(
    id: int,
    name: str,
    kind: str | Op,
    attrs: Mapping[str, Any],
    inputs: Sequence[LogicalTensor],
    outputs: Sequence[LogicalTensor],
    computed: Container[int] = (),
) -> Operation:
    """Check every rule that what is known so far can decide.

    A `computed` tensor with an empty shape need not be a scalar: old files leave it to inference.
    """
    id = as_id(id, "op")
    with blaming(_title(kind.kind if isinstance(kind, Op) else kind, name, id)):
        require(isinstance(kind, str | Op), "the kind must be a name such as 'ReLU', or an op")
        require(isinstance(name, str), "the name must be a string")
        named = isinstance(attrs, Mapping) and all(isinstance(key, str) for key in attrs)
        require(named, "attrs must be a dict from names to values")
        op = make_op(kind, attrs) if isinstance(kind, str) else kind.replace(**attrs)
        operation = Operation(id, name, op, tensors(inputs, "inputs"), tensors(outputs, "outputs"))
        if op.kind != "Wildcard":
            operation = _checked(operation, computed)
    return operation


def tensors(given: Sequence[LogicalTensor], noun: str) -> tuple[LogicalTensor, ...]:
    if not isinstance(given, Sequence) or not all(isinstance(t, LogicalTensor) for t in given):
        raise InvalidError(f"{noun} must be a list of logical tensors, not {given!r}")
    return tuple(given)


def attribute_inputs(operation: Operation) -> dict[int, str]:
    """The positions of the inputs that stand for attributes, and those attributes' names."""
    possible = operation.op.attribute_inputs
    return {at: name for at, name in possible.items() if at < len(operation.inputs)}


def type_of(tensor: LogicalTensor) -> TensorType | None:
    """With a symbol for each unknown size. None if the rank or the number type is unknown."""
    if tensor.dtype is None or tensor.shape is None:
        return None
    sizes = enumerate(tensor.shape)
    shape = (Symbol(f"t{tensor.id}_{axis}") if n is None else n for axis, n in sizes)
    return TensorType(tensor.dtype, tuple(shape))


def check_output(declared: LogicalTensor, inferred: TensorType) -> None:
    """Files give an empty shape to outputs that they leave to inference."""
    if declared.shape and not declared.admits(inferred.shape):
        found = f"tensor {declared.id} is declared as {declared.type}"
        raise InvalidError(f"{found}, but the op gives {inferred}")


def fitted(op: Op, inputs: Sequence[TensorType], outputs: Sequence[LogicalTensor]) -> Op:
    """Under a stride, results of several sizes suit the same inputs. The declared one counts."""
    if len(inputs) < 2 or not outputs or not (shape := outputs[0].shape):
        return op
    if isinstance(op, ConvTranspose):
        with suppress(InvalidError):  # inference reports it
            return op.fitted(inputs[0], inputs[1], shape)
    if isinstance(op, Adjoint) and len(inputs) == 2 and None not in shape:
        return op.replace(**dict.fromkeys(op.attribute_inputs.values(), shape))
    return op


def _checked(operation: Operation, computed: Container[int]) -> Operation:
    op, wanted = operation.op, [tensor.dtype for tensor in operation.outputs]
    known = [found for tensor in operation.inputs if (found := type_of(tensor))]
    dtypes = [tensor.dtype for tensor in operation.inputs if tensor.dtype]
    doubtful = any(tensor.shape == () and tensor.id in computed for tensor in operation.inputs)
    if len(known) == len(operation.inputs) and not doubtful and not attribute_inputs(operation):
        with suppress(UnsupportedError):  # it may be supported once every size is known
            op = fitted(op, known, operation.outputs)
            for declared, inferred in zip(operation.outputs, op.infer(known, wanted), strict=False):
                check_output(declared, inferred)
    elif len(dtypes) == len(operation.inputs):
        op.output_types(dtypes, wanted)
        if operation.inputs and (first := type_of(operation.inputs[0])) and not doubtful:
            op.check_axes(first)
    return replace(operation, op=op)


def _title(kind: object, name: object, id: int) -> str:
    return f"{kind} {name!r} (id {id})" if name else f"{kind} (id {id})"
