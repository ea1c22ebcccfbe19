"""Handing a function of tensors to Inductor, once for all the sizes that its symbols may have.

Inductor gets symbols of its own, so that what it assumes of them binds nothing else. Those
assumptions are tested on each call.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.fx import Graph

from layerstack import private
from layerstack.graphs.graph import TensorMeta, is_tensor, meta_of
from layerstack.graphs.symbols import (
    LEAST,
    Symbols,
    all_hold,
    example_of,
    formula_of,
    map_geometry,
    value_of,
)


def spelled(like: TensorMeta) -> TensorMeta:
    """Put formulas in place of a tensor's symbolic sizes."""
    return map_geometry(formula_of, like)


def examples_in(graph: Graph) -> dict[str, int]:
    """Return what each symbol that is the size of an input was in the recorded call."""
    sizes = (n for node in graph.find_nodes(op="placeholder") for n in meta_of(node).shape)
    return {name: example_of(n) for n in sizes if (name := str(formula_of(n))).isidentifier()}


def is_parallel(*graphs: Graph) -> bool:
    """Whether the kernels for these graphs should use several threads."""
    likes = (meta_of(node) for graph in graphs for node in graph.nodes if is_tensor(node))
    sizes = (map_geometry(example_of, like).numel for like in likes)
    return torch.get_num_threads() > 1 and max(sizes, default=0) >= private.GRAIN_SIZE


class Kernels:
    """The compiled code of `fn`, which returns `count` new tensors.

    `likes` are its inputs, `spelled`. Each symbol is the size of one, and a key of `examples`.
    """

    def __init__(
        self,
        fn: Callable[..., Any],
        count: int,
        likes: Sequence[TensorMeta],
        examples: dict[str, int],
        is_parallel: bool,
    ) -> None:
        shapes: list[Any] = [like.shape for like in likes]
        places = {n: (i, dim) for i, shape in enumerate(shapes) for dim, n in enumerate(shape)}
        # Where each symbol can be read.
        self.places = {name: places[name] for name in examples}
        self._symbols = Symbols()
        own = {name: self._symbols.new(max(n, LEAST)) for name, n in examples.items()}
        with private.compilers_fake_mode(self._symbols.shapes) as mode:
            metas = [map_geometry(lambda n: value_of(n, own), like) for like in likes]
            fakes = [like.example().requires_grad_(like.requires_grad) for like in metas]

        def on_sizes(*inputs: Any) -> Any:
            """Inductor's cache keeps its assumptions only about sizes that are arguments."""
            return fn(*inputs[len(own) :])

        # Both take the `sizes`, and then the tensors.
        self.call, self.wrapper = private.compile_with_inductor(
            on_sizes, count, [*own.values(), *fakes], mode, is_parallel
        )
        self._conditions = self._symbols.conditions()

    def sizes(self, inputs: Sequence[Tensor]) -> list[int] | None:
        """Return the values of the symbols, if the code is right for them."""
        sizes = [inputs[i].shape[dim] for i, dim in self.places.values()]
        if min(sizes, default=LEAST) < LEAST:
            return None
        named = dict(zip(self._symbols.by_name, sizes, strict=True))
        return sizes if all_hold(self._conditions, named) else None
