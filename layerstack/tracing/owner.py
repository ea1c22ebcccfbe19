"""What one jitted function remembers apart from its graphs: how its calls have gone."""

from __future__ import annotations

from collections import defaultdict
from dataclasses import dataclass

from layerstack.errors import RetraceWarning, warn
from layerstack.graphs.guarded import Cause
from layerstack.tracing.executable import Executable, Lowering

# After this many misses in a row, a transform is recorded ever more rarely, since that costs more
# than the layers alone. A miss that could not be recorded at all counts three times.
MAX_MISSES = 8
MAX_REST = 256
MAX_SITES = 256
# Rehearsals of one kind stop after this many in a row have come to nothing.
MAX_REHEARSALS = 4
# One with symbols is slow, and it takes this many replays to pay for it.
_REPAYING = 32


@dataclass
class _Record:
    misses: int = 0
    # How many calls are still to run unrecorded.
    rest: int = 0


class Owner:
    """A *site* is a number that stands for one kind of call, such as those of one transform."""

    # See NOTE [Plain calls].
    is_exact = False

    def __init__(self, name: str, hint: int, lower: Lowering, compiles_plain_code: bool) -> None:
        self.name, self.hint = name, hint
        self.lower, self.compiles_plain_code = lower, compiles_plain_code
        # Of the latest miss.
        self.cause = Cause("", None)
        self._records: dict[int, _Record] = {}
        # Whether its inputs have been so large that a miss should compute nothing.
        self.is_heavy = False
        # By site, and by whether they are general: the rehearsals that have not paid off.
        self.rehearsals = defaultdict[tuple[int, bool], float](float)
        # By site: the sizes of the one call that the layers have run to spare a rehearsal.
        self.unrecorded: dict[int, list[int]] = {}
        self._running: Executable | None = None
        self._has_warned = False

    def __del__(self) -> None:
        self._switch_to(None)

    def may_try(self, site: int) -> bool:
        """Whether a call that is not known to replay should be recorded."""
        record = self._records.get(site)
        if record is None or record.rest <= 0:
            return True
        record.rest -= 1
        return False

    def may_rehearse(self, site: int, is_general: bool) -> bool:
        """Count a rehearsal, unless too many have been of no use."""
        is_allowed = self.rehearsals[site, is_general] + 1 <= MAX_REHEARSALS
        self.rehearsals[site, is_general] += is_allowed
        return is_allowed

    def note_general_replay(self, site: int) -> None:
        self.rehearsals[site, True] = max(0, self.rehearsals[site, True] - 1 / _REPAYING)

    def stop_rehearsing(self, site: int) -> None:
        """A kernel has not done as it was foretold."""
        self.rehearsals[site, False] = self.rehearsals[site, True] = MAX_REHEARSALS

    def note_miss(self, site: int, cause: Cause, is_hopeless: bool) -> None:
        if len(self._records) >= MAX_SITES:
            self._records.clear()
            self.rehearsals.clear()
            self.unrecorded.clear()
        self.cause, record = cause, self._records.setdefault(site, _Record())
        record.misses += 3 if is_hopeless else 1
        if record.misses >= MAX_MISSES:
            record.rest = min(MAX_REST, 2 ** min(record.misses - MAX_MISSES, MAX_REST))
            if not self._has_warned:
                self._has_warned = True
                warn(f"jit keeps missing in {self.name}, because {cause}", RetraceWarning)

    def note_replay(self, site: int, executable: Executable | None) -> None:
        self._records.pop(site, None)
        if executable is not self._running and executable is not None:
            self._switch_to(executable)

    def _switch_to(self, executable: Executable | None) -> None:
        """Only the graph that ran last may hold on to memory for its results."""
        before, self._running = self._running, executable
        if before is not None:
            before.free_memory()
