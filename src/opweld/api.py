"""The front door."""

from collections.abc import Iterable, Mapping
from numbers import Integral
from typing import Any, Literal

from opweld.compiler.compile_kernels import Progress
from opweld.compiler.program import Program
from opweld.compiler.request import CompileRequest, Options
from opweld.errors import require
from opweld.frontends.sources import as_model
from opweld.partition.registry import Fusion, chosen


def compile(
    source: object,
    constants: Mapping[Any, object] | None = None,
    threads: int | None = None,
    *,
    fusions: Iterable[Fusion] | None = None,
    weights: Literal["bf16", "int8", "int4"] | None = None,
    progress: Progress | None = None,
    seed: int | None = None,
) -> Program:
    """Generate machine code for a model, on this CPU.

    `source` is the path of an ONNX file or of oneDNN Graph JSON (`.json`), an `onnx.ModelProto` or
    its bytes, or a `Graph`. `constants` binds inputs now, so that they are packed once. `threads`
    defaults to one for each usable CPU. `fusions` replaces the registered fusion patterns for this
    compile. `weights` stores large matmul weights in fewer bits, which changes the results.
    `progress` is called with the number of kernels compiled, and the number in all. `seed` makes
    random ops repeatable: each run draws new numbers, and the series of runs is always the same.
    """
    valid = seed is None or (isinstance(seed, Integral) and 0 <= seed < 2**63)
    require(valid, f"seed is {seed!r}; it must be a whole number from 0 to 2**63 - 1")
    options = Options(threads, chosen(fusions), weights, None if seed is None else int(seed))
    constants = {} if constants is None else constants
    return CompileRequest.of(as_model(source, constants), constants, options).compile(progress)
