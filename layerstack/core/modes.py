"""The modes that catch a program's ops, and the floor that finally runs them.

user code -> PythonApiMode -> Front -> top.process -> [own keys -> Back] -> send_to_next -> floor
"""

from __future__ import annotations

from collections.abc import Callable
from types import FunctionType
from typing import Any, TypeVar

import torch
from torch.overrides import TorchFunctionMode

from layerstack import private
from layerstack.core.interpreter import Interpreter, OpHandler, WrapperBase
from layerstack.core.keys import AUTOGRAD, LocalKeys
from layerstack.core.mimics import UNMIMICKED, overrides_calls
from layerstack.core.mode_stack import LayerMode, find_mode, swap_mode
from layerstack.core.ops import KNOWN_OPS, Args, Kwargs, Op, op_of, tensors_in
from layerstack.core.ragged import Ragged
from layerstack.core.user_patches import unpatched
from layerstack.errors import DivergenceError, TransformError, UnsupportedError
from layerstack.private import (
    OpOverload,
    force_keys,
    is_key_excluded,
    mode_count,
    pop_mode,
    push_mode,
)

T = TypeVar("T")
aten = torch.ops.aten
_DETACH = aten.detach.default
_CONJ = aten._conj.default
_LAZY_ZEROS = aten._efficientzerotensor.default
_LAYOUT = torch.ops.prim.layout.default
_SNAPSHOT = private.DispatchKey.PythonTLSSnapshot
_AUTOGRAD = private.DispatchKey.AutogradFunctionality
_NO_KWARGS: Kwargs = {}


class _HandingMode(LayerMode):
    """Hands each op to `handler`, or else to the `process` that the layer has at that moment."""

    supports_higher_order_operators = True  # So that `_first_met` can refuse them clearly.

    def __init__(self, layer: Interpreter, handler: OpHandler | None = None) -> None:
        self.layer, self.handler = layer, handler

    @private.uncompiled
    def __torch_dispatch__(
        self, func: OpOverload, types: Any, args: Args = (), kwargs: Kwargs | None = None
    ) -> Any:
        if Ragged in types:  # See NOTE [Ragged tensors].
            return REWRITES[Ragged](self, func, args, kwargs or _NO_KWARGS)
        if func is _DETACH and not is_key_excluded(_SNAPSHOT):
            # Autograd copies a saved tensor by calling the mode directly. Treated as a real
            # detach, it would cut the levels below out of every second derivative.
            if isinstance(args[0], WrapperBase):
                return args[0].shallow_copy()
            # Under `torch.export`, go on: its tracer must record the detach of a plain tensor.
            if not private.is_recording_pre_dispatch():
                return args[0].detach()
        if func is _LAYOUT:
            return (args[0].value if isinstance(args[0], WrapperBase) else args[0]).layout
        if func is _LAZY_ZEROS and not self._keeps_lazy_zeros():
            func = aten.zeros.default  # Lazy zeros have no memory, and must not be a result.
        if func is _CONJ and type(args[0]) is complex:
            # The backward of `x * 1j` takes a view of the number, and the layers expect a tensor.
            func, args = aten.scalar_tensor.default, (args[0].conjugate(),)
            kwargs = {"dtype": torch.complex128, "device": torch.device("cpu")}
        op = KNOWN_OPS.get(id(func)) or _first_met(func)
        if op.out_parameters and op.functional:
            return self._compute_then_copy(op, op.functional, args, kwargs or _NO_KWARGS)
        layer = self.layer
        return (self.handler or layer.handlers.process)(layer, op, args, kwargs or _NO_KWARGS)

    def _run(self, op: Op, args: Args, kwargs: Kwargs) -> Any:
        return (self.handler or self.layer.handlers.process)(self.layer, op, args, kwargs)

    def _keeps_lazy_zeros(self) -> bool:
        """Only a forward formula may get a tangent that has no value."""
        return type(self) is Back and self.layer.traits.uses_forward_ad

    def _compute_then_copy(self, op: Op, functional: Op, args: Args, kwargs: Kwargs) -> Any:
        """Spell an `out=` call with ops that every layer knows."""
        named = op.bind(args, kwargs)
        targets = list(tensors_in([named[name] for name in op.out_parameters]))
        for option in ("dtype", "device"):
            if option in functional.parameters and named.get(option) is None and targets:
                named[option] = getattr(targets[0], option)
        results = self._run(functional, *functional.unbind(named))
        for target, result in zip(targets, tensors_in(results), strict=True):
            if not torch.can_cast(result.dtype, target.dtype):
                raise TransformError(
                    f"{op} cannot write its result.",
                    f"The result type {result.dtype} can't be cast to {target.dtype}.",
                    "Pass an out= tensor of the result's dtype.",
                )
            if target.shape != result.shape:
                self._run(op_of(aten.resize_.default), (target, result.shape), {})
            self._run(op_of(aten.copy_.default), (target, result), {})
        return op.hand_back(args, kwargs, results)


def _first_met(func: Any) -> Op:
    if isinstance(func, private.HigherOrderOperator):
        raise UnsupportedError(
            f"A transform cannot run torch's higher-order operator {func.name()}.",
            "It takes a function, whose ops the layers would not see.",
            "Write it with layerstack's vmap, cond, while_loop or scan, or with a Python loop.",
        )
    return op_of(func)


class Front(_HandingMode):
    """Sees each op before autograd does."""


class Back(_HandingMode):
    """Sees each op after the layer's own keys have."""


def user_front() -> Front | None:
    """Return our mode, if user code is running and no torch.func transform handles it first."""
    found = find_mode()
    if (
        found is None
        or not isinstance(found[1], Front)
        or private.are_functorch_transforms_active()
    ):
        return None
    return found[1]


def under(layer: Interpreter, fn: Callable[..., T], /, *args: Any, **kwargs: Any) -> T:
    """From inside a handler, run torch code as `layer` and those below it see it."""
    if not layer.level:
        with force_keys(*floor_keys(layer)):
            return fn(*args, **kwargs)
    with force_keys(*layer.saved_keys.front):
        push_mode(Front(layer))
        try:
            return fn(*args, **kwargs)
        finally:
            pop_mode(None)


def with_own_keys(
    layer: Interpreter, back: OpHandler, fn: Callable[..., T], args: Args, kwargs: Kwargs
) -> T:
    """From inside a handler, run `fn` through the layer's own keys, then through `back`."""
    with force_keys(*layer.saved_keys.own):
        push_mode(Back(layer, back))
        try:
            return fn(*args, **kwargs)
        finally:
            pop_mode(None)


def run_with_own_keys(layer: Interpreter, fn: Callable[[], T], back: OpHandler | None = None) -> T:
    """Like `with_own_keys`, but from anywhere: the mode that is in place is set aside."""
    mode = Back(layer, back or layer.handlers.send_to_next)
    with private.no_torch_function():
        return swap_mode(mode, lambda: layer.saved_keys.own, fn)


def floor_keys(floor: Interpreter) -> LocalKeys:
    meta: Any = floor.meta
    if meta.functorch_level and meta.functorch_level != private.functorch_level():
        raise sandwich_error()
    if not mode_count():
        return floor.saved_keys.floor
    if private.proxy_mode() not in (None, meta.tracer):
        raise UnsupportedError(
            "make_fx cannot start inside a layerstack transform.",
            "It would see only unwrapped tensors, and bake them into its graph as constants.",
            "Put make_fx around the outermost transform, or use layerstack.jit.",
        )
    return floor.saved_keys.floor_with_modes


def sandwich_error() -> UnsupportedError:
    return UnsupportedError(
        "The transforms of layerstack and of torch.func cannot alternate.",
        "Each library handles an op in all its levels at once, so only one can be the outer.",
        "Take the innermost transform from the library of the one around it.",
    )


def run_kernel(floor: Interpreter, op: Op, args: Args, kwargs: Kwargs) -> Any:
    with force_keys(*floor_keys(floor)):
        return op.call(*args, **kwargs)


# Python-level calls that read a tensor before any op exists, and what to do in their place.
# Each is called as `rewrite(func, *args, **kwargs)`. `install` gathers them from their modules.
Rewrites = dict[Any, Callable[..., Any]]
REWRITES: Rewrites = {}


class PythonApiMode(TorchFunctionMode):
    """Sees each call of torch's Python API, before it becomes ops."""

    @private.uncompiled
    def __torch_function__(
        self, func: Any, types: Any, args: Args = (), kwargs: Kwargs | None = None
    ) -> Any:
        if type(func) is FunctionType:
            func = unpatched(func)
        if types and not UNMIMICKED.issuperset(types) and _has_override(types):
            # Torch then turns to the subclass, whose own calls come back here.
            return NotImplemented
        if (
            not is_key_excluded(_AUTOGRAD)
            and (found := find_mode())
            and isinstance(found[1], Front)
        ):
            # `inference_mode(False)` has switched autograd on above the front.
            with force_keys(private.included_keys(), private.excluded_keys() | AUTOGRAD):
                return self.__torch_function__(func, types, args, kwargs)
        rewrite = REWRITES.get(func)
        if rewrite is not None:
            return rewrite(func, *args, **(kwargs or _NO_KWARGS))
        try:
            if private.is_any_autocast_enabled():
                return with_autocast(func, args, kwargs or _NO_KWARGS)
            return func(*args, **kwargs) if kwargs else func(*args)
        except DivergenceError:
            if (result := _retry_diverged(func, args, kwargs or _NO_KWARGS)) is NotImplemented:
                raise
            return result


def _has_override(types: Any) -> bool:
    """Whether a user's `__torch_function__` has yet to see a call. See NOTE [Subclasses]."""
    return private.is_subclass_function_enabled() and any(map(overrides_calls, types))


def _retry_diverged(func: Any, args: Args, kwargs: Kwargs) -> Any:
    """Offer the call to the innermost layer that has another way to make it."""
    layer = found[1].layer if (found := find_mode()) else None
    while layer is not None and layer.level:
        if layer.handlers.retry_diverged is not None:
            return layer.handlers.retry_diverged(func, args, kwargs)
        layer = layer.below
    return NotImplemented


def with_autocast(func: Any, args: Args, kwargs: Kwargs) -> Any:
    """Let autocast see inside the composite ops that it has no policy for, as it normally does."""
    found = find_mode()
    if found is None or not isinstance(found[1], Front):
        return func(*args, **kwargs)
    return _autocasting(found[1].layer, LocalKeys.current(), lambda: func(*args, **kwargs))


def _autocasting(layer: Interpreter, keys: LocalKeys, fn: Callable[[], T]) -> T:
    def process(layer: Interpreter, op: Op, args: Args, kwargs: Kwargs) -> Any:
        first = next(tensors_in(args), None) if op.is_composite else None
        if first is None or private.has_autocast_policy(op.overload, first.device.type):
            return layer.handlers.process(layer, op, args, kwargs)
        return _autocasting(layer, keys, lambda: op.run_composite(*args, **kwargs))

    return swap_mode(Front(layer, process), lambda: keys, fn)
