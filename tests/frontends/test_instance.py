"""The graph that a model becomes for given inputs."""

import numpy as np

import opweld
from opweld.frontends.instance import instance
from opweld.onednn import LogicalTensor


def test_graph_json_whose_axes_come_as_an_input():
    graph, inputs = opweld.Graph(), [LogicalTensor(0, "f32", [2, 3]), LogicalTensor(1, "s32", [1])]
    graph.add_op("ReduceSum", inputs, [LogicalTensor(2, "f32")])
    found = instance(graph, {0: np.ones((2, 3), np.float32), 1: np.int32([1])})
    assert found.outputs()[2].tolist() == [3, 3]
