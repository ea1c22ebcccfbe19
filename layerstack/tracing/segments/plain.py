"""The owner of a plain call's segment. See NOTE [Plain calls]."""

from __future__ import annotations

from typing import Any

from layerstack.core.requests import Call
from layerstack.graphs.guarded import Cause
from layerstack.passes.exact import tune_exactly
from layerstack.tracing.executable import Executable
from layerstack.tracing.owner import Owner
from layerstack.tracing.segments.session import Session


class PlainOwner(Owner):
    """It neither rests nor warns, and only tells its site how the latest call has gone."""

    is_exact = True

    def __init__(self) -> None:
        super().__init__("a transform", 0, tune_exactly, compiles_plain_code=False)
        self.has_replayed = self.is_hopeless = False

    def serve(self, call: Call) -> Any:
        self.has_replayed, self.is_hopeless = False, True
        session = Session(self)
        return session.run(session.exchange, (call,), {})

    def may_try(self, site: int) -> bool:
        return True

    def note_miss(self, site: int, cause: Cause, is_hopeless: bool) -> None:
        self.is_hopeless = is_hopeless

    def note_replay(self, site: int, executable: Executable | None) -> None:
        self.has_replayed = True
