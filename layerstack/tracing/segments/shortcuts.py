"""A shorter way from a placeholder's methods to the session.

Torch parses a call's arguments and searches them for subclasses before it asks a mode, which takes
as long as the session does to answer. These methods hand over the same request without that.
"""

from __future__ import annotations

import functools
from collections.abc import Callable
from types import FunctionType, MethodDescriptorType
from typing import Any

import torch
from torch import Tensor

from layerstack import private
from layerstack.core.modes import user_front
from layerstack.core.ops import op_of
from layerstack.core.placeholder import Placeholder
from layerstack.core.requests import THREAD
from layerstack.core.user_patches import is_users_function
from layerstack.ordinary.function_shell import Sparing
from layerstack.private import (
    function_mode_at,
    function_mode_count,
    is_function_mode_enabled,
    pop_function_mode,
    push_function_mode,
)

# Each operator, with the method by which torch tells a mode of it.
OPERATORS = {f"__{name}__": name for name in ("add", "sub", "mul", "matmul", "neg")}
OPERATORS |= {"__truediv__": "div", "__pow__": "__pow__"}
OPERATORS |= {"__radd__": "add", "__rmul__": "mul", "__rsub__": "__rsub__"}
# The methods that are also functions of torch's, and some common ones that are not.
METHODS = [
    name
    for name in (*dir(torch), "contiguous", "dim", "expand", "size", "to", "view")
    if type(getattr(private.native_tensor, name, None)) is MethodDescriptorType
    and name not in vars(Tensor)
    and not name.startswith(("_", "is_"))
] + ["__getitem__"]
# For any other operand, an operator may have to return NotImplemented.
_NUMBERS, _TENSORS = frozenset((int, float)), frozenset((Placeholder, Tensor))
_VIEW_AS = op_of(torch.ops.aten.view_as.default)


def _torchs_own(name: str) -> Any:
    """Some operators are written in Python, and the others are native."""
    found = vars(Tensor).get(name)
    is_torchs = type(found) is FunctionType and not is_users_function(found)
    return found if is_torchs else getattr(private.native_tensor, name.replace("__neg__", "neg"))


def _shortcut(name: str, heard_as: str) -> Callable[..., Any]:
    # A program may have patched a method, now or later, and then gets no shortcut.
    own, func = _torchs_own(name), _torchs_own(heard_as)
    is_operator, is_reflected = name in OPERATORS, name.startswith("__r")
    operands = _NUMBERS if is_reflected else _TENSORS if "matmul" in name else _NUMBERS | _TENSORS

    @private.only_inlined
    def method(*args: Any, **kwargs: Any) -> Any:
        present, session = getattr(Tensor, name), THREAD.listener
        if present is own and (not is_operator or type(args[-1]) in operands):
            top = function_mode_count() - 1
            if top >= 0 and function_mode_at(top) is session and is_function_mode_enabled():
                try:
                    pop_function_mode()
                    return session.__torch_function__(func, (), args, kwargs)
                finally:
                    if function_mode_count() == top:
                        push_function_mode(session)
        if is_reflected and type(args[-1]) is Tensor:
            # Python asks a subclass first, where for two plain tensors it would ask the left one.
            return getattr(Tensor, f"__{name[3:]}")(*reversed(args))
        return present(*args, **kwargs)

    return functools.update_wrapper(method, own, updated=())


def _view_as(self: Tensor, other: Tensor) -> Tensor:
    """`Function.apply` calls this on an input that is returned. See NOTE [The shell of a call]."""
    sparing = front.handler if (front := user_front()) else None
    if isinstance(sparing, Sparing) and sparing.skips(_VIEW_AS, (self,)):
        return sparing.skip()
    return Tensor.view_as(self, other)


def install() -> None:
    setattr(Placeholder, "view_as", _view_as)  # noqa: B010
    for name in METHODS:
        setattr(Placeholder, name, _shortcut(name, name))
    for name, heard_as in OPERATORS.items():
        setattr(Placeholder, name, _shortcut(name, heard_as))
