"""The tensor that user code gets under `jit` for a value that has not been computed yet.

It has the right shape, strides and dtype, and no memory. When its segment ends it becomes that
value, as the very same Python object. See NOTE [Requests and replies].
"""

from __future__ import annotations

import copy
import operator
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from layerstack import private
from layerstack.core.interpreter import WrapperBase
from layerstack.core.ops import Args, Kwargs, tensors_in
from layerstack.core.stack import with_grad_modes
from layerstack.errors import EscapedTensorError, UnsupportedError

# For each running `jit` that has put off work: computes a placeholder's value, if it is its own.
SETTLERS: set[Callable[[Placeholder], None]] = set()
# The attribute that holds the real tensor, from when the layers take over until the segment ends.
REAL = "layerstack_real"
_OVERRIDDEN = Tensor.__repr__, Tensor.__format__, Tensor.numpy, Tensor.__array__, Tensor.__dlpack__


class _StandsIn(type(Tensor)):  # type: ignore[misc]
    def __instancecheck__(cls, instance: Any) -> bool:
        """After a miss, placeholders and a layer's tensors meet, and `assert_close` compares."""
        return type(instance) is cls or isinstance(instance, WrapperBase)


class Placeholder(Tensor, metaclass=_StandsIn):
    """`jit` hears each use of one first. These methods serve the uses that go round it."""

    @classmethod
    def __torch_function__(
        cls, func: Any, types: Any, args: Args = (), kwargs: Kwargs | None = None
    ) -> Any:
        try:
            with_real_tensors((args, kwargs))
        except EscapedTensorError:  # It still has a shape. Its ops raise in `__torch_dispatch__`.
            return private.DISABLED_TORCH_FUNCTION(func, types, args, kwargs or {})
        return call_on_real_tensors(func, args, kwargs or {})

    @classmethod
    def __torch_dispatch__(  # type: ignore[override]
        cls, func: Any, types: Any, args: Args = (), kwargs: Kwargs | None = None
    ) -> Any:
        pending = [x for x in tensors_in((args, kwargs)) if type(x) is Placeholder]
        if torch.is_grad_enabled() and any(real_tensor(x).requires_grad for x in pending):
            raise UnsupportedError(
                f"jit cannot differentiate {func}.",
                "Native code has called it, on a tensor that was not computed yet.",
                "Call that code from an autograd.Function, or outside the jitted function.",
            )
        return call_on_real_tensors(func, args, kwargs or {})

    def set_(self, *args: Any, **kwargs: Any) -> Any:
        real_tensor(self).set_(*with_real_tensors(args), **with_real_tensors(kwargs))
        return self

    def as_subclass(self, cls: Any) -> Any:
        return real_tensor(self).as_subclass(cls)

    def __copy__(self) -> Tensor:
        return copy.copy(_with_attributes(self))

    def __deepcopy__(self, memo: Any) -> Tensor:
        return copy.deepcopy(_with_attributes(self), memo)

    def __reduce_ex__(self, protocol: Any) -> Any:
        return _with_attributes(self).__reduce_ex__(protocol)


def new_placeholder(
    shape: Any, stride: Any, offset: int, dtype: Any, device: Any, is_sparse: bool = False
) -> Tensor:
    layout = torch.sparse_coo if is_sparse else torch.strided
    made: Tensor = private.make_wrapper(
        Placeholder, shape, stride, offset, None, dtype, layout, device
    )
    private.forbid_pointer(made)
    return made


def real_tensor(tensor: Tensor) -> Tensor:
    """Return what a tensor stands for, which is itself unless it is a placeholder."""
    if type(tensor) is Placeholder and REAL not in vars(tensor):
        for settle in list(SETTLERS):
            settle(tensor)
    if type(tensor) is not Placeholder:
        return tensor
    real: Tensor | None = vars(tensor).get(REAL)
    if real is None:
        raise EscapedTensorError(
            "This tensor cannot be used.",
            "It has no value: it escaped from a vmap that has ended, or from a call that failed.",
            "Return it from the transformed function instead of storing it.",
        )
    return real


def _with_attributes(tensor: Tensor) -> Tensor:
    """Return the real tensor, with what user code has set on the placeholder, for a copy of it."""
    if (real := real_tensor(tensor)) is not tensor:
        vars(real).update({name: x for name, x in vars(tensor).items() if name != REAL})
    return real


def with_real_tensors(value: Any) -> Any:
    """Replace the placeholders among a call's arguments. A container with none stays itself."""
    kind = type(value)
    if kind is Placeholder:
        return real_tensor(value)
    if kind is dict:
        items = list(value.values())
    elif kind is slice:
        items = [value.start, value.stop, value.step]
    elif isinstance(value, list | tuple):
        items = list(value)
    else:
        return value
    real = list(map(with_real_tensors, items))
    if all(map(operator.is_, real, items)):
        return value
    if kind is dict:
        return dict(zip(value, real, strict=True))
    if kind is slice or hasattr(kind, "_fields"):
        return kind(*real)
    return real if isinstance(value, list) else tuple(real)


def call_on_real_tensors(func: Any, args: Args, kwargs: Kwargs) -> Any:
    """An op that hands back its operand gives the placeholder, which is what the user knows."""
    if getattr(func, "__name__", "") == "__deepcopy__":  # Its memo must stay the caller's own.
        return func(_with_attributes(args[0]), *args[1:])
    given = [x for x in tensors_in((args, kwargs)) if type(x) is Placeholder]
    values, options = with_real_tensors((args, kwargs))
    result = as_called(func, values)(*values, **options)
    return next((x for x in given if vars(x).get(REAL, x) is result), result)


def as_called(func: Any, args: Args) -> Any:
    """A layer's tensor prints and is read in its own way, which its placeholder has gone past."""
    if func in _OVERRIDDEN and isinstance(args[0], WrapperBase):
        return getattr(type(args[0]), func.__name__)
    return func


def fill(placeholder: Tensor, value: Tensor) -> None:
    """Turn a placeholder into `value`, whose own Python object is left as a placeholder."""
    placeholder.__class__, value.__class__ = Tensor, Placeholder
    private.swap_contents(placeholder, value)
    placeholder.__dict__.pop(REAL, None)
    if private.is_held_natively(value):  # As by a wrapper of torch.func's.
        vars(value)[REAL] = placeholder


def own_object(value: Tensor) -> Tensor:
    """Return an alias that `fill` may take, for a value whose object something else needs."""
    if value.layout is not torch.strided:  # It has no alias, but a detached one shares its parts.
        return value.clone() if value.requires_grad else value.detach()
    with private.inference_mode(False):
        alias: Tensor = with_grad_modes(True, True, lambda: torch.ops.aten.alias.default(value))
    return alias
