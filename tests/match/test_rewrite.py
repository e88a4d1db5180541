import pytest

from opweld import OpweldError, ops
from opweld.match.patterns import anything, having, named, op
from opweld.match.rewrite import Rule, rewrite
from tests.helpers import build, normal

relu = ops.ReLU()
TWICE = Rule(op(ops.ReLU).of(op(ops.ReLU).of(named("x"))), lambda x: relu(x))
PRODUCT = op(ops.MatMul, transpose_a=False, transpose_b=False, accumulation_mode=...)


def rewritten(function, *rules):
    graph = rewrite(build(function, normal(4, 4))[0].to_ir(), rules)
    return [node.op.kind for node in graph.nodes]


def test_matches_do_not_overlap_and_later_ones_see_earlier_results():
    assert rewritten(lambda x: relu(relu(relu(relu(relu(x))))), TWICE) == ["ReLU"] * 3


def test_an_exposed_value_is_still_computed_for_its_other_readers():
    def shared(x):
        return ops.Exp()(y := ops.Log()(x)), y + 1

    log = op(ops.Log).of(named("x"))
    assert rewritten(shared, Rule(log >> op(ops.Exp), lambda x: x)) == ["Log", "Exp", "Add"]
    assert rewritten(shared, Rule(log.exposing() >> op(ops.Exp), lambda x: x)) == ["Log", "Add"]


@pytest.mark.parametrize("build", [lambda x: None, lambda x: x.reshape(16)])
def test_a_rule_may_decline_and_cannot_change_a_type(build):
    assert rewritten(lambda x: relu(relu(x)), Rule(TWICE.pattern, build)) == ["ReLU"] * 2


def test_a_rule_cannot_ignore_an_attribute():
    with pytest.raises(OpweldError, match="would ignore the attributes of SoftMax"):
        Rule(having(ops.SoftMax).of(named("x")), lambda x: x)


def test_nor_the_attributes_of_ops_that_it_names_by_a_trait():
    with pytest.raises(OpweldError, match="would ignore the attributes of"):
        Rule(having().of(named("x")), lambda x: x)


def test_nor_an_optional_input():
    def biased(x):
        return ops.MatMul()(x, x, normal(4))

    assert rewritten(biased, Rule(PRODUCT.of(named("x"), anything()), lambda x: x)) == ["MatMul"]
    assert rewritten(biased, Rule(PRODUCT.of(named("x"), rest=anything()), lambda x: x)) == []
