"""The generators from which ops draw, and how to put one back."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Generator

from layerstack.core.ops import Args, Kwargs, Op, tensors_in

# Why such a draw cannot be recorded.
HIDDEN = "it draws on a device that does not show its generator"


def default_generator(device: torch.device) -> Generator | None:
    """Return a device's generator, or None if its back end does not show it."""
    if device.type in ("cpu", "meta"):
        return torch.default_generator
    module = torch.get_device_module(device)
    generators = getattr(module, "default_generators", None)
    if not generators:
        return None
    generator: Generator = generators[
        module.current_device() if device.index is None else device.index
    ]
    return generator


def default_generators() -> list[Generator]:
    """List those of the CPU and of the CUDA devices, if CUDA has been started."""
    return [torch.default_generator, *torch.cuda.default_generators]


def device_of_draw(op: Op, args: Args, kwargs: Kwargs) -> torch.device:
    """Tell where a random op draws. "cuda" gets its index, since it shares that generator."""
    name = op.bind(args, kwargs).get("device") or next((t.device for t in tensors_in(args)), "cpu")
    device = torch.device(name)
    if device.type in ("cpu", "meta"):
        return torch.device(device.type)
    if device.index is None:
        return torch.device(device.type, torch.accelerator.current_device_index())
    return device


def generator_of(op: Op, args: Args, kwargs: Kwargs) -> Generator | None:
    """Return the generator that a random op draws from, unless its back end hides that."""
    given: Generator | None = op.bind(args, kwargs).get("generator")
    return given or default_generator(device_of_draw(op, args, kwargs))


def nudge(generator: Generator) -> None:
    """Draw one number in place of a draw that does not run, so that a later rewind shows."""
    torch.rand(1, generator=generator, device=generator.device)


def saved_state(source: Generator | torch.device) -> Callable[[], Any]:
    """Return how to put back a generator, or that of a device whose back end hides it."""
    if isinstance(source, torch.device):
        module = torch.get_device_module(source)
        return functools.partial(module.set_rng_state, module.get_rng_state(source), source)
    return functools.partial(source.set_state, source.get_state())
