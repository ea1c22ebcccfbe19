"""Calling a module as a function of its tensors. See NOTE [Substitutes belong to a thread]."""

from __future__ import annotations

import functools
from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence, Set
from typing import Any, NoReturn

from torch import Tensor, nn
from torch.jit import ScriptModule
from torch.nn.utils import parametrize

from layerstack import private
from layerstack.core.compilable import compilable
from layerstack.core.compiled_calls import REMEDY
from layerstack.core.interpreter import install
from layerstack.core.spelling import describe
from layerstack.errors import ArgumentError, ArgumentTypeError, MissingModuleError, TransformError
from layerstack.ordinary.substitution import ABSENT, Substitution, current_view, has_setter

# The module that holds a tensor, the name there, and the table if it is in one.
_Place = tuple[nn.Module, str, str | None]


def _traced_call(
    module: nn.Module,
    parameter_and_buffer_dicts: Any,
    args: Any = None,
    kwargs: dict[str, Any] | None = None,
    *,
    tie_weights: bool = True,
    strict: bool = False,
) -> Any:
    """What Dynamo traces. It swaps the tensors only in its own picture of the module."""
    _check_replaceable(module, (ScriptModule, nn.DataParallel))
    given = _merged(parameter_and_buffer_dicts)
    args = () if args is None else args if isinstance(args, tuple) else (args,)
    tree = private.ModuleTree(module)
    tensors = _with_ties(tree.ids, given) if tie_weights else given
    if strict:
        _check_names(module, tree.places.keys(), tensors.keys())
    if any(map(private.derived_attributes, tree.deriving)):
        private.while_compiling(_give_up, "The module keeps tensors that it derives from others.")
    if not all(path in tree.places for path in tensors):
        private.while_compiling(_give_up, "It is given more than parameters and buffers.")
    changes = [(*tree.places[path], tensor) for path, tensor in tensors.items()]
    tables = [getattr(owner, table) for owner, _, table, _ in changes]
    own = [dict(table) for table in tables]
    private.while_compiling(_hide_writes, tables, True)
    for table, (_, name, _, tensor) in zip(tables, changes, strict=True):
        table[name] = tensor
    swapped = [dict(table) for table in tables]
    try:
        return module(*args, **(kwargs or {}))
    finally:
        for table, before in zip(tables, swapped, strict=True):
            if len(table) != len(before) or any(table[name] is not before[name] for name in table):
                private.while_compiling(_give_up, "The module assigns a parameter or a buffer.")
        for table, before in zip(tables, own, strict=True):
            table.update(before)
        private.while_compiling(_hide_writes, tables, False)


def _hide_writes(dynamo: private.Dynamo, tables: Any, is_on: Any) -> private.Variable:
    dynamo.hide_writes(tables.items, is_on.as_python_constant())
    return tables


def _give_up(dynamo: private.Dynamo, cause: private.Variable) -> NoReturn:
    what = "layerstack cannot put functional_call into the graph"
    dynamo.give_up(what, cause.as_python_constant(), REMEDY)


@functools.partial(compilable, traced=_traced_call, program="functional_call")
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
    must be exactly the module's. Only the calling thread sees the given tensors, and the module is
    as before afterwards, whatever happens.
    """
    _check_replaceable(module, (ScriptModule, nn.DataParallel))
    install()
    given = _merged(parameter_and_buffer_dicts)
    args = () if args is None else args if isinstance(args, tuple) else (args,)
    tree = private.ModuleTree(module)
    has_ties = tie_weights and len(set(tree.ids.values())) < len(tree.ids)
    tensors = _with_ties(tree.ids, given) if has_ties else given
    if strict:
        _check_names(module, tree.places.keys(), tensors.keys())
    substitution = Substitution(dict(current_view()))
    for each in tree.deriving:
        substitution.add_derived(each)
    substitutes, properties = {}, {}
    for path, tensor in tensors.items():
        place: _Place | None = tree.places.get(path)
        if place is None or isinstance(place[0], ScriptModule) or not isinstance(tensor, Tensor):
            place = _checked_place(module, path, tensor)
        owner, name, table = place
        if table is None and has_setter(owner, name):
            properties[path] = owner, name
        else:
            substitutes[path] = substitution.add(owner, name, tensor, table)
        if table is None:
            substitution.add_to_copies(owner)

    def call() -> Any:
        for path, place in properties.items():
            substitution.set_property(*place, tensors[path])
        result = module(*args, **(kwargs or {}))
        # The module may have rebound a buffer, as in `self.steps = self.steps + 1`.
        for path, tensor in given.items():
            now = getattr(*properties[path]) if path in properties else substitutes[path].value
            if now is not tensor and now is not ABSENT:
                given[path] = now
        return result

    return substitution.run(call)


def _check_replaceable(module: nn.Module, kinds: Any) -> None:
    if isinstance(module, kinds):
        raise TransformError(
            f"functional_call cannot call a {type(module).__name__}.",
            "It runs on its own copies of the tensors, so replacing them has no effect.",
            "Pass the module that it was made from.",
        )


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


def _with_ties(ids: dict[str, int], given: dict[str, Any]) -> dict[str, Any]:
    names_of = defaultdict(list)
    for name, identity in ids.items():
        names_of[identity].append(name)
    tensors = dict(given)
    for names in [names for names in names_of.values() if len(names) > 1]:
        chosen = [name for name in names if name in given]
        if any(given[name] is not given[chosen[0]] for name in chosen):
            raise ArgumentError(
                f"functional_call got different values for {chosen}.",
                "Those names are tied: the module has one tensor for them.",
                "Give one of them, or pass tie_weights=False.",
            )
        if chosen:
            tensors.update(dict.fromkeys(names, given[chosen[0]]))
    return tensors


def _check_names(module: nn.Module, own: Set[str], given: Set[str]) -> None:
    if own != given:
        raise TransformError(
            f"functional_call with strict=True got the wrong names for {type(module).__name__}.",
            f"Missing key(s): {sorted(own - given)}. Unexpected key(s): {sorted(given - own)}.",
            "Give every parameter and buffer, or pass strict=False.",
        )


def _checked_place(root: nn.Module, path: str, tensor: Any) -> _Place:
    parent, _, name = path.rpartition(".")
    try:
        owner = root.get_submodule(parent)
    except AttributeError as error:
        raise MissingModuleError(
            f"functional_call cannot set {path!r}.",
            f"{error}.",
            "Take the names from module.named_parameters() and module.named_buffers().",
        ) from None
    _check_replaceable(owner, ScriptModule)
    table = private.table_name(owner, name)
    if table is None and parametrize.is_parametrized(owner, name):
        raise ArgumentError(
            f"functional_call cannot set {path!r}.",
            "A parametrization computes it. Assigning it would overwrite the module's own "
            "parameters, and pass no derivative.",
            f"Give the tensors under 'parametrizations.{name}', as named_parameters() lists them.",
        )
    own = getattr(owner, name, None) if table is None else None
    for role, value in (("given", tensor), ("module's own", own)):
        if not (value is None or isinstance(value, Tensor)):
            raise ArgumentTypeError(
                f"functional_call cannot set {path!r}.",
                f"The {role} value is {describe(value)}, not a tensor or None.",
                "Pass other settings as arguments of the call.",
            )
    return owner, name, table
