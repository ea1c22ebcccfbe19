"""Running a function on many lanes: all at once, in chunks, or in groups that take one path."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, TypeVar

import torch
from torch import Tensor

from layerstack.core.interpreter import Interpreter, RandomnessType
from layerstack.core.sameness import have_same_values, is_same
from layerstack.core.stack import run_on, seat
from layerstack.core.wrapper import is_recorded, memory_of, watch_writes
from layerstack.errors import DivergenceError, UnsupportedError
from layerstack.interpreters.autodiff.grad_mode import may_have_tangent
from layerstack.interpreters.ties import settle_loans
from layerstack.interpreters.vmap.axes import Axis, named_layer
from layerstack.interpreters.vmap.batched_tensor import batch_each
from layerstack.interpreters.vmap.divergence import Unwind, group_by_outcome
from layerstack.interpreters.vmap.failures import check_handled_errors
from layerstack.interpreters.vmap.reruns import Draws, Rerun, Rewinds
from layerstack.interpreters.vmap.state import lanes_of, vmap_state
from layerstack.interpreters.vmap.writes_once import WritesOnce
from layerstack.rules.batched import Batched, lanes_first
from layerstack.transforms import trees

T = TypeVar("T")
# The leaves of a result, with a `Batched` for each that differs between lanes, and its structure.
Results = tuple[list[Any], trees.Structure]


class SharedByRun(Batched):
    """A result that the lanes of each run shared, though the runs may differ."""

    __slots__ = ("runs",)

    def __init__(self, joined: Tensor, runs: list[Tensor]) -> None:
        super().__init__(joined)
        self.runs = runs

    def runs_agree(self) -> bool:
        return all(x is self.runs[0] or have_same_values(x, self.runs[0]) for x in self.runs)


@dataclass
class VmapCall:
    """One call of a vmap. `fn` takes flat inputs."""

    fn: Callable[[list[Any]], Any]
    randomness: RandomnessType
    chunk_size: int | None = None
    may_split: bool = False
    axis: Axis | None = None
    rewinds: Rewinds = field(default_factory=dict)
    once: WritesOnce | None = None

    def run(self, inputs: Sequence[Any], size: int) -> Results:
        """Map over those of `inputs` that are `Batched`."""

        def chunk(start: int, count: int) -> Sequence[Any]:
            return _each(inputs, lambda x: x.value.narrow(x.dim, start, count))

        if any(type(x) is Batched and x.value.is_nested for x in inputs):
            return self._run_nested(inputs, size)
        if self.chunk_size is None:
            return self._run_whole(inputs, size)
        return self.run_chunks(chunk, size)

    def run_chunks(self, chunk: Callable[[int, int], Sequence[Any]], size: int) -> Results:
        """Map over inputs that `chunk(start, count)` makes as they are needed."""
        if self.chunk_size is None:
            leaves, structure = self._run_whole(chunk(0, size), size)
            return with_own_memory(leaves), structure
        starts = range(0, size or 1, self.chunk_size)
        counts = [min(self.chunk_size, size - start) for start in starts]
        chunks = self._in_turn(list(zip(starts, counts, strict=True)))
        parts = [self._run_whole(chunk(start, count), count, start) for start, count in chunks]
        return _joined(parts, counts)

    def _run_nested(self, inputs: Sequence[Any], size: int) -> Results:
        """Run the lanes of nested tensors in groups, within which they have one shape."""
        if self.axis is not None:
            raise UnsupportedError(
                "A vmap over a nested tensor cannot have an axis_name or a mesh.",
                "It runs on the examples of one shape at a time.",
                "Pad the tensor with to_padded_tensor, and pass a mask.",
            )
        nested = (i for i, x in enumerate(inputs) if type(x) is Batched and x.value.is_nested)
        rows = {i: inputs[i].value.unbind() for i in nested}
        by_shape = group_by_outcome([row[i].shape for row in rows.values()] for i in range(size))
        step = self.chunk_size = self.chunk_size or size
        groups = [g[i : i + step] for g in by_shape for i in range(0, len(g), step)]
        dense, parts = [None if i in rows else x for i, x in enumerate(inputs)], []
        for group in self._in_turn(groups):
            chosen = _picked(dense, group)
            for i, row in rows.items():
                chosen[i] = Batched(torch.stack([row[lane] for lane in group]))
            written = watch_writes([x.value for x in chosen if type(x) is Batched])
            parts.append(self._run_whole(chosen, len(group)))
            if written():
                raise UnsupportedError(
                    "A vmap over a nested tensor cannot write its arguments.",
                    "It runs on copies of them, one for the examples of each shape.",
                    "Write a clone, and return it.",
                )
        return _in_order(parts, groups, may_nest=True)

    def _in_turn(self, chunks: Sequence[T]) -> Iterator[T]:
        """Yield each chunk for the caller to run, and see that their writes happen only once."""
        self.once = WritesOnce() if len(chunks) > 1 else None
        for chunk in chunks:
            yield chunk
            if self.once is not None:
                self.once.end_chunk(is_last=chunk is chunks[-1])

    def _run_whole(self, inputs: Sequence[Any], size: int, start: int = 0) -> Results:
        outcome = self._attempt(inputs, size, start, None)
        if isinstance(outcome, tuple):
            return outcome
        pending, parts, done = outcome, [], []
        while pending:
            group = pending.pop()
            outcome = self._attempt(_picked(inputs, group), len(group), start, group)
            if isinstance(outcome, tuple):
                parts.append(outcome)
                done.append(group)
            else:
                pending += [[group[i] for i in subgroup] for subgroup in outcome]
        return _in_order(parts, done)

    def _attempt(
        self, inputs: Sequence[Any], size: int, start: int, group: list[int] | None
    ) -> Results | list[list[int]]:
        """Return the results, or else the groups of lanes that agree so far."""
        layer = self._new_layer(size, start, group)
        given = [_own_node(x) if type(x) is Batched else x for x in inputs]
        originals = {id(new): x for new, x in zip(given, inputs, strict=True) if new is not x}
        rerun, is_group = None, group is not None
        if self.may_split or self.chunk_size is not None:
            mapped = [x.value for x in inputs if isinstance(x, Batched)]
            rerun = vmap_state(layer).rerun = Rerun(
                Draws(self.rewinds), mapped, self.may_split, is_group, self.once
            )

        def body(layer: Interpreter) -> Results:
            leaves, structure = trees.flatten(self.fn(batch_each(given, layer.token)), plain=True)
            settle_loans(layer)
            check_handled_errors(layer)
            if rerun is not None:
                run_on(layer.below, rerun.check_loans)
            leaves = [lanes_of(layer, x) if isinstance(x, Tensor) else x for x in leaves]
            return [originals.get(id(x), x) for x in leaves] if originals else leaves, structure

        try:
            results = seat(layer, body)
        except BaseException as error:
            # TorchScript turns the signal into an error of its own.
            if rerun is None or rerun.outcomes is None or not isinstance(error, Unwind | Exception):
                raise
        finally:
            vmap_state(layer).failures.clear()  # Their tracebacks refer to the layer.
            if rerun is not None:
                rerun.draws.finish()
        if rerun is None or (outcomes := rerun.outcomes) is None:
            return results
        return group_by_outcome(outcomes.tolist())

    def _new_layer(self, size: int, start: int, group: list[int] | None) -> Interpreter:
        if self.axis is None:
            return Interpreter.vmap(size, self.randomness)
        partial = "chunk_size" if self.chunk_size else 'divergence="split"' if group else None
        axis = replace(self.axis, start=start, group=group, partial=partial)
        return named_layer(axis, size, self.randomness)


def with_own_memory(results: Sequence[Any], inputs: Sequence[Any] = ()) -> list[Any]:
    """Copy each mapped result that shares memory with an input or a result, as stacking would."""
    taken = {memory_of(x.value) for x in inputs if type(x) is Batched}

    def separate(x: Batched) -> Batched:
        if (memory := memory_of(x.value)) in taken:
            return Batched(x.value.clone(), x.dim)
        taken.add(memory)
        return x

    return [separate(x) if type(x) is Batched else x for x in results]


def _own_node(x: Batched) -> Batched:
    """Give an argument its own autograd node, since the function may also capture the batch."""
    if torch.is_grad_enabled() and (is_recorded(x.value) or may_have_tangent(x.value)):
        return Batched(x.value[...], x.dim)
    return x


def _each(leaves: Sequence[Any], fn: Callable[[Batched], Tensor]) -> list[Any]:
    return [Batched(fn(x), x.dim) if isinstance(x, Batched) else x for x in leaves]


def _picked(leaves: Sequence[Any], lanes: list[int]) -> list[Any]:
    picked = _each(leaves, lambda x: x.value.index_select(x.dim, torch.tensor(lanes).to(x.device)))
    pairs = zip(leaves, picked, strict=True)
    return [SharedByRun(y.value, x.runs) if isinstance(x, SharedByRun) else y for x, y in pairs]


def _in_order(parts: list[Results], groups: list[list[int]], may_nest: bool = False) -> Results:
    """Join the results of groups of lanes. With `may_nest`, those of many shapes become jagged."""
    order = [lane for group in groups for lane in group]
    places, counts = sorted(range(len(order)), key=order.__getitem__), list(map(len, groups))
    jagged = {}
    for i in range(len(parts[0][0]) if may_nest else 0):
        column = [leaves[i] for leaves, structure in parts if structure == parts[0][1]]
        if len(column) == len(parts) and len({getattr(x, "shape", None) for x in column}) > 1:
            rows = [y for x, n in zip(column, counts, strict=True) for y in lanes_first(x, n)]
            jagged[i] = Batched(_as_jagged([rows[place] for place in places]))
            for leaves, _ in parts:
                leaves[i] = None
    leaves, structure = _joined(parts, counts)
    return [jagged.get(i, x) for i, x in enumerate(_picked(leaves, places))], structure


def _as_jagged(rows: list[Tensor]) -> Tensor:
    if len({(row.ndim, row.shape[1:]) for row in rows}) > 1:
        raise _disagreement("A result", "a dim other than its first")
    offsets = torch.tensor([0, *itertools.accumulate(map(len, rows))], device=rows[0].device)
    return torch.nested.nested_tensor_from_jagged(torch.cat(rows), offsets)


def _joined(parts: list[Results], counts: list[int]) -> Results:
    """Concatenate the results of several runs."""
    structure = parts[0][1]
    if any(other != structure for _, other in parts[1:]):
        raise _disagreement("The result", "its structure")
    columns = [list(column) for column in zip(*(leaves for leaves, _ in parts), strict=True)]
    parts.clear()  # So that each column is freed as soon as it is joined.
    columns.reverse()
    names = [f"The result{path}" for path in trees.paths(structure)]
    return [_joined_leaf(columns.pop(), counts, name) for name in names], structure


def _joined_leaf(column: list[Any], counts: list[int], name: str) -> Any:
    first = column[0]
    if not all(isinstance(x, Batched | Tensor) for x in column):
        if any(isinstance(x, Batched | Tensor) or not is_same(x, first) for x in column):
            raise _disagreement(name, "its value, which is not a tensor,")
        return first
    if any(x.shape != first.shape for x in column):
        raise _disagreement(name, "its shape")
    joined = torch.cat([lanes_first(x, n) for x, n in zip(column, counts, strict=True)])
    if any(type(x) is Batched for x in column):
        return Batched(joined)
    runs = [run for x in column for run in (x.runs if isinstance(x, SharedByRun) else [x])]
    return SharedByRun(joined, runs)


def _disagreement(name: str, aspect: str) -> DivergenceError:
    return DivergenceError(
        "vmap cannot stack the function's results.",
        f"{name} has no single form: {aspect} differs between the examples.",
        "Return tensors of one shape from every path, padded if need be.",
    )
