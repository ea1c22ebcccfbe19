"""The segments of one call of a jitted function: when each begins, changes hands and ends."""

from __future__ import annotations

import threading
import weakref
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from layerstack import passes, private
from layerstack.core.placeholder import REAL, SETTLERS, Placeholder, fill, own_object
from layerstack.core.requests import REVISION, Closure
from layerstack.core.stack import grad_modes, with_grad_modes
from layerstack.core.wrapper import Wrapper
from layerstack.errors import RetraceWarning, summary_of, user_line, warn
from layerstack.graphs.guarded import Cause
from layerstack.tracing import stats
from layerstack.tracing.executable import Executable
from layerstack.tracing.owner import Owner
from layerstack.tracing.replay import Mispredicted
from layerstack.tracing.segments import keys, settings
from layerstack.tracing.segments.catch_up import CatchUp
from layerstack.tracing.segments.general import split
from layerstack.tracing.segments.helper import Helper
from layerstack.tracing.segments.live import INTERRUPTED, Live, plain_value
from layerstack.tracing.segments.rehearsing import Rehearsals
from layerstack.tracing.segments.replaying import NoEnding, Replay, Unfit
from layerstack.tracing.segments.spelling import Break, Names, Passengers
from layerstack.tracing.segments.state import NO_MODES, Modes, why_unusual
from layerstack.tracing.segments.steps import Key, Step, Tree

# Between transforms, a request that has had this many forms is a break.
MAX_FORMS = 4
# So is one after this many, so that a long loop does not keep all its inputs.
MAX_LENGTH = 4096
MAX_IDLE_TREES = 8
# The trees that no call is using, by back end. Calls that overlap get one each.
_idle: dict[Any, list[Tree]] = {}

Spell = Callable[[Names], Key]


class Course:
    """At most one of `replay` and `live` is set: the segment that is under way."""

    def __init__(self, owner: Owner, heard: Modes, arguments: Any) -> None:
        """`arguments` are those of the jitted function."""
        self.replay: Replay | None = None
        self.live: Live | None = None
        self.helper: Helper | None = None
        # What answers the replay's requests, once it has missed.
        self._rehearsals = Rehearsals(owner, arguments)
        # How many transforms are running.
        self.depth = 0
        # Another thread that is handed a placeholder interrupts the segment, under this lock.
        self.lock = threading.RLock()
        # Whether an op begins a segment, as a transform does. After a break the rest is rarely
        # worth compiling: it is a backward pass, or an optimiser's writes.
        self.begins_at_ops = owner.compiles_plain_code
        # Why the segment is live, or why none could begin.
        self.cause = Cause("", None)
        self._owner, self._heard = owner, heard
        self._trees = _idle.setdefault(owner.lower, [])
        self._tree = _take_tree(self._trees, owner.is_exact)
        # The outermost transforms of the segment, each with its first step if that was known.
        self._sites: list[tuple[int, Step | None]] = []
        self._forwarders: list[weakref.ref[Tensor]] = []

    def close(self, is_sound: bool) -> None:
        """Leave nothing behind. After an error the tree may be half changed, and is dropped."""
        SETTLERS.discard(self.settle_for)
        self._rehearsals.drop()
        if self.helper is not None:
            self.helper.abandon()
        trees, self._trees = self._trees, []
        if is_sound and len(trees) < MAX_IDLE_TREES:
            trees.append(self._tree)

    # Finding a request's step

    def look_up(
        self,
        spell: Spell,
        site: int | None,
        is_usual: bool = False,
        passengers: Passengers | None = None,
    ) -> Step | Key | None:
        """Return a replay's step, the key for a live run, or None if the call is to be a plain one.

        A request with a `site`, which stands for its function, may begin a segment. `is_usual`
        says that `why_unusual` has just found nothing.
        """
        if self.replay is not None or self.live is not None:
            try:
                return self._go_on(spell, site, passengers)
            except Break as reason:
                self.interrupt(str(reason))
        try:
            if site is not None and not is_usual and (unusual := why_unusual(self._heard, 0)):
                raise Break(unusual)
            return None if site is None else self._begin(spell, site, passengers)
        except Break as reason:
            self.cause = Cause(str(reason), user_line())
            return None

    def _go_on(
        self, spell: Spell, site: int | None, passengers: Passengers | None
    ) -> Step | Key | None:
        if (replay := self.replay) is not None:
            key = spell(replay.names)
            known = replay.at.after.get(key)
            if site and (known is None or known.has_missed) and not self._owner.may_try(site):
                raise Break(self._owner.cause.reason)
            if (step := replay.take(key) or self.miss(key, passengers)) is not None:
                self._sites += [(site, step)] if site else []
                return step
        live = self.live
        assert live is not None
        if live.spoiled:
            return None
        try:
            key = live.spell(spell)
            if live.steps:
                self._check_for_break(live.steps[0], live.steps[-1], live.known, key)
        except Break:
            live.withdraw()
            raise
        self._sites += [(site, None)] if site else []
        return key

    def _begin(self, spell: Spell, site: int, passengers: Passengers | None) -> Step | Key | None:
        replay, root = Replay(self._tree, self._owner.lower), self._tree.root
        key = spell(replay.names)
        if root.breaks and split(key)[0] in root.breaks:
            return None
        known = root.after.get(key)
        is_trusted = known is not None and not known.has_missed
        may_try = is_trusted or self._owner.may_try(site)
        if may_try and (step := replay.take(key)) is not None:
            self.replay, self._sites = replay, [(site, step)]
            return step
        if not may_try or (is_trusted and not self._owner.may_try(site)):
            self.cause = self._owner.cause
            return None
        self.cause, self._sites = Cause(_why_unknown(replay, key), user_line()), [(site, None)]
        if self._rehearsals.may_wait(self._tree, site, key):
            return None
        if (
            step := self._rehearsals.answer(replay, self._sites[0][0], key, passengers)
        ) is not None:
            self.replay = replay
            return step
        self.live = Live(self._tree, replay.names, self._heard)
        return self.live.spell(lambda _: key)

    def miss(self, key: Key, passengers: Passengers | None = None) -> Step | None:
        """Make a step for a replay's new request, or hand over to the layers. Or raise `Break`."""
        replay = self.replay
        assert replay is not None and replay.first is not None
        self._check_for_break(replay.first, replay.at, replay.at, key)
        if self._rehearsals.running is None:
            self.cause = Cause(_why_unknown(replay, key), user_line())
        if (step := self._rehearsals.answer(replay, self._sites[0][0], key, passengers)) is None:
            self._take_over(self.cause.reason)
        return step

    def _check_for_break(self, first: Step, last: Step, known: Step | None, key: Key) -> None:
        if reason := why_unusual(self._heard, self.depth):
            raise Break(reason)
        if self.depth:
            return
        name = settings.changed(first.settings, settings.current(settings.FIXED), settings.FIXED)
        if name or first.switches.is_inference != torch.is_inference_mode_enabled():
            raise Break(f"{name or 'inference mode'} has changed")
        forms = sum(1 for each in known.after for _ in known.variants(each)) if known else 0
        is_new = known is not None and (self.replay is not None or key not in known.after)
        if last.outer_length >= MAX_LENGTH or (is_new and forms >= MAX_FORMS):
            raise Break("it is long, or keeps changing")
        if known is not None and known.breaks and split(key)[0] in known.breaks:
            raise Break("it is known to be a break")

    def unheard(self, fn: Callable[[], Any]) -> Any:
        """From a callback, run `fn` as the code before the segment would."""
        first = self.live.steps[0] if self.live else self.replay and self.replay.first
        assert isinstance(first, Step)
        return NO_MODES.run(first.switches.run, fn)

    # Changing hands

    def interrupt(self, reason: str) -> None:
        """End the segment. Inside a transform, have the layers run the rest of it."""
        with self.lock:
            if not self.depth:
                self.begins_at_ops &= self.replay is None and self.live is None
                self.end()
            elif self.replay is not None:
                self._take_over(reason)
            if self.live is not None:
                self.live.spoil(reason)

    def unwind(self, depth: int) -> None:
        """End the transforms beyond `depth`. Only Ctrl-C in `jit`'s own code leaves any running."""
        with self.lock:
            if self.replay is not None and self.replay.at.depth > depth:
                self._take_over(INTERRUPTED)
            if (
                self.live is not None
                and self.helper is not None
                and len(self.live.callbacks) > depth
            ):
                self.live.spoil(INTERRUPTED)
                self.helper.abandon()
            self.depth = depth

    def settle_for(self, placeholder: Placeholder) -> None:
        if (replay := self.replay) is not None and id(placeholder) in replay.names.ids:
            self.interrupt("another thread, or code that jit cannot hear, uses one of its tensors")

    def _take_over(self, reason: str) -> None:
        replay = self.replay
        assert replay is not None
        self._rehearsals.drop()
        replay.check_inputs()
        held, line = replay.held(), user_line()
        live = Live(self._tree, replay.names.copy(replay.at.input_count), self._heard)
        catch_up = CatchUp(replay, live, held)
        if self.helper is not None:  # An interrupt may have left it waiting.
            self.helper.abandon()
        self.helper = helper = Helper(catch_up)
        with private.no_torch_function():
            with_grad_modes(*grad_modes(), lambda: helper.resume(None))
        replay.give_up(held)
        for name in held:
            spare, real = replay.spares[name], catch_up.values.pop(name)
            if isinstance(spare, Closure):
                spare.fn = real.fn
                live.introduce(spare, name)
            else:
                vars(spare)[REAL] = real
                self._forwarders.append(weakref.ref(spare))
        for _, passengers in replay.open_calls:
            passengers.names = live.names
        self.replay, self.live, self.cause = None, live, Cause(reason, line)
        for table in (replay.spares, replay.retired, replay.extras):
            table.clear()

    def as_known(self, result: Any) -> Any:
        """Give the placeholder for a tensor that the user knows by one, as `_base` may be."""
        known = (each() for each in self._forwarders) if isinstance(result, Tensor) else ()
        return next((x for x in known if x is not None and vars(x).get(REAL) is result), result)

    # The end of a segment

    def end(self) -> None:
        """Give each placeholder that is in use its value."""
        if (replay := self.replay) is not None:
            try:
                self._end_replay(replay)
            except Exception:
                self.replay = None
                replay.give_up(tuple(replay.spares))
                raise
        if (live := self.live) is not None:
            live.finish()
            self._rehearsals.weigh(live.names)
            live.forget()
            NO_MODES.run(self._fill_forwarders)
            self.live, cause = None, live.spoiled or self.cause
            for step in filter(None, (step for _, step in self._sites)):
                step.has_missed = True
            for site in dict(self._sites):
                self._owner.note_miss(site, cause, is_hopeless=live.is_hopeless)
            stats.count_miss(cause)

    def _end_replay(self, replay: Replay) -> None:
        replay.check_inputs()
        try:
            executable = self._finish(replay)
        except (Unfit, Mispredicted) as reason:
            return self._take_over(str(reason))
        except Exception as error:
            summary = summary_of(error)
        else:
            self.replay = None
            if replay.is_rehearsed:
                self._owner.rehearsals[self._sites[0][0], False] = 0
                for site in dict(self._sites):
                    self._owner.note_miss(site, self.cause, is_hopeless=False)
                return stats.count_miss(self.cause)
            for site, step in self._sites:
                assert step is not None
                step.has_missed = False
                self._owner.note_replay(site, executable)
            if replay.cursors and self._sites:
                self._owner.note_general_replay(self._sites[0][0])
            return stats.count("replays")
        # If the error is the function's own, the layers raise it here, at the user's line.
        self._take_over(f"its graph raises {summary}")
        message = f"jit ran {self._owner.name} under the layers, as its graph raised {summary}"
        return None if self._owner.is_exact else warn(message, RetraceWarning)

    def _finish(self, replay: Replay) -> Executable | None:
        """Run the replay's graph. One that has just been rehearsed is not worth compiling yet."""
        if not replay.is_rehearsed:
            try:
                return replay.finish(self._owner.lower)
            except NoEnding as lack:
                self.cause = Cause(str(lack), user_line())
        if (ending := self._rehearsals.end(replay, self._sites[0][0])) is None:
            raise Unfit(self.cause.reason)
        try:
            return replay.finish(passes.tune_for_replay, ending)
        except Exception:
            self._tree.remove(ending)
            self._owner.stop_rehearsing(self._sites[0][0])
            raise

    def _fill_forwarders(self) -> None:
        while self._forwarders:
            if type(placeholder := self._forwarders[-1]()) is Placeholder:
                _fill_with_real(placeholder, self._owner.is_exact)
            self._forwarders.pop()


def _fill_with_real(placeholder: Placeholder, is_exact: bool) -> None:
    """One that has escaped from a vmap stays, and raises what its real tensor does."""
    own = vars(placeholder)
    if is_exact and isinstance(own[REAL], Wrapper):
        return
    if (value := plain_value(own[REAL])) is not None:
        is_only_ours = value is own[REAL] and private.python_references(value) <= _count_ours()
        fill(placeholder, value if is_only_ours else own_object(value))


def _count_ours() -> int:
    """Count references as `_fill_with_real` does, to a tensor that only its placeholder has.

    It is counted each time, since a call takes one more while any thread is under `torch.compile`.
    """
    value = torch.empty(0, device="meta")
    return private.python_references(value) + 1


def _why_unknown(replay: Replay, key: Key) -> str:
    is_refused = (replay.cursors or key in replay.at.after) and replay.objection
    return str(replay.objection) if is_refused else keys.why_unknown(replay.at, key)


def _take_tree(idle: list[Tree], is_exact: bool) -> Tree:
    try:
        tree = idle.pop()
    except IndexError:
        return Tree(REVISION[0], is_exact)
    return tree if tree.revision == REVISION[0] else Tree(REVISION[0], is_exact)
