"""Turn a user's function into a pointwise op."""

import inspect
from collections.abc import Callable
from typing import Any

from opweld.errors import InvalidError, OpweldError, blaming, require
from opweld.formula.field import Field, full, stored
from opweld.ir.graph import KINDS, TensorType
from opweld.ir.op import Op, Pointwise
from opweld.ir.ports import Ports
from opweld.tensor.dims import Shape
from opweld.tensor.dtypes import FLOATS
from opweld.tensor.layout import Layout
from opweld.tensor.memory import TensorView
from opweld.tensor.shapes import broadcast


class Custom(Pointwise, abstract=True):
    def check(self, *inputs: TensorType) -> None:
        """Trace the formula now, so that a mistake in it is reported where the op is used."""
        fields = [stored(TensorView.temporary(Layout((), tensor.dtype))) for tensor in inputs]
        try:
            self.formula(*fields).dtype  # type: ignore[union-attr] # noqa: B018
        except OpweldError:
            raise
        except Exception as error:
            hint = "use Python's operators and the functions of opweld.fusion.maths"
            raise InvalidError(f"its formula cannot be traced ({error}); {hint}") from error


def pointwise(function: Callable[..., Any]) -> Callable[..., Op]:
    """Make an op, named like the function, that computes each element from those at its position.

    Positional parameters are float tensors of one type, which broadcast. Keyword-only ones are
    attributes: floats, unless they are annotated or default to a boolean or a string.
    """
    require(inspect.isfunction(function), f"pointwise takes a function, not {function!r}")
    name, parameters = function.__name__, inspect.signature(function, eval_str=True).parameters
    inputs = [p for p in parameters.values() if p.kind is not p.KEYWORD_ONLY]
    attributes = [p for p in parameters.values() if p.kind is p.KEYWORD_ONLY]
    with blaming(name):
        require(issubclass(KINDS.get(name, Custom), Custom), "a built-in op has this name")
        plain = all(p.default is p.empty and p.kind < p.VAR_POSITIONAL for p in inputs)
        require(inputs and plain, "write its parameters as (x, y, *, attribute=1.0)")
        for p in attributes:
            require(not hasattr(Custom, p.name), f"an attribute cannot be called {p.name!r}")

    def formula(self: Op, *fields: Field) -> Field:
        shape: Shape = broadcast(*(field.shape for field in fields))
        result = function(*fields, **vars(self))
        return full(shape, result) if isinstance(result, int | float) else result.stretch(shape)

    members = {
        "__doc__": function.__doc__,
        "__module__": function.__module__,
        "__annotations__": {p.name: _annotation(p) for p in attributes},
        "ports": Ports(", ".join(f"{p.name}: T" for p in inputs) + " -> dst: T", T=FLOATS),
        "formula": formula,
    }
    defaults = {p.name: p.default for p in attributes if p.default is not p.empty}
    return type(name, (Custom,), members | defaults)


def _annotation(parameter: inspect.Parameter) -> object:
    if parameter.annotation is not parameter.empty:
        return parameter.annotation
    return type(parameter.default) if isinstance(parameter.default, bool | str) else float
