import pytest

import opweld


def test_a_name_in_the_wrong_place_or_used_twice_is_refused():
    graph = opweld.Graph()
    x = graph.input("x", [2])
    with pytest.raises(opweld.OpweldError, match="name of an input comes first"):
        graph.input([2], "y")
    with pytest.raises(opweld.OpweldError, match="name of an output comes first"):
        graph.output(x, "y")
    with pytest.raises(opweld.OpweldError, match="already is an input 'x'"):
        graph.input("x", [2])
