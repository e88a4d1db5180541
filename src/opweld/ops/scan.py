"""Ops in which each step along an axis builds on the step before."""

from collections.abc import Callable
from typing import Any, Literal, TypeAlias

import numpy as np

from opweld.errors import require
from opweld.formula import operators as f
from opweld.formula.expr import Fold
from opweld.formula.field import Field, table
from opweld.formula.interpret import interpret
from opweld.ir.attributes import Axis, Floats
from opweld.ir.graph import TensorType
from opweld.ir.op import Op
from opweld.ir.ports import Ports
from opweld.ops.channels import require_shape
from opweld.ops.unary import Elu, HardSigmoid, LeakyReLU, SoftPlus, sigmoid
from opweld.tensor.dims import Shape
from opweld.tensor.dtypes import NUMBERS, Array, f32

Times = Callable[[Field, range], list[Field]]  # a vector by the weights of each of some gates

GATES = {"rnn": 1, "gru": 3, "gru_reset_after": 3, "lstm": 4}
_ACTIVATIONS = {"rnn": 1, "gru": 2, "gru_reset_after": 2, "lstm": 3}

Activation: TypeAlias = Literal[
    "sigmoid",
    "tanh",
    "relu",
    "affine",
    "leakyrelu",
    "thresholdedrelu",
    "scaledtanh",
    "hardsigmoid",
    "elu",
    "softsign",
    "softplus",
]
_FORMULAS: dict[Activation, Callable[[Field, float, float], Field]] = {
    "sigmoid": lambda x, alpha, beta: sigmoid(x),
    "tanh": lambda x, alpha, beta: f.tanh(x),
    "relu": lambda x, alpha, beta: f.maximum(x, 0),
    "affine": lambda x, alpha, beta: x * alpha + beta,
    "leakyrelu": lambda x, alpha, beta: LeakyReLU(alpha=alpha).formula(x),
    "thresholdedrelu": lambda x, alpha, beta: f.where(x > alpha, x, 0),
    "scaledtanh": lambda x, alpha, beta: f.tanh(x * beta) * alpha,
    "hardsigmoid": lambda x, alpha, beta: HardSigmoid(alpha=alpha, beta=beta).formula(x),
    "elu": lambda x, alpha, beta: Elu(alpha=alpha).formula(x),
    "softsign": lambda x, alpha, beta: x / (1 + abs(x)),
    "softplus": lambda x, alpha, beta: SoftPlus().formula(x),
}


class Cumulative(Op):
    """The running sum (or product, maximum or minimum) along `axis`, each element included."""

    ports = Ports("src: T -> dst: T", T=NUMBERS)
    axis: Axis
    fold: Fold = "add"

    def output_shape(self, src: TensorType) -> Shape:
        return src.shape

    def reference(self, src: Array) -> Array:
        return np.asarray(getattr(np, self.fold).accumulate(src, self.axis))


class Recurrence(Op):
    """Run a recurrent cell forward over time, and give every state that it goes through.

    Every tensor has one more axis in front, of independent runs such as a layer's two directions.
    `inputs` [time, batch, gates, units] are already multiplied by their weights. `weights`
    [gates, units, units] multiply the hidden state from the right. `initial` [states, batch, units]
    holds the hidden state and, for an LSTM, the cell state. The result is [time + 1, states,
    batch, units]. Where `active` [time, batch] is false, a step changes nothing.

    An LSTM's gates are input, output, forget and cell, and `extra` [gates, units] holds its
    peepholes. A GRU's are update, reset and new, and `extra` is added to the state's products.
    If `coupled`, an LSTM's forget gate is 1 minus its input gate. `alphas` and `betas` hold a
    parameter for each activation, with ONNX's meanings, or are empty for zeros.
    """

    ports = Ports("inputs: T, weights: T, extra: T, initial: T, active: boolean -> dst: T", T=[f32])
    cell: Literal["rnn", "gru", "gru_reset_after", "lstm"]
    activations: tuple[Activation, ...]
    clip: float | None = None
    alphas: Floats = ()
    betas: Floats = ()
    coupled: bool = False

    def output_shape(self, inputs: TensorType, *others: TensorType) -> Shape:
        count, gates, states = _ACTIVATIONS[self.cell], GATES[self.cell], 1 + (self.cell == "lstm")
        require(len(self.activations) == count, f"a {self.cell} cell takes {count} activations")
        paired = {len(self.alphas), len(self.betas)} <= {0, count}
        require(paired, f"alphas and betas must each be empty or have {count} entries")
        require(self.cell == "lstm" or not self.coupled, "only an lstm cell has gates to couple")
        require(self.clip is None or self.clip > 0, f"clip is {self.clip}; it must be positive")
        require(inputs.rank == 5, f"inputs are {inputs}; they need 5 axes")
        runs, time, batch, _, units = inputs.shape
        wanted = [(time, batch, gates, units), (gates, units, units), (gates, units)]
        wanted += [(states, batch, units), (time, batch)]
        for port, tensor, shape in zip(self.ports.inputs, (inputs, *others), wanted, strict=True):
            require_shape(port.name, tensor, (runs, *shape))
        return (runs, time + 1, states, batch, units)

    def step(self, inputs: Field, extra: Field, state: Field, times: Times) -> list[Field]:
        """One batch row's next states."""
        hidden = row(state, 0)
        products = times(hidden, range(2 if self.cell == "gru" else GATES[self.cell]))

        def activated(which: int, number: int, more: Field) -> Field:
            total = row(inputs, number) + more
            limited = total if self.clip is None else f.clip(total, -self.clip, self.clip)
            return self._activate(which, limited)

        if self.cell == "rnn":
            return [activated(0, 0, products[0] + row(extra, 0))]
        if self.cell == "lstm":
            old = row(state, 1)
            admit, forget = (activated(0, n, products[n] + row(extra, n) * old) for n in (0, 2))
            cell = (1 - admit if self.coupled else forget) * old + admit * activated(
                1, 3, products[3]
            )
            emit = activated(0, 1, products[1] + row(extra, 1) * cell)
            return [emit * self._activate(2, cell), cell]
        update, reset = (activated(0, n, products[n] + row(extra, n)) for n in (0, 1))
        if self.cell == "gru":
            new = activated(1, 2, times(reset * hidden, range(2, 3))[0] + row(extra, 2))
        else:
            new = activated(1, 2, reset * (products[2] + row(extra, 2)))
        return [(1 - update) * new + update * hidden]

    def _activate(self, which: int, x: Field) -> Field:
        alpha, beta = (given[which] if given else 0.0 for given in (self.alphas, self.betas))
        return _FORMULAS[self.activations[which]](x, alpha, beta)

    def reference(self, *tensors: Array) -> Array:
        runs, time, batch, _, units = tensors[0].shape
        results = [self._one_run(*own) for own in zip(*tensors, strict=True)]
        return np.reshape(results, (runs, time + 1, tensors[3].shape[1], batch, units))

    def _one_run(
        self, inputs: Array, weights: Array, extra: Array, initial: Array, active: Array
    ) -> Array:
        def times(vector: Field, gates: range) -> list[Field]:
            return [table(interpret(vector) @ weights[gate]) for gate in gates]

        states = np.stack([initial] * (len(inputs) + 1))
        for time, batch in np.ndindex(active.shape):
            state = states[time, :, batch]
            if active[time, batch]:
                new = self.step(table(inputs[time, batch]), table(extra), table(state), times)
                state = np.stack([interpret(vector) for vector in new])
            states[time + 1, :, batch] = state
        return states


def row(field: Field, *leading: Any) -> Field:
    return Field(field.shape[len(leading) :], lambda at: field[(*leading, *at)])
