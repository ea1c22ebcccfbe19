"""Giving a checkpoint's region the tensors that its modules had when it first ran.

The region runs again in the backward pass, by when the `functional_call` around it has ended.
"""

from __future__ import annotations

import inspect
from collections.abc import Iterator
from typing import Any

from torch import Tensor, nn
from torch.jit import ScriptModule

from layerstack import private
from layerstack.ordinary.substitution import Substitution, View, current_view


def tensors_in_use() -> View:
    """Return the tensors of the `functional_call`s that this thread is inside, torch's included."""
    seen = Substitution(dict(current_view()))
    for root in _modules_that_torch_has_swapped():
        for module in root.modules():
            if not isinstance(module, ScriptModule):
                _add_tensors(seen, module)
    return seen.view


def _add_tensors(seen: Substitution, module: nn.Module) -> None:
    seen.add_derived(module)
    for table in private.tensor_tables(module):
        for name, value in list(table.items()):
            if isinstance(value, Tensor) or (value is None and table is not vars(module)):
                place = private.table_name(module, name)
                seen.add(module, name, value if place else getattr(module, name), place)


def _modules_that_torch_has_swapped() -> Iterator[Any]:
    """Torch's `functional_call` offers no hook, so it is found by its frames."""
    frame = inspect.currentframe()
    while frame is not None:
        if (frame.f_globals.get("__name__"), frame.f_code.co_name) == private.STATELESS_CALL:
            yield frame.f_locals["module"]
        frame = frame.f_back
