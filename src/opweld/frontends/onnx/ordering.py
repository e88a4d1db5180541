"""Keep the nodes that some outputs need, producers first. Files do not always list them so."""

from collections.abc import Iterable, Iterator, Sequence

import onnx

from opweld.errors import InvalidError


def needed(nodes: Sequence[onnx.NodeProto], outputs: Iterable[str]) -> list[onnx.NodeProto]:
    """A file that is in order stays in its order."""
    producers: dict[str, int] = {}
    for at, node in enumerate(nodes):
        for name in filter(None, node.output):
            if producers.setdefault(name, at) != at:
                raise InvalidError(f"tensor {name!r} already exists; each needs a name of its own")
    sources: dict[int, list[int]] = {}
    pending = [producers[name] for name in outputs if name in producers]
    while pending:
        if (at := pending.pop()) not in sources:
            sources[at] = [producers[name] for name in names_read(nodes[at]) if name in producers]
            pending += sources[at]
    return [nodes[at] for at in _producers_first(sources, nodes)]


def names_read(node: onnx.NodeProto) -> Iterator[str]:
    """Its inputs, and what its subgraphs read from outside."""
    yield from node.input
    for graph in (attribute.g for attribute in node.attribute if attribute.HasField("g")):
        own = {x.name for x in (*graph.input, *graph.initializer)}
        own.update(name for inner in graph.node for name in inner.output)
        read = (name for inner in graph.node for name in names_read(inner))
        yield from (name for name in (*read, *(x.name for x in graph.output)) if name not in own)


def _producers_first(sources: dict[int, list[int]], nodes: Sequence[onnx.NodeProto]) -> list[int]:
    done: dict[int, None] = {}
    for root in sorted(sources):
        path = {root: iter(sources[root])}
        while path:
            at = next(reversed(path))
            if (source := next((s for s in path[at] if s not in done), None)) is None:
                done[path.popitem()[0]] = None
            elif source in path:
                name = nodes[source].output[0]
                raise InvalidError(f"tensor {name!r} is computed from itself; a graph has no cycle")
            else:
                path[source] = iter(sources[source])
    return list(done)
