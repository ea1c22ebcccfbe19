"""What a function's code, with that of the functions inside it, may read."""

from __future__ import annotations

import dis
import functools
import itertools
from collections.abc import Iterator
from types import CodeType

_LOOKUPS = ("LOAD_ATTR", "LOAD_METHOD")
_READS = (*_LOOKUPS, "LOAD_DEREF", "LOAD_GLOBAL", "LOAD_CONST")
_WRITES = ("STORE_ATTR", "STORE_DEREF", "STORE_GLOBAL")
_ENDS = ("STORE_", "POP_", "RETURN_", "YIELD_", "JUMP_", "FOR_ITER")
_COPIES, _SWAPS = ("COPY", "DUP_TOP"), ("SWAP", "ROT_", "UNPACK_")
_APPENDS = ("append", "extend")


def _with_inner(code: CodeType) -> Iterator[CodeType]:
    yield code
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _with_inner(constant)


@functools.lru_cache(maxsize=1024)
def names_in(code: CodeType) -> frozenset[str]:
    """List the globals and attributes, that of `getattr(x, "name")` included."""
    found = (name for each in _with_inner(code) for name in (*each.co_names, *each.co_consts))
    return frozenset(name for name in found if isinstance(name, str))


@functools.lru_cache(maxsize=1024)
def _instructions(code: CodeType) -> frozenset[tuple[str, str]]:
    steps = (step for each in _with_inner(code) for step in dis.get_instructions(each))
    return frozenset((s.opname, s.argval) for s in steps if isinstance(s.argval, str))


def names_given_to(code: CodeType, *kinds: str) -> set[str]:
    """List the names that instructions of these kinds take."""
    return {name for kind, name in _instructions(code) if kind in kinds}


@functools.lru_cache(maxsize=1024)
def names_read(code: CodeType) -> frozenset[str]:
    """List the variables, attributes and keys that are read other than to update themselves.

    `n += 1`, `stats["n"] = stats["n"] + 1` and `log.append(1)` let no old value out.
    """
    names = set()
    for statement in _statements(code):
        target = _target(statement)
        # A set's `add` returns nothing, but that of another class may return a sum.
        is_dropped = bool(statement) and statement[-1].opname == "POP_TOP"
        appends = (*_APPENDS, "add") if is_dropped else _APPENDS
        for step, following in itertools.pairwise(statement):
            is_appended_to = following.opname in _LOOKUPS and following.argval in appends
            if step.opname in _READS and isinstance(step.argval, str) and not is_appended_to:
                names |= {step.argval} - target
    return frozenset(names)


def _statements(code: CodeType) -> Iterator[list[dis.Instruction]]:
    """Cut the code wherever a value is stored, dropped or acted on."""
    for each in _with_inner(code):
        statement = []
        for step in dis.get_instructions(each):
            if step.opname not in ("EXTENDED_ARG", "COPY_FREE_VARS"):
                statement.append(step)
            if step.opname.startswith(_ENDS):
                yield statement
                statement = []
        yield statement


def _target(statement: list[dis.Instruction]) -> set[str]:
    """Name what a statement assigns: a variable, an attribute, or a container and its key."""
    kinds = [step.opname for step in statement]
    if len(kinds) < 3 or kinds[-1] not in (*_WRITES, "STORE_SUBSCR"):
        return set()
    # `+=` on an attribute or an item starts with its target, copies it, and swaps before storing.
    is_augmented = kinds[-1] in ("STORE_ATTR", "STORE_SUBSCR") and kinds[-2].startswith(_SWAPS)
    moves = [i for i, kind in enumerate(kinds) if kind.startswith((*_COPIES, *_SWAPS))]
    if moves and not is_augmented:  # In `n = y = ...` and `n, y = ...`, `y` gets a value too.
        return set()
    if kinds[-1] in _WRITES:
        return {statement[-1].argval}
    end = moves[0] if is_augmented else len(kinds) - 1
    if end < 2:
        return set()
    container, key = statement[end - 2 : end]
    parts = [container.argval, key.argval if key.opname == "LOAD_CONST" else None]
    return {part for part in parts if isinstance(part, str)}
