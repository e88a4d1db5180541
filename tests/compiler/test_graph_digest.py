"""Graphs have one digest only if they compile to one program."""

import numpy as np

from opweld import ops
from opweld.compiler.graph_digest import array_digest, graph_digest
from opweld.ir.graph import IRGraph, TensorType, Value
from opweld.tensor.dims import Symbol
from opweld.tensor.dtypes import f16, f32
from opweld.tensor.layout import Layout
from opweld.tensor.shapes import Assumption

N = Symbol("n")


def digest(body=lambda x, y: x - y, rows=N, dtype=f32, **options):
    x, y = (Value(TensorType(dtype, (rows, 4))) for _ in range(2))
    return graph_digest(IRGraph({0: x, 1: y}, {2: body(x, y)}, **options))


def test_every_part_of_a_graph_counts():
    digests = [
        digest(),
        digest(lambda x, y: y - x),
        digest(lambda x, y: x + y),
        digest(lambda x, y: x * 0.0),
        digest(lambda x, y: x * -0.0),
        digest(lambda x, y: x * 0.1, dtype=f16),
        digest(lambda x, y: x * 0.100001, dtype=f16),  # they differ only before rounding
        digest(lambda x, y: ops.SoftMax(axis=0)(x)),
        digest(lambda x, y: ops.SoftMax(axis=1)(x)),
        digest(rows=N + 1),
        digest(rows=Symbol("n + 1")),
        digest(layouts={0: Layout((N, 4), f32, "ba")}),
        digest(assumptions=[Assumption(N, 9, exact=False)]),
    ]
    assert len(set(digests)) == len(digests) and digest() == digests[0]


def test_arrays_differ_by_their_type_shape_and_order():
    x = np.arange(16, dtype=np.int32).reshape(4, 4)
    arrays = [x, x.T, x.view(np.float32), x.reshape(2, 8), x[:0], x[0, 0, ...], x + (x == 9)]
    assert len(set(map(array_digest, arrays))) == len(arrays)
    assert array_digest(x.copy()) == array_digest(x)
