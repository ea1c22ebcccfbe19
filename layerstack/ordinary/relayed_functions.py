"""An `autograd.Function` as a request to `jit`, whose methods are callbacks and so always run.

The layers get a stand-in for the class. A ctx goes to and fro as the dict of its attributes, so a
call can be replayed only if those, like its arguments, are tensors and constants.
"""

from __future__ import annotations

import inspect
from collections.abc import Callable
from dataclasses import replace
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor
from torch.autograd import Function

from layerstack import private
from layerstack.core.ops import Args, Kwargs, each_tensor
from layerstack.core.placeholder import with_real_tensors
from layerstack.core.requests import Call, interrupt
from layerstack.core.subclasses import looks_of, with_looks
from layerstack.core.wrapper import without_dead_wrappers
from layerstack.functions.context import Context
from layerstack.functions.protocol import backward_of, process_call
from layerstack.functions.user_call import UserCall, UserRules

_CONSTANTS = (bool, int, float, complex, str, type(None), torch.Size, torch.dtype, torch.device)


def as_request(call: UserCall, inputs: Args) -> Call | None:
    """Return None if the call cannot be relayed."""
    cls, backward = call.function, backward_of(call.function)
    is_special = cls.vmap is not Function.vmap or getattr(cls, "boxed_grads_call", False)
    if is_special or private.is_once_differentiable(backward):
        return None
    if not _is_plain((*inputs, *call.keywords.values())):
        return None
    fills = call.setup_context or cls.forward
    methods = _filling(call.name, fills), cls.forward, _reading(backward), _reading(cls.jvp)
    # The layers read the code of two methods, to see which values can depend on the inputs.
    codes = (getattr(each, "__code__", None) for each in (fills, inspect.unwrap(backward)))
    has = (
        call.setup_context is not None,
        backward is not Function.backward,
        cls.jvp is not Function.jvp,
    )
    options = call.name, has, *codes, tuple(inputs), call.keywords
    return Call(_apply, methods, options, None, lasts=True)


def _is_plain(value: Any) -> bool:
    """A list would be copied on its way, though the user's code may share it."""
    if type(value) is tuple:
        return all(map(_is_plain, value))
    return isinstance(value, Tensor) or type(value) in _CONSTANTS


# The user's side


def _context(attributes: Kwargs) -> Context:
    ctx = Context()
    vars(ctx).update(attributes)
    return ctx


def _filling(name: str, method: Callable[..., Any]) -> Callable[..., Any]:
    def fill(attributes: Kwargs, /, *args: Any, **kwargs: Any) -> Any:
        result = method(ctx := _context(attributes), *args, **kwargs)
        if not _is_plain(tuple(vars(ctx).values())):
            interrupt(f"{name} keeps more than tensors, constants and tuples on its ctx")
        return vars(ctx), result

    return fill


def _reading(method: Callable[..., Any]) -> Callable[..., Any]:
    return lambda attributes, *seeds: method(_context(attributes), *seeds)


# The library's side


class _Method:
    """Stands for a method of the user's, with its code."""

    def __init__(self, call: Callable[..., Any], code: Any) -> None:
        self._call, self.__code__ = call, code

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        return self._call(*args, **kwargs)


def _apply(methods: Any, options: Any, _: None) -> Any:
    fill, forward, backward, jvp = methods
    name, (has_setup, has_backward, has_jvp), fill_code, backward_code, inputs, keywords = options
    # The layers know the floats that were not computed by identity, which spelling does not keep.
    given = (*inputs, *keywords.values(), *getattr(fill_code, "co_consts", ()))
    floats = {repr(x): x for x in given if type(x) is float}

    def with_ctx(ctx: Context, /, *args: Any, **kwargs: Any) -> Any:
        attributes, result = with_real_tensors(fill(vars(ctx), *args, **kwargs))
        pairs = attributes.items()
        vars(ctx).update({k: floats.get(repr(x), x) if type(x) is float else x for k, x in pairs})
        return result

    def rule(method: Any, code: Any) -> _Method:
        return _Method(lambda ctx, *seeds: with_real_tensors(method(vars(ctx), *seeds)), code)

    def without_ctx(*args: Any, **kwargs: Any) -> Any:
        return with_real_tensors(forward(*args, **kwargs))

    filled = _Method(with_ctx, fill_code)
    stand_in = SimpleNamespace(
        forward=without_ctx if has_setup else filled,
        backward=rule(backward, backward_code) if has_backward else Function.backward,
        jvp=rule(jvp, None) if has_jvp else Function.jvp,
        vjp=Function.vjp,
        vmap=Function.vmap,
    )
    return results_of(UserCall(stand_in, name, filled if has_setup else None, keywords), inputs)


def results_of(call: UserCall, inputs: Args) -> Any:
    inputs = each_tensor(without_dead_wrappers, inputs)
    looks = looks_of(inputs)
    outcome = process_call(replace(call, looks=looks) if looks else call, inputs)
    outputs: Args = outcome.outputs
    if isinstance(outcome.rules, UserRules):
        outputs = with_looks(outcome.rules.looks[len(inputs) :], outputs)
    return outputs[0] if outcome.is_single else tuple(outputs)
