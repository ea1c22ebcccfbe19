"""The three ways to make a tensor of a subclass from another. See NOTE [Subclasses].

Torch's own would give the new class to an object that has a layer's, or go round the modes.
"""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention

from layerstack import private
from layerstack.core.aliases import is_promoted
from layerstack.core.mimics import is_users_subclass, users_class
from layerstack.core.placeholder import Placeholder, real_tensor, with_real_tensors
from layerstack.core.ragged import Ragged
from layerstack.core.requests import interrupt
from layerstack.core.subclasses import as_class, with_class
from layerstack.core.wrapper import Wrapper


def as_subclass(original: Any, tensor: Tensor, cls: type) -> Tensor:
    return tensor.as_subclass(cls) if type(tensor) is Ragged else as_class(tensor, cls)


def construct(original: Any, cls: type, *args: Any, **kwargs: Any) -> Any:
    """Stand in for `Tensor.__new__`."""
    if not is_users_subclass(cls := users_class(cls)):
        return original(cls, *args, **kwargs)
    interrupt(f"it uses a {cls.__name__}")
    if len(args) == 1 and isinstance(args[0], Tensor):
        return as_subclass(original, args[0], cls)
    return as_class(original(Tensor, *with_real_tensors(args), **kwargs), cls)


def make_subclass(
    original: Any, cls: type, data: Tensor, require_grad: bool = False, **options: Any
) -> Any:
    """Make a leaf that shares the memory of `data`."""
    if type(data) is Placeholder:
        data = real_tensor(data)
    if type(data) is Ragged:
        data = data.dense()
    if not (isinstance(data, Wrapper) or is_promoted(data)):
        return original(users_class(cls), data, require_grad, **options)
    with private.no_subclass_function():
        leaf = real_tensor(data.detach()).requires_grad_(require_grad)
    return with_class(leaf, users_class(cls))


def attend_jagged(
    original: Any, query: Any, key: Any, value: Any, *rest: Any, **options: Any
) -> Any:
    """On a CPU torch goes through nested tensors of the strided layout, which no layer can wrap."""
    if not query.is_cpu:
        return original(query, key, value, *rest, **options)
    examples = zip(query.unbind(), key.unbind(), value.unbind(), strict=True)
    rows = [scaled_dot_product_attention(*each, *rest, **options) for each in examples]
    values = torch.cat([row.transpose(0, 1) for row in rows])
    return torch.nested.nested_tensor_from_jagged(values, query.offsets()).transpose(1, 2)
