"""Keeping a vmap right when its function runs several times, on chunks or groups of the lanes."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from typing import Any

import torch
from torch import Tensor

from layerstack import private
from layerstack.core.interpreter import RandomnessType
from layerstack.core.ops import Args, Kwargs, Op, tensors_in
from layerstack.core.wrapper import innermost
from layerstack.errors import DivergenceError

# For each generator, how to put it back where it was before the first run drew from it.
Rewinds = dict[object, Callable[[], Any]]


class Split(BaseException):
    """Unwinds to the vmap whose lanes disagree. No `except Exception` of the user's stops it."""

    def __init__(self, rerun: Rerun, outcomes: Tensor) -> None:
        self.rerun, self.outcomes = rerun, outcomes


class Rerun:
    """Watches one run. All the runs of a vmap share `rewinds`."""

    def __init__(
        self, rewinds: Rewinds, arguments: Sequence[Tensor], may_split: bool, is_group: bool
    ) -> None:
        self._rewinds, self._rewound = rewinds, set[object]()
        self._arguments = arguments
        self._may_split, self._is_group = may_split, is_group
        self._effect: str | None = None
        self._old_grads: dict[int, tuple[Tensor, Tensor | None]] = {}

    def note_draw(self, randomness: RandomnessType, op: Op, args: Args, kwargs: Kwargs) -> None:
        if randomness is RandomnessType.DIFFERENT:
            if not op.has_zero_dropout(args, kwargs):
                self._effect = self._effect or f"{op} has drawn numbers that a rerun would not"
            return
        named = op.bind(args, kwargs)
        generator = named.get("generator")
        device = named.get("device") or next((t.device for t in tensors_in(args)), None)
        key = private.generator_id(generator) if generator else _with_index(device or "cpu")
        if key not in self._rewound:
            self._rewound.add(key)
            if key in self._rewinds:
                self._rewinds[key]()
            else:
                self._rewinds[key] = _rewind(generator or key)

    def mark_draws(self) -> set[object]:
        """Return which generators this run has rewound so far."""
        return set(self._rewound)

    def with_draws_at(self, mark: set[object], fn: Callable[[], None]) -> None:
        """Repeat a part of the run, so that it rewinds the generators just as it did before."""
        now = self._rewound
        try:
            self._rewound = set(mark)
            fn()
        finally:
            self._rewound = now

    def arguments_among(self, tensors: Sequence[Tensor]) -> list[Tensor]:
        """Pick the tensors that share memory with a mapped argument."""
        if not self._may_split:
            return []
        storages = {private.storage_id(innermost(t)) for t in self._arguments}
        return [t for t in tensors if private.storage_id(innermost(t)) in storages]

    def note_writes(self, op: Op, outside_targets: Sequence[Tensor]) -> None:
        if outside_targets:
            self._effect = f"{op} writes an argument or a captured tensor"
            if self._is_group:
                raise self._cannot_split("The examples took different paths.")

    def note_backward(self, leaves: Iterable[Tensor]) -> None:
        """Outside all layers, keep the `.grad` of leaves, to put back if this run is dropped."""
        for leaf in leaves if self._may_split else ():
            if id(leaf) not in self._old_grads:
                self._old_grads[id(leaf)] = leaf, None if leaf.grad is None else leaf.grad.clone()

    def split(self, outcomes: Tensor, error: DivergenceError) -> None:
        if not self._may_split:
            return
        if self._effect:
            raise self._cannot_split(error.cause)
        with private.no_torch_function():
            for leaf, grad in self._old_grads.values():
                leaf.grad = grad
        raise Split(self, outcomes)

    def _cannot_split(self, cause: str) -> DivergenceError:
        return DivergenceError(
            'vmap cannot use divergence="split" here.',
            f"{cause} Splitting reruns the function for each group, but {self._effect}.",
            "Return the new value instead of writing it, and draw random numbers outside, or "
            "keep the choice in tensors (torch.where, layerstack.cond).",
        )


def _with_index(name: torch.device | str) -> torch.device:
    """Spell a device in one way, since "cuda" and "cuda:0" share a generator."""
    device = torch.device(name)
    if device.type in ("cpu", "meta"):
        return torch.device(device.type)
    if device.index is None:
        return torch.device(device.type, torch.accelerator.current_device_index())
    return device


def _rewind(source: Any) -> Callable[[], Any]:
    """Save the state of a generator, or of a device's default one."""
    if isinstance(source, torch.device):
        if source.type == "meta":
            return lambda: None
        if source.type != "cpu":
            module = torch.get_device_module(source)
            device_state = module.get_rng_state(source)
            return lambda: module.set_rng_state(device_state, source)
        source = torch.default_generator
    state = source.get_state()
    return lambda: source.set_state(state)
