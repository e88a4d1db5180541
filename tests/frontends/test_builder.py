import numpy as np
import pytest

import opweld
from tests.helpers import normal, run


def test_a_name_in_the_wrong_place_or_used_twice_is_refused():
    graph = opweld.Graph()
    x = graph.input("x", [2])
    with pytest.raises(opweld.OpweldError, match="name of an input comes first"):
        graph.input([2], "y")
    with pytest.raises(opweld.OpweldError, match="name of an output comes first"):
        graph.output(x, "y")
    with pytest.raises(opweld.OpweldError, match="already is an input 'x'"):
        graph.input("x", [2])


def test_values_are_negated_reshaped_and_transposed_as_arrays_are():
    def moves(x):
        return (-x).reshape((3, 2, 4)).transpose([2, 0, 1]).reshape(4, -1).transpose(1, 0)

    np.testing.assert_array_equal(run(moves, normal(6, 4)), moves(normal(6, 4)))
