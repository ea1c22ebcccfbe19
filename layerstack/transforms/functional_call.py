"""Calling a module as a function of its tensors.

Torch's own swap is not used: Ctrl-C or a second thread can leave the wrong tensors in place.
"""

from __future__ import annotations

import threading
import weakref
from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn.utils import parametrize

from layerstack import private
from layerstack.core.spelling import describe
from layerstack.errors import ArgumentError, ArgumentTypeError, MissingModuleError, TransformError

_ABSENT: Any = object()
_CONTAINERS = (nn.ParameterList, nn.ParameterDict)
# A lock for each module that is in a call, by identity. It goes when the last call ends.
_locks: weakref.WeakValueDictionary[int, Any] = weakref.WeakValueDictionary()
_locks_guard = threading.Lock()


class _Slot(NamedTuple):
    """Where a module keeps one named tensor."""

    owner: nn.Module
    name: str
    table: dict[str, Any] | None

    def get(self) -> Any:
        if self.table is None:
            return getattr(self.owner, self.name, _ABSENT)
        return self.table.get(self.name, _ABSENT)

    def set(self, value: Any) -> None:
        if self.table is not None:
            self.table[self.name] = value
        elif value is not _ABSENT:
            setattr(self.owner, self.name, value)
        elif hasattr(self.owner, self.name):
            delattr(self.owner, self.name)


def functional_call(
    module: nn.Module,
    parameter_and_buffer_dicts: Mapping[str, Any] | Sequence[Mapping[str, Any]],
    args: Any = None,
    kwargs: dict[str, Any] | None = None,
    *,
    tie_weights: bool = True,
    strict: bool = False,
) -> Any:
    """Call `module` with the named parameters and buffers in place of its own.

    With `tie_weights`, one name sets all the names that share its tensor. With `strict`, the names
    must be exactly the module's. The module is as before afterwards, whatever happens. Threads that
    call one module take turns.
    """
    if isinstance(module, torch.jit.ScriptModule | nn.DataParallel):
        raise TransformError(
            f"functional_call cannot call a {type(module).__name__}.",
            "It runs on its own copies of the tensors, so replacing them has no effect.",
            "Pass the module that it was made from.",
        )
    given = _merged(parameter_and_buffer_dicts)
    args = () if args is None else args if isinstance(args, tuple) else (args,)
    # A checkpoint inside the module reads `module` and `lock` from this frame: see `running_swaps`.
    with _locks_guard:
        lock = _locks.setdefault(id(module), threading.RLock())
    with lock:
        tensors = _with_ties(module, given) if tie_weights else given
        if strict:
            _check_names(module, tensors)
        slots = {name: _slot(module, name, tensor) for name, tensor in tensors.items()}
        own = [(slot, slot.get()) for slot in slots.values()]
        listed = [tensors[n] for n, slot in slots.items() if isinstance(slot.owner, _CONTAINERS)]
        try:
            for name, slot in slots.items():
                slot.set(tensors[name])
            _mark_as_parameters(listed)
            result = module(*args, **(kwargs or {}))
            # The module may have rebound a buffer, as in `self.steps = self.steps + 1`.
            given.update({name: slots[name].get() for name in given})
            return result
        finally:
            try:
                _restore(own, listed)
            except BaseException:  # An interrupt must not leave the module half restored.
                _restore(own, listed)
                raise


def _mark_as_parameters(listed: list[Any]) -> None:
    """A slice or a copy of a container would detach any item that is not a parameter.

    The mark is the set of calls that need it, since threads may share a tensor.
    """
    for tensor in listed:
        if tensor is not None:
            with _locks_guard:
                calls = vars(tensor).setdefault(private.IS_PARAMETER, set())
                if isinstance(calls, set):
                    calls.add(id(listed))


def _restore(own: list[tuple[_Slot, Any]], listed: list[Any]) -> None:
    for slot, tensor in own:
        slot.set(tensor)
    for tensor in listed:
        with _locks_guard:
            calls = getattr(tensor, private.IS_PARAMETER, None)
            if isinstance(calls, set):
                calls.discard(id(listed))
                if not calls:
                    delattr(tensor, private.IS_PARAMETER)


def _merged(dicts: Any) -> dict[str, Any]:
    if isinstance(dicts, dict):
        return dicts
    if not isinstance(dicts, Sequence) or not all(isinstance(each, dict) for each in dicts):
        raise ArgumentError(
            "functional_call cannot use its parameters and buffers.",
            f"They are {describe(dicts)}, not a dict or a sequence of dicts.",
            "Pass dict(module.named_parameters()), or a tuple (params, buffers).",
        )
    merged = {name: tensor for each in dicts for name, tensor in each.items()}
    if len(merged) != sum(map(len, dicts)):
        counts = Counter(name for each in dicts for name in each)
        raise ArgumentError(
            "functional_call cannot merge its dicts.",
            f"{[name for name, n in counts.items() if n > 1]} appear in more than one.",
            "Give each name once.",
        )
    return merged


def _with_ties(module: nn.Module, given: dict[str, Any]) -> dict[str, Any]:
    names_of = defaultdict(list)
    for name, tensor in private.named_tensors(module):
        names_of[id(tensor)].append(name)
    tensors = dict(given)
    for names in names_of.values():
        chosen = [name for name in names if name in given] if len(names) > 1 else []
        if any(given[name] is not given[chosen[0]] for name in chosen):
            raise ArgumentError(
                f"functional_call got different values for {chosen}.",
                "Those names are tied: the module has one tensor for them.",
                "Give one of them, or pass tie_weights=False.",
            )
        if chosen:
            tensors.update(dict.fromkeys(names, given[chosen[0]]))
    return tensors


def _check_names(module: nn.Module, tensors: dict[str, Any]) -> None:
    own = {name for name, _ in private.named_tensors(module)}
    if own != tensors.keys():
        raise TransformError(
            f"functional_call with strict=True got the wrong names for {type(module).__name__}.",
            f"Missing key(s): {sorted(own - tensors.keys())}. "
            f"Unexpected key(s): {sorted(tensors.keys() - own)}.",
            "Give every parameter and buffer, or pass strict=False.",
        )


def _slot(module: nn.Module, path: str, tensor: Any) -> _Slot:
    parent, _, name = path.rpartition(".")
    try:
        owner = module.get_submodule(parent)
    except AttributeError as error:
        raise MissingModuleError(
            f"functional_call cannot set {path!r}.",
            f"{error}.",
            "Take the names from module.named_parameters() and module.named_buffers().",
        ) from None
    slot = _Slot(owner, name, private.table_holding(owner, name))
    if slot.table is None and parametrize.is_parametrized(owner, name):
        raise ArgumentError(
            f"functional_call cannot set {path!r}.",
            "A parametrization computes it. Assigning it would overwrite the module's own "
            "parameters, and pass no derivative.",
            f"Give the tensors under 'parametrizations.{name}', as named_parameters() lists them.",
        )
    for role, value in (("given", tensor), ("module's own", slot.get())):
        if not (value is None or value is _ABSENT or isinstance(value, Tensor)):
            raise ArgumentTypeError(
                f"functional_call cannot set {path!r}.",
                f"The {role} value is {describe(value)}, not a tensor or None.",
                "Pass other settings as arguments of the call.",
            )
    return slot
