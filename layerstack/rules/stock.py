"""The decompositions that torch already has for an op, in the form of a rule."""

from __future__ import annotations

from typing import Any

from layerstack import private
from layerstack.core.ops import map_tensors, op_of, tensors_in
from layerstack.private import OpOverload


def by_composite_kernel(op: OpOverload, *args: Any, **kwargs: Any) -> Any:
    return op_of(op).run_composite(*args, **kwargs)


def out_of_place(op: OpOverload, target: Any, *args: Any, **kwargs: Any) -> Any:
    """Compute an op that writes its first argument, and no other, by its pure twin."""
    facts = op_of(op)
    functional = facts.functional
    assert functional is not None
    # A copy, since a layer below may save the op's input, which is about to be overwritten.
    results = functional.call(map_tensors(lambda t: t.clone(), target), *args, **kwargs)
    for written, result in zip(tensors_in(target), tensors_in(results), strict=True):
        written.copy_(result)
    return facts.hand_back((target, *args), kwargs, results)


def by_torch_decomposition(op: OpOverload, *args: Any, **kwargs: Any) -> Any:
    decomposition = private.torch_decomposition(op)
    assert decomposition is not None
    return decomposition(*args, **kwargs)
