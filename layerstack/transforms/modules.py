"""Preparing modules for `vmap`."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, TypeVar

import torch
from torch import Tensor, nn

from layerstack import private
from layerstack.errors import TransformError

M = TypeVar("M", bound=nn.Module)
Tensors = dict[str, Tensor]


def stack_module_state(models: Sequence[nn.Module]) -> tuple[Tensors, Tensors]:
    """Stack the parameters and the buffers of like models along a new dim 0, ready for `vmap`.

    The stacked parameters are new leaves, so an optimiser can take them.
    """
    models = list(models)
    if len({(type(model), model.training) for model in models}) != 1:
        raise TransformError(
            "stack_module_state cannot stack these models.",
            "There are none, or they differ in class or in training mode.",
            "Pass at least one model, all of one class, after calling train() or eval() on each.",
        )
    params = [dict(model.named_parameters()) for model in models]
    buffers = [dict(model.named_buffers()) for model in models]
    return (
        {name: _stacked_leaf(name, _column(name, params)) for name in params[0]},
        {name: torch.stack(_column(name, buffers)) for name in buffers[0]},
    )


def _column(name: str, states: list[Any]) -> list[Tensor]:
    if any(len(state) != len(states[0]) or name not in state for state in states):
        raise TransformError(
            "stack_module_state cannot stack these models.",
            "Their parameters or buffers have different names.",
            "Pass models of one architecture.",
        )
    return [state[name] for state in states]


def _stacked_leaf(name: str, params: list[Tensor]) -> Tensor:
    if len({param.requires_grad for param in params}) != 1:
        raise TransformError(
            f"stack_module_state cannot stack {name!r}.",
            "It requires grad in some of the models and not in others.",
            "Freeze it in all of them, or in none.",
        )
    return torch.stack([p.detach() for p in params]).requires_grad_(params[0].requires_grad)


def replace_all_batch_norm_modules_(root: M) -> M:
    """Drop the running statistics of every batch norm in `root`, which examples cannot share."""
    for module in root.modules():
        if isinstance(module, private.BatchNorm) and module.track_running_stats:
            module.running_mean = module.running_var = module.num_batches_tracked = None
            module.track_running_stats = False
    return root
