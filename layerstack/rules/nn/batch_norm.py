"""Batch norm, on which instance norm is built too. Lanes are more channels."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from layerstack.core.ops import Kwargs, map_leaves, op_of
from layerstack.private import OpOverload
from layerstack.rules.batched import Batched, Operand, any_batched, rank_of
from layerstack.rules.dims import is_channels_last
from layerstack.rules.nn.folding import fold, laid_out_like, sized_rule, unfold
from layerstack.rules.registry import available, register_decomposition

aten = torch.ops.aten

RUNNING = ("running_mean", "running_var")
NEVER_TRAINING = ("_native_batch_norm_legit_no_training", "_batch_norm_no_update")
VENDOR_BACKWARDS = available(
    "batch_norm_backward", "cudnn_batch_norm_backward", "miopen_batch_norm_backward"
)


def _into_channels(x: Operand, size: int) -> Tensor:
    """Fold an activation or a vector of one value per channel, densely, as the kernels need."""
    return fold(x, size, int(rank_of(x) > 1)).contiguous()


def _from_channels(result: Tensor | None, size: int, x: Operand) -> Operand | None:
    if result is None or result.dtype == torch.uint8:  # cuDNN's scratch space has no lanes.
        return result
    return laid_out_like(unfold(result, size, 1), x) if result.ndim > 1 else unfold(result, size)


@sized_rule(aten.native_batch_norm, aten.native_batch_norm_backward, aten.batch_norm_update_stats)
@sized_rule(aten._native_batch_norm_legit, aten._native_batch_norm_legit_functional)
@sized_rule(aten._batch_norm_with_update, aten._batch_norm_with_update_functional)
@sized_rule(*available("cudnn_batch_norm", "miopen_batch_norm", *NEVER_TRAINING))
def batch_batch_norm(op: OpOverload, size: int, *args: Any) -> Any:
    facts = op_of(op)
    named: Kwargs = facts.bind(args, {})
    x, training = named["input"], named.get("training", facts.name not in NEVER_TRAINING)
    if not training and not any_batched(*args[1:]):
        # With fixed statistics the samples are independent, and folding into them copies nothing.
        samples = fold(x, size)
        result, *rest = op(samples if is_channels_last(x) else samples.contiguous(), *args[1:])
        return unfold(result, size), *rest

    folded = map_leaves((Batched, Tensor), lambda each: _into_channels(each, size), named)
    updated = [n for n in RUNNING if training and n in facts.writes and named[n] is not None]
    # Whether a folded tensor is a view depends on its strides, so update a copy and write it back.
    folded.update({name: folded[name].clone() for name in updated})
    results = op(*facts.unbind(folded)[0])
    momentum = named.get("momentum", named.get("exponential_average_factor"))
    for name in updated if momentum != 0 else ():
        named[name].at(0).copy_(unfold(folded[name].detach(), size).value)
    return tuple(_from_channels(result, size, x) for result in results)


def as_native_backward(op: OpOverload, *args: Any) -> Any:
    """Do without the vendor's scratch space, which fits only the shapes of its forward call."""
    named = op_of(op).bind(args, {})
    return aten.native_batch_norm_backward(
        named["grad_out" if "grad_out" in named else "grad_output"],
        *(named[name] for name in ("input", "weight", *RUNNING, "save_mean", "save_var")),
        named.get("update", True),
        named["eps" if "eps" in named else "epsilon"],
        named.get("output_mask", [True] * 3),
    )


register_decomposition(as_native_backward, *VENDOR_BACKWARDS)
