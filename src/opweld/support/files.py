"""Write a file whole or not at all."""

import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import BinaryIO

from opweld.errors import InvalidError, require


def checked_path(path: str | os.PathLike[str]) -> Path:
    """Python raises a `ValueError` for a name that no file can have, not an `OSError`."""
    name = os.fsdecode(path)
    require("\0" not in name, f"{name[:80]!r} cannot be the name of a file")
    return Path(name)


@contextmanager
def writing(path: str | os.PathLike[str]) -> Iterator[BinaryIO]:
    """A file that takes the place of `path` once the block has ended without an error."""
    checked_path(path)
    try:
        is_stream = os.path.exists(path) and not os.path.isfile(path)  # a pipe must stay a pipe
        with open(path, "wb") if is_stream else _draft_of(Path(os.path.realpath(path))) as file:
            yield file
    except OSError as error:
        raise InvalidError(f"{os.fspath(path)}: cannot write it: {error.strerror}") from None


@contextmanager
def _draft_of(path: Path) -> Iterator[BinaryIO]:
    draft = path.with_name(f".opweld-{os.urandom(8).hex()}")
    try:
        with draft.open("xb") as file:
            with suppress(OSError):
                shutil.copymode(path, draft)
            yield file
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)
