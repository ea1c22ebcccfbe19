"""The ctx that user code sees, and how the tensors on it become positions in a list."""

from __future__ import annotations

import gc
from collections import deque
from collections.abc import Callable, Iterator
from contextvars import ContextVar
from types import FunctionType, ModuleType
from typing import Any, NamedTuple, TypeVar

import torch
from torch import Tensor
from torch.autograd.function import FunctionCtx

from layerstack import private
from layerstack.core.aliases import annotate
from layerstack.core.ops import Args, is_differentiable, leaves_in
from layerstack.core.sameness import SCALARS, frozen
from layerstack.core.scoped import variable, with_value
from layerstack.core.wrapper import Wrapper
from layerstack.interpreters.autodiff.tracked import TrackedTensor
from layerstack.private import base_of

T = TypeVar("T")
_SHOWN: ContextVar[Args] = variable("differentiated call tensors", default=())
_NOT_COMPUTED = (
    int,
    str,
    type(None),
    type,
    ModuleType,
    torch.nn.Module,
    torch.nn.Parameter,
    FunctionCtx,
)
# Beyond this, an object on a ctx leads to the rest of the program.
_MAX_OBJECTS_DEEP = 2


class Context(FunctionCtx):
    """The ctx of user code. Torch's own would belong to one level's graph."""

    to_save: Any = ()
    saved_for_forward: Any = ()
    dirty_tensors: Any = ()
    non_differentiable: Any = ()
    materialize_grads = True
    output_grad_dtypes: Any = None
    needs_input_grad: tuple[Any, ...]
    saved_tensors: tuple[Any, ...]


def requiring_grad(tensor: Tensor) -> Tensor:
    """A `forward` may ask its inputs whether they require grad, and must hear of every level."""
    with private.no_torch_function():
        if tensor.requires_grad or tensor.is_inference():
            return tensor
        alias = tensor.shallow_copy() if isinstance(tensor, Wrapper) else tensor.detach()
        alias.requires_grad = True
        annotate(alias).is_function_input = True  # The flag is then read here, not on its value.
        return alias


def showing_as_differentiated(tensors: Args, fn: Callable[[], T]) -> T:
    """Run a `backward` in which these tensors say that they require grad, as in plain autograd.

    It gets values without the wrapper that has the flag, and may skip a gradient if it hears False.
    """
    return with_value(_SHOWN, tensors, fn)


def is_shown_as_differentiated(tensor: Tensor) -> bool:
    return any(tensor is x for x in _SHOWN.get())


class TensorRef(NamedTuple):
    """Stands on a ctx for the tensor at this position among the call tensors."""

    position: int


class Refilled(NamedTuple):
    """Stands on a ctx for a container that holds a `TensorRef`."""

    container: Any


class CallTensors:
    """Replaces the tensors on a ctx by their positions."""

    def __init__(self, positions: dict[int, int], first_kept: int) -> None:
        self.positions, self.first_kept = positions, first_kept
        self.kept: list[Tensor] = []
        # The positions that each attribute refers to.
        self.used: dict[str, set[int]] = {}

    def mark(self, name: str, value: Any) -> Any:
        if isinstance(value, Tensor):
            if id(value) not in self.positions:
                if _has_history(value):
                    return value
                self.positions[id(value)] = self.first_kept + len(self.kept)
                self.kept.append(value.detach() if value.requires_grad else value)
            self.used.setdefault(name, set()).add(self.positions[id(value)])
            return TensorRef(self.positions[id(value)])
        # A list or dict may be shared with the user's program, so it is copied only if it holds
        # an input or an output.
        positions = (self.positions.get(id(x), self.first_kept) for x in leaves_in(Tensor, value))
        is_call_tensor = (i < self.first_kept for i in positions)
        if type(value) is tuple or (type(value) in (list, dict) and any(is_call_tensor)):
            return Refilled(_each(lambda item: self.mark(name, item), value))
        return value


def _has_history(tensor: Tensor) -> bool:
    """Such a tensor was closed over, or has a graph that `forward` recorded for itself."""
    while not isinstance(tensor, TrackedTensor):
        if tensor.requires_grad and (tensor.grad_fn is not None or base_of(tensor) is None):
            return True
        if not isinstance(tensor, Wrapper):
            return False
        tensor = tensor.value
    return True


def loose_values(value: Any, given: set[int]) -> Iterator[Any]:
    """Yield what a marked attribute holds that may depend on the inputs, but has no position.

    `given` has the ids of values that `forward` did not compute.
    """
    # Each value comes with the number of objects that it lies in. Containers do not count.
    pending, seen = deque([(value, 0)]), set(given)
    while pending:
        value, depth = pending.popleft()
        if id(value) in seen or type(value) is TensorRef or isinstance(value, _NOT_COMPUTED):
            continue
        seen.add(id(value))
        if isinstance(value, Tensor):
            if is_differentiable(value):
                yield value
        elif isinstance(value, float | complex):
            if not depth:  # The numbers in an object are most likely settings.
                yield value
        elif _is_inexact_array(value):
            yield value
        elif isinstance(value, list | tuple | dict | deque | set):
            pending += ((x, depth) for x in (value.values() if isinstance(value, dict) else value))
        elif depth < _MAX_OBJECTS_DEEP:
            pending += ((x, depth + 1) for x in _contents(value))


def _is_inexact_array(value: Any) -> bool:
    return getattr(getattr(value, "dtype", None), "kind", None) in ("f", "c")


def _contents(value: Any) -> list[Any]:
    """List what an object refers to. A function's globals are not its own."""
    if isinstance(value, FunctionType):
        variables = gc.get_referents(*value.__closure__ or ())
        return [*variables, value.__defaults__, value.__kwdefaults__]
    return gc.get_referents(value)


def _each(fn: Callable[[Any], Any], container: Any) -> Any:
    if isinstance(container, dict):
        return {key: fn(item) for key, item in container.items()}
    return type(container)(map(fn, container))


def filled(value: Any, tensors: Args) -> Any:
    """Undo `CallTensors.mark`, with the tensors of one level."""
    if type(value) is Refilled:
        return _each(lambda item: filled(item, tensors), value.container)
    return tensors[value.position] if type(value) is TensorRef else value


def fingerprint(value: Any) -> Any:
    """Describe marked attributes so that only interchangeable ones compare equal."""
    if isinstance(value, dict):
        return tuple(map(fingerprint, value.items()))
    if isinstance(value, list | tuple):
        return type(value), tuple(map(fingerprint, value))
    return frozen(value) if isinstance(value, SCALARS) else id(value)
