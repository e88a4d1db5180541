"""The page's script, in a real browser and under the page's own content security policy."""

import html
import json
import os
import re
import shutil
import subprocess
from dataclasses import replace
from pathlib import Path

import pytest

import opweld
from opweld import fusion, ops
from opweld.compiler.report.page import page
from tests.helpers import normal

BROWSER = next(filter(None, map(shutil.which, ["chromium", "chromium-browser"])), None)
FLAGS = [
    "--headless",
    "--disable-gpu",
    "--disable-quic",
    "--no-first-run",
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-sync",
    "--allow-file-access-from-files",
    "--virtual-time-budget=10000",
    "--dump-dom",
]
ROWS = ["x", "MatMul", "SoftMax", "MatMul + ReLU", "y"]

pytestmark = pytest.mark.skipif(not BROWSER, reason="chromium is not on PATH")


def written_page():
    graph = opweld.Graph()
    first = graph.input("x", (8, 8)) @ normal(8, 8)
    second = ops.SoftMax(axis=0)(first) @ normal(8, 16)
    first.producer.name, second.producer.name = "first", "second"
    graph.output("y", ops.ReLU()(second))
    program = opweld.compile(graph, fusions=fusion.select(without=["attention"]))
    profile = program.profile({"x": normal(8, 8)}, seconds=0)
    times = zip(profile.steps, [0.001, 0.004, 0.003], strict=True)
    profile = replace(profile, steps=tuple(replace(step, seconds=time) for step, time in times))
    return page("model", [], program.explanation, profile)


@pytest.fixture(scope="module")
def seen(tmp_path_factory):
    """What the page showed after each action of `drive_page.js`."""
    folder = tmp_path_factory.mktemp("page")
    (folder / "page.html").write_text(written_page(), "utf-8")
    shutil.copy(Path(__file__).with_name("drive_page.js"), folder)
    (driver := folder / "driver.html").write_text(
        '<pre></pre><iframe src="page.html" width="1200" height="900"></iframe>'
        '<script src="drive_page.js"></script>'
    )
    is_root = hasattr(os, "geteuid") and os.geteuid() == 0
    flags = [*FLAGS, f"--user-data-dir={folder / 'profile'}", *["--no-sandbox"] * is_root]
    done = subprocess.run(
        [BROWSER, *flags, driver.as_uri()], capture_output=True, text=True, timeout=120
    )
    found = re.search("<pre>(.+)</pre>", done.stdout)
    assert found, done.stderr
    return json.loads(html.unescape(found[1]))


def test_the_script_runs_and_shows_the_controls(seen):
    loaded = seen["loaded"]
    assert loaded["controls"] and loaded["edges"] and loaded["shown"] == ROWS
    assert loaded["count"] == "5 of 5 rows, 100.0% of the time"


def test_keys_move_between_rows_and_to_the_search(seen):
    assert (seen["moved"]["focus"], seen["slash"]["focus"]) == ("MatMul", "search")


def test_a_search_keeps_the_rows_with_every_word_and_sums_their_time(seen):
    searched = seen["searched"]
    assert searched["shown"] == [searched["focus"]] == ["MatMul + ReLU"] and not searched["edges"]
    assert searched["count"] == "1 of 5 rows, 37.5% of the time"


def test_a_link_to_a_hidden_row_ends_the_search_and_opens_the_row(seen):
    followed = seen["followed"]
    assert followed["shown"] == ROWS and followed["open"] == [followed["focus"]] == ["SoftMax"]


def test_rows_are_filtered_and_sorted_and_then_restored(seen):
    assert seen["sorted"]["shown"] == ["SoftMax", "MatMul + ReLU", "MatMul"]
    assert not seen["sorted"]["edges"]
    assert seen["pointed"]["shown"] == ROWS and seen["pointed"]["edges"]


def test_pointing_at_a_row_lights_its_edges(seen):
    assert seen["loaded"]["lit"] == [] and sorted(seen["pointed"]["lit"]) == ["1", "2"]
