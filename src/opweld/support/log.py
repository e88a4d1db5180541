"""The log of hits and compiles: the `opweld` logger, which `OPWELD_VERBOSE` turns on.

1 or `info` logs each pattern's hits and each compile; 2 or `debug` adds near misses and kernels.
"""

import logging
import os

_LEVELS = {"": None, "0": None, "2": logging.DEBUG, "debug": logging.DEBUG}

log = logging.getLogger("opweld")


class _Fallback(logging.StreamHandler):  # type: ignore[type-arg]
    """Prints only while the application has set up no logging, so that no line appears twice."""

    def emit(self, record: logging.LogRecord) -> None:
        if log.handlers == [self] and not logging.getLogger().handlers:
            super().emit(record)


if level := _LEVELS.get(os.environ.get("OPWELD_VERBOSE", "").lower(), logging.INFO):
    log.setLevel(level)
    log.addHandler(_Fallback())
    log.handlers[-1].setFormatter(logging.Formatter("opweld: %(message)s"))
