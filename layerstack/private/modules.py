"""Torch's private names for containers and modules."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor
from torch.utils import _pytree

from layerstack.private.lookup import find

pytree = _pytree


PYTREE_NODES = find("utils._pytree.SUPPORTED_NODES")
pytree_node_type = find("utils._pytree._get_node_type")
BatchNorm = find("nn.modules.batchnorm._BatchNorm")
# The method of `torch.utils.hooks.BackwardHook` that puts a module's hook into the graph.
ATTACH_MODULE_HOOK = "_apply_on_tensors"
find(f"utils.hooks.BackwardHook.{ATTACH_MODULE_HOOK}")
# The module and the name of the function in which torch's own `functional_call` swaps tensors.
STATELESS_CALL = "torch.nn.utils.stateless", "_functional_call"
# The attributes in which a module keeps its tensors, its children and its hooks.
MODULE_TABLES = ("_parameters", "_buffers", "_modules", "_forward_hooks", "_forward_pre_hooks")
MODULE_BACKWARD_HOOKS = ("_backward_hooks", "_backward_pre_hooks")
GLOBAL_FORWARD_HOOKS = tuple(
    find(f"nn.modules.module._global_forward_{kind}") for kind in ("hooks", "pre_hooks")
)
# A tensor with this attribute set passes for an instance of `nn.Parameter`.
IS_PARAMETER = "_is_param"


def table_holding(module: Any, name: str) -> dict[str, Any] | None:
    """Return the module's dict of parameters or of buffers, if one of them has `name`."""
    tables = module._parameters, module._buffers
    return next((table for table in tables if name in table), None)


def named_tensors(module: torch.nn.Module) -> Iterator[tuple[str, Tensor]]:
    """Yield every parameter and buffer under each of its names, in one pass."""
    for prefix, owner in module.named_modules(remove_duplicate=False):
        for name, tensor in (*owner._parameters.items(), *owner._buffers.items()):
            if tensor is not None:
                yield f"{prefix}.{name}" if prefix else name, tensor


def tensor_tables(module: torch.nn.Module) -> tuple[dict[str, Any], ...]:
    """Return the dicts in which a module may keep a tensor."""
    return module._parameters, module._buffers, vars(module)


def drop_borrowed_weights(module: torch.nn.Module) -> None:
    """A recurrent layer keeps the weights of a `functional_call` until it is next called."""
    if isinstance(module, torch.nn.RNNBase):
        module._update_flat_weights()
