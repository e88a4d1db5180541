"""Generate text. Nothing here knows an architecture: the model is its graph."""

from __future__ import annotations

import os
from collections.abc import Iterable, Iterator, Sequence
from numbers import Integral
from typing import TYPE_CHECKING, Any

from opweld.errors import require
from opweld.language.decoder import Conversation, Decoder
from opweld.language.folder import Folder
from opweld.language.sampling import Sampler
from opweld.support.cached import cached_property
from opweld.support.imports import importing

if TYPE_CHECKING:
    from opweld.language.text import Prompt, Vocabulary

_OPTIONS = (
    "threads",
    "weights",
    "activations",
    "fpmath_mode",
    "fusions",
    "progress",
    "seed",
    "constants",
)


class LanguageModel:
    """A folder that onnxruntime-genai's builder or optimum wrote, with options of `compile`.

    A prompt that begins as the last one did, as the next turn of a chat does, reuses its cache. Any
    number of threads may generate at once.
    """

    def __init__(self, folder: str | os.PathLike[str], **options: Any) -> None:
        for name in options:
            require(name in _OPTIONS, f"there is no option {name!r}; use {', '.join(_OPTIONS)}")
        self._folder = Folder(folder)
        self._decoder = Decoder(self._folder.model, options)
        self.program, self.context_length = self._decoder.program, self._folder.context_length
        self._idle: list[Conversation] = []

    @property
    def has_chat_template(self) -> bool:
        return bool(self._vocabulary.chat_source)

    def generate(self, text_or_messages: Prompt, *arguments: Any, **keywords: Any) -> str:
        """All that `stream` gives, joined."""
        return "".join(self.stream(text_or_messages, *arguments, **keywords))

    def stream(
        self,
        text_or_messages: Prompt,
        max_new_tokens: int = 128,
        temperature: float = 0.0,
        top_k: int | None = None,
        top_p: float | None = None,
        stop: str | Iterable[str] = (),
        seed: int | None = None,
    ) -> Iterator[str]:
        """Pieces of the continuation of a text, or of the answer to a list of messages.

        A temperature of 0 always takes the likeliest token. The text ends before any of `stop`.
        """
        with importing():
            from opweld.language.text import until
        stops = list(stop or ()) if isinstance(stop, Iterable | None) else [stop]
        stops = [stop] if isinstance(stop, str) else stops
        valid = all(isinstance(text, str) and text for text in stops)
        require(valid, f"stop is {stop!r}; give strings that are not empty")
        ids = self._vocabulary.encode(text_or_messages)
        tokens = self.tokens(ids, max_new_tokens, True, temperature, top_k, top_p, seed)
        return until(stops, self._vocabulary.decode(ids, tokens))

    def tokens(
        self,
        ids: Iterable[int],
        max_new_tokens: int = 128,
        stop_at_eos: bool = True,
        temperature: float = 0.0,
        top_k: int | None = None,
        top_p: float | None = None,
        seed: int | None = None,
    ) -> Iterator[int]:
        """The ids that follow these, up to the end of the context or to before an end token."""
        prompt, most = self._checked(ids), max_new_tokens
        valid = isinstance(most, Integral) and most >= 0
        require(valid, f"max_new_tokens is {most!r}; it must be a whole number, 0 or more")
        if (context := self.context_length) is not None:
            found = f"the prompt has {len(prompt):,} tokens, but the context holds {context:,}"
            require(len(prompt) <= context, f"{found}; shorten it")
            most = min(most, context - len(prompt) + 1)  # the last is never fed back
        ends = self._folder.end_tokens if stop_at_eos else frozenset()
        return self._generated(prompt, most, ends, Sampler(temperature, top_k, top_p, seed))

    def _checked(self, ids: Iterable[int]) -> list[int]:
        require(isinstance(ids, Iterable), f"ids is a {type(ids).__name__}; give a list of ids")
        prompt, size = list(ids), self._decoder.vocabulary
        require(prompt, "the prompt is empty; it needs at least one token")
        for token in prompt:
            if (
                not isinstance(token, Integral)
                or token < 0
                or (isinstance(size, int) and token >= size)
            ):
                require(False, f"{token!r} is not a token; ids are whole numbers below {size}")
        return list(map(int, prompt))

    def _generated(
        self, prompt: Sequence[int], most: int, ends: frozenset[int], sample: Sampler
    ) -> Iterator[int]:
        try:
            conversation = self._idle.pop()
        except IndexError:
            conversation = Conversation(self._decoder)
        try:
            token = None
            for _ in range(most):
                scores = (
                    conversation.scores_after(prompt)
                    if token is None
                    else conversation.extend([token])
                )
                if (token := sample(scores)) in ends:
                    return
                yield token
        finally:
            self._idle.append(conversation)

    @cached_property
    def _vocabulary(self) -> Vocabulary:
        with importing():
            from opweld.language.text import Vocabulary
        return Vocabulary(self._folder)
