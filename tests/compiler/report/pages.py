"""Read generated HTML as a browser would."""

from html.parser import HTMLParser
from xml.etree.ElementTree import TreeBuilder

HOSTILE = "</script></style></title><img src=x onerror=\"alert('1')\"> <!-- &amp; $x$"


class _Parser(HTMLParser):
    def __init__(self):
        super().__init__()
        self.tree = TreeBuilder()

    def handle_starttag(self, tag, attrs):
        self.tree.start(tag, dict(attrs))
        if tag in ("meta", "input", "img"):
            self.tree.end(tag)

    def handle_endtag(self, tag):
        assert self.tree.end(tag).tag == tag

    def handle_data(self, data):
        self.tree.data(data)


def parsed(html):
    parser = _Parser()
    parser.feed(html)
    return parser.tree.close()


def texts(element):
    return list(element.itertext())


def rows(root):
    """The title of each row of a flow, and its details by heading."""
    found = []
    for item in root.iter("li"):
        details = {}
        for part in item.find(".//dl"):
            if part.tag == "dt":
                lines = details[part.text] = []
            else:
                lines.append("".join(texts(part)))
        found.append((item.find(".//*[@class='ow-title']").text, details))
    return found
