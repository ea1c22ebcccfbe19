"""A loop whose every turn is one call of compiled code. See NOTE [Launches].

A turn reads one set of buffers for the carry and writes another, and the next turn does the
opposite. It finds its rows of the sequences by a counter. So its arguments never change, and a loop
is the same few launches over and over.
"""

from __future__ import annotations

import functools
import itertools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.fx import Graph, Node

from layerstack.core.shape_dtype import TensorMeta
from layerstack.graphs.graph import extract, meta_of, outputs_of
from layerstack.graphs.symbols import in_formulas, value_of
from layerstack.passes.checks import NONZERO, Check, add_checks, is_allowed
from layerstack.passes.sizes import comparable_sizes
from layerstack.tracing.inductor.compiler import Code, Kernels, examples_in, is_parallel
from layerstack.tracing.inductor.runs import must_be_replayed
from layerstack.tracing.replay import Program

_LENGTH = "length"
# The length that Inductor plans for. Any other is as right.
_USUAL_LENGTH = 256


def is_one_run(*graphs: Graph) -> bool:
    """Whether these simplified graphs can be compiled whole, with their checks."""
    # An index out of range ends the process if a kernel meets it in a parallel region.
    may_check = not is_parallel(*graphs)

    def suits(node: Node) -> bool:
        if isinstance(node.target, Check):
            return may_check and repr(tuple(NONZERO)) not in map(repr, node.args[1:])
        return node.op != "call_function" or not must_be_replayed(node)

    for graph in graphs:
        with comparable_sizes(graph):
            add_checks(graph)
            if not all(map(suits, graph.nodes)):
                return False
    return True


def _opened(graph: Graph, passed: list[Tensor]) -> tuple[Callable[..., Any], list[Tensor]]:
    """Return a function of a graph's inputs and constants, and those. Checks add to `passed`."""

    def check(tensors: Sequence[Tensor], *ranges: Any, sizes: Any = ()) -> None:
        passed.extend(is_allowed(*pair).all() for pair in zip(tensors, ranges, strict=True))

    inputs, constants = graph.find_nodes(op="placeholder"), graph.find_nodes(op="get_attr")
    copy, _ = extract((*inputs, *constants), graph.nodes)
    for node in copy.nodes:
        if isinstance(node.target, Check):
            node.target = check
    run = Program(copy).run
    values = [node.meta["constant"] for node in constants]
    return lambda given, constants: run(*given[: len(inputs)], *constants), values


class CompiledLoop:
    """The loop of a body, whose inputs are the carry, a row of each sequence, and what is fixed.

    With a `test`, of the carry and what is fixed, it goes on for as long as that holds.
    """

    def __init__(self, body: Graph, carries: int, sequences: int, test: Graph | None) -> None:
        graphs, passed = [body, test] if test else [body], list[Tensor]()
        step, step_constants = _opened(body, passed)
        goes_on, test_constants = _opened(test, passed) if test else (None, [])
        self._constants = [*step_constants, *test_constants]
        inputs = max((graph.find_nodes(op="placeholder") for graph in graphs), key=len)
        likes = [_plain(meta_of(node)) for node in inputs]
        self._fixed = len(likes) - carries - sequences
        self._ys = [_stacked(_plain(meta_of(y))) for y in outputs_of(body)[carries:]]
        # The turn's number, whether every check has passed, and whether there is to be another.
        self._device = likes[0].device
        own = [_plain(TensorMeta.of(x)) for x in self._own_carry()]
        carry = [*own, *likes[:carries]]
        xs = [_stacked(like) for like in likes[carries : carries + sequences]]
        constants = ([*map(TensorMeta.of, each)] for each in (step_constants, test_constants))
        parts = carry, xs, likes[carries + sequences :], *constants, self._ys, carry

        def turn(*inputs: Tensor) -> tuple[()]:
            given = iter(inputs)
            carry, xs, fixed, for_step, for_test, ys, after = (
                [next(given) for _ in part] for part in parts
            )
            (at, is_sound, _), passed[:] = carry[:3], []
            results = step([*carry[3:], *(x[at][0] for x in xs), *fixed], for_step)
            going = goes_on([*results, *fixed], for_test)[0] if goes_on else is_sound
            is_sound = functools.reduce(torch.logical_and, passed, is_sound)
            for y, row in zip(ys, results[carries:], strict=True):
                y.index_put_((at,), row[None])
            values = at + 1, is_sound, going & is_sound, *results[:carries]
            for buffer, value in zip(after, values, strict=True):
                buffer.copy_(value)
            return ()

        examples = examples_in(body) | ({_LENGTH: _USUAL_LENGTH} if sequences or self._ys else {})
        every = [like for part in parts for like in part]
        self._kernels = Kernels(turn, 0, every, examples, is_parallel(*graphs))
        self._has_checks = bool(passed)

    def _own_carry(self) -> list[Tensor]:
        flags = (torch.ones((), dtype=torch.bool, device=self._device) for _ in range(2))
        return [torch.zeros(1, dtype=torch.int64, device=self._device), *flags]

    def run(
        self, carry: Sequence[Tensor], xs: Sequence[Tensor], fixed: Sequence[Tensor], length: Any
    ) -> list[Tensor] | None:
        """Return the last carry and the stacked results, or None if the loop must be replayed.

        With no `length`, the test must hold at first.
        """
        kernels, first = self._kernels, [*self._own_carry(), *(x.clone() for x in carry)]
        second = [torch.empty_like(x) for x in first]
        shared = [*xs, *fixed[: self._fixed], *self._constants]
        given, places = [*first, *shared], kernels.places.items()
        named = {n: length if n == _LENGTH else given[i].shape[dim] for n, (i, dim) in places}
        ys = [_empty(like, named) for like in self._ys]
        code, sizes = kernels.code_for([*given, *ys])
        if code is None:
            return None
        try:
            there = _launches(code, [*sizes, *first, *shared, *ys, *second])
            back = _launches(code, [*sizes, *second, *shared, *ys, *first])
            if length is None:
                last = _while_going(there, back, first, second)
            else:
                for launch in itertools.islice(itertools.cycle(there + back), length * len(there)):
                    launch()
                last = second if length % 2 else first
        except (RuntimeError, IndexError):  # The op's own error is wanted, and not a kernel's.
            return None
        return [*last[3:], *ys] if not self._has_checks or last[1] else None


def _launches(code: Code, inputs: list[Any]) -> list[Callable[[], Any]]:
    if code.wrapper is None or not code.wrapper.only_launches:
        return [functools.partial(code.call, *inputs)]
    calls = [call for call in code.wrapper.dry_run(inputs)[0] if call.is_launch]
    return [functools.partial(call.fn, *call.args, **call.kwargs) for call in calls]


def _while_going(there: Any, back: Any, first: list[Tensor], second: list[Tensor]) -> list[Tensor]:
    for launches, after in itertools.cycle([(there, second), (back, first)]):
        for launch in launches:
            launch()
        if not after[2]:
            break
    return after


def _plain(like: TensorMeta) -> TensorMeta:
    return in_formulas(like)._replace(offset=0, requires_grad=False)


def _stacked(row: TensorMeta) -> TensorMeta:
    """Describe a contiguous sequence of such rows."""
    shape: Any = _LENGTH, *row.shape
    steps = (
        "*".join(["1", *(f"({n or 1})" for n in shape[dim + 1 :])]) for dim in range(len(shape))
    )
    stride: Any = tuple(steps)
    return row._replace(shape=shape, stride=stride)


def _empty(like: TensorMeta, sizes: dict[str, int]) -> Tensor:
    shape = [value_of(n, sizes) for n in like.shape]
    return torch.empty(shape, dtype=like.dtype, device=like.device)
