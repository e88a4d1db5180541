"""What an exporter's folder says of its model."""

import json
import os
from pathlib import Path
from typing import Any

from opweld.errors import MissingFileError, UnreadableError, require
from opweld.support.files import checked_path

_MODEL_FILES = ("model.onnx", "onnx/model.onnx")
_CONTEXT_KEYS = ("context_length", "max_position_embeddings", "n_positions", "n_ctx", "max_seq_len")
_EXPORTERS = "onnxruntime-genai's builder or `optimum-cli export onnx` writes"


class Folder:
    def __init__(self, path: object) -> None:
        require(isinstance(path, str | os.PathLike), f"give a folder, not a {type(path).__name__}")
        assert isinstance(path, str | os.PathLike)
        self.path = checked_path(path)
        if not self.path.is_dir():
            raise MissingFileError(f"{str(path)!r} is not a folder; give one that {_EXPORTERS}")
        self.find("genai_config.json", "config.json")
        own = self._section(self.settings("genai_config.json"), "model")
        config, generation = map(self.settings, ("config.json", "generation_config.json"))
        layers = self._section(config, "text_config"), config, generation, own
        self._config = {key: x for layer in layers for key, x in layer.items() if x is not None}
        named = self._section(own, "decoder").get("filename")
        self.check(isinstance(named, str | None), "filename", "a string")
        self.model = self.find(*([named] if named else _MODEL_FILES))

    @property
    def context_length(self) -> int | None:
        stated = (self._config.get(key) for key in _CONTEXT_KEYS)
        return next((length for length in stated if isinstance(length, int) and length > 0), None)

    @property
    def end_tokens(self) -> frozenset[int]:
        stated = self._config.get("eos_token_id", [])
        ids = stated if isinstance(stated, list) else [stated]
        self.check(all(isinstance(x, int) for x in ids), "eos_token_id", "an id or a list of ids")
        return frozenset(ids)

    def check(self, is_valid: bool, key: str, wanted: str) -> None:
        require(is_valid, f"in the settings of {str(self.path)!r}, {key} must be {wanted}")

    def find(self, *names: str) -> Path:
        """The first of these files that it has."""
        for name in names:
            if (self.path / name).is_file():
                return self.path / name
        lack = f"{str(self.path)!r} has no {' or '.join(names)}"
        raise MissingFileError(f"{lack}; give a whole folder that {_EXPORTERS}")

    def text(self, name: str) -> str | None:
        try:
            return (self.path / name).read_text("utf-8-sig")
        except FileNotFoundError:
            return None
        except (OSError, ValueError) as error:
            raise UnreadableError(f"cannot read {str(self.path / name)!r}: {error}") from None

    def settings(self, name: str) -> dict[str, Any]:
        """A JSON file's, or none if it is absent."""
        try:
            found = json.loads(self.text(name) or "{}")
        except json.JSONDecodeError as error:
            raise UnreadableError(f"{str(self.path / name)!r} is not JSON: {error}") from None
        require(isinstance(found, dict), f"{str(self.path / name)!r} must hold a JSON object")
        return dict(found)

    def _section(self, settings: dict[str, Any], key: str) -> dict[str, Any]:
        section = settings.get(key) or {}
        self.check(isinstance(section, dict), key, "a JSON object")
        return section
