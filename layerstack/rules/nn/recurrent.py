"""RNN, GRU and LSTM. Lanes that share the weights are more sequences; otherwise they unroll."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from layerstack.core.ops import Kwargs, map_leaves, op_of
from layerstack.errors import UnsupportedError
from layerstack.private import OpOverload
from layerstack.rules.batched import Batched, BatchInfo, Operand, any_batched, lanes_first, rank_of
from layerstack.rules.nn.folding import (
    call_sized,
    draws_by_lane,
    fold,
    fold_all,
    sized_rule,
    unfold,
    unfold_all,
)
from layerstack.rules.nn.unrolled import (
    CELLS,
    Pullback,
    State,
    Weights,
    affine,
    run_layer,
    run_network,
)
from layerstack.rules.operands import aligned
from layerstack.rules.registry import (
    available,
    batching_decomposition,
    batching_rule,
    register_decomposition,
    register_random,
)

NETWORKS = available(*CELLS)


def _pack(x: Tensor, named: Kwargs) -> tuple[Tensor, list[int]]:
    """Return the sequences in packed form, and the number of them at each time step."""
    sizes = named.get("batch_sizes", [])
    if len(sizes):
        return x, sizes.tolist() if isinstance(sizes, Tensor) else list(sizes)
    x = x.transpose(-3, -2) if named["batch_first"] else x
    return x.flatten(-3, -2), [x.shape[-2]] * x.shape[-3]


def _unpack(x: Tensor, sizes: list[int], named: Kwargs) -> Tensor:
    if len(named.get("batch_sizes", [])):
        return x
    x = x.unflatten(-2, (len(sizes), sizes[0]))
    return x.transpose(-3, -2) if named["batch_first"] else x


def dropout_of(named: Kwargs) -> float:
    return named["dropout"] if named["train"] and named["num_layers"] > 1 else 0.0


def _as_state(hx: Any) -> Any:
    return hx if isinstance(hx, list | tuple) else [hx]


def unroll(op: OpOverload, *args: Any, drop: Callable[..., Tensor] = torch.dropout) -> Any:
    """Compute one of `NETWORKS` step by step, with ops that have every derivative."""
    facts = op_of(op)
    named = facts.bind(args, {})
    x, sizes = _pack(args[0], named)
    dropout = dropout_of(named)
    output, state, _ = run_network(
        CELLS[facts.name],
        *(x, sizes, _as_state(named["hx"]), named["params"], 1 + named["bidirectional"]),
        between_layers=(lambda x: drop(x, dropout, True)) if dropout else None,
    )
    return _unpack(output, sizes, named), *state


def _drop_alike(x: Tensor, dropout: float, train: bool) -> Tensor:
    return x * torch.dropout(
        torch.ones(x.shape[1:], dtype=x.dtype, device=x.device), dropout, train
    )


def _batched_network(op: OpOverload, size: int, *args: Any, by_lane: bool | None) -> Any:
    facts = op_of(op)
    named = facts.bind(args, {})
    if isinstance(named.get("batch_sizes"), Batched):
        return NotImplemented
    if by_lane is not False and "input" in named and not any_batched(*named["params"]):
        dim = 0 if named["batch_first"] else 1
        state = map_leaves(Tensor, Tensor.contiguous, fold_all(named["hx"], size, 1))
        output, *state = op(fold(args[0], size, dim), state, *args[2:])
        return unfold(output, size, dim), *unfold_all(state, size, 1)
    for name in (facts.parameters[0], "hx"):
        named[name] = map_leaves((Batched, Tensor), lambda x: lanes_first(x, size), named[name])
    named["params"] = map_leaves(Batched, lambda x: x.at(0), named["params"])
    drop = torch.dropout if by_lane else _drop_alike
    return map_leaves(Tensor, Batched, unroll(op, *facts.unbind(named)[0], drop=drop))


def batch_network(op: OpOverload, info: BatchInfo, *args: Any) -> Any:
    by_lane = draws_by_lane(op, info, dropout_of(op_of(op).bind(args, {})))
    if not by_lane and not any_batched(*args):
        return op(*args)
    return call_sized(_batched_network, op, info.batch_size, *args, by_lane=by_lane)


register_random(batch_network, *NETWORKS)


def unroll_cell(op: OpOverload, x: Tensor, hx: Any, *parameters: Any) -> Any:
    """Compute a cell out of place. Torch's own version adds the input's gates into the state's."""
    weights, state = Weights(*parameters), _as_state(hx)
    if x.ndim != 2 or any(each.shape != (len(x), weights.hidden.shape[1]) for each in state):
        return NotImplemented  # Torch says what is wrong with the shapes.
    from_input = affine(x, weights.input, weights.input_bias)
    from_hidden = affine(state[0], weights.hidden, weights.hidden_bias)
    new, _ = CELLS[op_of(op).name.removesuffix("_cell")](from_input, from_hidden, state)
    return tuple(new) if len(new) > 1 else new[0]


register_decomposition(unroll_cell, *available(*(f"{name}_cell" for name in CELLS)))


@sized_rule(*available("_thnn_fused_lstm_cell", "_thnn_fused_gru_cell"))
def batch_fused_cell(op: OpOverload, size: int, *args: Any) -> Any:
    *gates, state = args[:3]
    biases = args[3:]
    if any_batched(*biases):
        gates = [
            Batched(lanes_first(x, size) + aligned(bias, rank_of(x)))
            for x, bias in zip(gates, biases, strict=True)
        ]
        biases = (torch.zeros(biases[0].shape, dtype=state.dtype, device=state.device),) * 2
    return unfold_all(op(*(fold(x, size).contiguous() for x in (*gates, state)), *biases), size)


@sized_rule(*available("_thnn_fused_lstm_cell_backward_impl", "_thnn_fused_gru_cell_backward"))
def batch_fused_cell_backward(op: OpOverload, size: int, *args: Any) -> Any:
    """The results are the gradients of each set of gates, of the state, and of each bias."""
    *tensors, has_bias = args
    folded = map_leaves(Tensor, Tensor.contiguous, fold_all(tensors, size))
    results = op(*folded, False)
    *gates, state = unfold_all(results[: len(results) // 2 + 1], size)
    return *gates, state, *(Batched(x.value.sum(1)) if has_bias else None for x in gates)


# The vendors' kernels keep what their backward needs in an opaque buffer, and sum the gradients of
# the weights over all sequences. So both directions are unrolled, and the backward recomputes.


def _or_zeros(grad: Tensor | None, like: Tensor) -> Tensor:
    return torch.zeros_like(like) if grad is None else grad


def _no_buffer(like: Tensor) -> Tensor:
    return torch.empty(0, dtype=torch.uint8, device=like.device)


def _mkldnn_layer(args: tuple[Any, ...], reverse: bool, has_biases: bool) -> Any:
    x, *parameters, hidden, memory = args[:7]
    weights = Weights.parse(parameters if has_biases else parameters[:2])
    state = [each.reshape(x.shape[1], -1) for each in (hidden, memory)]
    return run_layer(CELLS["lstm"], x.flatten(0, 1), [x.shape[1]] * len(x), state, weights, reverse)


@batching_decomposition(*available("mkldnn_rnn_layer"))
def mkldnn_layer(*args: Any) -> tuple[Tensor, ...]:
    x, first = args[0], args[5]
    output, state, _ = _mkldnn_layer(args, reverse=args[7], has_biases=args[12])
    return output.unflatten(0, x.shape[:2]), *(s.view(first.shape) for s in state), _no_buffer(x)


@batching_decomposition(*available("mkldnn_rnn_layer_backward"))
def mkldnn_layer_backward(*args: Any) -> tuple[Tensor, ...]:
    x, unused_biases, first = args[0], args[3:5], args[5]
    grad, *grad_state = map(_or_zeros, args[10:13], args[7:10])
    _, state, pullback = _mkldnn_layer(args, reverse=args[13], has_biases=args[17])
    grad_x, grad_state, grad_weights = pullback(
        grad.flatten(0, 1), [each.reshape(state[0].shape) for each in grad_state]
    )
    if len(grad_weights) == 2:
        grad_weights += map(torch.zeros_like, unused_biases)
    return grad_x.view(x.shape), *grad_weights, *(s.view(first.shape) for s in grad_state)


def _cudnn_network(named: Kwargs) -> tuple[list[int], Tensor, State, Pullback]:
    x, sizes = _pack(named["input"], named)
    state = [each for each in (named["hx"], named["cx"]) if each is not None]
    cell = list(CELLS.values())[named["mode"]]
    return sizes, *run_network(cell, x, sizes, state, named["weight"], 1 + named["bidirectional"])


def _with_lanes(named: Kwargs, size: int) -> Kwargs:
    """Unwrap all operands. Of those that are shared, only the weights stay so."""
    weights = map_leaves(Batched, lambda x: x.at(0), named["weight"])
    return {
        **map_leaves((Batched, Tensor), lambda x: lanes_first(x, size), named),
        "weight": weights,
    }


def _batched_cudnn_network(op: OpOverload, size: int, *args: Any) -> tuple[Operand, ...]:
    named = _with_lanes(op_of(op).bind(args, {}), size)
    sizes, output, (hidden, *memory), _ = _cudnn_network(named)
    nothing = torch.empty(0, dtype=output.dtype, device=output.device)
    return (
        Batched(_unpack(output, sizes, named)),
        Batched(hidden),
        Batched(memory[0]) if memory else nothing,
        _no_buffer(output),
        nothing.clone(),
    )


def batch_cudnn_network(op: OpOverload, info: BatchInfo, *args: Any) -> Any:
    dropout = dropout_of(op_of(op).bind(args, {}))
    if not draws_by_lane(op, info, dropout) and not any_batched(*args):
        return op(*args)
    if dropout:
        raise UnsupportedError(
            f"vmap cannot run {op} with dropout.",
            "The kernel keeps its random state to itself, so its draws cannot be laid out by lane.",
            "Call nn.RNN, nn.GRU or nn.LSTM instead, or set torch.backends.cudnn.enabled = False.",
        )
    return call_sized(_batched_cudnn_network, op, info.batch_size, *args)


register_random(batch_cudnn_network, *available("_cudnn_rnn", "miopen_rnn"))


@sized_rule(*available("_cudnn_rnn_backward", "miopen_rnn_backward"))
def batch_cudnn_network_backward(op: OpOverload, size: int, *args: Any) -> Any:
    named = op_of(op).bind(args, {})
    if dropout_of(named):
        return NotImplemented  # Only the buffer of the forward call knows what was dropped.
    named = _with_lanes(named, size)
    sizes, _, state, pullback = _cudnn_network(named)
    grad_x, (hidden, *memory), grad_weights = pullback(
        _pack(_or_zeros(named["grad_output"], named["output"]), named)[0],
        list(map(_or_zeros, (named["grad_hy"], named["grad_cy"]), state)),
    )
    results = _unpack(grad_x, sizes, named), hidden, memory[0] if memory else None, grad_weights
    return map_leaves(Tensor, Batched, results)


@batching_rule(*available("_cudnn_rnn_flatten_weight"))
def batch_flatten_weights(op: OpOverload, weights: list[Operand], *options: Any) -> Tensor:
    """Leave the weights where they are: cuDNN never sees those that differ between lanes."""
    return torch.empty(0, dtype=weights[0].dtype, device=weights[0].device)
