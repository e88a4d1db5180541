from opweld import ops
from opweld.passes.sink_broadcasts import sink_broadcasts
from tests.helpers import normal
from tests.passes.rewriting import is_left_alone, kinds, rewritten

stretch = ops.Expand(shape=(2, 5, 4))


def test_a_mask_is_converted_before_it_is_expanded():
    def function(mask, scores):
        return scores + (1 - stretch(mask)) * -1e4

    graph = rewritten(sink_broadcasts, function, normal(2, 1, 4), normal(2, 5, 4))
    assert [node.outputs[0].shape for node in graph.nodes] == [(2, 1, 4), (2, 1, 4), (2, 5, 4)]


def test_the_result_keeps_its_shape():
    assert kinds(sink_broadcasts, lambda x: ops.Exp()(stretch(x)), normal(4)) == "Exp Expand"


def test_an_op_that_needs_the_whole_shape_stays():
    def function(x, y):
        return ops.GenIndex(axis=1)(stretch(x)), ops.Add(auto_broadcast="none")(stretch(x), y)

    assert is_left_alone(sink_broadcasts, function, normal(2, 1, 4), normal(2, 5, 4))
