"""Differentiated 0-d tensors passed where torch takes a number, as in `F.softplus(x, beta=b)`.

Torch reads such an argument with `item()`. It refuses a tensor that requires grad, but it sees
neither tangents nor the layers below, whose derivatives would silently be zero.
"""

from __future__ import annotations

import inspect
from typing import Any, NoReturn

import torch
from torch import Tensor

from layerstack.core.modes import PythonApiMode, Rewrites
from layerstack.core.ops import is_differentiable
from layerstack.core.wrapper import is_recorded
from layerstack.errors import ArgumentTypeError, is_users
from layerstack.ordinary.autograd.flags import make_leaf
from layerstack.rules.batched import Batched
from layerstack.rules.derivatives.registry import register_derivation, with_value
from layerstack.rules.reads import read_number
from layerstack.rules.registry import batching_rule

aten = torch.ops.aten

# Calls that take a 0-d tensor as a tensor, and may read it or others on purpose.
_READERS = {"item", "_local_scalar_dense", "is_nonzero", "backward"}
_READERS |= {"tensor", "as_tensor", "asarray", "new_tensor"}


def _current_call() -> tuple[str, list[Any]]:
    """Find the name and arguments of the call of torch's API that the user's line is making.

    An op does not tell who reads its result, and noting every call would slow them all.
    """
    frame, outermost = inspect.currentframe(), {}
    while frame is not None and not is_users(frame.f_code.co_filename):
        if frame.f_code is PythonApiMode.__torch_function__.__code__:
            outermost = frame.f_locals
        frame = frame.f_back
    arguments = [*outermost.get("args", ()), *(outermost.get("kwargs") or {}).values()]
    return getattr(outermost.get("func"), "__name__", ""), arguments


def _is_read_as_argument(*_: Any) -> bool:
    name, arguments = _current_call()
    if name.startswith("__") or name.partition(".")[0] in _READERS:
        return False
    return any(is_differentiable(x) and x.ndim == 0 for x in arguments)


def _refuse(*_: Any, **__: Any) -> NoReturn:
    raise ArgumentTypeError(
        f"A differentiated tensor cannot be passed where {_current_call()[0]} takes a number.",
        "PyTorch would read its value, and its derivative would be lost.",
        "Use tensor arithmetic, or pass number.detach() if it is meant as a constant.",
    )


def _read_lanes(op: Any, x: Batched) -> Any:
    """Ordinary autograd may be the only level that differentiates a mapped number."""
    if torch.is_grad_enabled() and is_recorded(x.value) and _is_read_as_argument():
        _refuse()
    return read_number(op, x)


def register_rules() -> None:
    register_derivation(_refuse, aten._local_scalar_dense, when=_is_read_as_argument)
    batching_rule(aten._local_scalar_dense.default)(_read_lanes)


class _Constant(torch.autograd.Function):
    """Only a Function learns of a tangent at whichever level has one."""

    generate_vmap_rule = True
    forward = staticmethod(lambda number: number.clone())
    setup_context = staticmethod(lambda ctx, inputs, output: None)
    jvp = staticmethod(_refuse)


def unrecorded(number: Tensor) -> Tensor:
    """Return `number` unless it requires grad, which torch would refuse in a loop."""
    if is_recorded(number):
        _refuse()
    return number


def constant(number: Tensor) -> Tensor:
    """From user code, return `number` unless some level differentiates it."""
    checked: Tensor = _Constant.apply(unrecorded(number))  # type: ignore[no-untyped-call]
    return checked.detach()


def _spaced(func: Any, *args: Any, **kwargs: Any) -> Any:
    """Give `linspace` and `logspace` derivatives in their ends, which torch takes for constants."""
    named = dict(zip(("start", "end", "steps", "base"), args, strict=False), **kwargs)
    ends: list[Any] = [named.get("start"), named.get("end")]
    if not any(map(is_differentiable, ends)):
        return make_leaf(func, *args, **kwargs)
    constants = {name: x.detach() if isinstance(x, Tensor) else x for name, x in named.items()}
    points = make_leaf(func, **{**constants, "out": None})
    if is_differentiable(points) and not named.get("requires_grad"):
        start, end = (x.to(points.device) if isinstance(x, Tensor) else x for x in ends)
        share = torch.linspace(0, 1, named["steps"], dtype=points.dtype, device=points.device)
        line = start * (1 - share) + end * share
        is_linear = func is torch.linspace
        points = with_value(points, line if is_linear else named.get("base", 10) ** line)
    out = named.get("out")
    return points if out is None else out.resize_(points.shape).copy_(points)


REWRITES: Rewrites = {torch.linspace: _spaced, torch.logspace: _spaced}
