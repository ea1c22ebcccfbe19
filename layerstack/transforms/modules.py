"""Calling modules as functions of their tensors."""

from __future__ import annotations

from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Any, TypeVar

import torch
from torch import Tensor, nn

from layerstack.core import private
from layerstack.errors import ArgumentError, TransformError
from layerstack.transforms.arguments import describe

M = TypeVar("M", bound=nn.Module)
Tensors = dict[str, Tensor]


def functional_call(
    module: nn.Module,
    parameter_and_buffer_dicts: Mapping[str, Any] | Sequence[Mapping[str, Any]],
    args: Any = None,
    kwargs: dict[str, Any] | None = None,
    *,
    tie_weights: bool = True,
    strict: bool = False,
) -> Any:
    """Call `module` with the named parameters and buffers in place of its own.

    With `tie_weights`, one name sets all the names that share its tensor. With `strict`, the names
    must be exactly the module's. The module is as before afterwards, whatever happens.
    """
    tensors = _merged(parameter_and_buffer_dicts)
    return private.call_with_tensors(
        module, tensors, args, kwargs, tie_weights=tie_weights, strict=strict
    )


def _merged(dicts: Any) -> Any:
    if isinstance(dicts, dict):
        return dicts
    if not isinstance(dicts, Sequence) or not all(isinstance(each, dict) for each in dicts):
        raise ArgumentError(
            "functional_call cannot use its parameters and buffers.",
            f"They are {describe(dicts)}, not a dict or a sequence of dicts.",
            "Pass dict(module.named_parameters()), or a tuple (params, buffers).",
        )
    merged = {name: tensor for each in dicts for name, tensor in each.items()}
    if len(merged) != sum(map(len, dicts)):
        counts = Counter(name for each in dicts for name in each)
        raise ArgumentError(
            "functional_call cannot merge its dicts.",
            f"{[name for name, n in counts.items() if n > 1]} appear in more than one.",
            "Give each name once.",
        )
    return merged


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
    """Drop the running statistics of every batch norm in `root`: mapped examples can't share them."""
    for module in root.modules():
        if isinstance(module, private.BatchNorm) and module.track_running_stats:
            module.running_mean = module.running_var = module.num_batches_tracked = None
            module.track_running_stats = False
    return root
