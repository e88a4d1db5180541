"""A graph shaped like ResNet-50 with seeded weights, so that there is something to run."""

import numpy as np

from opweld import ops
from opweld.frontends.builder import Graph
from opweld.ir.graph import Value
from opweld.tensor.dims import static

STAGES = ((64, 3, 1), (128, 4, 2), (256, 6, 2), (512, 3, 2))  # width, blocks, stride


def resnet50() -> Graph:
    rng, relu = np.random.default_rng(0), ops.ReLU()

    def conv(x: Value, channels: int, size: int, stride: int = 1, gain: float = 2.0) -> Value:
        weights = rng.standard_normal((channels, static(x.shape[1]), size, size), np.float32)
        weights *= (gain / weights[0].size) ** 0.5
        return ops.Convolution(
            strides=(stride, stride),
            pads_begin=(size // 2, size // 2),
            pads_end=(size // 2, size // 2),
            dilations=(1, 1),
            data_format="NCX",
            weights_format="OIX",
        )(x, weights, 0.1 * rng.standard_normal(channels, np.float32))

    graph = Graph()
    x = relu(conv(graph.input("image", (1, 3, 224, 224)), 64, 7, 2))
    pads = {"pads_begin": (1, 1), "pads_end": (1, 1)}
    x = ops.MaxPool(kernel=(3, 3), strides=(2, 2), data_format="NCX", **pads)(x)
    for width, blocks, stride in STAGES:
        for block in range(blocks):
            step = stride if block == 0 else 1
            shortcut = conv(x, 4 * width, 1, step, gain=1) if block == 0 else x
            inner = relu(conv(relu(conv(x, width, 1)), width, 3, step))
            x = relu(conv(inner, 4 * width, 1, gain=0.2) + shortcut)
    features = ops.ReduceMean(axes=(2, 3))(x)
    graph.output("logits", features @ (rng.standard_normal((2048, 1000), np.float32) / 45))
    return graph
