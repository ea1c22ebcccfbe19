"""Calls of torch's Python API that act with no op, which a recording must still hear of."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, TypeVar

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from layerstack.core import private, private_jit
from layerstack.core.ops import Args, Kwargs, tensors_in
from layerstack.core.wrapper import Wrapper, innermost
from layerstack.errors import UnsupportedError
from layerstack.tracing import guards
from layerstack.tracing.graph import info
from layerstack.tracing.recorder import Recorder

T = TypeVar("T")
Handler = Callable[["Watch", Any, Args, Kwargs], Any]


class Watch(TorchFunctionMode):
    """Sits under the stack's own function mode for as long as one recording lasts."""

    def __init__(self, recorder: Recorder) -> None:
        self.recorder = recorder
        self.ran_backward = False

    def __torch_function__(
        self, func: Any, types: Any, args: Args = (), kwargs: Kwargs | None = None
    ) -> Any:
        handler = _HANDLERS.get(func)
        if handler is None:
            return func(*args, **kwargs) if kwargs else func(*args)
        return handler(self, func, args, kwargs or {})

    def around(self, fn: Callable[[], T]) -> T:
        depth = private.function_mode_count()
        try:
            private.push_function_mode(self)
            return fn()
        finally:
            # Not a plain pop: `torch.set_default_device` puts its own mode under the others.
            while private.function_mode_count() > depth and any(
                private.function_mode_at(i) is self for i in range(private.function_mode_count())
            ):
                private.pop_function_mode()

    def original(self, tensor: Any) -> Any:
        return self.recorder.originals.get(id(tensor), tensor)

    def is_outside(self, tensor: Tensor) -> bool:
        """Whether a tensor is an argument or was captured."""
        reference, node = self.recorder.known.get(id(tensor), (lambda: None, None))
        return reference() is not tensor or bool(node and self.recorder.inputs_sharing(tensor))


def _refuse(watch: Watch, func: Any, args: Args, kwargs: Kwargs) -> Any:
    raise UnsupportedError(
        f"jit cannot record Tensor.{func.__name__}().",
        "What happens outside PyTorch is not seen, and would be baked into the trace.",
        "Put that code in the forward of a torch.autograd.Function or in a "
        "torch.library.custom_op, which jit calls each time.",
    )


def _spoiling(reason: str, on_any_tensor: bool) -> Handler:
    """Handle a call that reads or changes state which hangs on its first argument."""

    def handler(watch: Watch, func: Any, args: Args, kwargs: Kwargs) -> Any:
        tensor = args[0]
        if not isinstance(tensor, Wrapper) and (on_any_tensor or watch.is_outside(tensor)):
            watch.recorder.spoil(reason)
        return func(watch.original(tensor), *args[1:], **kwargs)

    return handler


def _backward(watch: Watch, func: Any, args: Args, kwargs: Kwargs) -> Any:
    if not any(isinstance(tensor, Wrapper) for tensor in tensors_in(args[0])):
        watch.ran_backward = True
    return func(*args, **kwargs)


def _set_requires_grad(watch: Watch, func: Any, args: Args, kwargs: Kwargs) -> Any:
    tensor, recorder = args[0], watch.recorder
    original, before = watch.original(tensor), tensor.requires_grad
    if isinstance(tensor, Wrapper):
        return func(*args, **kwargs)
    result = func(original, *args[1:], **kwargs)
    if original.requires_grad != before:
        if original is not tensor and not before:
            private_jit.relink_view(tensor)
        if id(tensor) in recorder.originals or recorder.attempt(_is_captured, watch, tensor):
            recorder.spoil("it sets requires_grad on an argument or a captured tensor")
    return None if result is None else tensor


def _is_captured(watch: Watch, tensor: Tensor) -> bool:
    return any(reference() is tensor for reference in watch.recorder.inputs.values()) or (
        watch.recorder.known.get(id(tensor), (lambda: None,))[0]() is not tensor
    )


def _reads_sizes(watch: Watch, func: Any, args: Args, kwargs: Kwargs) -> Any:
    """These take sizes from a small integer tensor, by reading its memory in C++."""
    for tensor in tensors_in((args[1:], kwargs)):
        if not tensor.is_floating_point() and tensor.ndim <= 1:
            watch.recorder.attempt(watch.recorder.guard_on, guards.values_of, innermost(tensor))
    return func(*args, **kwargs)


def changes_gradients(watch: Watch) -> bool:
    """Whether a `backward()` may have added to the `.grad` of a tensor from outside."""
    return watch.ran_backward and any(info(node).requires_grad for node in watch.recorder.inputs)


def _accessors(name: str) -> tuple[Any, Any]:
    attribute = getattr(Tensor, name)
    return attribute.__get__, attribute.__set__


_HANDLERS: dict[Any, Handler] = {
    func: handler
    for handler, funcs in (
        (_refuse, (Tensor.numpy, Tensor.__array__, Tensor.__dlpack__, Tensor.data_ptr)),
        (_backward, (Tensor.backward, torch.autograd.backward)),
        (_set_requires_grad, (Tensor.requires_grad_, _accessors("requires_grad")[1])),
        (_spoiling("it uses the .grad of a tensor from outside", False), _accessors("grad")),
        (_spoiling("it assigns a tensor's .data", True), _accessors("data")[1:]),
        (
            _spoiling("it hangs a hook on a tensor", True),
            (Tensor.register_hook, Tensor.retain_grad, Tensor.register_post_accumulate_grad_hook),
        ),
        (
            _spoiling("it runs Python on each element", True),
            (Tensor.apply_, Tensor.map_, Tensor.map2_),
        ),
        (
            _reads_sizes,
            (
                *(torch.tensor_split, Tensor.tensor_split),
                *(torch.ctc_loss, torch.nn.functional.ctc_loss),
                *(torch.lstm, torch.gru, torch.rnn_tanh, torch.rnn_relu),
                private.python_binding("_pad_packed_sequence"),
            ),
        ),
    )
    for func in funcs
}
