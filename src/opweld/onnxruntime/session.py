"""The stand-in's session. It reports sizes as ONNX Runtime does, and may fall back on it."""

import os
import warnings
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from opweld import session
from opweld.errors import NumberTypeError, OpweldError, UnsupportedError
from opweld.frontends.declaration import Metadata, StatedShape
from opweld.ir.containers import ANY_RANK, Container
from opweld.ir.graph import Key, TensorType
from opweld.onnxruntime import real, settings
from opweld.session import CPU, NodeArg, given_inputs
from opweld.sessions.errors import NoSuchFile
from opweld.sessions.options import SessionOptions
from opweld.support.log import log
from opweld.tensor.dtypes import Array


class StandInSession(session.InferenceSession):
    """With `fallback`, a model that opweld refuses goes to the real ONNX Runtime, whole."""

    def __init__(
        self,
        path_or_bytes: Any,
        sess_options: Any = None,
        providers: Any = None,
        provider_options: Any = None,
        **keywords: Any,
    ) -> None:
        keywords = settings.options | keywords
        is_path = isinstance(path_or_bytes, str | os.PathLike)
        # Packages read these.
        self._model_path = os.fspath(path_or_bytes) if is_path else None
        self._model_bytes = None if is_path else path_or_bytes
        # A run may fall back after the working folder has changed.
        self._source = Path(path_or_bytes).absolute() if is_path else path_or_bytes
        self._providers, self._provider_options = [CPU], {CPU: dict[str, str]()}
        self._may_fall_back = keywords.pop("fallback", False)
        self._real: real.RealSession | None = None
        self.set_providers(providers)
        try:
            super().__init__(path_or_bytes, sess_options, **keywords)
        except OpweldError as refusal:
            self._fall_back(refusal)

    def set_providers(self, providers: Any = None, provider_options: Any = None) -> None:
        for name in (entry if isinstance(entry, str) else entry[0] for entry in providers or ()):
            if name != CPU:
                warnings.warn(f"opweld runs on the CPU, not on {name}", stacklevel=3)

    def get_inputs(self) -> list[NodeArg]:
        return self._real.session.get_inputs() if self._real else super().get_inputs()

    def get_outputs(self) -> list[NodeArg]:
        return self._real.session.get_outputs() if self._real else super().get_outputs()

    def get_overridable_initializers(self) -> list[NodeArg]:
        owner: Any = self._real.session if self._real else super()
        return list(owner.get_overridable_initializers())

    def get_modelmeta(self) -> Metadata:
        return self._real.session.get_modelmeta() if self._real else super().get_modelmeta()

    def end_profiling(self) -> str:
        return self._real.session.end_profiling() if self._real else super().end_profiling()

    def _run(
        self,
        names: Sequence[str] | None,
        feed: Mapping[str, Any],
        run_options: object,
        out: Mapping[str, Array] | None = None,
    ) -> list[Any]:
        """Some refusals come only with a run, such as that of an op in a branch."""
        if not self._real:
            try:
                return super()._run(names, feed, run_options, out)
            except (UnsupportedError, NumberTypeError) as refusal:
                self._fall_back(refusal)
        assert self._real
        results: list[Any] = self._real.run(names, given_inputs(feed), run_options)
        for at, name in enumerate(names or ()):
            if out and name in out:
                out[name][...], results[at] = results[at], out[name]
        return results

    def _fall_back(self, refusal: OpweldError) -> None:
        if not self._may_fall_back or isinstance(refusal, NoSuchFile):
            raise refusal
        if not real.folder():
            raise type(refusal)(f"{refusal}; ONNX Runtime is not installed to fall back on")
        log.warning("ONNX Runtime runs this model, since opweld refuses it: %s", refusal)
        self._real = real.RealSession(self._source, self._sess_options)

    def _shape(self, key: Key, kind: TensorType) -> StatedShape:
        """As the file states it. A size that is known anyway is a number, and one that has no name
        takes that of the input size which it equals, or else is None."""
        if isinstance(kind, Container) or kind.shape == ANY_RANK:
            return []
        stated = self._model.stated_shapes.get(key)
        stated = stated if stated is not None and len(stated) == kind.rank else [None] * kind.rank
        names = {n for k in self._model.inputs for n in self._model.stated_shapes.get(k) or ()}
        options = self._sess_options if isinstance(self._sess_options, SessionOptions) else None
        fixed: Any = options.given_to("add_free_dimension_override_by_name") if options else ()
        sizes = (
            size
            if isinstance(size, int)
            else str(size)
            if name is None and str(size) in names
            else name
            for name, size in zip(stated, kind.shape, strict=True)
        )
        return [dict(fixed).get(size, size) for size in sizes]
