"""Plain autograd through a compiled loop: one node, whose backward is a compiled loop too."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from layerstack.control.constructs import Construct, Scan, Tensors, While
from layerstack.control.grad_rule import Backward
from layerstack.control.signatures import Leaves
from layerstack.control.turns import run_turns
from layerstack.tracing.inductor.gradients import Differentiable
from layerstack.tracing.jit import jit


def has_compiled_backward(construct: Construct) -> bool:
    is_loop = isinstance(construct, Scan | While)
    return is_loop and construct.is_compiled and not (construct.draws or construct.is_foreign)


def with_compiled_backward(construct: Any, operands: Tensors) -> Leaves:
    tracked = [x.requires_grad for x in operands]
    needs = frozenset(i for i, flag in enumerate(tracked) if flag)
    if needs not in construct.compilations:
        rule = Backward(construct, len(operands), needs)
        pull = jit(lambda *both: rule.run("backward", *both), "inductor", pure=True)
        construct.compilations[needs] = Differentiable(
            lambda *inputs: _Loop.apply(construct, pull, *inputs),  # type: ignore[no-untyped-call]
            lambda *inputs: run_turns(construct, inputs, is_tracked=True),
            tracked,
            last=[],
        )
    return list(construct.compilations[needs].call(*operands))


class _Loop(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, construct: Construct, pull: Any, *operands: Tensor) -> Any:
        ctx.pull = pull
        ctx.save_for_backward(*operands)
        ctx.set_materialize_grads(False)
        results = run_turns(construct, [x.detach() for x in operands], is_tracked=False)
        return tuple(results)

    @staticmethod
    def backward(ctx: Any, *seeds: Tensor | None) -> Any:
        return None, None, *ctx.pull([x.detach() for x in ctx.saved_tensors], seeds)
