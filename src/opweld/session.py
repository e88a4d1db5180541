"""ONNX Runtime's way of calling a model, so that code written for it needs only a new import."""

import time
from collections.abc import Callable, Iterable, Mapping, Sequence
from copy import copy
from threading import Thread
from typing import Any, NamedTuple

from opweld.compiler.options import Options
from opweld.errors import OpweldError, require
from opweld.frontends.declaration import Metadata, StatedShape, type_name
from opweld.frontends.onnx_source import OnnxSource
from opweld.frontends.sources import request_for
from opweld.ir.containers import is_optional
from opweld.ir.graph import Key, TensorType
from opweld.ir.signature import check_names
from opweld.sessions.errors import InvalidArgument, InvalidGraph, in_its_terms, translated
from opweld.sessions.loading import with_options, write_copy
from opweld.sessions.options import RunOptions, SessionOptions
from opweld.sessions.values import IOBinding, OrtValue, unwrapped
from opweld.tensor.dtypes import Array

__all__ = ["InferenceSession"]

CPU = "CPUExecutionProvider"


class NodeArg(NamedTuple):
    """An input or output. Its type reads like "tensor(float)", and a free size is a name."""

    name: str
    type: str
    shape: StatedShape


class InferenceSession:
    """Compiles the model. Whatever the `providers`, it runs on the CPU.

    `program` is what `opweld.compile` would give. Keywords that name options of that, such as
    `weights`, are passed on to it, and any others are ignored, as ONNX Runtime ignores them.
    """

    def __init__(
        self,
        path_or_bytes: object,
        sess_options: Any = None,
        providers: Any = None,
        provider_options: Any = None,
        **keywords: Any,
    ) -> None:
        is_own = isinstance(sess_options, SessionOptions)
        own = copy(sess_options) if is_own else SessionOptions()  # the caller may change them later
        self._sess_options, self._last_feed = own if is_own else sess_options, None
        given = {key: value for key, value in keywords.items() if key in Options._fields}
        threads = getattr(sess_options, "intra_op_num_threads", 0) or 0
        is_unset = isinstance(threads, int) and threads <= 0  # packages pass -1 for the default
        given.setdefault("threads", None if is_unset else threads)
        with in_its_terms(InvalidGraph):
            request, loaded = request_for(with_options(path_or_bytes, own), {}, Options.of(**given))
            source = request.source
            require(source.declaration, "a session takes an ONNX model; a graph needs `compile`")
            assert isinstance(source, OnnxSource)
            self._model, self.program = source.declaration, request.compile(loaded=loaded)
            if own.optimized_model_filepath:
                write_copy(source, str(own.optimized_model_filepath))
        self._profiles = own.enable_profiling
        self._absent = {key: None for key, kind in self._model.inputs.items() if is_optional(kind)}

    def __getstate__(self) -> dict[str, Any]:
        """The options may be ONNX Runtime's own, which do not pickle."""
        is_own = isinstance(self._sess_options, SessionOptions)
        return vars(self) | {"_sess_options": self._sess_options if is_own else None}

    # ---- Running ----

    def run(
        self,
        output_names: Sequence[str] | None,
        input_feed: Mapping[str, Any],
        run_options: object = None,
    ) -> list[Any]:
        """The outputs of these names, or with None all of them."""
        return self._run(output_names, input_feed, run_options)

    def run_with_ort_values(
        self,
        output_names: Sequence[str] | None,
        input_dict_ort_values: Mapping[str, OrtValue],
        run_options: object = None,
    ) -> list[OrtValue]:
        return list(map(OrtValue, self._run(output_names, input_dict_ort_values, run_options)))

    def io_binding(self) -> IOBinding:
        return IOBinding(self)

    def run_with_iobinding(self, iobinding: IOBinding, run_options: object = None) -> None:
        if not iobinding.outputs:
            raise InvalidArgument("no output is bound; call bind_output first")
        out = {name: array for name, array in iobinding.outputs.items() if array is not None}
        results = self._run(list(iobinding.outputs), iobinding.inputs, run_options, out)
        iobinding.results = list(map(OrtValue, results))

    def run_async(
        self,
        output_names: Sequence[str] | None,
        input_feed: Mapping[str, Any],
        callback: Callable[[list[Any], Any, str], None],
        user_data: object,
        run_options: object = None,
    ) -> None:
        """Another thread calls `callback` with the outputs, `user_data` and any error's message."""
        feed = dict(input_feed)

        def work() -> None:
            try:
                results, message = self._run(output_names, feed, run_options), ""
            except Exception as error:
                results, message = [], str(error) or repr(error)
            callback(results, user_data, message)

        Thread(target=work, name="opweld-run").start()

    def _run(
        self,
        names: Sequence[str] | None,
        feed: Mapping[str, Any],
        run_options: object,
        out: Mapping[str, Array] | None = None,
    ) -> list[Any]:
        try:
            check_names(names or (), self.program.outputs, "output")
            inputs = self._absent | given_inputs(feed)
            if self._profiles:
                self._last_feed = inputs  # type: ignore[assignment]
            if not isinstance(run_options, RunOptions):
                return self._model.listed(self.program.run(inputs, out), names)
            with run_options.applied():
                return self._model.listed(self.program.run(inputs, out), names)
        except OpweldError as error:
            raise translated(error, InvalidArgument).with_traceback(error.__traceback__) from None

    # ---- The model ----

    def get_inputs(self) -> list[NodeArg]:
        return self._described(self._model.inputs.items())

    def get_outputs(self) -> list[NodeArg]:
        outputs = self.program.outputs
        return self._described((name, outputs[name]) for name in self._model.output_names)

    def get_overridable_initializers(self) -> list[NodeArg]:
        return self._described(self._model.defaults.items())

    def get_modelmeta(self) -> Metadata:
        return self._model.metadata._replace(
            custom_metadata_map=dict(self._model.metadata.custom_metadata_map)
        )

    def _described(self, tensors: Iterable[tuple[Key, TensorType]]) -> list[NodeArg]:
        return [NodeArg(str(key), type_name(kind), self._shape(key, kind)) for key, kind in tensors]

    def _shape(self, key: Key, kind: TensorType) -> StatedShape:
        return [size if isinstance(size, int) else str(size) for size in kind.shape]

    # ---- Providers, options and profiles ----

    def get_providers(self) -> list[str]:
        return [CPU]

    def get_provider_options(self) -> dict[str, dict[str, str]]:
        return {CPU: {}}

    def set_providers(self, providers: Any = None, provider_options: Any = None) -> None:
        """There is only the CPU."""

    def get_session_options(self) -> Any:
        return self._sess_options or SessionOptions()

    def disable_fallback(self) -> None:
        """This is about falling back from one provider to another."""

    enable_fallback = disable_fallback

    def end_profiling(self) -> str:
        """With `enable_profiling`, trace a run on the last inputs, and give the file's name."""
        feed, self._profiles, self._last_feed = self._last_feed, False, None
        if feed is None:
            return ""
        path = f"{self._sess_options.profile_file_prefix}_{time.strftime('%Y-%m-%d_%H-%M-%S')}.json"
        self.program.profile(feed, seconds=0).save_trace(path)
        return path


def given_inputs(feed: Mapping[str, Any]) -> dict[Key, Any]:
    """None stands for an input that is left out."""
    require(isinstance(feed, Mapping), f"the feed must be a dict, not a {type(feed).__name__}")
    return {name: unwrapped(value) for name, value in feed.items() if value is not None}
