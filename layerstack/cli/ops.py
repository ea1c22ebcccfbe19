"""`ops`: how vmap batches each op."""

from __future__ import annotations

import argparse
import fnmatch
import re
import sys
from collections import Counter
from collections.abc import Iterator
from typing import Any

import torch

from layerstack import private
from layerstack.core.ops import Op, op_of
from layerstack.rules.plans import plan_for


def add_to(commands: Any) -> None:
    parser = commands.add_parser("ops", help="list how vmap batches each op")
    parser.add_argument(
        "pattern", nargs="?", default="", help="a part of the op's name, a glob or a regex"
    )
    parser.set_defaults(run=run)


def run(options: argparse.Namespace) -> int:
    ops = {repr(op): op for op in _batchable_ops()}
    rows = [(name, *_how(ops[name])) for name in _matching(options.pattern, list(ops))]
    if not rows:
        print(f"No op matches {options.pattern!r}.", file=sys.stderr)
        return 1
    width = max(len(name) for name, _, _ in rows)
    for name, kind, source in sorted(rows):
        print(f"{name:<{width}}  {kind:<13}  {source}".rstrip())
    counts = Counter(kind for _, kind, _ in rows)
    print(", ".join(f"{counts[kind]} by {kind}" for kind in ("rule", "decomposition", "loop")))
    return 0


def _matching(pattern: str, names: list[str]) -> list[str]:
    """Read the pattern as a part of a name, or else as a glob, or else as a regular expression."""
    found = [name for name in names if pattern in name]
    found = found or fnmatch.filter(names, f"aten.{pattern.removeprefix('aten.')}")
    try:
        return found or [name for name in names if re.search(pattern, name)]
    except re.error:
        return []


def _batchable_ops() -> Iterator[Op]:
    """Yield the aten ops that take a tensor or draw numbers. `out=` forms follow their twins."""
    for full_name in private.all_op_names():
        namespace, _, rest = full_name.partition("::")
        name, _, overload = rest.partition(".")
        if namespace == "aten":
            op = op_of(getattr(getattr(torch.ops.aten, name), overload or "default"))
            if (op.tensor_parameters or op.is_random) and not op.out_parameters:
                yield op


def _how(op: Op) -> tuple[str, str]:
    """Return the first way in the op's plan, and where it is written."""
    if op.is_inplace_view:
        return "decomposition", "as a view"
    kind, fn = plan_for(op)[0]
    if kind == "loop":
        return kind, "(refused: it returns a view)" if op.is_view else ""
    family = fn.__module__.removeprefix("layerstack.rules.")
    name = getattr(fn, "__qualname__", "").split(".")[0].lstrip("_")
    return kind.removeprefix("random "), f"{family}.{name}"
