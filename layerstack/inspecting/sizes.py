"""Sizes that may be symbolic. A file spells them as SymPy calls, which are parsed and never run."""

from __future__ import annotations

import ast
import re
from collections.abc import Mapping, Sequence
from typing import Any

Size = int | str
# The least and the greatest value of each symbol. `None` is no bound.
Ranges = Mapping[str, tuple[int | None, int | None]]
_OPERATORS = {"Add": " + ", "Mul": "*", "FloorDiv": "//", "Mod": "%", "Pow": "**"}
# All that `torch.export` allows for an input: a symbol, times a number, plus a number.
_LINEAR = re.compile(r"(?:(\d+)\*)?([A-Za-z_]\w*)(?: \+ (-?\d+))?")
MAX_EXPRESSION = 2000
_TOO_SMALL = (
    ": below that, export could not confirm that the program does what the function does. A "
    "Python branch on a size of 0 or 1 is not saved, so export that size on its own"
)


def size_of(saved: Mapping[str, Any]) -> Size:
    if "as_int" in saved:
        return int(saved["as_int"])
    text = str(saved["as_expr"]["expr_str"])
    if len(text) > MAX_EXPRESSION:
        return "?"
    try:
        spelled = _spell(ast.parse(text, mode="eval").body)
    except (SyntaxError, ValueError, MemoryError, IndexError):
        return "?"
    return int(spelled) if spelled.isdecimal() else spelled


def _spell(node: ast.expr, is_operand: bool = False) -> str:
    if not (isinstance(node, ast.Call) and isinstance(node.func, ast.Name)):
        return str(node.value) if isinstance(node, ast.Constant) else ast.unparse(node)
    name = node.func.id
    if name in ("Symbol", "Integer"):
        return _spell(node.args[0])
    if name not in _OPERATORS:
        return f"{name}({', '.join(map(_spell, node.args))})"
    terms = [_spell(arg, name != "Add") for arg in node.args]
    if name == "Add":
        terms.sort(key=lambda term: term.lstrip("-").isdecimal())
    text = _OPERATORS[name].join(terms)
    return f"({text})" if is_operand else text


def linear(size: str) -> tuple[int, str, int] | None:
    """Split `2*n + 1` into its factor, symbol and offset."""
    match = _LINEAR.fullmatch(size)
    return match and (int(match[1] or 1), match[2], int(match[3] or 0))


def spell_range(symbol: str, low: int | None, high: int | None) -> str:
    if high is None:
        return f"{symbol} is any size" if low is None else f"{symbol} >= {low}"
    return f"{symbol} <= {high}" if low is None else f"{low} <= {symbol} <= {high}"


def least(low: int | None) -> int:
    """Torch reasons as if a dynamic size were 2 or more, and then lets it be 0 or 1 too."""
    return low if low is not None and low > 2 else 0


def misfit(
    wanted: Sequence[Size], found: Sequence[int], ranges: Ranges, known: dict[str, int]
) -> str | None:
    """Say why a shape does not fit. `known` has the symbols that earlier shapes have fixed."""
    shown = f"the program takes {spell_shape(wanted)}"
    if len(wanted) != len(found):
        return shown
    for size, actual in zip(wanted, found, strict=True):
        if isinstance(size, int):
            if size != actual:
                return shown
        elif (parts := linear(size)) is not None:
            factor, symbol, offset = parts
            value, rest = divmod(actual - offset, factor)
            low, high = ranges.get(symbol, (None, None))
            if rest or value < (low or 0) or (high is not None and value > high):
                why = _TOO_SMALL if not rest and low in (1, 2) and value < low else ""
                return f"{shown} with {spell_range(symbol, low, high)}{why}"
            if known.setdefault(symbol, value) != value:
                return f"{shown}, and an earlier size makes {symbol} = {known[symbol]}"
    return None


def spell_shape(shape: Sequence[Size]) -> str:
    return f"[{', '.join(map(str, shape))}]"
