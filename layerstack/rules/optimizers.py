"""The kernels of `torch.optim`'s `fused=True`, each of which updates several lists of tensors."""

from __future__ import annotations

from typing import Any

from layerstack.core.ops import map_tensors, op_of
from layerstack.private import OpOverload
from layerstack.rules.registry import available, register_decomposition


def fused_step(op: OpOverload, *args: Any, **kwargs: Any) -> None:
    """Run the kernel's pure twin, which is looped, and copy back what a step changes.

    The schemas also claim to write the gradients and the step counts, which examples may share.
    """
    facts = op_of(op)
    assert facts.functional is not None
    named = facts.bind(args, kwargs)
    # The kernels pair elements by their place in memory, and a lane's layout is not the user's.
    updated = facts.functional.call(*map_tensors(lambda x: x.contiguous(), args), **kwargs)
    for name, values in zip(facts.writes, updated, strict=True):
        if name == "state_steps" or (name == "grads" and named["grad_scale"] is None):
            continue
        for target, value in zip(named[name], values, strict=True):
            target.copy_(value)


register_decomposition(
    fused_step, *available("_fused_sgd_", "_fused_adam_", "_fused_adamw_", "_fused_adagrad_")
)
