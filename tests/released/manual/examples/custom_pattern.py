"""Define a pattern. This one pools and reduces in one kernel, and never stores the pooled image."""

import numpy as np

import opweld
from opweld import fusion, ops
from opweld.fusion import having, post_ops


@fusion.define(kind="pooling_post_ops")
def pool_then_reduce():
    return having(ops.MaxPool) >> having(ops.ReduceMean, ops.ReduceSum) >> post_ops


pool = ops.MaxPool(kernel=(2, 2), strides=(2, 2), pads_begin=(0, 0), pads_end=(0, 0))
graph = opweld.Graph()
pooled = pool(graph.input("image", (1, 32, 32, 16)))
graph.output("features", ops.Tanh()(ops.ReduceMean(axes=(1, 2))(pooled)))

fusions = fusion.select(pool_then_reduce)  # or fusion.register(pool_then_reduce), for every compile
print(opweld.compile(graph, fusions=fusions).explain())

image = np.random.default_rng(0).standard_normal((1, 32, 32, 16), np.float32)
print(fusion.verify(graph, {"image": image}, fusions=fusions))
