"""Making sure that every call of a function does the same, since a file holds only one.

The function runs until two calls in a row issue the same ops, with the same numbers and the same
outside tensors. That allows for what its first call caches. Python state that has yet to show in
the ops, such as a count of warm-up steps or a draw that is rarely acted on, is looked for apart.
"""

from __future__ import annotations

import functools
import itertools
import pickle
import random
import sys
import threading
from collections.abc import Callable, Sequence
from enum import Enum
from types import FrameType, ModuleType
from typing import Any, NamedTuple

import torch
from torch import Generator, Tensor

from layerstack import private
from layerstack.core.frames import with_tracer
from layerstack.core.ops import Args, Kwargs, leaves_in, tensors_in
from layerstack.core.sameness import SCALARS, have_same_values
from layerstack.core.shape_dtype import TensorMeta
from layerstack.errors import SourceLine, TransformError, user_line
from layerstack.exporting.call import ExportedCall
from layerstack.exporting.eager import EagerRun, UndoMode, difference, run_eagerly
from layerstack.exporting.probes import first_read
from layerstack.exporting.state import State
from layerstack.graphs.tensors import is_plain

MAX_RUNS = 4
_NUMBERS: Any = (bool, int, float, complex)
_AS_A_TENSOR = (
    "Keep state in a tensor that is written in place, as in self.last.copy_(x), or pass it in and "
    "return it. Draw random numbers with torch, or pass them in."
)
_DRAWS = "It draws from Python's or NumPy's generator, which a file cannot."
_SYSTEM_DRAWS = (random.SystemRandom.random.__code__, random.SystemRandom.getrandbits.__code__)
_SEED = random.Random.seed.__code__


class _Step(NamedTuple):
    op: Any
    numbers: str
    # The operands that the call neither was given nor made.
    outside: list[Tensor]
    line: SourceLine | None


class _Log(UndoMode):
    def __init__(self, generators: Sequence[Generator]) -> None:
        super().__init__(generators)
        self.steps: list[_Step] = []

    def note_op(self, func: Any, args: Args, kwargs: Kwargs) -> None:
        dense = filter(is_plain, tensors_in((args, kwargs)))
        outside = [x for x in dense if x.untyped_storage() not in self.made]
        if func is torch.ops.aten.lift_fresh.default:  # Its data may be written next.
            outside = [x.clone() for x in outside]
        numbers = repr(list(leaves_in(_NUMBERS, (args, kwargs))))
        self.steps.append(_Step(func, numbers, outside, user_line()))


class Repeated(NamedTuple):
    outcome: EagerRun
    op_count: int


def run_until_steady(call: ExportedCall) -> Repeated:
    """Run the function on the example, and raise unless its calls are alike."""
    start = State(call.fn)
    generators = start.objects(Generator)
    log = first = _Log(generators)
    try:
        # The first run's draws are rewound last, so that a repeated `manual_seed` shows as a jump.
        outcome = run_eagerly(call, call.copies(), first)
        for _ in range(MAX_RUNS - 1):
            around, previous, log = State(call.fn), log, _Log(generators)
            python_draws, entropy = _watch_python_draws(around), _Entropy()
            run = functools.partial(run_eagerly, call, call.copies(), log)
            try:
                latest = with_tracer(entropy.on_call, run)
            finally:
                log.draws.take_back()
            problem = _change(previous, log) or _carried(around, log) or python_draws()
            problem = problem or _stepped(call, around) or entropy.problem or _jump(log)
            problem = problem or _accumulated(call, log, latest)
            if problem is None:
                return Repeated(outcome if first.draws.can_repeat else latest, len(log.steps))
    finally:
        first.draws.take_back()
    start.put_back()
    assert problem is not None
    raise TransformError(f"export cannot save {call.name}: its calls are not alike.", *problem)


_Problem = tuple[str, str, SourceLine | None]


def _change(before: _Log, after: _Log) -> _Problem | None:
    for old, new in itertools.zip_longest(before.steps, after.steps):
        step = new or old
        if old is None or new is None or old.op != new.op or len(old.outside) != len(new.outside):
            how = f"{step.op} does not run alike on every call"
        elif old.numbers != new.numbers:
            how = f"{step.op} gets {old.numbers:.80} on one call and {new.numbers:.80} on the next"
        elif not all(
            _is_same(*pair, before) for pair in zip(old.outside, new.outside, strict=True)
        ):
            how = f"{step.op} takes another tensor on each call, such as one that the last assigned"
        else:
            continue
        cause = f"A program repeats one call, so in time its output differs from eager: {how}."
        return cause, _AS_A_TENSOR, step.line
    return None


def _is_same(old: Tensor, new: Tensor, before: _Log) -> bool:
    if old.shape != new.shape or old.dtype != new.dtype:
        return False
    if old.untyped_storage() is new.untyped_storage():
        return TensorMeta.of(old) == TensorMeta.of(new)
    if new.untyped_storage() in before.made:
        return False
    return old.is_meta or have_same_values(old, new)


def _carried(around: State, log: _Log) -> _Problem | None:
    """Look for a tensor that the call both read and replaced."""
    read = {private.storage_id(x): step.line for step in log.steps for x in step.outside}
    for place in around.places:
        is_tensor = isinstance(place.value, Tensor) and is_plain(place.value)
        if is_tensor and place.changed() and private.storage_id(place.value) in read:
            cause = f"It reads `{place.name}`, and assigns another tensor to it for the next call."
            return cause, _AS_A_TENSOR, read[private.storage_id(place.value)]
    return None


def _stepped(call: ExportedCall, around: State) -> _Problem | None:
    """Look for a Python value that the call changed, and that the next one reads."""
    changed = [p for p in around.places if isinstance(p.value, SCALARS) and p.changed()]
    # Python can test these with `is`, which no probe would notice.
    name = next((p.name for p in changed if isinstance(p.value, bool | Enum | None)), None)
    places = [p for p in changed if isinstance(p.read(), SCALARS)]
    places += (p for p in around.places if around.has_grown(p.value) and not p.changed())
    if name is None and places:
        mode = UndoMode(around.objects(Generator))
        try:
            name = first_read(call.fn, places, lambda: run_eagerly(call, call.copies(), mode))
        finally:
            mode.draws.take_back()
    return None if name is None else (f"It changes `{name}`, and reads it.", _AS_A_TENSOR, None)


def _watch_python_draws(around: State) -> Callable[[], _Problem | None]:
    numpy = sys.modules.get("numpy.random")
    kinds = (random.Random, *((numpy.RandomState, numpy.Generator) if numpy else ()))
    reads: list[Callable[[], Any]] = [
        found.__reduce__
        for found in around.objects(kinds)
        if not isinstance(found, random.SystemRandom)
    ]
    # Other threads move the global generators too, so then the code must mention them.
    is_suspect = threading.active_count() == 1 or "random" in around.names
    for module, name in ((random, "getstate"), (numpy, "get_state")):
        if module and (is_suspect or module in around.objects(ModuleType)):
            reads.append(getattr(module, name))

    def states() -> list[bytes]:
        return [pickle.dumps(read()) for read in reads]

    before = states()
    return lambda: None if states() == before else (_DRAWS, _AS_A_TENSOR, None)


class _Entropy:
    """Notices a generator that the call seeds from the system, as `default_rng()` does."""

    problem: _Problem | None = None

    def on_call(self, frame: FrameType, event: str, arg: Any) -> None:
        code = frame.f_code
        if code in _SYSTEM_DRAWS or (code is _SEED and frame.f_locals["a"] is None):
            self.problem = _DRAWS, _AS_A_TENSOR, None


def _accumulated(call: ExportedCall, log: _Log, outcome: EagerRun) -> _Problem | None:
    """Each run starts with the weights' `.grad` as it was. Try one with what the last one left."""
    left = [
        (x, x.grad, new) for x, new in log.assigned_grads if x.untyped_storage() not in log.made
    ]
    if not left:
        return None
    try:
        for weight, _, new in left:
            weight.grad = new
        with outcome.draws.repeated():
            again = run_eagerly(call, call.copies(), UndoMode())
    finally:
        for weight, old, _ in left:
            weight.grad = old
    if difference(call, outcome, [*again.outputs, *again.inputs]) is None:
        return None
    cause = "Its results depend on the `.grad` that its last call left on a weight."
    return cause, "Set that to None first, or use layerstack.grad.", None


def _jump(log: _Log) -> _Problem | None:
    if log.draws.can_repeat:
        return None
    return (
        "It draws from a generator that it also seeds, or that another thread keeps drawing from, "
        "so the program cannot be checked against it.",
        "Seed outside the function, and give other threads a torch.Generator of their own.",
        None,
    )
