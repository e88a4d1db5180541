"""The run-time half of the checking mode: what checked kernels are told, and what they report."""

from collections.abc import Sequence

from opweld.errors import InternalError
from opweld.jit.bounds import Miss
from opweld.runtime.kernel import Kernel

# Fills the arena before each run, so that reading what no kernel wrote gives NaN or -1.
POISON = 0xFF


def out_of_bounds(kernel: Kernel, report: Sequence[int], limits: Sequence[int]) -> InternalError:
    """`limits` are the values of `kernel.limits` in the run that filled in the report."""
    number, offset = report[Miss.BUFFER], report[Miss.OFFSET]
    names = [f"{buffer.role} buffer" for buffer in kernel.buffers] + ["scratch memory"]
    verb = "write" if report[Miss.IS_STORE] else "read"
    access = f"bytes {offset} to {offset + report[Miss.BYTES] - 1}"
    return InternalError(
        f"the kernel {type(kernel).__name__} '{kernel.describe()}' was about to {verb} {access} "
        f"of its {names[number]} of {limits[number]} bytes; this is a bug, please report it"
    )
