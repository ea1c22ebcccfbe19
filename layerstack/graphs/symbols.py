"""Symbolic sizes, and *formulas*: the same as Python text, which is quick to evaluate."""

from __future__ import annotations

import functools
from collections.abc import Iterable, Mapping
from types import CodeType
from typing import Any

import torch
from torch import SymInt, Tensor

from layerstack import private
from layerstack.core.shape_dtype import SYMBOLIC, TensorMeta

# A plain number stands for itself.
Formula = int | str
# Torch takes a symbol to be at least this, and keeps no guard for that.
LEAST = 2


class Symbols:
    """The symbolic sizes of one recording, and the conditions under which it holds."""

    def __init__(self) -> None:
        self.shapes = private.new_shape_env()
        self.by_name: dict[str, SymInt] = {}
        self._claimed = 0

    def new(self, example: int) -> SymInt:
        symbol = private.new_symbol(self.shapes, example, len(self.by_name))
        self.by_name[private.formula_of(symbol)] = symbol
        return symbol

    def conditions(self) -> list[str]:
        """List what has been assumed of the sizes since the last `claim`."""
        return private.guards_of(self.shapes, self._claimed)

    def claim(self) -> list[str]:
        """Return `conditions`, which the caller undertakes to check."""
        conditions = self.conditions()
        self._claimed += len(conditions)
        return conditions


def formula_of(size: Any) -> Formula:
    if not isinstance(size, SYMBOLIC):
        return int(size)
    text = private.formula_of(size)
    return int(text) if text.isdigit() else text


def example_of(number: Any) -> Any:
    """Return what a number is in the recorded call, without assuming that it always is."""
    return private.hint_of(number) if isinstance(number, SYMBOLIC) else number


def value_of(formula: Formula, sizes: Mapping[str, Any]) -> Any:
    if isinstance(formula, int):
        return formula
    return eval(_compiled(formula), private.formula_scope(), sizes)


def all_hold(conditions: Iterable[str], sizes: Mapping[str, Any]) -> bool:
    """They are tested in order, since one may rule out that a later one divides by zero."""
    return all(value_of(condition, sizes) for condition in conditions)


def symbols_in(formula: str) -> tuple[str, ...]:
    return _compiled(formula).co_names


@functools.lru_cache(maxsize=4096)
def _compiled(formula: str) -> CodeType:
    return compile(formula, "<size>", "eval")


def map_geometry(fn: Any, like: TensorMeta) -> TensorMeta:
    shape, stride, offset, *rest = like
    return TensorMeta(tuple(map(fn, shape)), tuple(map(fn, stride)), fn(offset), *rest)  # type: ignore[arg-type]


def in_formulas(like: TensorMeta) -> TensorMeta:
    """Put formulas in place of a tensor's symbolic sizes."""
    return map_geometry(formula_of, like)


def carrier(size: int) -> Tensor:
    """Make the input that tells a graph a size, which it knows only from its tensors' shapes."""
    return torch.empty_strided((size,), (0,), dtype=torch.bool, device="cpu")


def carrier_like(size: Any) -> TensorMeta:
    return TensorMeta((size,), (0,), 0, torch.bool, torch.device("cpu"))
