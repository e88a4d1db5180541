import numpy as np
import pytest

from opweld import OpweldError, ops
from opweld.ir.op import Pointwise
from opweld.match.claims import Claims
from opweld.match.patterns import (
    anything,
    branches,
    context,
    either,
    exposed,
    feeders,
    having,
    named,
    op,
    optional,
    repeat,
    resume,
    subgraph,
)
from opweld.match.search import best_at, matches_at
from tests.helpers import build, normal

relu, exp, tanh, sigmoid = ops.ReLU(), ops.Exp(), ops.Tanh(), ops.Sigmoid()
RELU, EXP, TANH, ADD, ANY = map(having, (ops.ReLU, ops.Exp, ops.Tanh, ops.Add, Pointwise))


def graph_of(function):
    return build(function, *[normal(4, 4)] * function.__code__.co_argcount)[0].to_ir()


def spell(match):
    return match and " ".join(node.op.kind for node in match.nodes)


def best(pattern, function, seed=0, claimed=()):
    """The best match at the op numbered `seed`, and why a larger one fails."""
    graph = graph_of(function)
    claims = Claims(graph)
    for group in claimed:
        claims.add(tuple(graph.nodes[number] for number in group))
    assert isinstance(graph.nodes[seed].op, pattern.first_kinds)
    match, near = best_at(pattern, graph.nodes[seed], claims)
    return spell(match), near and f"{near.obstacle.node}: {near.obstacle.reason}"


def found(*args, **options):
    return best(*args, **options)[0]


def chain(x, *steps):
    for step in steps:
        x = step(x)
    return x


def test_a_chain_needs_every_op_in_order():
    assert found(RELU >> EXP, lambda x: tanh(exp(relu(x)))) == "ReLU Exp"
    assert best(RELU >> TANH, lambda x: tanh(exp(relu(x)))) == (None, None)


def test_ports_are_respected_unless_the_op_matches_in_either_order():
    assert found(RELU >> ADD, lambda x: x + relu(x)) == "ReLU Add"
    assert found(RELU >> having(ops.Subtract), lambda x: x - relu(x)) is None
    for port in (1, None):
        assert (
            found(RELU >> having(ops.Subtract).at(port), lambda x: x - relu(x)) == "ReLU Subtract"
        )


def test_select_matches_either_branch_but_not_its_condition():
    def masked(x, y):
        return ops.Select()(np.eye(4, dtype=bool), y, relu(x))

    assert found(RELU >> having(ops.Select).at(1), masked) == "ReLU Select"
    assert found(RELU >> having(ops.Select), masked) is None


def test_a_pairing_is_revisited_when_the_rest_fails():
    pattern = ADD.of(RELU.of(named("a")), RELU) >> having(ops.Multiply).of(anything(), named("a"))
    assert found(pattern, lambda x, y: (relu(x) + relu(y)) * y, seed=2) == "ReLU ReLU Add Multiply"


def test_an_alternative_is_revisited_when_the_rest_fails():
    pattern = either(RELU, RELU >> EXP) >> TANH
    assert found(pattern, lambda x: tanh(exp(relu(x)))) == "ReLU Exp Tanh"


def test_repetition_is_greedy_bounded_and_gives_rounds_back():
    def long(x):
        return chain(x, *[relu] * 25, exp)

    assert found(repeat(RELU, at_most=20), long) == " ".join(["ReLU"] * 20)
    assert found(repeat(ANY, at_most=30) >> RELU >> EXP, long).count(" ") == 25
    assert found(repeat(RELU, at_least=26, at_most=30), long) is None
    assert found(EXP.of(repeat(RELU >> RELU, at_most=2)), long, 25) == "ReLU ReLU ReLU ReLU Exp"


def test_empty_optionals_hand_their_value_on_at_both_ends():
    nothing = optional(EXP) >> optional(TANH)
    assert found(nothing >> named("x") >> RELU.of(nothing) >> nothing, lambda x: relu(x)) == "ReLU"
    assert found(RELU >> repeat(nothing, at_most=50), lambda x: relu(x)) == "ReLU"


def test_a_name_stands_for_one_value():
    pattern = ADD.of(named("x") >> RELU, named("x") >> EXP)
    assert found(pattern, lambda x: relu(x) + exp(x), seed=2) == "ReLU Exp Add"
    assert found(pattern, lambda x, y: relu(x) + exp(y), seed=2) is None


def test_a_match_starts_at_its_seed():
    graph = graph_of(lambda x: (relu(x), relu(x)))
    (match,) = matches_at(named("x") >> RELU, graph.nodes[1], Claims(graph))
    assert match.nodes == graph.nodes[1:] and match["x"] is graph.inputs["x0"]


def test_variadic_inputs():
    def many(x):
        return ops.Concat(axis=0)(*(relu(x) for _ in range(1200)))

    def mixed(x):
        return ops.Concat(axis=0)(exp(x), relu(x), x, relu(x))

    concat = having(ops.Concat)
    assert found(concat.of(rest=RELU), many, seed=1200).count("ReLU") == 1200
    assert found(concat.of(EXP, rest=RELU), mixed, seed=3) is None
    assert found(concat.of(EXP, rest=optional(RELU)), mixed, seed=3) == "Exp ReLU ReLU Concat"


def test_an_op_reads_the_match_twice_only_if_it_may():
    def swish(x):
        return sigmoid(y := relu(x)) * y

    start = RELU >> having(ops.Sigmoid)
    assert found(start >> having(ops.Multiply), swish) is None
    assert found(start >> having(ops.Multiply, reads_match=True), swish) == "ReLU Sigmoid Multiply"


def shared(x):
    return exp(y := relu(x)), tanh(y)


def test_a_value_that_is_read_outside_is_never_hidden():
    assert best(RELU >> EXP, shared) == (None, "ReLU: its result is also read by Tanh")
    assert found(RELU >> optional(EXP), shared) == "ReLU"
    reason = "ReLU: its result is also an output of the graph"
    assert best(RELU >> EXP, lambda x: (exp(y := relu(x)), y)) == (None, reason)


@pytest.mark.parametrize("start", [RELU.exposing(), RELU.exposing(0), RELU >> exposed()])
def test_an_exposed_value_may_be_read_outside(start):
    assert best(start >> EXP, shared) == ("ReLU Exp", None)


@pytest.mark.parametrize(
    "pattern",
    [RELU >> branches(TANH, EXP), RELU >> named("y") >> EXP >> exposed() >> resume("y") >> TANH],
)
def test_a_match_may_have_several_ends(pattern):
    assert found(pattern, shared) == "ReLU Exp Tanh"


def test_branches_may_start_at_an_input():
    assert found(branches(EXP, TANH), lambda x: (exp(x), tanh(x))) == "Exp Tanh"
    assert found(branches(EXP, TANH), lambda x, y: (exp(x), tanh(y))) is None


def test_any_output_of_an_op_can_be_followed():
    def with_stats(x):
        dst, mean, _ = ops.LayerNorm(use_affine=False).node([x]).outputs
        return relu(dst), exp(mean)

    norm = having(ops.LayerNorm)
    assert found(norm >> RELU, with_stats) is None
    assert found(norm.exposing(1) >> RELU, with_stats) == "LayerNorm ReLU"
    assert found(norm.giving(1).exposing(0) >> EXP, with_stats) == "LayerNorm Exp"
    assert found(EXP.of(norm.exposing()), with_stats, seed=2) is None


def test_context_must_be_there_but_stays_out_even_if_claimed():
    def three(x):
        return tanh(exp(relu(x)))

    pattern = EXP.of(context(RELU)) >> context(having())
    assert found(pattern, three, seed=1, claimed=[[0], [2]]) == "Exp"
    assert found(EXP >> context(RELU), three, seed=1) is None


def test_a_claimed_op_is_never_taken():
    result = best(RELU >> optional(EXP), lambda x: exp(relu(x)), claimed=[[1]])
    assert result == ("ReLU", "Exp: it is already in another partition")


CYCLE = "it would both feed the partition and wait for it"


def test_a_match_never_closes_a_cycle():
    result = best(RELU.exposing() >> ADD, lambda x: (y := relu(x)) + exp(y))
    assert result == (None, f"Exp: {CYCLE}")


@pytest.mark.parametrize(
    ("claimed", "closes"),
    [([], False), ([[1, 4]], False), ([[1, 5]], True), ([[1, 4], [3, 5]], True)],
)
def test_nor_one_through_earlier_matches(claimed, closes):
    """No path leads from the ReLU to the Add but by entering a group late and leaving it early."""

    def crossed(x):
        a, b = relu(x), tanh(x)
        return a + b, exp(sigmoid(x)), exp(a)

    result = best(RELU.exposing() >> ADD, crossed, claimed=claimed)
    assert result == ((None, f"Tanh: {CYCLE}") if closes else ("ReLU Add", None))


def test_the_search_for_a_cycle_stays_near_the_match():
    def apart(x):
        return (y := relu(x)), chain(x, *[tanh] * 300), exp(y)

    reason = "Exp: it is too far from the partition's first output"
    assert best(RELU.exposing() >> EXP, apart) == (None, reason)


def test_a_subgraph_takes_diamonds_and_ends_where_nothing_is_hidden():
    def diamonds(x):
        y = sigmoid(y := relu(x)) * tanh(y)
        return ops.SoftMax()(z := exp(y)) + tanh(z)

    assert found(RELU >> subgraph(ANY, at_most=9), diamonds) == "ReLU Sigmoid Tanh Multiply Exp"
    assert found(RELU >> subgraph(ANY, at_most=2), diamonds) == "ReLU"
    assert found(subgraph(ANY.exposing(), at_most=9), diamonds).endswith("Exp Tanh")


def test_feeders_are_ops_that_only_the_match_reads():
    def fed(x):
        y, outside = relu(x), sigmoid(x)
        return ops.SoftMax()(exp(y) * tanh(y) + outside), outside

    pattern = having(ops.SoftMax) >> feeders(ANY, at_most=9)
    assert found(pattern, fed, seed=6) == "ReLU Exp Tanh Multiply Add SoftMax"


def is_wide(node):
    """It needs over four columns."""
    return node.inputs[0].shape[-1] > 4


@pytest.mark.parametrize(
    ("softmax", "reason"),
    [
        (op(ops.SoftMax, axis=1, mode=...), "axis is 0, not 1"),
        (having(ops.SoftMax).where(is_wide), "it fails is_wide (it needs over four columns)"),
        (having(ops.SoftMax).given(lambda *_: False), "it fails the test at test_patterns.py:"),
    ],
)
def test_a_near_miss_names_the_op_and_the_condition(softmax, reason):
    match, miss = best(RELU >> softmax >> EXP, lambda x: exp(ops.SoftMax(axis=0)(relu(x))))
    assert match is None and miss.startswith(f"SoftMax: {reason}")


def test_two_failed_conditions_are_no_near_miss():
    assert best(RELU.where(is_wide) >> EXP.where(is_wide), lambda x: exp(relu(x))) == (None, None)


def test_a_search_with_exponentially_many_ways_gives_up():
    def lattice(x):
        a = b = relu(x)
        for _ in range(40):
            a, b = a + b, a * b
        return a, b

    pattern = RELU >> repeat(having(Pointwise, reads_match=True), at_most=40)
    assert best(pattern, lattice) == ("ReLU", "ReLU: there are too many ways to try")


def test_the_smallest_match_is_known():
    pattern = ADD.of(RELU, optional(EXP), rest=RELU) >> either(EXP >> EXP, TANH)
    assert (pattern >> repeat(RELU >> EXP, at_least=2, at_most=9) >> context(EXP)).fewest_ops == 7


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: op(ops.SoftMax, axis=1), "must account for mode"),
        (lambda: op(ops.ReLU, alpha=1), "has no attribute alpha"),
        (lambda: having(relu), "not a kind of op"),
        (lambda: RELU >> ops.Exp, "not a pattern"),
        (lambda: ADD.of(ops.Exp), "not a pattern"),
        (lambda: RELU.where(3), "takes a function"),
        (lambda: either(), "at least one"),
        (lambda: repeat(RELU, at_least=3, at_most=2), "at_least <= at_most"),
        (lambda: subgraph(RELU >> EXP, at_most=2), "must be a single"),
    ],
)
def test_a_malformed_pattern_is_refused(make, message):
    with pytest.raises(OpweldError, match=message):
        make()
