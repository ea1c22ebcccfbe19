"""Choosing whether a miss is rehearsed, and whether with symbols. See NOTE [Rehearsals]."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

from layerstack import private
from layerstack.core.ops import tensors_in
from layerstack.graphs.tensors import is_plain
from layerstack.tracing.owner import Owner
from layerstack.tracing.segments.general import parts_of, split
from layerstack.tracing.segments.history import History
from layerstack.tracing.segments.rehearsal import Dropped, Rehearsal
from layerstack.tracing.segments.replaying import Replay
from layerstack.tracing.segments.spelling import Break, Names, Passengers
from layerstack.tracing.segments.steps import SLACK, Ending, Key, Step, Tree

# A miss is rehearsed if a copy of its inputs for each row of one of them would take this much.
HEAVY_BYTES = 32 << 20


class Rehearsals:
    """Those of one call of a jitted function. A `site` is that of the segment's first request."""

    def __init__(self, owner: Owner, arguments: Any) -> None:
        self._owner, self._arguments = owner, arguments
        self.running: Rehearsal | None = None
        # The outline of the request that has been found to be a break.
        self._break: Key | None = None

    def answer(
        self, replay: Replay, site: int, key: Key, passengers: Passengers | None
    ) -> Step | None:
        """Have a rehearsal answer a request, if one pays and can. Or raise `Break`."""
        request = Step.requested(replay.at, key, replay.names)
        may_break = replay.at.length and not replay.at.depth
        for rehearsal in self._in_turn(replay, site, request):
            is_break = bool(may_break) and rehearsal.history.breaks_at(request)
            try:
                if not is_break:
                    return rehearsal.answer(request, passengers)
            except Dropped as dropped:
                self.drop()
                is_break = bool(may_break) and dropped.is_break
            if is_break:
                self._break = parts_of(request)[0]
                raise Break("it writes a tensor from outside")
        return None

    def may_wait(self, tree: Tree, site: int, key: Key) -> bool:
        """Whether the layers should run a segment unrecorded, since it has its second set of sizes.

        Those may not come again. So they wait for their graph, if it would save no memory.
        """
        owner = self._owner
        if not owner.is_heavy or owner.compiles_plain_code or site in owner.unrecorded:
            return False
        outline, sizes = split(key)
        alike = [each for each in tree.endings if parts_of(each.path[0])[0] == outline]
        known = {tuple(parts_of(each.path[0])[1]) for each in alike}
        if len(known) != 1 or tuple(sizes) in known:
            return False
        has_grown = any(new > SLACK * old for new, old in zip(sizes, known.pop(), strict=True))
        if has_grown or any(each.saves_memory() for each in alike):
            return False
        owner.unrecorded[site] = sizes
        return True

    def end(self, replay: Replay, site: int) -> Ending | None:
        """Have a rehearsal add the replay's path to the tree, if one pays and can."""
        found, self._break = self._break, None
        for rehearsal in self._in_turn(replay, site, None):
            try:
                ending = rehearsal.end(replay.held())
            except Dropped:
                continue
            finally:
                self.drop()
            if found is not None:
                ending.step.add_break(found)
            return ending
        return None

    def drop(self) -> None:
        if self.running is not None:
            self.running.drop()
            self.running = None

    def weigh(self, names: Names) -> bool:
        """Tell whether the function's inputs are large, or ever have been."""
        if not self._owner.is_heavy:
            leaves = [*names.inputs.values(), *tensors_in(self._arguments)]
            with private.no_torch_function():
                tensors = {id(x): x for x in leaves if is_plain(x) and x.ndim}.values()
                rows = max((len(x) for x in tensors), default=0)
                self._owner.is_heavy = rows * sum(x.nbytes for x in tensors) >= HEAVY_BYTES
        return self._owner.is_heavy

    def _in_turn(self, replay: Replay, site: int, request: Step | None) -> Iterator[Rehearsal]:
        """Yield the one that is running, or else a general one, and then one for these sizes."""
        if self._owner.is_exact:  # Only the kernels know each stride and each error.
            return
        running = self.running
        if running is not None:
            yield running
            if not running.is_general:
                return
        history = History(replay.tree, replay.at.path(), request)
        was_general = any(cursor.step.pattern for cursor in replay.cursors)
        changes = running is None and (
            was_general or history.keeps_changing(self._owner.unrecorded.get(site))
        )
        for is_general in (True, False) if changes else (False,):
            if (is_general or self.weigh(replay.names)) and self._owner.may_rehearse(
                site, is_general
            ):
                self.running = Rehearsal(replay, history, is_general)
                try:
                    self.running.begin()
                except Dropped:
                    self.drop()
                else:
                    yield self.running
