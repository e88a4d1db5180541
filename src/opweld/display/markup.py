"""HTML as a tree of elements, so that a string can only ever be text.

Names come from models, and models come from anywhere. No markup is ever pasted together here.
"""

import base64
import hashlib
from collections.abc import Iterable
from importlib import resources
from xml.etree.ElementTree import Element, tostring

Content = Element | str | None


def tag(name: str, /, *content: Content, **attributes: str | None) -> Element:
    """`name` may end in classes, as in "div.row.open". `data_row` stands for `data-row`."""
    name, *classes = name.split(".")
    given = {"class": " ".join(classes) or None, **attributes}
    element = Element(name, {k.replace("_", "-"): v for k, v in given.items() if v is not None})
    for part in content:
        if isinstance(part, Element):
            element.append(part)
        elif part and len(element):
            element[-1].tail = (element[-1].tail or "") + part
        elif part:
            element.text = (element.text or "") + part
    return element


def table(headings: Iterable[str], rows: Iterable[Iterable[Content]]) -> Element:
    head = tag("tr", *(tag("th", text, scope="col") for text in headings))
    body = (tag("tr", *(tag("td", cell) for cell in row)) for row in rows)
    return tag("table", tag("thead", head), tag("tbody", *body))


def bar(share: float, longest: float) -> Element:
    """A share as a number, and as a bar that the share `longest` would fill."""
    fill = tag("span.ow-fill", style=f"width:{share / (longest or 1):.1%}")
    figure = f"{share:.1%}" if share >= 0.001 else "<0.1%"
    return tag("span.ow-share", tag("span.ow-bar", fill), tag("span", figure))


def fragment(heading: str, body: Element, notes: Iterable[str] = ()) -> str:
    """For a notebook: no script, no ids, and a height past which it scrolls. Notes go below."""
    box = tag("div.ow-box", body, tabindex="0")
    style = tag("style", _asset("display.css"))
    # The last two classes keep a notebook from typesetting what lies between dollar signs.
    root = "div.opweld.tex2jax_ignore.mathjax_ignore"
    below = (tag("p.ow-note", note) for note in notes)
    return _text(tag(root, style, tag("p.ow-heading", heading), box, *below))


def document(title: str, *content: Content) -> str:
    """A whole page, which the browser is told may load nothing and run only its own script."""
    script = _asset("page.js")
    digest = base64.b64encode(hashlib.sha256(script.encode()).digest()).decode()
    policy = f"default-src 'none'; style-src 'unsafe-inline'; script-src 'sha256-{digest}'"
    head = tag(
        "head",
        tag("meta", charset="utf-8"),
        tag("meta", http_equiv="Content-Security-Policy", content=policy),
        tag("meta", name="viewport", content="width=device-width, initial-scale=1"),
        tag("title", title),
        tag("style", _asset("display.css"), _asset("page.css")),
    )
    body = tag("body", tag("main.opweld", *content), tag("script", script))
    return "<!doctype html>\n" + _text(tag("html", head, body, lang="en"))


def _text(element: Element) -> str:
    """Half of a surrogate pair, which a name in JSON may hold, becomes a character reference."""
    text = tostring(element, "unicode", "html")
    return text.encode(errors="xmlcharrefreplace").decode()


def _asset(name: str) -> str:
    return resources.files("opweld.display").joinpath(name).read_text("utf-8")
