"""The generators from which ops draw when they are given none."""

from __future__ import annotations

import torch
from torch import Generator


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
