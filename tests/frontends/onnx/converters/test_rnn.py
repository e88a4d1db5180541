import pytest

from tests.frontends.onnx.writing import agree, one_node
from tests.helpers import normal


@pytest.mark.parametrize(
    ("op", "activations", "attributes"),
    [
        ("LSTM", "HardSigmoid Tanh Softsign Sigmoid Elu LeakyRelu", {}),
        ("LSTM", "Sigmoid Tanh Tanh Sigmoid Tanh Tanh", {"input_forget": 1}),
        (
            "GRU",
            "Sigmoid ScaledTanh HardSigmoid Affine",
            {"activation_alpha": [0.9, 0.3, 0.2], "activation_beta": [0.7, 0.4, 0.1]},
        ),
        ("RNN", "Softplus ThresholdedRelu", {"activation_alpha": [0.3]}),
    ],
)
def test_activations_and_coupled_gates(op, activations, attributes):
    rows = 5 * {"RNN": 1, "GRU": 3, "LSTM": 4}[op]
    inputs = {"x": normal(4, 2, 3), "w": normal(2, rows, 3) / 2, "r": normal(2, rows, 5) / 3}
    options = {"hidden_size": 5, "direction": "bidirectional", "activations": activations.split()}
    agree(*one_node(op, inputs, "yh", **options, **attributes))
