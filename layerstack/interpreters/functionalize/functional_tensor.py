"""The wrapper of the Functionalize layer, around one of PyTorch's own functional tensors."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, ClassVar, TypeVar

import torch
from torch import Tensor

from layerstack import private
from layerstack.core.interpreter import FunctionalizeInterpreterMeta, Interpreter, Token
from layerstack.core.modes import run_with_own_keys, under
from layerstack.core.ops import Args, Kwargs, Op, op_of, tensors_in
from layerstack.core.shape_dtype import extent
from layerstack.core.stack import with_grad_modes
from layerstack.core.wrapper import Wrapper, mirror, new_wrapper
from layerstack.interpreters.functionalize.layouts import Layout
from layerstack.rules.derivatives.strided import copied, differentiable_form
from layerstack.rules.registry import with_defaults

T = TypeVar("T")
aten = torch.ops.aten


@dataclass(eq=False, slots=True)
class Memory:
    """What a tensor and its views share. `source` is the caller's tensor, for an argument."""

    base: Tensor
    # How the plain program would have laid the base out.
    layout: Layout
    source: Tensor | None = None
    writes: int = 0
    # Whether it holds writes that `source` has not had yet.
    is_ahead: bool = False
    has_views: bool = False


@dataclass(eq=False, slots=True)
class Detachment:
    """What the result of one `detach` and its views share."""

    # Whether a differentiated value was written through them. The memory keeps only the value.
    lost_derivative: bool = False


class FunctionalTensor(Wrapper):
    __slots__ = ("detached", "memory", "native", "seen_writes")
    native: Tensor
    memory: Memory
    seen_writes: int
    # The last `detach` between it and its base.
    detached: Detachment | None
    writes_value: ClassVar[bool] = False

    @property
    def value(self) -> Tensor:
        if self.seen_writes != self.memory.writes:
            # A view that is taken again under no_grad would lose its history.
            with_grad_modes(True, True, self.sync)
        value: Tensor = private.from_functional(self.native)
        return value

    @value.setter
    def value(self, value: Tensor) -> None:
        """The native tensor keeps it."""

    def sync(self) -> None:
        """Catch up with the writes to other views of the same memory."""
        self.seen_writes = self.memory.writes
        layer = next(iter(self.token.seats), None)
        if layer is None:
            private.sync_functional(self.native)
        else:
            natively(layer, lambda: private.sync_functional(self.native))

    def like(self, value: Tensor) -> FunctionalTensor:
        return make_functional(value, self.token)

    def shallow_copy(self) -> FunctionalTensor:
        return wrap_native(self.native, self.token, self.memory, self.detached, Layout.of(self))

    def room(self) -> int:
        base = self.memory.layout
        if self.dtype is not self.memory.base.dtype:
            return self.numel()
        return max(0, base.offset + extent(base.shape, base.strides) - int(self.storage_offset()))

    def memory_id(self) -> int:
        """Each write gives it a new value, so only this layer knows which tensors are aliases."""
        return id(self.memory)

    def become(self, other: FunctionalTensor) -> None:
        private.copy_metadata(self, other)
        self.native, self.memory = other.native, other.memory
        self.seen_writes, self.detached = other.seen_writes, other.detached


def make_functional(
    value: Tensor, token: Token, is_argument: bool = False, layout: Layout | None = None
) -> FunctionalTensor:
    native = private.to_functional(value)
    memory = Memory(native, layout or Layout.of(value), value if is_argument else None)
    return wrap_native(native, token, memory, None, layout)


def wrap_native(
    native: Tensor, token: Token, memory: Memory, detached: Detachment | None, layout: Layout | None
) -> FunctionalTensor:
    value = private.from_functional(native)
    if layout is None:
        wrapper = mirror(FunctionalTensor, token, value)
    else:
        wrapper = new_wrapper(FunctionalTensor, token, value, *layout)
    wrapper.native, wrapper.memory = native, memory
    wrapper.seen_writes, wrapper.detached = memory.writes, detached
    return wrapper


def keeps_views(layer: Interpreter) -> bool:
    assert isinstance(layer.meta, FunctionalizeInterpreterMeta)
    return layer.meta.add_back_views


def natively(layer: Interpreter, fn: Callable[[], T]) -> T:
    """Run `fn` on native functional tensors. The pure ops that torch makes of it go below."""
    before = private.reapplies_views()
    try:
        private.set_reapply_views(keeps_views(layer))
        return run_with_own_keys(layer, fn, _send_values)
    finally:
        private.set_reapply_views(before)


def _send_values(layer: Interpreter, op: Op, args: Args, kwargs: Kwargs) -> Any:
    below = layer.below

    def call(overload: Any, *args: Any, **kwargs: Any) -> Any:
        return below.handlers.process(below, op_of(overload), args, kwargs)

    if op.name in ("view_as_real", "view_as_real_copy") and args[0].is_conj():
        # A write through `conj()` leaves the base's value lazily conjugated, which these refuse.
        args = (call(aten.clone.default, args[0]), *args[1:])
    if op.overload is aten.copy.default:
        return under(below, copied, *args)
    form = differentiable_form(op, args)
    if form and (layer.order or any(x.requires_grad for x in tensors_in(args))):
        return under(below, form, op.overload, *with_defaults(op.overload, tuple(args)), **kwargs)
    if op.overload is aten.view.default and not args[0].is_contiguous():
        # A write may have left the value laid out differently, and no alias of it matters.
        return call(aten.reshape.default, *args)
    return below.handlers.process(below, op, args, kwargs)
