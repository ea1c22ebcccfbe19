"""Torch's private names for containers and modules."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

import torch
from torch.nn import RNNBase
from torch.nn.utils import parametrize
from torch.nn.utils.prune import BasePruningMethod
from torch.nn.utils.spectral_norm import SpectralNorm
from torch.nn.utils.weight_norm import WeightNorm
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
# A tensor with this attribute set passes for an instance of `nn.Parameter`.
IS_PARAMETER = "_is_param"


def table_name(module: Any, name: str) -> str | None:
    """Name the module's dict of parameters or of buffers, if one of them has `name`."""
    if name in module._parameters:
        return "_parameters"
    return "_buffers" if name in module._buffers else None


def derived_attributes(module: torch.nn.Module) -> list[str]:
    """Name the plain attributes that torch computes from the module's parameters in each call."""
    names = []
    if isinstance(module, RNNBase):
        names += ["_flat_weights", "_flat_weight_refs"]
    for hook in list(module._forward_pre_hooks.values()):
        if isinstance(hook, WeightNorm | SpectralNorm):
            names.append(hook.name)
        elif isinstance(hook, BasePruningMethod):
            names.append(hook._tensor_name)
    return [name for name in names if name in vars(module)]


def parametrized_names(module: torch.nn.Module) -> Iterable[str]:
    """Name the tensors that `torch.nn.utils.parametrize` computes for the module."""
    table = module._modules.get("parametrizations")
    return list(table) if isinstance(table, torch.nn.ModuleDict) else ()


def parametrization_cache() -> object | None:
    """Return the cache of the open `parametrize.cached()`, which all threads share, if any."""
    return parametrize._cache if parametrize._cache_enabled else None


class ModuleTree:
    """What `functional_call` asks of a module and of those inside it, found in one quick walk."""

    def __init__(self, root: torch.nn.Module) -> None:
        # Each parameter and buffer under its full name: its module, its name there, and its table.
        self.places: dict[str, tuple[torch.nn.Module, str, str]] = {}
        # The modules that may have `derived_attributes` or `parametrized_names`.
        self.deriving: list[torch.nn.Module] = []
        # The id of the tensor under each full name. Names that share one are tied.
        self.ids: dict[str, int] = {}
        self._visit(root, "")

    def _visit(self, module: torch.nn.Module, prefix: str) -> None:
        if module._parameters:
            self._add(module, prefix, "_parameters")
        if module._buffers:
            self._add(module, prefix, "_buffers")
        children = module._modules
        is_recurrent = isinstance(module, RNNBase)
        if is_recurrent or module._forward_pre_hooks or "parametrizations" in children:
            self.deriving.append(module)
        if children:
            for name, child in children.items():
                if child is not None:
                    self._visit(child, f"{prefix}{name}.")

    def _add(self, module: torch.nn.Module, prefix: str, table: str) -> None:
        for name, tensor in getattr(module, table).items():
            if tensor is not None:
                path = prefix + name
                self.places[path], self.ids[path] = (module, name, table), id(tensor)


def tensor_tables(module: torch.nn.Module) -> tuple[dict[str, Any], ...]:
    """Return the dicts in which a module may keep a tensor."""
    namespace = vars(module)  # Its `__init__` may not have run yet.
    return namespace.get("_parameters", {}), namespace.get("_buffers", {}), namespace
