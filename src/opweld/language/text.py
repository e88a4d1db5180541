"""Between text and tokens: the tokenizer, the chat template and stop strings."""

import json
import re
import time
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any, NoReturn, TypeAlias

from opweld.errors import InvalidError, OpweldError, UnreadableError, UnsupportedError, require
from opweld.language.folder import Folder
from opweld.support.cached import cached_property

try:
    from jinja2 import Template
    from jinja2.sandbox import ImmutableSandboxedEnvironment
    from tokenizers import Tokenizer
except ModuleNotFoundError as error:
    raise UnsupportedError(f"text needs {error.name}; pip install 'opweld[text]'") from None

Prompt: TypeAlias = str | Sequence[Mapping[str, Any]]

_UNFINISHED = "\ufffd"  # what some bytes of a character decode to
_MARK = "\ud800"  # a lone surrogate, which is in no valid text
_GENERATION = re.compile(r"(\{%[-+]?\s*(?:end)?)generation(?=\s*[-+]?%\})")  # marks for training
_CONTEXT = 8  # tokens before a new one that may change how it is spelled


class Vocabulary:
    def __init__(self, folder: Folder) -> None:
        self._folder, self._tokenizer = folder, _load(folder)
        added = self._tokenizer.get_added_tokens_decoder().values()
        specials = sorted((x.content for x in added if x.special), key=len, reverse=True)
        self._special = re.compile(f"({'|'.join(map(re.escape, specials)) or '(?!)'})")

    def encode(self, prompt: Prompt) -> list[int]:
        """Text is taken as it is. Messages go through the chat template."""
        if isinstance(prompt, str):
            return list(self._tokenizer.encode(_valid(prompt)).ids)
        valid = isinstance(prompt, Sequence) and prompt and all(map(_is_message, prompt))
        require(valid, "a prompt is text, or a list of dicts that each have a role and a content")
        text = self._render(_mapped(prompt, self._disarmed))
        if _MARK not in text:
            return list(self._tokenizer.encode(text, add_special_tokens=False).ids)
        ids: list[int] = []
        for at, piece in enumerate(self._special.split(text)):
            tokenizer = self._tokenizer if at % 2 else self._literal
            ids += tokenizer.encode(piece.replace(_MARK, ""), add_special_tokens=False).ids
        return ids

    def decode(self, before: Sequence[int], tokens: Iterable[int]) -> Iterator[str]:
        """The text that each token adds. A character that spans several waits for the last."""
        window = list(before[-_CONTEXT:])
        shown = text = self._tokenizer.decode(window)
        for token in tokens:
            window.append(token)
            if not (text := self._tokenizer.decode(window)).endswith(_UNFINISHED):
                yield text[len(shown) :]
                window = window[-_CONTEXT:]
                shown = text = self._tokenizer.decode(window)
        yield text[len(shown) :]

    def _disarmed(self, text: str) -> str:
        """A message that spells a special token must not end its turn, or begin another."""
        return self._special.sub(lambda found: _MARK.join(found[0]), _valid(text))

    @cached_property
    def _literal(self) -> Tokenizer:
        """It reads special tokens as any other text."""
        tokenizer = _load(self._folder)
        tokenizer.encode_special_tokens = True
        return tokenizer

    @cached_property
    def _settings(self) -> dict[str, Any]:
        names = "special_tokens_map.json", "tokenizer_config.json"
        return {key: x for name in names for key, x in self._folder.settings(name).items()}

    @cached_property
    def chat_source(self) -> str | None:
        source = self._folder.text("chat_template.jinja") or self._settings.get("chat_template")
        if isinstance(source, list):
            named = (x for x in source if isinstance(x, dict) and x.get("name") == "default")
            source = next((x.get("template") for x in named), None)
        self._folder.check(isinstance(source, str | None), "chat_template", "a string")
        return source

    @cached_property
    def _template(self) -> Template:
        lack = f"{str(self._folder.path)!r} has no chat template; give text instead of messages"
        require(self.chat_source, lack)
        sandbox = ImmutableSandboxedEnvironment(
            trim_blocks=True, lstrip_blocks=True, extensions=["jinja2.ext.loopcontrols"]
        )
        sandbox.filters["tojson"] = _json  # Jinja's own escapes for HTML
        sandbox.globals.update(raise_exception=_refuse, strftime_now=time.strftime)
        return sandbox.from_string(_GENERATION.sub(r"\1with", self.chat_source or ""))

    def _render(self, messages: object) -> str:
        names = {key: x for key, x in self._settings.items() if key.endswith("_token") and x}
        tokens = {
            key: x.get("content", "") if isinstance(x, dict) else x for key, x in names.items()
        }
        try:
            return self._template.render(messages=messages, add_generation_prompt=True, **tokens)
        except OpweldError:
            raise
        except Exception as error:  # a template is a program, and may raise anything
            raise InvalidError(f"the chat template fails on these messages: {error}") from None


def until(stops: Sequence[str], pieces: Iterable[str]) -> Iterator[str]:
    """The text before the first stop string. What may yet become one is held back."""
    held = ""
    for piece in pieces:
        held += piece
        if found := [at for stop in stops if (at := held.find(stop)) >= 0]:
            held = held[: min(found)]
            break
        starts = (at for at in range(len(held)) if any(x.startswith(held[at:]) for x in stops))
        if safe := next(starts, len(held)):
            yield held[:safe]
            held = held[safe:]
    if held:
        yield held


def _load(folder: Folder) -> Tokenizer:
    path = folder.find("tokenizer.json")
    try:
        tokenizer: Tokenizer = Tokenizer.from_str(folder.text(path.name) or "")
    except Exception as error:  # the library raises nothing narrower
        raise UnreadableError(f"{str(path)!r} is not a tokenizer: {error}") from None
    tokenizer.no_truncation()
    tokenizer.no_padding()
    return tokenizer


def _valid(text: str) -> str:
    require(not re.search("[\ud800-\udfff]", text), "the prompt is not valid Unicode text")
    return text


def _is_message(message: object) -> bool:
    return isinstance(message, Mapping) and "role" in message and "content" in message


def _mapped(item: Any, change: Callable[[str], str]) -> Any:
    if isinstance(item, str):
        return change(item)
    if isinstance(item, Mapping):
        return {_mapped(key, change): _mapped(x, change) for key, x in item.items()}
    return [_mapped(x, change) for x in item] if isinstance(item, Sequence) else item


def _json(value: object, **options: Any) -> str:
    return json.dumps(value, **{"ensure_ascii": False, **options})


def _refuse(message: str) -> NoReturn:
    raise InvalidError(f"the chat template refuses these messages: {message}")
