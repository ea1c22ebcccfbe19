"""What a function's code, with that of the functions inside it, may read."""

from __future__ import annotations

import dis
import functools
from collections import Counter
from collections.abc import Iterator
from types import CodeType

_READS = ("LOAD_ATTR", "LOAD_DEREF", "LOAD_GLOBAL")
_WRITES = ("STORE_ATTR", "STORE_DEREF", "STORE_GLOBAL")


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
def _instructions(code: CodeType) -> Counter[tuple[str, str]]:
    steps = (step for each in _with_inner(code) for step in dis.get_instructions(each))
    return Counter((s.opname, s.argval) for s in steps if isinstance(s.argval, str))


def names_given_to(code: CodeType, *kinds: str) -> set[str]:
    """List the names that instructions of these kinds take."""
    return {name for kind, name in _instructions(code) if kind in kinds}


def reads_beyond_updates(code: CodeType, name: str) -> bool:
    """Whether a variable or an attribute is read anywhere but in the likes of `name += 1`."""
    counts = _instructions(code)
    return sum(counts[kind, name] for kind in _READS) > sum(counts[kind, name] for kind in _WRITES)
