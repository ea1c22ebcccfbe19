"""Recurrent networks in ordinary ops, for where the fused kernels cannot serve.

Sequences are packed: a matrix holds `batch_sizes[t]` rows for each time step `t`, in order. Any
tensor may have leading dims, which broadcast, so this runs on single examples and on lanes alike.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from layerstack.rules.nn.folding import cast

# The hidden state, followed by the cell state in an LSTM.
State = Sequence[Tensor]
# From the gradient of the new state to those of both sets of gates and of the old state.
CellPullback = Callable[[State], tuple[Tensor, Tensor, State]]
Cell = Callable[[Tensor, Tensor, State], tuple[State, CellPullback]]
# From the gradients of the output and final state to those of the input, first state and weights.
Pullback = Callable[[Tensor, State], tuple[Tensor, State, list[Tensor]]]

aten = torch.ops.aten


def _plain_cell(activation: Callable[[Tensor], Tensor], backward: Callable[..., Tensor]) -> Cell:
    def cell(from_input: Tensor, from_hidden: Tensor, state: State) -> tuple[State, CellPullback]:
        hidden = activation(from_input + from_hidden)

        def pullback(grads: State) -> tuple[Tensor, Tensor, State]:
            gates = backward(grads[0], hidden)
            return gates, gates, [torch.zeros_like(hidden)]

        return [hidden], pullback

    return cell


def _lstm_cell(from_input: Tensor, from_hidden: Tensor, state: State) -> tuple[State, CellPullback]:
    admit, keep, update, emit = (from_input + from_hidden).chunk(4, -1)
    admit, keep, update, emit = admit.sigmoid(), keep.sigmoid(), update.tanh(), emit.sigmoid()
    memory = keep * state[1] + admit * update
    squashed = memory.tanh()

    def pullback(grads: State) -> tuple[Tensor, Tensor, State]:
        total = grads[1] + aten.tanh_backward(grads[0] * emit, squashed)
        parts = [
            aten.sigmoid_backward(total * update, admit),
            aten.sigmoid_backward(total * state[1], keep),
            aten.tanh_backward(total * admit, update),
            aten.sigmoid_backward(grads[0] * squashed, emit),
        ]
        gates = torch.cat(parts, -1)
        return gates, gates, [torch.zeros_like(state[0]), total * keep]

    return [emit * squashed, memory], pullback


def _gru_cell(from_input: Tensor, from_hidden: Tensor, state: State) -> tuple[State, CellPullback]:
    inputs, hiddens = from_input.chunk(3, -1), from_hidden.chunk(3, -1)
    reset, keep = (inputs[0] + hiddens[0]).sigmoid(), (inputs[1] + hiddens[1]).sigmoid()
    update = (inputs[2] + reset * hiddens[2]).tanh()
    gap = state[0] - update

    def pullback(grads: State) -> tuple[Tensor, Tensor, State]:
        kept = grads[0] * keep
        new = aten.tanh_backward(grads[0] - kept, update)
        both = [
            aten.sigmoid_backward(new * hiddens[2], reset),
            aten.sigmoid_backward(grads[0] * gap, keep),
        ]
        return torch.cat([*both, new], -1), torch.cat([*both, new * reset], -1), [kept]

    return [update + keep * gap], pullback


# In the order in which cuDNN and oneDNN number them.
CELLS: dict[str, Cell] = {
    "rnn_relu": _plain_cell(torch.relu, lambda grad, y: aten.threshold_backward(grad, y, 0)),
    "rnn_tanh": _plain_cell(torch.tanh, aten.tanh_backward),
    "lstm": _lstm_cell,
    "gru": _gru_cell,
}


class Weights(NamedTuple):
    """The parameters of one direction of one layer."""

    input: Tensor
    hidden: Tensor
    input_bias: Tensor | None = None
    hidden_bias: Tensor | None = None
    projection: Tensor | None = None

    @classmethod
    def parse(cls, flat: Sequence[Tensor]) -> Weights:
        """Read them as torch lists them: biases come as a pair, and a projection last."""
        biases = flat[2:4] if len(flat) >= 4 else (None, None)
        return cls(flat[0], flat[1], biases[0], biases[1], flat[-1] if len(flat) % 2 else None)


def affine(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    product = x @ weight.mT
    # Autocast lowers the product, and would lower the bias of a `linear` with it.
    return product if bias is None else product + cast(bias, product.dtype).unsqueeze(-2)


def _running(state: State, count: int) -> State:
    """Take the sequences that have a step at this time."""
    return [x if x.shape[-2] == count else x.narrow(-2, 0, count) for x in state]


def _advanced(state: State, new: State) -> State:
    """Replace the state of the running sequences."""
    count = new[0].shape[-2]
    if count == state[0].shape[-2]:
        return new
    return [torch.cat([x, old[..., count:, :]], -2) for x, old in zip(new, state, strict=True)]


def run_layer(
    cell: Cell, x: Tensor, batch_sizes: list[int], state: State, weights: Weights, reverse: bool
) -> tuple[Tensor, State, Pullback]:
    """Run one direction of one layer. Return its output, its final state and their pullback."""
    order = slice(None, None, -1 if reverse else 1)
    outputs, tape = [], []
    for gates in affine(x, weights.input, weights.input_bias).split(batch_sizes, -2)[order]:
        old = _running(state, gates.shape[-2])
        (hidden, *rest), back = cell(
            gates, affine(old[0], weights.hidden, weights.hidden_bias), old
        )
        tape.append((old[0], hidden, back))
        outputs.append(hidden if weights.projection is None else affine(hidden, weights.projection))
        state = _advanced(state, [outputs[-1], *rest])

    def pullback(grad: Tensor, grad_state: State) -> tuple[Tensor, State, list[Tensor]]:
        steps = []
        grads = grad.split(batch_sizes, -2)[order]
        for grad_step, (previous, hidden, back) in zip(grads[::-1], tape[::-1], strict=True):
            grad_output, *rest = _running(grad_state, grad_step.shape[-2])
            grad_output = grad_output + grad_step
            projection = weights.projection
            grad_hidden = grad_output if projection is None else grad_output @ projection
            by_input, by_hidden, (direct, *rest) = back([grad_hidden, *rest])
            grad_state = _advanced(grad_state, [direct + by_hidden @ weights.hidden, *rest])
            steps.append((by_input, by_hidden, previous, grad_output, hidden))
        by_input, by_hidden, previous, grad_output, hidden = (
            torch.cat(column[::-1][order], -2) for column in zip(*steps, strict=True)
        )
        grad_weights = [by_input.mT @ x, by_hidden.mT @ previous]
        if weights.input_bias is not None:
            grad_weights += [by_input.sum(-2), by_hidden.sum(-2)]
        if weights.projection is not None:
            grad_weights.append(grad_output.mT @ hidden)
        return by_input @ weights.input, grad_state, grad_weights

    return torch.cat(outputs[order], -2), state, pullback


def _stacked(states: Sequence[State]) -> State:
    return [torch.stack(column, -3) for column in zip(*states, strict=True)]


def _unstacked(state: State) -> list[State]:
    return list(zip(*(x.unbind(-3) for x in state), strict=True))


def run_network(
    cell: Cell,
    x: Tensor,
    batch_sizes: list[int],
    state: State,
    parameters: Sequence[Tensor],
    directions: int,
    between_layers: Callable[[Tensor], Tensor] | None = None,
) -> tuple[Tensor, State, Pullback]:
    """Run all layers, as `run_layer` runs one. The pullback ignores `between_layers`."""
    states = _unstacked(state)
    stride = len(parameters) // len(states)
    runs: list[tuple[Tensor, State, Pullback]] = []
    for i, first in enumerate(states):
        reverse = i % directions == 1
        if i and not reverse and between_layers:
            x = between_layers(x)
        weights = Weights.parse(parameters[i * stride : (i + 1) * stride])
        runs.append(run_layer(cell, x, batch_sizes, first, weights, reverse))
        if directions == 1 or reverse:
            x = torch.cat([runs[-2][0], runs[-1][0]], -1) if reverse else runs[-1][0]

    def pullback(grad: Tensor, grad_state: State) -> tuple[Tensor, State, list[Tensor]]:
        grad_states = _unstacked(grad_state)
        found: list[tuple[Tensor, State, list[Tensor]]] = []
        for start in reversed(range(0, len(runs), directions)):
            parts = enumerate(grad.chunk(directions, -1), start)
            layer = [runs[i][2](part, grad_states[i]) for i, part in parts]
            grad = layer[0][0] if directions == 1 else layer[0][0] + layer[1][0]
            found = layer + found
        return grad, _stacked([each[1] for each in found]), [w for each in found for w in each[2]]

    return x, _stacked([run[1] for run in runs]), pullback
