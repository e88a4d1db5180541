"""Tell this machine from others, without asking LLVM: importing that takes longer than a start."""

import os
import sys
from functools import cache
from itertools import takewhile

import numpy as np

from opweld.support.digests import digest
from opweld.support.imports import importing

# The fields of /proc/cpuinfo that say what a CPU is, on x86 and on Arm.
_FIELDS = ("vendor_id", "cpu family", "model", "flags", "Features", "CPU implementer", "CPU part")


def machine_identity() -> str:
    """Equal only for processes that compile for the same instructions."""
    settings = [os.environ.get(name, "") for name in ("OPWELD_MAX_ISA", "OPWELD_CHECK_BOUNDS")]
    return digest(repr((sys.platform, _cpu(), settings)))


@cache
def _cpu() -> object:
    """An emulator may show its host's file. NumPy asks the CPU itself."""
    try:
        with open("/proc/cpuinfo") as file:
            first_cpu = takewhile(str.strip, file)  # reading all of a large machine's is slow
            lines = [line for line in first_cpu if line.startswith(_FIELDS)]
    except OSError:
        lines = []
    if lines:
        return lines, np._core._multiarray_umath.__cpu_features__  # type: ignore[attr-defined]
    with importing():
        from opweld.jit.target import host
    return host().triple, host().cpu, host().features
