"""The dispatch-key sets under which each part of the stack runs.

NOTE [Keys around an op]
A dispatch mode normally sits below autograd, which is too late for a stack that nests autograd
inside vmap and the reverse. So while a layer is seated, the keys that layers own are excluded, and
ops reach the front mode first. A layer switches its own keys back on for the length of one op. The
floor runs the kernel under the keys that the thread had before the first layer came. The keys of a
torch.func transform around the stack are treated in the same way, so it sees what the floor runs.
"""

from __future__ import annotations

import functools
import operator
from typing import NamedTuple

from layerstack import private
from layerstack.private import DispatchKey, DispatchKeySet


def _keys(*names: str) -> DispatchKeySet:
    sets = [DispatchKeySet(getattr(DispatchKey, name)) for name in names]
    return functools.reduce(operator.or_, sets)


NONE = _keys("Undefined")
AUTOGRAD = _keys(
    "AutogradFunctionality", "AutogradOther", "AutogradNestedTensor", "ADInplaceOrView"
)
FUNCTIONALIZE = _keys("Functionalize")
AUTOCAST = _keys(*(name for name in dir(DispatchKey) if name.startswith("Autocast")))
_MODES = _keys("Python", "PythonTLSSnapshot")
# `torch.export` records under PreDispatch, and must see only what reaches the floor.
_BENEATH = AUTOGRAD | FUNCTIONALIZE | _keys("PreDispatch")
_FUNCTORCH = _keys(
    *("FuncTorchDynamicLayerFrontMode", "FuncTorchDynamicLayerBackMode"),
    *("FuncTorchBatched", "FuncTorchGradWrapper", "FuncTorchVmapMode"),
)
# The other autograd keys come with the tensors; these act only if the thread includes them.
_NEED_INCLUDING = _keys("ADInplaceOrView", "Functionalize")


class LocalKeys(NamedTuple):
    """A thread's dispatch-key state, in the order that `force_keys` takes it."""

    included: DispatchKeySet
    excluded: DispatchKeySet

    @staticmethod
    def current() -> LocalKeys:
        return LocalKeys(private.included_keys(), private.excluded_keys())

    def without_modes(self) -> LocalKeys:
        return LocalKeys(self.included - _MODES, self.excluded)

    def with_current_autocast(self) -> LocalKeys:
        """Autocast acts once, on the user's call, so only user code runs with it."""
        now = private.excluded_keys() & AUTOCAST
        return LocalKeys(self.included, (self.excluded - AUTOCAST) | now)


class SavedKeys(NamedTuple):
    """The thread's keys from before the first layer, and the states derived from them."""

    floor: LocalKeys
    floor_with_modes: LocalKeys
    front: LocalKeys
    own: LocalKeys
    # The keys inside `__torch_dispatch__`, which `run_as_handler` sets to call a handler.
    handler: LocalKeys

    @staticmethod
    def of_thread() -> SavedKeys:
        return _saved(private.included_keys().raw_repr(), private.excluded_keys().raw_repr(), 0)

    def owning(self, keys: DispatchKeySet) -> SavedKeys:
        """Return the same saved state, for a layer that switches on `keys` in `process`."""
        included, excluded = self.floor
        return _saved(included.raw_repr(), excluded.raw_repr(), keys.raw_repr())


@functools.lru_cache(maxsize=256)
def _saved(*bits: int) -> SavedKeys:
    included, excluded, own = map(DispatchKeySet.from_raw_repr, bits)
    excluded |= AUTOCAST
    hidden = _FUNCTORCH if included.has(DispatchKey.FuncTorchDynamicLayerFrontMode) else NONE
    front = LocalKeys((included | _MODES) - hidden, (excluded | _BENEATH | hidden) - _MODES)
    return SavedKeys(
        floor=LocalKeys(included - _MODES, excluded),
        floor_with_modes=LocalKeys(included | _MODES, excluded),
        front=front,
        own=LocalKeys(front.included | (own & _NEED_INCLUDING), front.excluded - own),
        handler=LocalKeys(front.included - _MODES, front.excluded),
    )
