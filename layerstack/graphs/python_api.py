"""Calls of torch's Python API that act with no op, which a recording must still hear of."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from layerstack import private
from layerstack.core.ops import Args, Kwargs, map_tensors, tensors_in
from layerstack.core.user_patches import unpatched
from layerstack.core.wrapper import Wrapper, innermost
from layerstack.graphs import guards
from layerstack.graphs.guarded import GuardedRecorder

Handler = Callable[["CallWatch", Any, Args, Kwargs], Any]


class CallWatch(TorchFunctionMode):
    """Sits under the stack's own function mode for as long as one recording lasts."""

    def __init__(self, recorder: GuardedRecorder) -> None:
        self.recorder = recorder
        self.ran_backward = self.printed = False
        # The generators as the function passed them. Ops may get other objects for them.
        self.generators: dict[int, torch.Generator] = {}

    def __torch_function__(
        self, func: Any, types: Any, args: Args = (), kwargs: Kwargs | None = None
    ) -> Any:
        func = unpatched(func)
        if kwargs and (generator := kwargs.get("generator")) is not None:
            self.generators[id(generator)] = generator
        handler = _HANDLERS.get(func)
        if handler is None:
            return func(*args, **kwargs) if kwargs else func(*args)
        if private.are_functorch_transforms_active():  # Its tensors are not those that ops get.
            if handler not in (_set_requires_grad, _prints):
                self.recorder.refuse(f"it calls {func.__name__} inside a torch.func transform")
            return func(*args, **(kwargs or {}))
        return handler(self, func, args, kwargs or {})

    def is_outside(self, tensor: Tensor) -> bool:
        return bool(self.recorder.attempt(self.recorder.tensors.is_outside, tensor))


class GradWatch(CallWatch):
    """Sits above the stack's own function mode, which keeps `torch.autograd.grad` to itself."""

    def __torch_function__(
        self, func: Any, types: Any, args: Args = (), kwargs: Kwargs | None = None
    ) -> Any:
        func = unpatched(func)
        if func in (torch.autograd.grad, torch.autograd.backward, Tensor.backward):
            args, kwargs = self.recorder.for_autograd((args, kwargs))
        if func is torch.autograd.grad and self._meets_history(args):
            self.recorder.refuse("plain autograd meets an outside tensor with a history or a hook")
            args = map_tensors(self.recorder.original, args)  # An alias has neither.
        return func(*args, **(kwargs or {}))

    def _meets_history(self, args: Args) -> bool:
        if private.are_functorch_transforms_active():  # Its graph is its own.
            return False
        known = [reference() for reference in self.recorder.tensors.inputs.values()]
        met = [x for x in tensors_in(args) if not isinstance(x, Wrapper) and self.is_outside(x)]
        outside = [self.recorder.original(x) for x in (*known, *met) if x is not None]
        with private.no_torch_function():
            return any(not x.is_leaf or private.hooks_of(x) for x in outside)


def _leaves_torch(watch: CallWatch, func: Any, args: Args, kwargs: Kwargs) -> Any:
    watch.recorder.leave(f"it leaves PyTorch through Tensor.{func.__name__}()")
    return func(*args, **kwargs)


def _refusing(reason: str, on_any_tensor: bool = True) -> Handler:
    """Refuse a call that uses Python state of its first argument, such as `.grad` or a hook."""

    def handler(watch: CallWatch, func: Any, args: Args, kwargs: Kwargs) -> Any:
        tensor = args[0]
        if not isinstance(tensor, Wrapper) and (on_any_tensor or watch.is_outside(tensor)):
            watch.recorder.refuse(reason)
        return func(watch.recorder.original(tensor), *args[1:], **kwargs)

    return handler


def _backward(watch: CallWatch, func: Any, args: Args, kwargs: Kwargs) -> Any:
    if not any(isinstance(tensor, Wrapper) for tensor in tensors_in(args[0])):
        watch.ran_backward = True
    return func(*args, **kwargs)


def _prints(watch: CallWatch, func: Any, args: Args, kwargs: Kwargs) -> Any:
    watch.printed = True
    return func(*args, **kwargs)


def _set_requires_grad(watch: CallWatch, func: Any, args: Args, kwargs: Kwargs) -> Any:
    tensor = args[0]
    if isinstance(tensor, Wrapper):
        return func(*args, **kwargs)
    original = watch.recorder.original(tensor)
    before = original.requires_grad
    result = func(original, *args[1:], **kwargs)
    if original.requires_grad != before and watch.is_outside(tensor):
        watch.recorder.refuse("it sets requires_grad on an argument or a captured tensor")
    if original is not tensor and original.requires_grad and not before:
        # The alias may be a view of the argument's base, so autograd must get the argument itself.
        watch.recorder.passes_originals = True
        if not tensor.requires_grad:
            tensor.requires_grad_()
    return None if result is None else tensor


def _reads_sizes(watch: CallWatch, func: Any, args: Args, kwargs: Kwargs) -> Any:
    guard_sizes(watch.recorder, func, args, kwargs)
    return func(*args, **kwargs)


def guard_sizes(recorder: GuardedRecorder, func: Any, args: Args, kwargs: Kwargs) -> None:
    """Some calls take sizes from a small integer tensor, by reading its memory in C++."""
    if _HANDLERS.get(func) is _reads_sizes:
        for tensor in tensors_in((args[1:], kwargs)):
            if not tensor.is_floating_point() and tensor.ndim <= 1:
                recorder.attempt(recorder.guard_on, guards.values_of, innermost(tensor))


def _accessors(name: str) -> tuple[Any, Any]:
    attribute = getattr(Tensor, name)
    return attribute.__get__, attribute.__set__


_HOOKS = Tensor.register_hook, Tensor.retain_grad, Tensor.register_post_accumulate_grad_hook
_PACKED = torch.lstm, torch.gru, torch.rnn_tanh, torch.rnn_relu
_HANDLERS: dict[Any, Handler] = {
    func: handler
    for handler, funcs in (
        (_leaves_torch, (Tensor.numpy, Tensor.__array__, Tensor.__dlpack__, Tensor.data_ptr)),
        (_leaves_torch, (Tensor.apply_, Tensor.map_, Tensor.map2_)),
        (_prints, (Tensor.__repr__, Tensor.__format__)),
        (_backward, (Tensor.backward, torch.autograd.backward)),
        (_set_requires_grad, (Tensor.requires_grad_, _accessors("requires_grad")[1])),
        (_refusing("it uses the .grad of a tensor from outside", False), _accessors("grad")),
        (
            _refusing("it detaches a tensor from outside in place", False),
            (Tensor.detach_, torch.detach_),
        ),
        (_refusing("it assigns a tensor's .data"), _accessors("data")[1:]),
        (_refusing("it hangs a hook on a tensor"), _HOOKS),
        (_reads_sizes, (*_PACKED, private.python_binding("_pad_packed_sequence"))),
    )
    for func in funcs
}
