"""Every error that opweld raises: bad input, an unsupported case, or a fault of its own."""

from collections.abc import Iterator
from contextlib import contextmanager


class OpweldError(Exception):
    """The base of every error that opweld raises."""


class InvalidError(OpweldError, ValueError):
    """A model, graph, argument or input breaks a rule."""


class NumberTypeError(InvalidError):
    """An op of opweld's does not take a number type, though the ONNX op behind it may."""


class UnreadableError(InvalidError):
    """A model's file is not what it should be."""


class MissingFileError(UnreadableError):
    """A model's file cannot be opened."""


class UnsupportedError(OpweldError):
    """The request is valid, but opweld cannot carry it out."""


class InternalError(OpweldError):
    """A bug in opweld."""


def require(condition: object, message: str) -> None:
    """Refuse bad input. The message gives the values found, the rule and, if need be, the fix."""
    if not condition:
        raise InvalidError(message)


@contextmanager
def blaming(culprit: object) -> Iterator[None]:
    """Put the name of an op, tensor or file in front of any error from the block."""
    try:
        yield
    except OpweldError as error:
        kind = str(culprit).partition(" ")[0]  # an ONNX node's op may have named itself already
        error.args = (f"{culprit}: {str(error).removeprefix(f'{kind}: ')}",)
        raise
