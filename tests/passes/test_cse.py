import numpy as np

import opweld
from opweld import ops
from opweld.passes.cse import cse
from tests.helpers import check, normal
from tests.passes.rewriting import is_left_alone, kinds, rewritten

X = normal(3, 4)


def test_a_mask_rebuilt_in_every_layer_is_built_once():
    def layers(x, mask):
        for _ in range(3):
            x = x + (1 - mask) * -1e4
        return x

    assert kinds(cse, layers, X, normal(4)) == "Subtract Multiply Add Add Add"


def test_attributes_result_types_and_the_order_of_operands_tell_nodes_apart():
    def function(x, y):
        casts = [ops.Cast()(x, dtype=dtype) for dtype in ("f16", "bf16")]
        return [*casts, *(ops.SoftMax(axis=axis)(x) for axis in (0, 1)), x - y, y - x]

    assert is_left_alone(cse, function, X, X + 1)


def test_tied_weights_are_one_constant():
    table = normal(40, 50)
    graph = rewritten(cse, lambda x: (x @ table, (x + x) @ table.copy()), normal(2, 40))
    assert sum(value.constant is not None for value in graph.readers) == 1


def test_constants_are_compared_by_all_their_bits():
    zeros = np.zeros(5000, np.float32)
    nearly = zeros.copy()
    nearly[-1] = -0.0
    assert is_left_alone(cse, lambda x: (x / zeros, x / nearly, x / zeros[None]), normal(5000))


def test_outputs_that_become_one_value_are_both_written():
    check(lambda x: (ops.Exp()(x), ops.Exp()(x), ops.Reorder()(x)), X)


def test_broadcasts_are_compared_by_what_they_store():
    graph = opweld.Graph()
    x = graph.input("x", (1, 1))
    for name in "ab":
        graph.output(name, x + np.broadcast_to(np.zeros(5, np.float32), (2**40, 5)))
    assert len(cse(graph.to_ir()).nodes) == 1
