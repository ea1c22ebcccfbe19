"""Torch's private names for process groups, DTensor, DDP and FSDP.

Their modules are slow to import, so these are used only once the program has imported them.
"""

from __future__ import annotations

import dataclasses
import importlib
import sys
from collections.abc import Iterable
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

DTENSOR = "torch.distributed.tensor:DTensor"
FSDP_MODULE = "torch.distributed.fsdp:FSDPModule"
FSDP_FORWARD_HOOK = "torch.distributed.fsdp._fully_shard._fsdp_state:FSDPState", "_pre_forward"
# What gives the result of a functional collective a class that waits for it at its first use.
DEFER_WAIT = "torch.distributed._functional_collectives", "_maybe_wrap_tensor"
REDUCER = "torch.distributed:Reducer"
REBUILD_BUCKETS = REDUCER, "_rebuild_buckets"
SYNC_BUFFERS = "torch.nn.parallel:DistributedDataParallel", "_sync_buffers"


def wait_for(tensor: Tensor) -> Tensor:
    """Wait for the functional collective that makes a tensor."""
    waited: Tensor = torch.ops._c10d_functional.wait_tensor(tensor)
    return waited


def process_group(given: Any) -> Any:
    """Return the process group that an op has as an argument."""
    if isinstance(given, str):
        return sys.modules["torch.distributed.distributed_c10d"]._resolve_process_group(given)
    is_boxed = isinstance(given, torch.ScriptObject)
    return torch.distributed.ProcessGroup.unbox(given) if is_boxed else given


def moved_placements(placements: Any, move: Any) -> tuple[Any, ...]:
    """Have each shard of dim `d` be one of `move(d)`. None makes it a replica."""

    def moved(placement: Any) -> Any:
        if not hasattr(placement, "dim"):
            return placement
        if (dim := move(placement.dim)) is None:
            return sys.modules["torch.distributed.tensor"].Replicate()
        options = {k: getattr(placement, k) for k in ["split_factor"] if hasattr(placement, k)}
        return type(placement)(dim, **options)

    return tuple(map(moved, placements))


def without_dim(attribute: Any, dim: int) -> Any:
    """If this is the description of a DTensor, return that of one index into its `dim`."""
    if type(attribute).__name__ != "DTensorSpec":
        return attribute
    meta = attribute.tensor_meta
    shape, stride = (each[:dim] + each[dim + 1 :] for each in (meta.shape, meta.stride))
    placements = moved_placements(
        attribute.placements, lambda d: None if d == dim else d - (d > dim)
    )
    return type(attribute)(attribute.mesh, placements, meta._replace(shape=shape, stride=stride))


class ShardedParameter(NamedTuple):
    """A parameter that FSDP manages."""

    # Each module that has it, and the name there.
    places: list[tuple[nn.Module, str]]
    sharded: Tensor
    # What FSDP puts in those places around a forward pass, and may leave there.
    stand_ins: list[Tensor]
    # How many of its mesh's dims, from the first, are FSDP's. None if they lie elsewhere.
    mesh_dims: int | None
    # What the sum of the ranks' gradients is divided by, if not their number.
    divisor: float | None


@dataclasses.dataclass
class Sharding:
    parameters: list[ShardedParameter]
    policy: Any
    device: torch.device
    # By attribute, the module's tables of hooks without those of FSDP.
    other_hooks: dict[str, Any]


def sharding_of(module: Any) -> Sharding:
    state = module._get_fsdp_state()
    groups = getattr(state, "_fsdp_param_groups", None)
    parameters = []
    for group in filter(None, [state._fsdp_param_group] if groups is None else groups):
        for each in group.fsdp_params:
            info, mesh_info = each._module_info, each.mesh_info
            shared = zip(info.shared_modules, info.shared_param_names, strict=True)
            names = "_unsharded_param", "_sharded_post_forward_param"
            parameters.append(
                ShardedParameter(
                    [(info.module, info.param_name), *shared],
                    each.sharded_param,
                    [getattr(each, name, None) for name in names],  # type: ignore[misc]
                    None if getattr(mesh_info, "is_spmd_mesh", False) else mesh_info.mesh.ndim,
                    group.gradient_divide_factor,
                )
            )
    handles = state._pre_forward_hook_handle, state._post_forward_hook_handle
    ids = {each.id for handle in handles for each in getattr(handle, "handles", [handle])}
    tables = {name: getattr(module, name) for name in ("_forward_pre_hooks", "_forward_hooks")}
    others = {
        name: type(table)((key, hook) for key, hook in table.items() if key not in ids)
        for name, table in tables.items()
    }
    return Sharding(parameters, state._mp_policy, state._device, others)


def apply_to_tensors(fn: Any, tree: Any) -> Any:
    """Walk a module's arguments or results as FSDP does."""
    return sys.modules["torch.distributed.utils"]._apply_to_tensors(fn, tree)


def has_only_added_plain(error: Exception, operands: Iterable[Tensor]) -> bool:
    """Whether DTensor has refused a plain tensor, though all of a call's operands are DTensors."""
    api = sys.modules.get("torch.distributed.tensor")
    is_mixed = api is not None and "got mixed torch.Tensor and DTensor" in str(error)
    return is_mixed and all(isinstance(x, api.DTensor) for x in operands)  # type: ignore[union-attr]


def implicit_replication() -> Any:
    """Return a context in which DTensor takes a plain operand for a replicated one."""
    return importlib.import_module("torch.distributed.tensor.experimental").implicit_replication()
