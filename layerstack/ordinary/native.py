"""Native code of torch's that works on memory, and that no mode sees being called."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from torch import Tensor

from layerstack.core.ops import map_tensors
from layerstack.core.stack import run_on, top
from layerstack.core.wrapper import read


def on_plain_memory(native: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """Call `native` on plain tensors, and leave plain those that it makes for its own use."""

    def plain(tensor: Tensor) -> Tensor:
        return read(tensor, "data_ptr", lambda value: value)

    args, kwargs = map_tensors(plain, (args, kwargs))
    layer = top()
    assert layer is not None
    # A tracer wraps nothing, and must learn that it cannot repeat the call.
    while layer.level and not layer.traits.traces:
        layer = layer.below
    return run_on(layer, lambda: native(*args, **kwargs))
