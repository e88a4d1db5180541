import base64
import hashlib
import re
from dataclasses import replace

import pytest

import opweld
from opweld import fusion, ops
from opweld.compiler.report.page import page
from tests.compiler.report.pages import HOSTILE, parsed, rows
from tests.helpers import normal


@pytest.fixture(scope="module")
def measured():
    graph = opweld.Graph()
    product = graph.input(HOSTILE, (8, 8)) @ normal(8, 8)
    product.producer.name = HOSTILE + "\ud800"
    graph.output(HOSTILE, ops.SoftMax(axis=0)(product).reshape(4, 16) @ normal(16, 8))
    program = opweld.compile(graph, fusions=fusion.select(without=["attention"]))
    return graph, program.explanation, program.profile({HOSTILE: normal(8, 8)}, seconds=0)


def test_names_stay_text(measured):
    graph, explanation, profile = measured
    whole = page(HOSTILE, [HOSTILE], explanation, profile)
    for html, scripts in ((whole, 1), (explanation._repr_html_(), 0), (graph._repr_html_(), 0)):
        root = parsed(html.encode().decode())
        assert root.find(".//img") is None and len(root.findall(".//script")) == scripts
        assert not [name for element in root.iter() for name in element.attrib if name[:2] == "on"]
        assert rows(root)[0][0] == rows(root)[-1][0] == HOSTILE
        assert root.findall(".//bdi")[1].text.startswith(HOSTILE)
    assert parsed(whole).find(".//h1").text == HOSTILE


def test_the_page_needs_nothing_else_and_allows_only_its_own_script(measured):
    html = page("model", [], *measured[1:])
    root = parsed(html)
    assert not re.search(r"https?:|url\(|@import", html)
    assert not [element for element in root.iter() if "src" in element.attrib]
    links = {link.get("href") for link in root.iter("a")}
    assert links == {f"#{row.get('id')}" for row in root.iter("li")}
    digest = base64.b64encode(hashlib.sha256(root.find(".//script").text.encode()).digest())
    policy = root.find(".//meta[@http-equiv]").get("content")
    assert "default-src 'none'" in policy and f"script-src 'sha256-{digest.decode()}'" in policy


def test_each_partition_gets_the_time_of_its_own_kernels(measured):
    _, explanation, profile = measured
    times = zip(profile.steps, [0.001, 0.003, 0.004], strict=True)
    profile = replace(profile, steps=tuple(replace(step, seconds=time) for step, time in times))
    root = parsed(page("model", [], explanation, profile))
    shares = [float(row.get("data-share", 0)) for row in root.iter("li")]
    assert shares == [0, 0.125, 0.375, 0, 0.5, 0]
    assert dict(rows(root))["SoftMax"]["time"][0].startswith("3.000 ms")
