"""Learning the steps of a replay that has missed, by running the layers on hollow tensors.

NOTE [Rehearsals]
A live run computes every tensor, even the per-sample gradients that its graph would never form. A
*rehearsal* computes none. The layers run in the helper thread and make a step for each request,
which the replay takes as though it had been in the tree. So user code keeps its placeholders, and
the simplified graph serves the very first call.

A rehearsal has no effect. If it meets anything that it cannot follow, it is dropped, and the real
layers take over from the replay as after any miss.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch import Generator, Tensor
from torch.fx import Node

from layerstack import private
from layerstack.core.generators import nudge, saved_state
from layerstack.core.interpreter import Interpreter
from layerstack.core.modes import under
from layerstack.core.ops import Args, Kwargs, Op, is_differentiable, map_tensors, op_of, tensors_in
from layerstack.core.stack import with_grad_modes
from layerstack.errors import NOTED, TransformError
from layerstack.graphs import guards
from layerstack.graphs.evaluate import evaluate
from layerstack.graphs.hollow import Result, Shapes, dense_meta, hollow
from layerstack.graphs.symbols import (
    Symbols,
    carrier,
    example_of,
    formula_of,
    in_formulas,
    symbols_in,
)
from layerstack.graphs.tensors import Untraceable
from layerstack.rules.selection import one_hot
from layerstack.tracing.segments import recording
from layerstack.tracing.segments.catch_up import CatchUp
from layerstack.tracing.segments.general import map_sizes, parts_of
from layerstack.tracing.segments.helper import Helper, Outcome
from layerstack.tracing.segments.history import History
from layerstack.tracing.segments.late_views import LateViews, may_put_off
from layerstack.tracing.segments.live import Live
from layerstack.tracing.segments.probes import bound_symbols, is_refused
from layerstack.tracing.segments.recording import SegmentRecorder
from layerstack.tracing.segments.replaying import Replay
from layerstack.tracing.segments.spelling import Names, Passengers, inputs_in
from layerstack.tracing.segments.state import NO_MODES
from layerstack.tracing.segments.steps import Ending, Pattern, Step

_ONE_HOT = op_of(torch.ops.aten.one_hot.default)


class Dropped(BaseException):
    """Ends a rehearsal. No `except Exception` in the library stops it."""

    def __init__(self, reason: str, is_break: bool) -> None:
        """`is_break` says that the real layers could not record the request either."""
        super().__init__(reason)
        self.is_break = is_break


class _HollowRecorder(SegmentRecorder):
    """Runs no kernel, but for an op whose operands' values decide what comes next."""

    def __init__(self, symbols: Symbols | None) -> None:
        super().__init__()
        self._shapes = Shapes(symbols and symbols.shapes)
        self.views = None if symbols else LateViews(self.graph)
        self.tensors = self.views or self.tensors
        self._answer: Any = None
        # Give the values of some nodes, and what stands for a size that comes from data.
        self.values_of: Callable[[list[Node]], list[Tensor]]
        self.size_for: Callable[[int], Any]
        # How to put back each generator that it has moved.
        self.moved: dict[Generator, Callable[[], Any]] = {}

    def refuse(self, reason: str) -> None:
        is_first = self.refusal is None
        super().refuse(reason)
        if is_first:
            raise Dropped(reason, is_break=bool(self.written))

    def guard_on(self, reader: Callable[[Tensor], Any], tensor: Tensor) -> None:
        if reader is not guards.shape_of:
            raise Untraceable("it reads a tensor's memory")
        super().guard_on(reader, tensor)

    def before_op(self, op: Op, args: Args, kwargs: Kwargs) -> Any:
        self._answer = None
        if self.views is None:
            bound_symbols(op, args, kwargs)
        if self.views and op.writes:
            self.views.settle()
        if op.is_builtin and _needs_values(op, args):
            nodes = [self.tensors.node_of(x) for x in tensors_in((args, kwargs))]
            values = iter(self.values_of(nodes))
            given, options = map_tensors(lambda _: next(values), (args, kwargs))
            self._answer = op.overload(*map(example_of, given), **options)
        elif op.is_builtin and is_refused(op, args, kwargs):
            raise Untraceable(f"{op} does not take these operands")
        return super().before_op(op, args, kwargs)

    def run(self, floor: Interpreter, op: Op, args: Args, kwargs: Kwargs) -> Any:
        if isinstance(self._answer, int | float | complex):
            return self._answer
        if op.draws(args, kwargs):  # The library may put it back, and that must show.
            self._move(self.used[-1])
        self._shapes.given = map_tensors(self._measured, self._answer)
        private.push_mode(self._shapes)
        try:
            return super().run(floor, op, args, kwargs)
        finally:
            private.pop_mode(None)

    def run_construct(self, construct: Any, operands: Args) -> Any:
        for generator in construct.generators:
            self._move(generator)
        is_tracked = torch.is_grad_enabled() and any(x.requires_grad for x in operands)

        def result(like: Any) -> Tensor:
            made = torch.empty(like.shape, dtype=like.dtype, device=like.device)
            return made.requires_grad_().clone() if is_tracked and is_differentiable(made) else made

        private.push_mode(self._shapes)
        try:
            return list(map(result, construct.returns))
        finally:
            private.pop_mode(None)

    def _move(self, generator: Generator) -> None:
        self.moved.setdefault(generator, saved_state(generator))
        with private.no_torch_function(), private.no_dispatch():
            nudge(generator)

    def _measured(self, real: Tensor) -> Result:
        """Describe a result as dense, with its dims in the order that they have this time."""
        with private.no_torch_function():
            layout = dense_meta(real)
        shape, stride, step = [*map(self.size_for, layout.shape)], [0] * len(layout.shape), 1
        for dim in sorted(range(len(shape)), key=lambda dim: (layout.stride[dim], -dim)):
            stride[dim], step = step, step * (shape[dim] if layout.shape[dim] else 1)
        return Result(layout._replace(shape=tuple(shape), stride=tuple(stride), offset=0))


def _needs_values(op: Op, args: Args) -> bool:
    is_read = op.reads_values or op.name in ("is_nonzero", "allclose")
    return not op.writes and (is_read or op.shape_depends_on_values(args))


class _HollowLive(Live):
    has_values = False

    @staticmethod
    def _process(layer: Interpreter, op: Op, args: Args, kwargs: Kwargs) -> Any:
        recorder = layer.token.state
        if op is _ONE_HOT:  # Its kernel checks no label of a subclass.
            return under(layer, one_hot, op.overload, *args, **kwargs)
        if recorder.views is None or not may_put_off(op, args):
            return recording.process(layer, op, args, kwargs)
        with private.no_torch_function(), private.force_keys(*layer.saved_keys.floor):
            return recorder.views.put_off(op, args)

    def spoil(self, reason: str) -> None:
        self.spoiled = self.spoiled or self.recorder.refusal
        self.recorder.refuse(reason)


class _Player(CatchUp):
    """Repeats the steps so far, and then waits in the helper thread for each further request."""

    def __init__(self, replay: Replay, history: History, symbols: Symbols | None) -> None:
        with private.no_dispatch():
            recorder = self._recorder = _HollowRecorder(symbols)
        recorder.values_of, recorder.size_for = self._values_of, self._measured
        super().__init__(replay, _HollowLive(replay.tree, Names(), NO_MODES, recorder), ())
        self._live.recording.symbols, self._live.recording.is_predicted = symbols, True
        self._replay, self._history, self._symbols = replay, history, symbols
        self._loans = None
        self._open_calls = {step: (None, _own(each[1])) for step, each in self._open_calls.items()}
        # The formulas for the sizes of the step that is open.
        self._given: list[Any] = []
        self._found: list[Any] = []

    def __call__(self, helper: Helper) -> Outcome:
        """No error leaves the thread, as its traceback would tie the user's frames in a cycle."""
        try:
            super().__call__(helper)
            return Outcome(self._live.finish(), None)
        except Dropped as dropped:
            return Outcome(Dropped(str(dropped), dropped.is_break), None)
        except Exception as error:
            return Outcome(Dropped(f"{type(error).__name__}: {error}", is_break=False), None)
        finally:
            # Torch keeps this thread's frames, which must then not lead to the user's objects.
            for _, passengers in self._open_calls.values():
                passengers.objects = []
            vars(self).clear()

    def _has_next(self) -> bool:
        if self._position < len(self._steps):
            return True
        self._restore()
        request = self._helper.reply(Outcome(self._live.steps, None))
        if isinstance(request[0], Step):
            self._steps.append(request[0])
            if request[1] is not None:
                self._open_calls[request[0]] = None, request[1]
            return True
        self.values = {name: self.values[name] for name in request[0]}
        return False

    def _restore(self) -> None:
        self._put_back_generators()
        super()._restore()

    def _put_back_generators(self) -> None:
        while self._recorder.moved:
            NO_MODES.run(self._recorder.moved.popitem()[1])

    def _next(self) -> Step:
        self._put_back_generators()
        step = super()._next()
        self._history.advance(step)
        assert self._live.repeating is not None and step.parent is not None
        request, numbers = step.copy(step.parent, step.key), self._live.repeating[1]
        request.numbers = self._history.numbers(numbers)
        self._given, self._found = [], []
        if self._symbols is not None:
            request.key = map_sizes(self._size, step.key)
            self._live.recording.carry_symbols()
        self._add_inputs(request, step.input_count)
        self._live.repeating = request, numbers
        if step in self._open_calls:
            self._open_calls[request] = self._open_calls[step]
        return request

    def _size(self, size: int) -> Any:
        assert self._symbols is not None
        made = self._history.given(self._symbols, len(self._given), abs(size))
        self._given.append(formula_of(made))
        return made if size > 0 else -made

    def _measured(self, size: int) -> Any:
        made = (
            self._history.measured(self._symbols, len(self._found), size) if self._symbols else size
        )
        self._found.append(formula_of(made))
        return made

    def _add_inputs(self, request: Step, count: int) -> None:
        names, geometries = self._live.names, inputs_in(request.key)
        for name in (f"i{i}" for i in range(len(names.inputs), count)):
            real = self._replay.names.inputs[name]
            with private.inference_mode(real.is_inference()):
                self.values[name] = twin = _hollow_twin(real, *geometries[name])
            names.inputs[name], names.ids[id(twin)] = twin, name
            self._live.lent.update([name] if private.is_foreign(real) else [])

    def _values_of(self, nodes: list[Node]) -> list[Tensor]:
        cut, numbers = self._live.cut_so_far(nodes), dict(self._live.lifted.inputs.values())
        sizes = self._symbols.by_name if self._symbols else {}
        known = {
            **self._replay.names.inputs,
            **self._replay.extras,
            **numbers,
            **{name: carrier(example_of(size)) for name, size in sizes.items()},
        }
        inputs = [known[name] for name in cut.sources()]
        return with_grad_modes(False, False, lambda: evaluate(cut.graph(), inputs))

    def _release(self, step: Step) -> None:
        """Nothing tells what a later request will use, and hollow tensors take no memory."""

    def _keep(self, reply: Any) -> None:
        old, live = self._steps[self._position - 1], self._live
        new = live.steps[-1]
        self.values.update((name, live.made[name]) for name in new.made)
        new.key, new.parts = old.key, parts_of(old)
        self._steps[self._position - 1] = new
        if self._symbols is not None:
            self._generalise(new, self._symbols)

    def _generalise(self, step: Step, symbols: Symbols) -> None:
        """Write down the formulas now, as what later steps assume may simplify them."""
        if step.duty is not None:
            step.duty.compiled(self._replay.lower)
        made = step.made.items()
        step.made = {name: like and in_formulas(like) for name, like in made}
        before, after = list[str](), list[str]()
        unknown = symbols.by_name.keys() - self._live.recording.carriers.keys()
        for condition in symbols.claim():
            (before if unknown.isdisjoint(symbols_in(condition)) else after).append(condition)
        step.key, step.pattern = parts_of(step)[0], Pattern(self._given, before, self._found, after)
        self._live.recording.carry_symbols()


def _own(passengers: Passengers) -> Passengers:
    """Share the user's objects, but not the ids of the containers that are built for them."""
    twin = Passengers()
    twin.objects = passengers.objects
    return twin


def _hollow_twin(real: Tensor, shape: Any, stride: Any) -> Tensor:
    twin = hollow(dense_meta(real)._replace(shape=shape, stride=stride))
    twin.requires_grad_(real.requires_grad)
    return twin if real.is_leaf else with_grad_modes(True, False, lambda: _Computed.apply(twin))  # type: ignore[no-untyped-call]


class _Computed(torch.autograd.Function):
    """Gives a hollow tensor a history."""

    @staticmethod
    def forward(ctx: Any, leaf: Tensor) -> Tensor:
        return hollow(dense_meta(leaf))


class Rehearsal:
    """The side of a rehearsal that is in the user's thread. Its methods may raise `Dropped`."""

    def __init__(self, replay: Replay, history: History, is_general: bool) -> None:
        self._replay, self.history, self.is_general = replay, history, is_general
        history.restart()
        self._helper = Helper(_Player(replay, history, Symbols() if is_general else None))

    def begin(self) -> None:
        """Make new steps for those that the replay has taken."""
        if not self._replay.follow(self._resume(None)):
            raise Dropped("its steps are not those that were taken", is_break=False)

    def answer(self, request: Step, passengers: Passengers | None) -> Step:
        """Make a step for a request, and have the replay take it."""
        replay, step = self._replay, self._resume((request, passengers and _own(passengers)))[-1]
        self._check_in_step(step, request)
        cursor = replay.cursors[0].enter(step, parts_of(request)[1], request.numbers)
        if cursor is None or (taken := replay.take_copy(cursor, request.key)) is None:
            raise Dropped(str(replay.objection), is_break=False)
        return taken

    def end(self, held: tuple[str, ...]) -> Ending:
        """Add the steps to the tree, with an ending that gives the tensors of these names."""
        ending: Ending = self._resume((held,))
        self._check_in_step(ending.step, self._replay.at)
        return ending

    def _check_in_step(self, made: Step, asked: Step) -> None:
        if made.length != asked.length:
            raise Dropped("an interrupt has kept the replay from taking a step", is_break=False)

    def drop(self) -> None:
        self._helper.abandon()

    def _resume(self, message: Any) -> Any:
        refusals = NOTED.refusals
        try:
            with private.no_torch_function():
                reply = self._helper.resume(message and Outcome(message, None))
        except TransformError as error:  # It was interrupted, or the process has forked.
            reply = Dropped(str(error), is_break=False)
        finally:
            NOTED.refusals = refusals
        if isinstance(reply, Dropped):
            raise Dropped(str(reply), reply.is_break)
        return reply
