"""A decoder's graph as a function from tokens to the scores of the next one."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from opweld.compiler.options import Options
from opweld.compiler.request import CompileRequest
from opweld.errors import UnsupportedError
from opweld.frontends.onnx_source import OnnxSource
from opweld.ir.graph import Key, TensorType
from opweld.tensor.dtypes import Array

CHUNK = 512  # tokens of a prompt in one run: more are no faster, and take more memory
_FED = ("input_ids", "attention_mask", "position_ids")


class Decoder:
    """`options` are those of `opweld.compile`."""

    def __init__(self, path: Path, options: Mapping[str, Any]) -> None:
        options, source = dict(options), OnnxSource(path)
        constants, progress = options.pop("constants", None) or {}, options.pop("progress", None)
        state = _cache_pairs(source.inputs, source.outputs)
        strange = [key for key in source.inputs if key not in (*state, *_FED, *constants)]
        if (
            strange
            or not state
            or "input_ids" not in source.inputs
            or "logits" not in source.outputs
        ):
            found = f"it also takes {strange[0]!r}" if strange else "it lacks one of those"
            wanted = "a decoder takes input_ids and a cache, and gives logits and the new cache"
            fix = "export it for the task text-generation-with-past"
            raise UnsupportedError(f"{str(path)!r}: {wanted}, but {found}; {fix}")
        chosen = Options.of(**options, state=state, last_rows=("logits",))
        self.program = CompileRequest.of(source, constants, chosen).compile(progress)
        self.empty = {key: x for key in state if (x := _empty(source.inputs[key])) is not None}
        self.vocabulary = self.program.outputs["logits"].shape[-1]


class Conversation:
    """A cache, and the tokens that are in it."""

    def __init__(self, decoder: Decoder) -> None:
        self._program, self._tokens = decoder.program, list[int]()
        self._state = decoder.program.new_state(decoder.empty)

    def scores_after(self, tokens: Sequence[int]) -> Array:
        """Only what differs from the last tokens is computed."""
        pairs = enumerate(zip(self._tokens, tokens[:-1], strict=False))
        kept = next((at for at, (a, b) in pairs if a != b), min(len(self._tokens), len(tokens) - 1))
        if kept and self._state.can_truncate and self._state.length == len(self._tokens):
            self._state.truncate(kept)
        else:  # a cache that is recurrent, or has dropped old positions, holds no prefix
            self._state.reset()
            kept = 0
        del self._tokens[kept:]
        for start in range(kept, len(tokens), CHUNK):
            scores = self.extend(tokens[start : start + CHUNK])
        return scores

    def extend(self, tokens: Sequence[int]) -> Array:
        past, inputs = len(self._tokens), self._program.inputs
        feed = {"input_ids": np.array([tokens])}
        if "attention_mask" in inputs:
            feed["attention_mask"] = np.ones((1, past + len(tokens)), np.int64)
        if "position_ids" in inputs:
            feed["position_ids"] = np.arange(past, past + len(tokens))[None]
        scores: Array = self._program.run(feed, state=self._state)["logits"][0, -1]
        self._tokens += tokens
        return scores


def _cache_pairs(inputs: Mapping[Key, object], outputs: Mapping[Key, object]) -> dict[Key, Key]:
    """Exporters name the new cache as the old one, but for its first word."""
    return {
        key: new
        for key in inputs
        for word in ("past_key_values", "past")
        if str(key).startswith(word) and (new := str(key).replace(word, "present", 1)) in outputs
    }


def _empty(cache: TensorType) -> Array | None:
    """For [batch, heads, positions, size], if the file states the heads and their size."""
    match cache.shape:
        case (_, int(heads), positions, int(size)) if not isinstance(positions, int):
            return np.zeros((1, heads, 0, size), cache.dtype.numpy)
    return None
