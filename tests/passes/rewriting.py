"""Apply passes to a small graph, and check by the reference that its answers stay."""

from opweld.ir.interpreter import run_reference
from tests.helpers import assert_close, build


def rewritten(passes, function, *arrays, shapes=None, tolerance=1e-6):
    graph, feed = build(function, *arrays, shapes=shapes)
    before = after = graph.to_ir()
    for transform in passes if isinstance(passes, tuple) else (passes,):
        after = transform(after)
    expected, got = run_reference(before, feed), run_reference(after, feed)
    for key, array in expected.items():
        assert after.outputs[key].type == before.outputs[key].type
        assert_close(got[key], array, tolerance)
    return after


def kinds(*args, **options):
    """The kinds of the ops that are left, in order."""
    nodes = rewritten(*args, **options).nodes
    return " ".join(node.op.kind.removeprefix("Static") for node in nodes)


def is_left_alone(transform, function, *arrays, shapes=None):
    graph = build(function, *arrays, shapes=shapes)[0].to_ir()
    return transform(graph) is graph
