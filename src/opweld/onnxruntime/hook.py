"""Make `import onnxruntime` give the stand-in, here and in the children of `multiprocessing`."""

import json
import os
import sys
from collections.abc import Iterable
from typing import Any

from opweld.compiler.options import Options
from opweld.errors import require
from opweld.onnxruntime import capi, real, settings
from opweld.support.log import log

API_VERSION = "1.32.0"  # of the ONNX Runtime whose interface this follows
VARIABLE = "OPWELD_INSTALLED"  # carries the options to a child


def install(*, fallback: bool = False, **options: Any) -> None:
    """From now on, `import onnxruntime` gives opweld. `options` are those of `opweld.compile`.

    With `fallback`, a model that opweld refuses goes to the real ONNX Runtime, with a warning.
    """
    known = [name for name in Options._fields if name not in ("without", "outputs")]
    for name in options:
        require(name in known, f"there is no option {name!r}; the options are {', '.join(known)}")
    Options.of(**options)  # checks them
    settings.options.clear()
    settings.options.update(options, fallback=fallback)
    os.environ[VARIABLE] = json.dumps({k: v for k, v in settings.options.items() if k != "fusions"})

    stand_in = sys.modules["opweld.onnxruntime"]
    if sys.modules.get(real.NAME) is stand_in:
        return
    if hasattr(real.set_aside().get(real.NAME), "InferenceSession"):
        log.warning("onnxruntime was imported before install(), and what imported it keeps it")
    sys.modules[real.NAME], sys.modules[f"{real.NAME}.capi"] = stand_in, capi
    for name in capi.MODULES:
        sys.modules[f"{real.NAME}.capi.{name}"] = getattr(capi, name)
    # Its tools, such as `quantization`, are plain Python, and stay its own.
    stand_in.__path__.extend(filter(None, [real.folder()]))
    sys.path.insert(0, real.SHIM)
    sys.meta_path.append(_Listing())


class _Listing:
    """Lists the distribution for packages that ask whether it is installed, if it is not."""

    def find_spec(self, *_: object) -> None:
        return None

    def find_distributions(self, context: Any = None) -> Iterable[Any]:
        from importlib.metadata import Distribution

        class Listed(Distribution):
            def read_text(self, filename: str) -> str | None:
                text = f"Metadata-Version: 2.1\nName: {real.NAME}\nVersion: {API_VERSION}\n"
                return text if filename == "METADATA" else None

            def locate_file(self, path: Any) -> Any:
                raise NotImplementedError

        return [Listed()] if getattr(context, "name", None) == real.NAME else []
