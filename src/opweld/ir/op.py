"""How an op is defined: one class holds its ports, attributes, rules and meaning.

    class RMSNorm(Op):
        ports = Ports("src: T, gamma?: T -> dst: T", T=FLOATS)
        epsilon: float = 1e-5

        def check(self, src, gamma=None): ...         # rules beyond counts and types
        def output_shape(self, src, gamma=None): ...  # a shape, or a list of them
        def formula(self, src, gamma=None): ...       # on fields: becomes machine code
        def reference(self, src, gamma=None): ...     # on arrays; by default the formula

In place of a formula, `expand` may say the same with other ops, on values. An instance is the
op with its attributes set. Calling it on values adds a node.
"""

from __future__ import annotations

import inspect
from collections.abc import Callable, Iterable, Sequence
from typing import Any, ClassVar, Self, dataclass_transform, get_origin

from opweld.errors import InvalidError, blaming, require
from opweld.formula.field import Field, table
from opweld.formula.interpret import interpret
from opweld.ir.attributes import REQUIRED, Attribute
from opweld.ir.graph import KINDS, Node, TensorType, Value, as_values
from opweld.ir.ports import Ports
from opweld.tensor.dims import Shape
from opweld.tensor.dtypes import Array, DType, as_dtype, f32
from opweld.tensor.layout import Layout
from opweld.tensor.shapes import assuming, broadcast, show


@dataclass_transform(kw_only_default=True, frozen_default=True)
class Op:
    ports: ClassVar[Ports]
    attributes: ClassVar[dict[str, Attribute]] = {}
    # Two inputs that a pattern may find in either order. The op's own operands never swap.
    either_order: ClassVar[tuple[int, int] | None] = None
    # Attributes that may come as the last input instead, by its position. They fix shapes, so the
    # input must be known while compiling; no rule but `check_types` ever sees it.
    attribute_inputs: ClassVar[dict[int, str]] = {}
    # Whether `formula` and `reference` also take the output's number type, as `dtype`.
    takes_dtype: ClassVar[bool] = False

    # Each takes the op's inputs, so the signatures differ from op to op.
    check: ClassVar[Callable[..., None]]
    output_shape: ClassVar[Callable[..., Shape | list[Shape]]]
    formula: ClassVar[Callable[..., Field | list[Field]]]
    reference: ClassVar[Callable[..., Array | list[Array]]]
    expand: ClassVar[Callable[..., Value | list[Value]]]

    def __init_subclass__(cls, abstract: bool = False) -> None:
        # First, since a lazy annotation would take the class's `attributes` for a global's name.
        annotations = inspect.get_annotations(cls, eval_str=True)
        inherited = [vars(base).get("attributes", {}) for base in reversed(cls.__mro__[1:])]
        cls.attributes = {name: a for attributes in inherited for name, a in attributes.items()}
        for name, annotation in annotations.items():
            origin: object = get_origin(annotation)
            if origin is not ClassVar:
                cls.attributes[name] = Attribute(name, annotation, getattr(cls, name, REQUIRED))
        if not abstract:
            KINDS[cls.__name__] = cls

    def __init__(self, **given: Any) -> None:
        with blaming(self.kind):
            for name in given.keys() - self.attributes.keys():
                known = ", ".join(self.attributes) or "none"
                raise InvalidError(f"there is no attribute {name!r}; it has {known}")
            for name, attribute in self.attributes.items():
                value = given.get(name, attribute.default)
                require(value is not REQUIRED, f"attribute {name} is required")
                vars(self)[name] = attribute.checked(value) if name in given else value
            self.check_attributes()

    def check_attributes(self) -> None:
        """Rules that need no inputs."""

    @property
    def kind(self) -> str:
        return type(self).__name__

    def __setattr__(self, name: str, value: object) -> None:
        raise InvalidError(f"{self.kind} cannot be changed; use .replace({name}=...)")

    def __eq__(self, other: object) -> bool:
        return type(self) is type(other) and vars(self) == vars(other)

    def __hash__(self) -> int:
        return hash((type(self), *vars(self).values()))

    def __repr__(self) -> str:
        changed = (f"{k}={v!r}" for k, v in vars(self).items() if v != self.attributes[k].default)
        return f"{self.kind}({', '.join(changed)})"

    def replace(self, **changes: Any) -> Self:
        return type(self)(**vars(self) | changes)

    def output_count(self) -> int:
        """How many outputs a node has unless it asks for another number."""
        return sum(not port.optional for port in self.ports.outputs)

    def check_types(self, inputs: Sequence[DType], outputs: Sequence[DType]) -> None:
        """Rules about number types, and about optional ports, that `ports` cannot state."""

    def __call__(self, *inputs: object, dtype: object = None, name: str = "") -> Value:
        """Add a node, and return its first output. Arrays and numbers become constants."""
        first = None if dtype is None else as_dtype(dtype)
        dtypes = [first] + [None] * (self.output_count() - 1)
        return self.node(inputs, dtypes, name).outputs[0]

    def node(
        self,
        inputs: Sequence[object],
        dtypes: Sequence[DType | None] | None = None,
        name: str = "",
        id: int | None = None,
    ) -> Node:
        """Add a node with one output for each of `dtypes`. A type of None is inferred."""
        node = Node(self, (), name, id)
        with blaming(node), assuming(node) as node.assumptions:
            node.inputs = as_values(inputs)
            if len(node.inputs) - 1 in self.attribute_inputs:
                node.op, node.inputs = self._absorbing(node.inputs, dtypes), node.inputs[:-1]
            node.produce(node.op.infer([value.type for value in node.inputs], dtypes))
        return node

    def _absorbing(self, inputs: Sequence[Value], dtypes: Sequence[DType | None] | None) -> Self:
        """The op with its last input made an attribute."""
        self.output_types([value.dtype for value in inputs], dtypes)
        name, given = self.attribute_inputs[len(inputs) - 1], inputs[-1].constant
        if given is None:
            raise InvalidError(f"{name} fixes the output's shape, so it must be a constant")
        return self.replace(**{name: given.reshape(-1)})

    def output_types(
        self, inputs: Sequence[DType], dtypes: Sequence[DType | None] | None = None
    ) -> list[DType]:
        """Check the rules that need no shapes, and fill in the output types that are None."""
        stated = [None] * self.output_count() if dtypes is None else dtypes
        outputs = self.ports.check(inputs, stated)
        self.check_types(inputs, outputs)
        return outputs

    def infer(
        self, inputs: Sequence[TensorType], dtypes: Sequence[DType | None] | None = None
    ) -> list[TensorType]:
        """Check every rule, and give the type of each output."""
        outputs = self.output_types([tensor.dtype for tensor in inputs], dtypes)
        if inputs:
            self.check_axes(inputs[0])
        if hasattr(self, "check"):
            self.check(*inputs)
        return list(map(TensorType, outputs, as_list(self.output_shape(*inputs))))

    def check_axes(self, src: TensorType) -> None:
        """Every axis that an attribute names must be one of the first input's."""
        for name, attribute in self.attributes.items():
            for axis in attribute.axes_in(getattr(self, name)):
                found = f"{name} has {axis}, which is not an axis of {show(src.shape)}"
                require(-src.rank <= axis < src.rank, found)

    def fields(self, inputs: Iterable[Field], dtype: DType) -> list[Field]:
        """The outputs by the formula. `dtype` is that of the first."""
        return as_list(self.formula(*inputs, **{"dtype": dtype} if self.takes_dtype else {}))

    def evaluate(self, *arrays: Array, dtype: DType = f32) -> list[Array]:
        """The outputs by NumPy, before they are rounded to their types."""
        if hasattr(self, "reference"):
            return as_list(self.reference(*arrays, **{"dtype": dtype} if self.takes_dtype else {}))
        return [interpret(field) for field in self.fields(map(table, arrays), dtype)]


class Pointwise(Op, abstract=True):
    """Each output element depends only on the input elements at its own position.

    Such ops need only a formula, and fuse into whatever produces their input.
    """

    def output_shape(self, *inputs: TensorType) -> Shape:
        return broadcast(*(tensor.shape for tensor in inputs))


class View(Op, abstract=True):
    """The output is the input's own elements, so another layout of its memory may do."""

    needs_row_major: ClassVar[bool] = False  # some other layouts cannot be viewed this way

    def view(self, layout: Layout, shape: Shape) -> Layout | None:
        """The output's layout, given the input's and the output's shape. None if there is none."""
        raise NotImplementedError

    def inverse(self, layout: Layout, shape: Shape) -> Layout | None:
        """The input's layout that would give this one, given the input's shape."""
        return None


def as_list(result: Any) -> list[Any]:
    return result if isinstance(result, list) else [result]
