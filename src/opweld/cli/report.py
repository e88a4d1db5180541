"""What a command has found, and how that reaches a person or a script.

Standard output gets one report, at the end, and nothing else. Progress and errors go to standard
error.
"""

import json
import math
import os
import re
import sys
from dataclasses import dataclass, field
from typing import Any, NoReturn

from opweld.errors import InvalidError

FAILED = 1
INTERRUPTED, PIPE_CLOSED = 130, 141  # what a shell reports for SIGINT and for SIGPIPE


@dataclass
class Report:
    """The same findings twice: as lines of text, and as data."""

    lines: list[str] = field(default_factory=list)
    data: dict[str, Any] = field(default_factory=dict)
    ok: bool = True

    def add(self, label: str, text: str, /, **data: object) -> None:
        self.lines.append(f"{label:11} {text}")
        self.data.update(data)

    def finish(self, as_json: bool) -> NoReturn:
        if as_json:
            write(json.dumps(_without_nan(self.data), indent=2, allow_nan=False))
        else:
            write(printable("\n".join(self.lines)))
        sys.exit(0 if self.ok else FAILED)


def write(text: str, end: str = "\n") -> None:
    encoding = getattr(sys.stdout, "encoding", None) or "utf-8"
    try:
        print(text.encode(encoding, "backslashreplace").decode(encoding), end=end, flush=True)
    except OSError as error:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())  # Python flushes at exit
        if isinstance(error, BrokenPipeError):
            sys.exit(PIPE_CLOSED)
        raise InvalidError(f"cannot write to standard output: {error.strerror}") from None


def printable(text: str) -> str:
    """Names come from the model, and must not be able to steer a terminal."""
    return re.sub(r"[\x00-\x09\x0b-\x1f\x7f-\x9f]", lambda found: repr(found[0])[1:-1], text)


def _without_nan(data: object) -> object:
    """JSON has no infinities and no NaN, so they become null."""
    if isinstance(data, dict):
        return {key: _without_nan(value) for key, value in data.items()}
    if isinstance(data, list | tuple):
        return [_without_nan(item) for item in data]
    return None if isinstance(data, float) and not math.isfinite(data) else data
