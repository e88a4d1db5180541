"""`opweld generate`: answer one prompt, or each line of standard input as the turns of a chat."""

import sys
from collections.abc import Mapping
from typing import Any

from opweld.cli.report import printable, write
from opweld.language.model import LanguageModel


def generate(
    model: LanguageModel, prompt: str | None, is_raw: bool, settings: Mapping[str, Any]
) -> None:
    is_chat, messages = not is_raw and model.has_chat_template, list[dict[str, str]]()
    lines = (line.rstrip("\r\n") for line in sys.stdin if line.strip())
    for text in lines if prompt is None else [prompt]:
        messages.append({"role": "user", "content": text})
        answer = ""
        for piece in model.stream(messages if is_chat else text, **settings):
            write("\t".join(map(printable, piece.split("\t"))), end="")
            answer += piece
        write("")
        messages.append({"role": "assistant", "content": answer})
