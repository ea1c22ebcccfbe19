"""The keys of requests, and telling the user how two of them differ."""

from __future__ import annotations

from itertools import repeat
from typing import Any

from layerstack.core.ops import Args, Kwargs
from layerstack.core.requests import Call, hint_of
from layerstack.tracing.segments.calls import KINDS, Kind, name_of
from layerstack.tracing.segments.spelling import (
    INPUT,
    INPUT_FIELDS,
    Break,
    Code,
    Names,
    Passengers,
)
from layerstack.tracing.segments.state import GLANCE, glance
from layerstack.tracing.segments.steps import RETURN, Key, Step

_ARITHMETIC = Kind.ARITHMETIC
_SPELL, _LEAVE_OUT = Names.spell, Names.leave_out
_TOO_DEEP = "it passes a container that holds itself"


def key_of_op(names: Names, kind: Kind, func: Any, args: Args, kwargs: Kwargs | None) -> Key:
    """Leaves the numbers that are no part of it in `names.numbers`."""
    names.numbers, ids = [], names.ids
    spell = _LEAVE_OUT if kind is _ARITHMETIC else _SPELL
    if not kwargs:  # These two forms are most calls, and a loop would take twice as long.
        if len(args) == 1:
            return func, glance(), None, ids.get(id(x := args[0])) or spell(names, x)
        if len(args) == 2:
            x, y = args
            first = ids.get(id(x)) or spell(names, x)
            return func, glance(), None, first, ids.get(id(y)) or spell(names, y)
    key = [func, glance(), None]
    for x in args:
        key.append(ids.get(id(x)) or spell(names, x))
    if kwargs:
        key[2] = dict, tuple(kwargs), *map(spell, repeat(names), kwargs.values())
    return tuple(key)


def key_of_call(passengers: Passengers, call: Call, hint: Any) -> Key:
    names = passengers.names
    names.numbers = []
    try:
        options = names.spell(call.options)
        arguments = call.arguments and passengers.spell_call(*call.arguments)
    except RecursionError:
        raise Break(_TOO_DEEP) from None
    hints = hint, *map(hint_of, call.functions)
    return call.entry, glance(), hints, options, arguments, call.lasts


def key_of_return(names: Names, passengers: Passengers | None, result: Any) -> Key:
    """The callbacks of a call that lasts have no passengers."""
    names.numbers, spell = [], passengers.spell_result if passengers else names.spell
    try:
        return RETURN, glance(), None, spell(result)
    except RecursionError:
        raise Break(_TOO_DEEP) from None


def why_unknown(at: Step, key: Key) -> str:
    """Say why a request has no step after `at`."""
    is_call = at.parent is None and type(key[2]) is tuple and key[2][0] is not dict
    alike = [old for old in at.after if old[0] == key[0] and (not is_call or old[2] == key[2])]
    if not alike:
        is_first = at.parent is None or not at.after
        return "it is the first call of its kind" if is_first else "it takes another path"
    for name, before, after in zip(GLANCE, alike[-1][1], key[1], strict=True):
        if before != after:
            return f"{name} changed"
    if key[0] is not RETURN and key[0] not in KINDS and alike[-1][2] != key[2]:
        return f"{name_of(key[0])} is given another function"
    what = "the result of a function" if key[0] is RETURN else f"an argument of {name_of(key[0])}"
    return _difference(alike[-1][2:], key[2:], what)


def _difference(old: Code, new: Code, what: str) -> str:
    if type(old) is type(new) is tuple and len(old) == len(new):
        if old[0] is new[0] is INPUT:
            fields = zip(INPUT_FIELDS, old[2:], new[2:], strict=True)
            return next(
                (f"the {name} of a tensor changed" for name, a, b in fields if a != b), what
            )
        if old[0] is new[0] is float:
            return f"a number changed in {what}"
        return next(_difference(a, b, what) for a, b in zip(old, new, strict=True) if a != b)
    return f"a number changed in {what}" if type(old) is type(new) is int else f"{what} changed"
