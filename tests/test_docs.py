"""The manual's examples work."""

import re
import sys
from pathlib import Path
from unittest.mock import patch

import pytest

from opweld import ops  # noqa: F401 - fills KINDS
from opweld.ir.graph import KINDS

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
EXAMPLES = {
    page.name: blocks
    for page in PAGES
    if (blocks := re.findall(r"^```python\n(.*?)^```", page.read_text(), re.M | re.S))
}


@pytest.mark.parametrize("page", EXAMPLES)
def test_examples_run(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    if torch := sys.modules.get("torch"):
        torch.compiler.reset()  # forgets the graphs of other tests
    names = {"__name__": "example"}
    with patch.dict(KINDS):  # forgets the ops that a page defines
        for block in EXAMPLES[page]:
            exec(compile(block, page, "exec", dont_inherit=True), names)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for link in re.findall(r"\]\((?!https?:|#)([^)#]+)", page.read_text()):
        assert (page.parent / link).exists(), link
