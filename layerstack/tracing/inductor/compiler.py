"""Handing a function of tensors to Inductor, once for all the sizes that its symbols may have.

Inductor gets symbols of its own, so that what it assumes of them binds nothing else. Those
assumptions are tested on each call.
"""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.fx import Graph

from layerstack import private
from layerstack.core.shape_dtype import TensorMeta
from layerstack.core.stack import with_grad_modes
from layerstack.graphs.graph import is_tensor, meta_of
from layerstack.graphs.symbols import (
    LEAST,
    Symbols,
    all_hold,
    example_of,
    formula_of,
    map_geometry,
    value_of,
)
from layerstack.tracing.executable import in_plain_state

# Sizes that break an assumption, such as that a sum has at most 4096 terms, get code of their own.
MAX_CODES = 4


def examples_in(graph: Graph) -> dict[str, int]:
    """Return what each symbol that is the size of an input was in the recorded call."""
    sizes = (n for node in graph.find_nodes(op="placeholder") for n in meta_of(node).shape)
    return {name: example_of(n) for n in sizes if (name := str(formula_of(n))).isidentifier()}


def is_parallel(*graphs: Graph) -> bool:
    """Whether the kernels for these graphs should use several threads."""
    likes = (meta_of(node) for graph in graphs for node in graph.nodes if is_tensor(node))
    sizes = (map_geometry(example_of, like).numel for like in likes)
    return torch.get_num_threads() > 1 and max(sizes, default=0) >= private.GRAIN_SIZE


class Code(NamedTuple):
    """One compilation. Both of its functions take the symbols' values, and then the tensors."""

    call: Callable[..., Any]
    wrapper: private.Wrapper | None
    # What it assumes, and the names that this gives to the symbols.
    conditions: list[str]
    names: list[str]


class Kernels:
    """The compiled code of `fn`, which returns `count` new tensors.

    `likes` are its inputs, `in_formulas`. Each symbol is the size of one, and a key of `examples`.
    """

    def __init__(
        self,
        fn: Callable[..., Any],
        count: int,
        likes: Sequence[TensorMeta],
        examples: dict[str, int],
        is_parallel: bool,
    ) -> None:
        self._fn, self._count, self._likes, self._is_parallel = fn, count, likes, is_parallel
        shapes: list[Any] = [like.shape for like in likes]
        # Where each symbol can first be read.
        self.places = {
            name: next((i, shape.index(name)) for i, shape in enumerate(shapes) if name in shape)
            for name in examples
        }
        self.codes = [self._compile([max(n, LEAST) for n in examples.values()])]
        self._spare = MAX_CODES - 1

    def code_for(self, inputs: Sequence[Tensor]) -> tuple[Code | None, list[int]]:
        """Return code that is right for these inputs, if any is, and the symbols' values."""
        sizes = [inputs[i].shape[dim] for i, dim in self.places.values()]
        if min(sizes, default=LEAST) < LEAST:
            return None, sizes
        for code in self.codes:
            if all_hold(code.conditions, dict(zip(code.names, sizes, strict=True))):
                return code, sizes
        if self._spare > 0:
            self._spare -= 1
            with contextlib.suppress(Exception):  # The caller replays the ops.
                self.codes.append(code := in_plain_state(lambda: self._compile(sizes)))
                return code, sizes
        return None, sizes

    def _compile(self, sizes: list[int]) -> Code:
        symbols, fn = Symbols(), self._fn
        own = dict(zip(self.places, map(symbols.new, sizes), strict=True))
        with private.compilers_fake_mode(symbols.shapes) as mode:
            likes = [map_geometry(lambda n: value_of(n, own), like) for like in self._likes]
            fakes = [like.example().requires_grad_(like.requires_grad) for like in likes]

        def on_sizes(*inputs: Any) -> Any:
            """Inductor's cache keeps its assumptions only about sizes that are arguments."""
            return fn(*inputs[len(sizes) :])

        job = on_sizes, self._count, [*own.values(), *fakes], mode, self._is_parallel
        is_tracked = any(like.requires_grad for like in likes)
        made = with_grad_modes(is_tracked, False, lambda: private.compile_with_inductor(*job))
        return Code(*made, symbols.conditions(), list(symbols.by_name))
