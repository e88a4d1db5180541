"""The options of a session and of a run.

Those that only tune ONNX Runtime are kept and change nothing. Any that would change results is
either honoured or refused.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from enum import IntEnum
from typing import Any, Self

from opweld.runtime.stopping import Stop, stoppable
from opweld.sessions.errors import NotImplemented


class GraphOptimizationLevel(IntEnum):
    ORT_DISABLE_ALL, ORT_ENABLE_BASIC, ORT_ENABLE_EXTENDED, ORT_ENABLE_LAYOUT = range(4)
    ORT_ENABLE_ALL = 99


class ExecutionMode(IntEnum):
    ORT_SEQUENTIAL, ORT_PARALLEL = range(2)


class ExecutionOrder(IntEnum):
    DEFAULT, PRIORITY_BASED, MEMORY_EFFICIENT = range(3)


class SessionOptions:
    """`calls` has each method that was called, with its arguments, for whoever makes a session."""

    enable_cpu_mem_arena = enable_mem_pattern = enable_mem_reuse = use_per_session_threads = True
    enable_profiling = use_deterministic_compute = False
    inter_op_num_threads = intra_op_num_threads = log_verbosity_level = 0
    log_severity_level = -1
    logid = optimized_model_filepath = ""
    profile_file_prefix = "onnxruntime_profile_"
    execution_mode = ExecutionMode.ORT_SEQUENTIAL
    execution_order = ExecutionOrder.DEFAULT
    graph_optimization_level = GraphOptimizationLevel.ORT_ENABLE_ALL

    def __init__(self) -> None:
        self.calls: list[tuple[str, tuple[Any, ...]]] = []

    def __copy__(self) -> Self:
        other = object.__new__(type(self))
        vars(other).update(vars(self), calls=self.calls.copy())
        return other

    def given_to(self, method: str) -> list[tuple[Any, ...]]:
        return [arguments for name, arguments in self.calls if name == method]

    def add_session_config_entry(self, key: str, value: str) -> None:
        self.calls.append(("add_session_config_entry", (key, value)))

    def get_session_config_entry(self, key: str) -> str:
        if (value := dict(self.given_to("add_session_config_entry")).get(key)) is None:
            raise RuntimeError(f"the session options have no entry {key!r}")
        return str(value)

    def add_free_dimension_override_by_name(self, name: str, size: int) -> None:
        self.calls.append(("add_free_dimension_override_by_name", (name, size)))

    def add_free_dimension_override_by_denotation(self, denotation: str, size: int) -> None:
        """It only tunes: the size stays free here, and the results are the same."""
        self.calls.append(("add_free_dimension_override_by_denotation", (denotation, size)))

    def register_custom_ops_library(self, path: str) -> None:
        """A model that uses its ops is refused like any other with unknown ops."""
        self.calls.append(("register_custom_ops_library", (path,)))

    def add_initializer(self, name: str, value: Any) -> None:
        self.calls.append(("add_initializer", (name, value)))

    def add_external_initializers(self, names: list[str], values: list[Any]) -> None:
        self.calls.append(("add_external_initializers", (names, values)))

    def add_external_initializers_from_files_in_memory(
        self, names: list[str], buffers: list[Any], lengths: list[int]
    ) -> None:
        files = [
            bytes(memoryview(buffer).cast("B")[:length])  # a view or a mapped file would not pickle
            for buffer, length in zip(buffers, lengths, strict=True)
        ]
        self.calls.append(
            ("add_external_initializers_from_files_in_memory", (names, files, lengths))
        )

    def has_providers(self) -> bool:
        return False


class RunOptions:
    """Setting `terminate`, from any thread, stops each run that has these options."""

    log_severity_level, log_verbosity_level, logid = -1, 0, ""
    only_execute_path_to_fetches = False

    def __init__(self) -> None:
        self._terminate, self._entries = False, dict[str, str]()
        self._runs: list[Any] = []  # what stops each run that is in progress

    @property
    def terminate(self) -> bool:
        return self._terminate

    @terminate.setter
    def terminate(self, value: bool) -> None:
        self._terminate = bool(value)
        for stop in self._runs.copy() if value else ():
            stop()

    def add_run_config_entry(self, key: str, value: str) -> None:
        self._entries[key] = value

    def get_run_config_entry(self, key: str) -> str:
        if key not in self._entries:
            raise RuntimeError(f"the run options have no entry {key!r}")
        return self._entries[key]

    def add_active_adapter(self, adapter: object) -> None:
        raise NotImplemented("LoRA adapters are not supported; merge the adapter into the model")  # noqa: F901

    @contextmanager
    def watching(self, stop: Any) -> Iterator[None]:
        """Call `stop` if `terminate` is set, now or during the block."""
        self._runs.append(stop)
        try:
            if self._terminate:
                stop()
            yield
        finally:
            self._runs.remove(stop)

    @contextmanager
    def applied(self) -> Iterator[None]:
        """To the programs that this thread runs in the block."""
        with self.watching((stop := Stop()).set), stoppable(stop):
            stop.check()
            yield
