"""Modules of DistributedDataParallel and of FSDP (`fully_shard`) under a transform.

NOTE [Sharded modules]
FSDP's hooks gather the parameters into buffers of their own, and move gradients out of those
buffers' `.grad`. No transform can follow that. So a call under a transform or a `functional_call`
leaves the hooks out, and shows the module a differentiable gather of whatever it has in each place.
FSDP's own state is not touched.
"""

from __future__ import annotations

import math
from typing import Any, NoReturn

import torch
from torch import Tensor

from layerstack import private
from layerstack.core.ops import map_tensors
from layerstack.core.placeholder import with_real_tensors
from layerstack.core.requests import interrupt
from layerstack.core.shape_dtype import row_major_strides
from layerstack.core.stack import current_stack, on_floor
from layerstack.core.wrapper import innermost
from layerstack.errors import UnsupportedError
from layerstack.interpreters.vmap.axes import axis_of
from layerstack.ordinary.distributed_tensors import api
from layerstack.ordinary.substitution import Substitution, current_view


def beneath_layers(original: Any, *args: Any) -> Any:
    """Run a step of DDP's, which works on the real parameters and on their graph."""
    interrupt("it calls a DistributedDataParallel module")
    values = map_tensors(innermost, with_real_tensors(args))
    return on_floor(lambda: original(*values))


def call_sharded(original: Any, module: Any, *args: Any, **kwargs: Any) -> Any:
    """See NOTE [Sharded modules]."""
    sharding, substitution = private.sharding_of(module), Substitution(dict(current_view()))
    policy = sharding.policy
    for name, hooks in sharding.other_hooks.items():
        substitution.add(module, name, hooks, None)
    for parameter in sharding.parameters:
        gathered: dict[int, Tensor] = {}
        for owner, name in parameter.places:
            given = getattr(owner, name)
            if any(given is stand_in for stand_in in parameter.stand_ins):
                given = parameter.sharded
            if id(given) not in gathered:
                whole = _gathered(parameter, given, sharding.device)
                gathered[id(given)] = _cast(whole, policy.param_dtype)
            substitution.add(owner, name, gathered[id(given)], private.table_name(owner, name))
    if policy.cast_forward_inputs:
        args, kwargs = _cast((args, kwargs), policy.param_dtype)
    return _cast(substitution.run(lambda: original(module, *args, **kwargs)), policy.output_dtype)


def _cast(tree: Any, dtype: torch.dtype | None) -> Any:
    if dtype is None:
        return tree
    return private.apply_to_tensors(lambda x: x.to(dtype) if x.is_floating_point() else x, tree)


def _gathered(parameter: private.ShardedParameter, given: Any, device: torch.device) -> Any:
    """A tensor that is not on FSDP's mesh is whole already."""
    sharded: Any = parameter.sharded
    if not isinstance(given, api().DTensor) or given.device_mesh != sharded.device_mesh:
        return given
    if parameter.mesh_dims is None:
        raise UnsupportedError(
            "A transform cannot call a module that was sharded with dp_mesh_dims.",
            "It gathers the parameters itself, and only along the leading dims of their mesh.",
            "Give fully_shard the data-parallel part of the mesh.",
        )
    is_offloaded = given.device.type != device.type
    gather: Any = Gather.apply
    return gather(given.to(device) if is_offloaded else given, parameter)


class Gather(torch.autograd.Function):
    """Joins a parameter's shards. Its gradient is the mean over the ranks, as FSDP's is."""

    @staticmethod
    def forward(ctx: Any, shards: Any, parameter: Any) -> Any:
        ctx.parameter, ctx.placements = parameter, shards.placements
        ctx.set_materialize_grads(False)
        return Gather.jvp(ctx, shards, None)

    @staticmethod
    def jvp(ctx: Any, shards: Any, _: None) -> Any:
        mesh, count = ctx.parameter.sharded.device_mesh, ctx.parameter.mesh_dims
        if not isinstance(shards, api().DTensor) or shards.device_mesh != mesh:
            return shards.clone()
        rest = shards.placements[count:]  # Those of tensor parallelism.
        local = shards.redistribute(mesh, [*[api().Replicate()] * count, *rest]).to_local()
        if not rest:
            return local.clone()
        return _from_local(local, mesh[mesh.mesh_dim_names[count:]], rest, shards)

    @staticmethod
    def backward(ctx: Any, grad: Any) -> Any:
        # Under a vmap over a mesh the ranks have different examples, which must not be mixed.
        if grad is None or any(axis.shard for axis in filter(None, map(axis_of, current_stack()))):
            return grad, None
        mesh, count = ctx.parameter.sharded.device_mesh, ctx.parameter.mesh_dims
        rest = ctx.placements[count:]
        local = grad.redistribute(placements=rest).to_local() if rest else grad
        local = local / (ctx.parameter.divisor or math.prod(mesh.shape[:count]))
        terms = _from_local(local, mesh, [*[api().Partial()] * count, *rest], grad)
        return terms.redistribute(mesh, ctx.placements), None


def _from_local(local: Tensor, mesh: Any, placements: Any, like: Tensor) -> Any:
    options = {"shape": like.shape, "stride": row_major_strides(like.shape)}
    return api().DTensor.from_local(local.contiguous(), mesh, placements, **options)


def refuse_forward_method(original: Any, *args: Any, **kwargs: Any) -> NoReturn:
    raise UnsupportedError(
        "A transform cannot run a method from register_fsdp_forward_method.",
        "FSDP would put parameters of its own in place, through which no derivative flows.",
        "Call the module itself, and have its forward choose the method.",
    )
