"""The front door."""

from __future__ import annotations

import os
from collections.abc import Collection, Iterable, Mapping
from typing import TYPE_CHECKING, Any, Literal

from opweld.compiler.options import Options, Progress
from opweld.compiler.program import Program
from opweld.frontends.sources import program_for, saved_request

if TYPE_CHECKING:
    from opweld.partition.registry import Fusion


def compile(
    source: object,
    constants: Mapping[Any, object] | None = None,
    threads: int | None = None,
    *,
    fusions: Iterable[Fusion] | None = None,
    weights: Literal["bf16", "int8", "int4"] | None = None,
    progress: Progress | None = None,
    seed: int | None = None,
    outputs: Collection[Any] | None = None,
    state: Mapping[Any, Any] | None = None,
    activations: Literal["int8"] | None = None,
    fpmath_mode: Literal["strict", "tf32", "bf16", "f16", "any"] | None = None,
    skip_padding: bool = False,
) -> Program:
    """Generate machine code for a model, on this CPU.

    `source` is the path of an ONNX file or of oneDNN Graph JSON (`.json`), an `onnx.ModelProto` or
    its bytes, or a `Graph`. `constants` binds inputs now, so that they are packed once. `threads`
    defaults to one for each usable CPU. `fusions` replaces the registered fusion patterns for this
    compile. `weights` stores large matmul weights in fewer bits, which changes the results.
    `progress` is called with the number of kernels compiled, and the number in all. `seed` makes
    random ops repeatable: each run draws new numbers, and the series of runs is always the same.
    `outputs` names any tensors of an ONNX model, and only what they need is compiled. `state` maps
    inputs to the outputs that feed them in the next run; see `Program.new_state`. With
    `activations`, products with 8-bit or 4-bit weights run on integers, which changes the results.
    So does an `fpmath_mode` other than "strict", which lets f32 products err as that type would.
    With `skip_padding`, an encoder computes only the tokens that its attention mask keeps, and the
    padded rows of its outputs are zeros.
    """
    options = Options.of(
        fusions,
        threads=threads,
        weights=weights,
        activations=activations,
        fpmath_mode=fpmath_mode,
        skip_padding=skip_padding,
        state=state,
        seed=seed,
        outputs=outputs,
    )
    return program_for(source, {} if constants is None else constants, options, progress)


def load(path: str | os.PathLike[str], threads: int | None = None) -> Program:
    """Open a file that `Program.save` wrote. It holds machine code, so it must be trusted.

    If another CPU or release wrote it, the model inside is compiled again, with a warning.
    """
    request, loaded = saved_request(path, {}, Options(threads))
    return request.compile(loaded=loaded)
