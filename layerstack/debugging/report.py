"""What `explain` found: a tree of calls that holds no tensors, as text and as HTML."""

from __future__ import annotations

import dataclasses
import html
import itertools
import os
import re
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any

from layerstack.core.spelling import spell_bytes
from layerstack.errors import SourceLine

_LARGEST_SHOWN = 3


@dataclass(eq=False)
class Call:
    """One op at one layer. Its children are what the layer turned it into."""

    op: str
    # The kind of layer, or the name of a user's. At the bottom it is "torch".
    layer: str
    inputs: str
    line: SourceLine | None
    # The forward op whose derivative this call helps to compute. `line` is then that op's.
    backward_of: str | None = None
    outputs: str = ""
    # The new memory that its results take, for all lanes together.
    nbytes: int = 0
    # How many lanes vmap ran it for, one by one, if it had to. The children show the first.
    looped: int | None = None
    children: list[Call] = field(default_factory=list, repr=False)

    def __str__(self) -> str:
        loop = "" if self.looped is None else f"  LOOP over {self.looped} lanes"
        return f"{self.layer}: {self.op}({self.inputs}) -> {self.outputs}{loop}"


@dataclass(eq=False, repr=False)
class Report:
    """The ops of one run, in order, and the function's `result`. Iterating gives every call."""

    calls: list[Call]
    result: Any

    def __iter__(self) -> Iterator[Call]:
        return _walk(self.calls)

    def filter(
        self,
        where: Callable[[Call], bool] | None = None,
        *,
        op: str | None = None,
        layer: str | None = None,
        line: int | None = None,
    ) -> Report:
        """Keep the calls that meet every condition, with what led to them and came of them.

        `op` is a regular expression to search for in the op's name.
        """

        def matches(call: Call) -> bool:
            return (
                (op is None or re.search(op, call.op) is not None)
                and layer in (None, call.layer)
                and (line is None or (call.line is not None and call.line.line == line))
                and (where is None or where(call))
            )

        def pruned(calls: list[Call]) -> Iterator[Call]:
            for call in calls:
                if matches(call):
                    yield call
                elif children := list(pruned(call.children)):
                    yield dataclasses.replace(call, children=children)

        return Report(list(pruned(self.calls)), self.result)

    def loops(self) -> list[Call]:
        """List the calls that vmap ran once for each lane."""
        return [call for call in self if call.looped is not None]

    def largest(self, count: int = _LARGEST_SHOWN) -> list[Call]:
        """List the kernels with the largest results."""
        kernels = [call for call in self if call.nbytes and not call.children]
        return sorted(kernels, key=lambda call: -call.nbytes)[:count]

    def __repr__(self) -> str:
        lines = []
        for heading, calls in self._sections():
            lines += [heading, *_drawn(calls, "")]
        for heading, entries in self._summaries():
            lines += ["", heading, *(f"  {entry}" for entry in entries)]
        return "\n".join(lines) or "no ops"

    def _repr_html_(self) -> str:
        parts = [
            f"<div><b>{html.escape(heading)}</b></div>{_folded(calls)}"
            for heading, calls in self._sections()
        ]
        for heading, entries in self._summaries():
            items = "".join(f"<li>{html.escape(entry)}</li>" for entry in entries)
            parts.append(f"<div><b>{heading}</b></div><ul>{items}</ul>")
        return f'<div style="font-family: monospace">{"".join(parts) or "no ops"}</div>'

    def _sections(self) -> Iterator[tuple[str, list[Call]]]:
        for (line, forward), calls in itertools.groupby(
            self.calls, lambda call: (call.line, call.backward_of)
        ):
            heading = f"{_place(line)}  {line.text if line else ''}".rstrip()
            yield f"backward of {forward}, {heading}" if forward else heading, list(calls)

    def _summaries(self) -> Iterator[tuple[str, list[str]]]:
        if loops := self.loops():
            yield "Loops", [f"{c.op}, {c.looped} times, at {_place(c.line)}" for c in loops]
        if largest := self.largest():
            entries = [
                f"{spell_bytes(c.nbytes)}  {c.outputs} from {c.op} at {_place(c.line)}"
                for c in largest
            ]
            yield "Largest intermediates", entries


def _walk(calls: Iterable[Call]) -> Iterator[Call]:
    for call in calls:
        yield call
        yield from _walk(call.children)


def _drawn(calls: list[Call], indent: str) -> Iterator[str]:
    for call in calls:
        is_last = call is calls[-1]
        yield f"{indent}{'└─' if is_last else '├─'} {call}"
        yield from _drawn(call.children, indent + ("   " if is_last else "│  "))


def _folded(calls: list[Call]) -> str:
    items = [
        f"<details><summary>{html.escape(str(call))}</summary>{_folded(call.children)}</details>"
        if call.children
        else f"<div>{html.escape(str(call))}</div>"
        for call in calls
    ]
    return f'<div style="margin-left: 1.5em">{"".join(items)}</div>'


def _place(line: SourceLine | None) -> str:
    return f"{os.path.basename(line.file)}:{line.line}" if line else "an unknown line"
