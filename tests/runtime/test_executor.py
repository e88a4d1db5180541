from opweld import ops
from opweld.runtime import executor
from tests.helpers import assert_close, build, compile_for, normal


def test_memory_follows_the_shapes_and_does_not_pile_up(monkeypatch):
    monkeypatch.setattr(executor, "SPARE_BYTES", 1 << 20)
    first, second = normal(8, 256), normal(256, 8)
    graph, _ = build(lambda x: ops.Tanh()(x @ first) @ second, normal(1, 8), shapes=[("n", 8)])
    program = compile_for(graph)

    def bytes_after(*counts):
        for rows in counts:
            feed = {"x0": normal(rows, 8)}
            assert_close(program.run(feed)["y0"], graph.reference(feed)["y0"])
        return program.executor.workspace_bytes

    usual = bytes_after(300)
    assert bytes_after(*range(1, 300)) == usual
    assert bytes_after(5000) > 5000 * 1024
    assert bytes_after(300) <= 2 * usual  # once it has grown, it reserves as much again
    assert len(program._bindings) <= 64
