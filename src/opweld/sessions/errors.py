"""ONNX Runtime's exception classes. Here they are `OpweldError`s too."""

from collections.abc import Iterator
from contextlib import contextmanager

from opweld.errors import (
    InternalError,
    InvalidError,
    MissingFileError,
    NumberTypeError,
    OpweldError,
    UnreadableError,
    UnsupportedError,
)


class SessionError(OpweldError):
    """The base of them all."""


class Fail(SessionError):
    pass


class InvalidArgument(SessionError, InvalidError):
    pass


class InvalidNumberType(InvalidArgument, NumberTypeError):
    """It comes with a run, but it is a refusal of the model, so the stand-in may fall back."""


class InvalidGraph(SessionError, InvalidError):
    pass


class InvalidProtobuf(SessionError, InvalidError):
    pass


class NoSuchFile(SessionError, InvalidError):
    pass


class NotImplemented(SessionError, UnsupportedError):
    pass


class RuntimeException(SessionError, InternalError):
    pass


# opweld never raises these, but programs name them.
_OTHERS = "DeviceReset EPFail EngineError ModelLoadCanceled ModelLoaded NoModel NotFound"
CLASSES: dict[str, type[SessionError]] = {
    **{kind.__name__: kind for kind in SessionError.__subclasses__()},
    **{name: type(name, (SessionError,), {}) for name in _OTHERS.split()},
}


@contextmanager
def in_its_terms(invalid: type[SessionError]) -> Iterator[None]:
    try:
        yield
    except OpweldError as error:
        raise translated(error, invalid).with_traceback(error.__traceback__) from None


def translated(error: OpweldError, invalid: type[SessionError]) -> SessionError:
    """`invalid` is the class for bad input: a bad model while loading, a bad feed while running."""
    if isinstance(error, SessionError):
        return error
    if isinstance(error, UnreadableError):
        return (NoSuchFile if isinstance(error, MissingFileError) else InvalidProtobuf)(str(error))
    if isinstance(error, NumberTypeError) and invalid is InvalidArgument:
        return InvalidNumberType(str(error))
    kinds: dict[type, type[SessionError]] = {
        InvalidError: invalid,
        UnsupportedError: NotImplemented,
        InternalError: RuntimeException,
    }
    return next((new for old, new in kinds.items() if isinstance(error, old)), Fail)(str(error))
