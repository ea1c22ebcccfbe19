"""Finding out whether a program holds where a dynamic size is 0 or 1.

While torch traces, it takes such a size to be 2 or more, and keeps no record of a branch or a
`squeeze` that it decided that way. So the function and the program are both run at those sizes,
and the program refuses the ones at which they are not seen to agree. Values can agree by chance,
so it also refuses a size at which the user's own code takes another way than on the example.
"""

from __future__ import annotations

import itertools
import warnings
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor

from layerstack import private
from layerstack.core.ops import Args, Kwargs, is_differentiable, map_tensors, op_of, tensors_in
from layerstack.exporting.call import ExportedCall
from layerstack.exporting.eager import EagerRun, UndoMode, difference, run_eagerly
from layerstack.exporting.loading import flat_function
from layerstack.exporting.paths import Path
from layerstack.inspecting import sizes
from layerstack.inspecting.metadata import Metadata
from layerstack.interpreters.vmap.divergence import Unwind

# For each tensor input, the dynamic dims: each is a factor times a symbol, plus an offset.
Dims = list[dict[int, tuple[int, str, int]]]


class _Trial(UndoMode):
    """Watches a run on inputs that the function may never have been meant for."""

    def __init__(self, example_ops: int) -> None:
        super().__init__()
        self._ops_left = 10_000 + 20 * example_ops

    def note_op(self, func: Any, args: Args, kwargs: Kwargs) -> None:
        self._ops_left -= 1
        if self._ops_left < 0:
            raise Unwind(self)
        # On an accelerator a bad index ends the process's use of it. On the CPU it only raises.
        indices = (x for x in tensors_in(args) if x.dtype in (torch.int32, torch.int64))
        may_index = any(not x.is_cpu for x in tensors_in(args)) and any(True for _ in indices)
        if may_index and private.is_overload(func):
            op = op_of(func)
            if not op.is_random and not op.is_view and private.has_cpu_kernel(func):
                given = map_tensors(lambda x: x.to("cpu", copy=True), (args, kwargs))
                func(*given[0], **given[1])


def least_sizes(
    call: ExportedCall, program: Any, saved: Metadata, example_ops: int
) -> dict[str, int]:
    """Make the program refuse the sizes that it gets wrong. Return the least for their symbols."""
    shapes, lows = private.input_sizes(program)
    dims: Dims = [
        {dim: parts for dim, size in enumerate(shape) if (parts := sizes.linear(size))}
        for shape in shapes
    ]
    symbols = sorted({symbol for each in dims for _, symbol, _ in each.values()})
    symbols = [symbol for symbol in symbols if not sizes.least(lows.get(symbol))]
    if not symbols:
        return {}
    run, least = flat_function(program.module(), saved), dict[str, int]()

    def attempt(inputs: list[Tensor]) -> tuple[EagerRun, Path]:
        trial, path = _Trial(example_ops), Path()
        try:
            return path.follow(lambda: run_eagerly(call, inputs, trial)), path
        finally:
            trial.draws.take_back()

    def compare(inputs: list[Tensor]) -> tuple[bool, Path] | None:
        """Tell whether the two agree, unless either raises on these inputs."""
        try:
            eager, path = attempt([x.clone() for x in inputs])
            with eager.draws.repeated(), torch.no_grad():
                found = run_eagerly(run, inputs, _Trial(example_ops))
        except (Exception, Unwind):
            return None
        results = [*found.outputs, *found.inputs]
        return eager.form == saved.output and difference(call, eager, results) is None, path

    def holds_at(values: dict[str, int]) -> bool:
        trials = filter(None, map(compare, _trial_inputs(call, dims, values)))
        known = list(itertools.islice(trials, 3))
        if not known or not all(agrees for agrees, _ in known):
            return False
        return not known[-1][1].leaves(usual)  # The earlier ones may have filled a cache.

    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        _, usual = attempt(call.copies())
        for group, value in itertools.product(_groups(symbols), (1, 0)):
            is_open = all(least.get(symbol, 0) <= value for symbol in group)
            if is_open and not holds_at(dict.fromkeys(group, value)):
                least.update(dict.fromkeys(group, value + 1))
    for i, each in enumerate(dims):
        for dim, (factor, symbol, offset) in each.items():
            if symbol in least:
                private.require_size(program, i, dim, factor * least[symbol] + offset)
    return least


def _groups(symbols: list[str]) -> Iterator[tuple[str, ...]]:
    """Yield the symbols alone, in pairs if they are few, and all together."""
    for count in sorted({1, 2 if len(symbols) <= 4 else 1, len(symbols)}):
        yield from itertools.combinations(symbols, count)


def _trial_inputs(call: ExportedCall, dims: Dims, values: dict[str, int]) -> Iterator[list[Tensor]]:
    """Yield parts of the example, most with noise, since zeros or ones can hide a branch."""
    noise = torch.Generator().manual_seed(0)

    def cut(x: Tensor, dynamic: dict[int, tuple[int, str, int]], at_end: bool) -> Tensor:
        for dim, (factor, symbol, offset) in dynamic.items():
            if symbol in values:
                size = max(factor * values[symbol] + offset, 0)
                x = x.narrow(dim, x.shape[dim] - size if at_end else 0, size)
        return x.detach().clone(memory_format=torch.contiguous_format)

    def noisy(x: Tensor) -> Tensor:
        if not is_differentiable(x) or x.itemsize < 2:
            return x
        part = torch.rand(x.shape, generator=noise, device="cpu").to(x) / 4
        return x * (1 - part) + part / 2  # A probability stays one.

    def unrelated(x: Tensor) -> Tensor:
        numbers = 3 * torch.randn(x.shape, generator=noise, device="cpu")
        return (numbers if is_differentiable(x) else numbers > -2).to(x)

    changes: list[Callable[[Tensor], Tensor]] = [unrelated, noisy, torch.clone]
    for at_end, change in itertools.product((False, True), changes):
        yield [change(cut(x, each, at_end)) for x, each in zip(call.tensors, dims, strict=True)]
    # Integers may be indices into the dim that has shrunk.
    parts = (cut(x, each, False) for x, each in zip(call.tensors, dims, strict=True))
    yield [noisy(x) if is_differentiable(x) else x.zero_() for x in parts]
