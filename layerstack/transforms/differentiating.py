"""Seating a Grad or Jvp layer around the user's function."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from typing import Any, TypeVar

from torch import Tensor

from layerstack import private
from layerstack.core.interpreter import Interpreter, Token
from layerstack.core.stack import seat, with_grad_modes
from layerstack.interpreters.autodiff.tracked import autograd_state, untrack
from layerstack.transforms import trees

T = TypeVar("T")


def differentiate(
    layer: Interpreter,
    modes: tuple[bool, bool],
    body: Callable[[Interpreter], T],
    arguments: Any = (),
) -> T:
    """Seat `layer` around `body`, with the given reverse and forward AD modes.

    `arguments` holds the function's tensors that are not differentiated, but may be written.
    """
    meta: Any = layer.meta
    state = autograd_state(layer.token)

    def run() -> T:
        try:
            state.arguments = {id(t): t for t in _tensors_among(arguments)}
            return with_grad_modes(*modes, lambda: seat(layer, body))
        finally:
            state.clear()

    if not meta.prev_inference_mode:
        return run()
    with private.inference_mode(False):  # In that mode autograd records nothing.
        return run()


def _tensors_among(arguments: Any) -> Iterator[Tensor]:
    """These arguments are only passed through, so they may be anything, even cyclic."""
    pending, seen = [arguments], set()
    while pending:
        item = pending.pop()
        if isinstance(item, Tensor):
            yield item
        elif isinstance(item, list | tuple | dict) and id(item) not in seen:
            seen.add(id(item))
            pending += item.values() if isinstance(item, dict) else item


def own_copies(vectors: Sequence[Any]) -> list[Any]:
    """Copy the caller's tangents or cotangents, which an in-place op or a hook would overwrite."""
    return [v.clone() if isinstance(v, Tensor) else v for v in vectors]


def as_lifted(token: Token, leaf: Any) -> Any:
    """Return the wrapper that holds a result's derivative, if it is an outside tensor."""
    return autograd_state(token).wrappers.get(id(leaf), leaf)


def released(token: Token, tree: Any) -> Any:
    """Take this layer's wrappers off a result."""
    return trees.map_tensors(lambda t: untrack(token, t), tree)
