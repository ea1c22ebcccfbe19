"""Recurrent networks, where torch reads the addresses of weights or the memory of `batch_sizes`.

It does so on the way to cuDNN, and for packed sequences. A wrapper has neither.
"""

from __future__ import annotations

import functools
from typing import Any

import torch
from torch import Tensor

from layerstack import private
from layerstack.core.modes import Rewrites, with_autocast
from layerstack.core.ops import Op, map_tensors, tensors_in
from layerstack.core.stack import current_stack
from layerstack.core.wrapper import Wrapper
from layerstack.rules.composites import composite
from layerstack.rules.nn.recurrent import NETWORKS, unroll
from layerstack.rules.registry import each_op


def _run_network(op: Op, *args: Any) -> Any:
    reads_memory = "batch_sizes" in op.parameters or not args[0].is_cpu
    if reads_memory and (
        # These layers wrap even the tensors that torch makes on its way.
        any(layer.traits.has_graph or layer.traits.defers_writes for layer in current_stack())
        or any(isinstance(x, Wrapper) for x in tensors_in(args))
    ):
        return unroll(op.overload, *args)
    return private.composite_kernel(op.overload)(*args)


def register_rules() -> None:
    for op in each_op(*NETWORKS):
        composite(op.overload)(functools.partial(_run_network, op))


def _to_half(x: Tensor) -> Tensor:
    return x.half() if x.is_floating_point() and x.dtype is not torch.float64 else x


def _autocast_network(func: Any, *args: Any, **kwargs: Any) -> Any:
    """Apply the policy of cuDNN's kernel, which is half precision whatever autocast was given."""
    x = next(tensors_in((args, kwargs)))
    if x.is_cuda and torch.is_autocast_enabled("cuda") and torch.backends.cudnn.is_acceptable(x):
        args, kwargs = map_tensors(_to_half, (args, kwargs))
    elif private.is_any_autocast_enabled():
        return with_autocast(func, args, kwargs)
    return func(*args, **kwargs)


_NETWORK_CALLS = (torch.lstm, torch.gru, torch.rnn_tanh, torch.rnn_relu)
REWRITES: Rewrites = dict.fromkeys(_NETWORK_CALLS, _autocast_network)
