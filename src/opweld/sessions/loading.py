"""What session options say about a model's files and weights."""

import os
from pathlib import Path
from typing import Any

from opweld.errors import UnsupportedError
from opweld.frontends.declaration import Bundle
from opweld.frontends.onnx_source import MAIN, OnnxSource
from opweld.sessions.options import SessionOptions
from opweld.sessions.values import unwrapped
from opweld.support.files import checked_path, writing
from opweld.support.imports import importing

_FOLDER_ENTRY = "session.model_external_initializers_file_folder_path"


def with_options(source: Any, options: SessionOptions) -> Any:
    """The model with the data files and the weights that the options give it."""
    files = {
        name: data
        for given in options.given_to("add_external_initializers_from_files_in_memory")
        for name, data, _ in zip(*given, strict=True)
    }
    weights = {name: unwrapped(value) for name, value in options.given_to("add_initializer")}
    for names, values in options.given_to("add_external_initializers"):
        weights |= {name: unwrapped(value) for name, value in zip(names, values, strict=True)}
    entries: dict[str, str] = dict(options.given_to("add_session_config_entry"))
    folder = entries.get(_FOLDER_ENTRY) if isinstance(source, bytes) else None
    if not (files or weights or folder):
        return source
    with importing():
        from opweld.frontends.onnx.files import bundled
    source = source.SerializeToString() if hasattr(source, "SerializeToString") else source
    path = checked_path(source) if isinstance(source, str | os.PathLike) else None
    home = path or (Path(folder, "model.onnx") if folder else None)
    bundle: Bundle = bundled(path or source, home, files, weights)
    return bundle


def write_copy(source: OnnxSource, path: str) -> None:
    """In place of an optimised model: opweld's own optimisations have no form in ONNX."""
    files = source.files()[1]
    if len(files) > 1 or path.lower().endswith(".ort"):
        raise UnsupportedError("optimized_model_filepath works only for a model in one .onnx file")
    with writing(path) as file:
        file.write(files[MAIN])
