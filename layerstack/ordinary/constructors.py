"""Building a tensor from lists of tensors, as in `torch.tensor([[a, b], [0, 1]])`.

Torch would read each element out of memory. The result is a constant, here as there.
"""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from layerstack import private
from layerstack.core.modes import Rewrites
from layerstack.core.ops import map_tensors, tensors_in
from layerstack.ordinary.autograd.flags import make_leaf


def assemble(make: Callable[[Any], Tensor], data: Any) -> Tensor:
    """Compute `make(data)` with ops, where `data` is nested lists of numbers and tensors."""
    elements = list(tensors_in(data))
    if not elements:
        return make(data)
    # Run on placeholders, torch checks the shape, infers the dtype and fills in the numbers.
    frame = make(map_tensors(_placeholder, data))
    values = torch.stack([t.detach().reshape(()).to(frame.device, frame.dtype) for t in elements])
    if len(elements) == frame.numel():
        return values.view(frame.shape).clone()
    places = torch.tensor([k for k, t in enumerate(_is_tensor(data)) if t], device=frame.device)
    return frame.flatten().index_put((places,), values).view(frame.shape).clone()


def _placeholder(tensor: Tensor) -> Tensor:
    shape, dtype = tensor.shape, tensor.dtype
    with private.no_torch_function(), private.no_dispatch():
        return torch.zeros(shape, dtype=dtype, device="cpu")


def _is_tensor(data: Any) -> list[bool]:
    """Tell for each element, in order, whether a tensor stands there."""
    if isinstance(data, Tensor):
        return [True]
    if not hasattr(data, "__len__") or getattr(data, "ndim", 1) == 0:
        return [False]
    return [flag for item in data for flag in _is_tensor(item)]


def _from_data(place: int, name: str, func: Any, *args: Any, **kwargs: Any) -> Any:
    data = args[place] if len(args) > place else kwargs.get(name)
    if not isinstance(data, list | tuple) or next(tensors_in(data), None) is None:
        return make_leaf(func, *args, **kwargs)
    kwargs.pop(name, None)

    def build(**options: Any) -> Tensor:
        return assemble(lambda data: func(*args[:place], data, *args[place + 1 :], **options), data)

    return make_leaf(build, **kwargs)


REWRITES: Rewrites = {
    **dict.fromkeys((torch.tensor, torch.as_tensor), functools.partial(_from_data, 0, "data")),
    torch.asarray: functools.partial(_from_data, 0, "obj"),
    Tensor.new_tensor: functools.partial(_from_data, 1, "data"),
}
