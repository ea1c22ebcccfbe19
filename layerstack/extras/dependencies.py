"""Which input elements each element of a tensor may depend on, as a graph of sets.

Each element has a *node*. Node 0 is the empty set, the next ones are the input's elements, and each
later one is a union of earlier ones. No set is written out until the outputs are known, so a dense
value on the way, such as `x / x.sum()`, costs only its own size.
"""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Sequence

import torch
from torch import Tensor


class Dependencies:
    """The graph. Nodes are added in stages, and its tensors are for `unseen` code."""

    def __init__(self, input_count: int) -> None:
        self._input_count = input_count
        # The first node of each stage, then the next free one. The inputs are stage 0.
        self._starts = [1, 1 + input_count]
        # For each later stage: where the members of each node begin, and those members.
        self._stages: dict[int, tuple[Tensor, Tensor]] = {}
        # Whether a Function took part, whose `backward` need not be a true gradient.
        self.has_function = False

    def gathered(self, members: Tensor, targets: Tensor, count: int) -> Tensor:
        """Make `count` nodes, each the union of the `members` that have it as their target."""
        return self._add(members[targets.argsort()], targets.bincount(minlength=count))

    def merged(self, nodes: Tensor, dims: Sequence[int]) -> Tensor:
        """Take the union along some dims, which are left with size 1."""
        dims = [d % nodes.ndim for d in dims]
        shape = [1 if d in dims else size for d, size in enumerate(nodes.shape)]
        width = math.prod(nodes.shape[d] for d in dims)
        if width == 1:
            return nodes
        members = nodes.movedim(dims, list(range(-len(dims), 0))).flatten()
        return self._add(members, torch.full((math.prod(shape),), width)).view(shape)

    def union(self, *operands: Tensor) -> Tensor:
        """Take the union elementwise, with broadcasting."""
        first, *others = torch.broadcast_tensors(*operands)
        others = [nodes for nodes in others if not torch.equal(nodes, first)]
        return self.merged(torch.stack([first, *others], -1), [-1])[..., 0] if others else first

    def _add(self, members: Tensor, counts: Tensor) -> Tensor:
        offsets = torch.cat([counts.new_zeros(1), counts.cumsum(0)])
        self._stages[len(self._starts) - 1] = offsets, members
        self._starts.append(self._starts[-1] + len(counts))
        return torch.arange(*self._starts[-2:])

    def pattern(self, outputs: Tensor) -> tuple[Tensor, Tensor]:
        """Return the rows and columns, in order, at which flat `outputs` depend on the inputs."""
        height, starts = max(len(outputs), 1), torch.tensor(self._starts)
        # By stage: `node * height + row`, for each node that a row has been found to need.
        needed: defaultdict[int, list[Tensor]] = defaultdict(list)

        def note(nodes: Tensor, rows: Tensor) -> None:
            pairs = (nodes * height + rows)[nodes > 0].sort().values
            stages = torch.bucketize(pairs, starts * height, right=True) - 1
            found, counts = stages.unique_consecutive(return_counts=True)
            for stage, part in zip(found.tolist(), pairs.split(counts.tolist()), strict=True):
                needed[stage].append(part)

        def take(stage: int) -> tuple[Tensor, Tensor]:
            pairs = torch.cat([outputs[:0], *needed.pop(stage, ())]).unique()
            return pairs // height - self._starts[stage], pairs % height

        note(outputs, torch.arange(len(outputs)))
        for stage, (offsets, members) in reversed(self._stages.items()):
            if stage in needed:
                nodes, rows = take(stage)
                counts = offsets[nodes + 1] - offsets[nodes]
                pair = torch.repeat_interleave(counts)
                shifts = offsets[nodes] - (counts.cumsum(0) - counts)
                note(members[torch.arange(len(pair)) + shifts[pair]], rows[pair])
        columns, rows = take(0)
        order = rows.argsort(stable=True)
        return rows[order], columns[order]
