"""Define a pointwise op. It compiles and fuses like a built-in one."""

import numpy as np

import opweld
from opweld import fusion


@fusion.pointwise
def Squareplus(x, *, b=4.0):
    """A smooth ReLU that needs no exponential."""
    return (x + fusion.maths.sqrt(x * x + b)) / 2


rng = np.random.default_rng(0)
x, weights = rng.standard_normal((2, 64, 64), np.float32)

graph = opweld.Graph()
graph.output("y", Squareplus(b=2.0)(graph.input("x", x.shape) @ weights))
program = opweld.compile(graph)

product = x @ weights
expected = (product + np.sqrt(product**2 + 2)) / 2
np.testing.assert_allclose(program.run({"x": x})["y"], expected, atol=1e-4)
print(program.explain())
