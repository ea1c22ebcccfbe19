"""Who holds a trace's tensors once the function has returned.

A tensor that the function stored, on a module or in a list, would be missing after a replay. And
one that passed for captured, but that nothing holds, was made during the call with no op.
"""

from __future__ import annotations

import gc
import weakref
from collections import Counter
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from layerstack import private
from layerstack.graphs.tensors import TensorTable, Untraceable


def check_owners(
    tensors: TensorTable, captured: Sequence[weakref.ref[Tensor]], *held: list[Any]
) -> None:
    """Refuse a recording unless the program holds each captured tensor, and no other.

    `held` are the lists in which the tracer itself still has tensors.
    """
    ours = Counter(id(leaf) for leaves in held for leaf in leaves)
    probe = torch.empty(0, device="meta")
    unowned = _references(weakref.ref(probe)) - 1
    outside = {id(reference()) for reference in captured}

    def is_owned(reference: weakref.ref[Tensor]) -> bool:
        return _references(reference) > unowned + ours[id(reference())]

    def is_any_stored() -> bool:
        return any(is_owned(ref) for key, (ref, _) in tensors.known.items() if key not in outside)

    if not all(map(is_owned, captured)):
        raise Untraceable("it makes a tensor with no op (from a buffer or a file, say)")
    if is_any_stored():
        gc.collect()  # The owner may be garbage.
        if is_any_stored():
            raise Untraceable("it stores a tensor outside its result")


def _references(reference: weakref.ref[Tensor]) -> int:
    tensor = reference()
    return 0 if tensor is None else private.python_references(tensor)
