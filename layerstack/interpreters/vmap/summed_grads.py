"""What a mapped function sees in the `.grad` of a shared leaf, after its own backward pass."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from layerstack import private
from layerstack.core.ops import tensors_in
from layerstack.errors import SharedWriteError

aten = torch.ops.aten


class SumOverLanes(Tensor):
    """It can only be zeroed: in a loop its values would depend on the examples before."""

    whole: Tensor

    @staticmethod
    def of(grad: Tensor) -> SumOverLanes:
        with private.no_torch_function():
            shape, dtype, device = grad.shape, grad.dtype, grad.device
            stub: SumOverLanes = private.make_wrapper(
                SumOverLanes, shape, dtype=dtype, device=device
            )
        stub.whole = grad
        return stub

    __torch_function__ = private.DISABLED_TORCH_FUNCTION

    @classmethod
    def __torch_dispatch__(  # type: ignore[override]
        cls, func: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        if func in (aten.zero_.default, aten._foreach_zero_.default):
            for tensor in tensors_in(args):
                (tensor.whole if isinstance(tensor, SumOverLanes) else tensor).zero_()
            return args[0] if func is aten.zero_.default else None
        return cls._refuse()

    def __repr__(self, *, tensor_contents: Any = None) -> str:  # type: ignore[override]
        return "vmap[gradient summed over the examples]"

    @staticmethod
    def _refuse(*args: Any, **kwargs: Any) -> Any:
        raise SharedWriteError(
            "vmap cannot use the .grad of a tensor that all examples share.",
            "backward() has added up the examples' gradients there, so none has its own.",
            "Use torch.autograd.grad(loss, parameters), or vmap of layerstack.grad.",
        )

    tolist = numpy = __array__ = data_ptr = _refuse
