"""A call at a floor that lies inside a transform of torch.func.

That takes only Functions of one form, which keep no tensor but through their ctx. So this node gets
the computed outputs as further inputs, and saves all the call tensors.
"""

from __future__ import annotations

from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from layerstack import private
from layerstack.core.ops import Args, each_tensor, is_differentiable
from layerstack.core.stack import with_grad_modes
from layerstack.errors import UnsupportedError
from layerstack.functions.protocol import CallResult, FunctionCall


class Outline:
    """What a call's node must know. Torch.func would search a tuple or a dataclass for tensors."""

    def __init__(self, outcome: CallResult, input_count: int) -> None:
        self.rules, self.differentiable = outcome.rules, outcome.differentiable
        self.inputs = slice(input_count)
        self.outputs = slice(input_count, input_count + len(outcome.outputs))


class OuterNode(torch.autograd.Function):
    generate_vmap_rule = True

    @staticmethod
    def forward(outline: Outline, *tensors: Any) -> Any:
        return tuple(each_tensor(Tensor.clone, tensors[outline.outputs]))

    @staticmethod
    def setup_context(ctx: Any, inputs: Any, output: Any) -> None:
        outline, *tensors = inputs
        tensors[outline.outputs] = output
        ctx.outline = outline
        ctx.save_for_backward(*tensors)
        ctx.save_for_forward(*tensors)

    @staticmethod
    def backward(ctx: Any, *cotangents: Any) -> Any:
        outline, tensors = ctx.outline, ctx.saved_tensors
        seeds = [g if i in outline.differentiable else None for i, g in enumerate(cotangents)]
        grads = outline.rules.run("backward", tensors, seeds)
        return None, *grads, *[None] * (len(tensors) - len(grads))

    @staticmethod
    def jvp(ctx: Any, _: None, *tangents: Any) -> Any:
        outline, tensors = ctx.outline, ctx.saved_tensors
        pairs = zip(tangents[outline.inputs], tensors, strict=False)
        seeds = [t if is_differentiable(x) else None for t, x in pairs]
        slopes = zip(
            outline.rules.run("jvp", tensors, seeds), tensors[outline.outputs], strict=True
        )
        return tuple(
            torch.zeros_like(y) if t is None and is_differentiable(y) else t for t, y in slopes
        )


def inside_torch_func(call: FunctionCall, inputs: Args) -> CallResult:
    needs = [is_differentiable(x) and private.may_require_grad(x) for x in inputs]
    outcome = with_grad_modes(False, False, lambda: call.forward(inputs, needs))
    if not any(needs) or not outcome.differentiable:
        return outcome
    if outcome.dirty:
        raise UnsupportedError(
            f"{call.name} cannot write its input inside a transform of torch.func.",
            "That transform would not see the write's derivative.",
            "Return a new tensor, or take the outer transform from layerstack too.",
        )
    leaves = [*inputs, *outcome.outputs, *outcome.kept]
    tensors = [x if isinstance(x, Tensor) else None for x in leaves]
    attach: Any = OuterNode.apply
    attached = attach(Outline(outcome, len(inputs)), *tensors)
    pairs = enumerate(zip(attached, outcome.outputs, strict=True))
    return replace(
        outcome, outputs=[new if i in outcome.differentiable else y for i, (new, y) in pairs]
    )
