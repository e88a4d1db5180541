from opweld import ops
from opweld.analysis.constants import ConstantAnalysis, is_constant
from opweld.ir.graph import Value
from tests.helpers import build, normal


def test_a_value_is_constant_unless_an_input_reaches_it():
    weights = ops.Exp()(Value.of(normal(4)))
    graph = build(lambda x: x + weights, normal(4))[0].to_ir()
    assert is_constant(weights) and not is_constant(graph.outputs["y0"])


def test_a_cycle_is_constant_unless_an_input_reaches_it():
    sources = {"a": ["b"], "b": ["a"], "c": ["d"], "d": ["c", "a", "input"], "input": None}
    constant = ConstantAnalysis(sources.__getitem__, {})
    assert [constant(item) for item in "cdab"] == [False, False, True, True]
