"""An op's inputs and outputs, and the number types they take."""

from collections.abc import Sequence
from dataclasses import dataclass

from opweld.errors import InvalidError, NumberTypeError, require
from opweld.tensor.dtypes import DType, as_dtype


@dataclass(frozen=True)
class Port:
    name: str
    variable: str  # ports with the same variable have the same type
    dtypes: tuple[DType, ...]
    optional: bool
    variadic: bool


class Ports:
    """A signature such as `Ports("src: T, bias?: T -> dst: T", T=FLOATS)`.

    `?` marks an optional port, which only other optional ports may follow, and `*` one or more
    inputs. A type is a variable or the name of a number type.
    """

    def __init__(self, signature: str, **variables: Sequence[DType]) -> None:
        def port(text: str) -> Port:
            name, variable = (word.strip() for word in text.split(":"))
            dtypes = tuple(variables.get(variable) or [as_dtype(variable)])
            return Port(name.rstrip("?*"), variable, dtypes, "?" in name, "*" in name)

        self.inputs, self.outputs = (
            tuple(port(text) for text in side.split(",") if text.strip())
            for side in signature.split("->")
        )

    def check(self, inputs: Sequence[DType], outputs: Sequence[DType | None]) -> list[DType]:
        """Check counts and types, and return the output types with the missing ones filled in.

        An output that no input is tied to takes the first input's type if it may, and otherwise
        the first type that it allows.
        """
        bound: dict[str, tuple[str, DType]] = {}
        result = []
        ports = _expand(self.inputs, len(inputs), "input")
        ports += _expand(self.outputs, len(outputs), "output")
        for port, dtype in zip(ports, (*inputs, *outputs), strict=True):
            if dtype is None:
                default = inputs[0] if inputs and inputs[0] in port.dtypes else port.dtypes[0]
                dtype = bound.get(port.variable, ("", default))[1]
            if dtype not in port.dtypes:
                allowed = ", ".join(map(str, port.dtypes))
                raise NumberTypeError(f"{port.name} is {dtype}; it must be one of {allowed}")
            other, expected = bound.setdefault(port.variable, (port.name, dtype))
            if dtype is not expected:
                found = f"{port.name} is {dtype} but {other} is {expected}"
                raise InvalidError(f"{found}; they must have one type")
            result.append(dtype)
        return result[len(inputs) :]


def _expand(ports: tuple[Port, ...], count: int, noun: str) -> tuple[Port, ...]:
    """The port of each of `count` tensors."""
    least = sum(not port.optional for port in ports)
    variadic = any(port.variadic for port in ports)
    if count < least or (count > len(ports) and not variadic):
        span = f"{least} or more" if variadic else f"{least} to {len(ports)}"
        span = str(least) if least == len(ports) and not variadic else span
        names = ", ".join(port.name for port in ports)
        require(False, f"got {count} {noun}s; it takes {span} ({names})")
    return (ports + ports[-1:] * count)[:count]
