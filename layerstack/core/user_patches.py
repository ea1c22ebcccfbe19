"""Calling torch's own function where a program has patched it.

Torch tells a mode of a call by looking its name up again, and so gives it the patch. That has run
already, and would run once more if the mode called it.
"""

from __future__ import annotations

import functools
import gc
import sys
from types import CodeType, FunctionType
from typing import Any

from torch import Tensor
from torch.overrides import handle_torch_function

from layerstack import private
from layerstack.errors import is_users


def is_users_function(func: Any) -> bool:
    """Judge by its code, since `functools.wraps` may have given it the name of one of torch's."""
    return type(func) is FunctionType and is_users(func.__code__.co_filename)


def unpatched(func: Any) -> Any:
    """From a mode's `__torch_function__`, return the function that has sent the call."""
    if not is_users_function(func):
        return func
    sender: Any = sys._getframe(2)
    if sender.f_code is handle_torch_function.__code__:
        code = sender.f_back.f_code
        return func if is_users(code.co_filename) else _function_of(code) or func
    names = [name for name, value in vars(Tensor).items() if value is func]
    return getattr(private.native_tensor, names[0], func) if len(names) == 1 else func


@functools.cache
def _function_of(code: CodeType) -> FunctionType | None:
    found = [x for x in gc.get_referrers(code) if type(x) is FunctionType and x.__code__ is code]
    return found[0] if len(found) == 1 else None
