import re

from opweld.display import flow
from opweld.display.flow import Row, arranged, notebook_flow, terminal
from tests.compiler.report.pages import parsed, rows


def test_inputs_and_outputs_stand_next_to_the_rows_that_use_them():
    inputs = [terminal("input", name, "f32[]") for name in ("late", "early", "unused")]
    steps = [Row(0, "A", reads=(("input", "early"),)), Row(1, "B", reads=(0, ("input", "late")))]
    sources = {"constant": [], "b": [1], "a": [0], "same": [("input", "late")]}
    outputs = [terminal("output", name, "f32[]", reads) for name, reads in sources.items()]
    order = [row.title for row in arranged(inputs + steps + outputs)]
    assert order == ["unused", "early", "A", "a", "late", "same", "B", "b", "constant"]


def test_a_notebook_gets_scoped_styles_a_bounded_box_and_no_script_or_id():
    root = parsed(notebook_flow("heading", [Row(0, "A"), Row(1, "B", reads=(0,))]))
    assert not [e for e in root.iter() if e.tag == "script" or {"id", "href"} & e.attrib.keys()]
    css = re.sub(r"/\*.*?\*/|@container[^{]*{|:is\(.*?\)", "", root.find("style").text, flags=re.S)
    selectors = [one.strip() for some in re.findall(r"([^{}]+){", css) for one in some.split(",")]
    assert len(selectors) > 20 and all(selector.startswith(".opweld") for selector in selectors)
    assert re.search(r"\.ow-box {[^}]*max-height", css) and root.find("div[@class='ow-box']/ol")


def test_a_notebook_is_told_when_it_gets_only_the_first_rows(monkeypatch):
    monkeypatch.setattr(flow, "MOST_NOTEBOOK_ROWS", 2)
    root = parsed(notebook_flow("heading", [Row(n, "A") for n in range(5)]))
    assert len(rows(root)) == 2 and root.find("p").text == "heading (the first 2 of 5 rows)"
