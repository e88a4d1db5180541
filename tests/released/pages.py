"""The manual as it was released, which every later version must honour. Never edit the copy."""

import re
from pathlib import Path

ROOT = Path(__file__).parent / "manual"
PAGES = {path.name: path.read_text("utf-8") for path in sorted(ROOT.rglob("*.md"))}
TEXT = "\n".join(PAGES.values())
PROSE = re.sub(r"^```.*?^```", "", TEXT, flags=re.M | re.S)


def blocks(text, language):
    return re.findall(rf"^```{language}\n(.*?)^```", text, re.M | re.S)


def quoted(text):
    """What is between backticks."""
    return re.findall(r"`([^`]+)`", text)


def table(page, header):
    """The cells of each row of the table whose header starts like this."""
    rows = re.search(rf"^\| {re.escape(header)}.*\n.*\n((?:\|.*\n)+)", PAGES[page], re.M)[1]
    return [row[2:-2].split(" | ") for row in rows.splitlines()]
