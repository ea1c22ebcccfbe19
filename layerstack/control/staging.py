"""The layer that writes a function down as a tape, without computing anything.

It sits on top of the stack and sends nothing on: ops run on fake tensors, so a branch can be staged
whatever the values are. Each tensor from outside that the function uses becomes one more input.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Collection, Sequence
from dataclasses import replace
from typing import Any, ClassVar, NoReturn, TypeVar

import torch
from torch import Tag, Tensor

from layerstack import private
from layerstack.control.tapes import DRAWS, Slot, Sources, Step, Tape
from layerstack.core.interpreter import CustomInterpreterMeta, Interpreter, Token, Traits
from layerstack.core.keys import SavedKeys
from layerstack.core.modes import under
from layerstack.core.ops import (
    Args,
    Kwargs,
    Op,
    is_differentiable,
    leaves_in,
    map_tensors,
    op_of,
    tensors_in,
)
from layerstack.core.reshaping import reshape_in_place
from layerstack.core.shape_dtype import ShapeDtype
from layerstack.core.stack import seat, with_grad_modes
from layerstack.core.wrapper import Wrapper, mirror, owns
from layerstack.errors import user_line
from layerstack.functions.protocol import CallResult, FunctionCall, process_call
from layerstack.interpreters.functionalize.functional_tensor import storage_of
from layerstack.interpreters.vmap.collective_ops import NAMESPACE

T = TypeVar("T")
aten = torch.ops.aten
_CLONE = op_of(aten.clone.default)


class Unstageable(BaseException):
    """The construct must run as Python instead. No `except Exception` of the user's stops this."""

    def __init__(self, reason: str) -> None:
        self.reason, self.line = reason, user_line()


class StagedTensor(Wrapper):
    """Its value is a fake tensor."""

    outlives_layer: ClassVar[bool] = False

    def like(self, value: Tensor) -> StagedTensor:
        return mirror(StagedTensor, self.token, value)

    def describe(self) -> str:
        return "staged"


class Stager:
    """Stages the functions of one construct. Their tapes share one list of inputs."""

    def __init__(self) -> None:
        self.inputs: list[Slot] = []
        # The tensor that each input stands for.
        self.operands: list[Tensor] = []
        # The inputs that were Python numbers.
        self.numbers: set[int] = set()
        self._mode = private.running_or_new_fake_mode()
        self._captured: dict[int, Tensor] = {}
        # Fakes are known by identity, so they are all kept.
        self._slots: dict[int, tuple[Slot, Tensor]] = {}
        self._sources: dict[int, Sources] = {}
        self._sizes: set[object] = set()
        self._read_only: set[int] = set()
        self._steps: list[Step] = []
        self._draws = self._writes = self._is_inside_step = False

    def add_input(self, operand: Tensor, outline: ShapeDtype | None = None) -> Tensor:
        if operand.layout is not torch.strided:
            self.spoil("it uses a sparse tensor")
        outline = outline or ShapeDtype.of(operand)
        fake = self._new(outline)
        self._sizes.update(map(private.expression_of, outline.shape))
        own = frozenset([len(self.inputs)])
        self._sources[storage_of(fake)] = Sources(
            own, own if is_differentiable(fake) else frozenset()
        )
        self._read_only.add(storage_of(fake))
        self.inputs.append(self._new_slot(fake))
        self.operands.append(operand)
        return fake

    def stage(self, fn: Callable[..., Sequence[Tensor]], fakes: Sequence[Tensor]) -> Tape:
        """Write down `fn`, whose arguments are what `add_input` returned."""

        def body(layer: Interpreter) -> list[Tensor]:
            results = fn(*self._wrapped(layer.token, fakes))
            return [self.fake_of(layer, y) for y in results]

        self._steps, self._draws, self._writes = [], False, False
        layer = Interpreter.custom(
            CustomInterpreterMeta("staged branch"),
            process=process,
            send_to_next=process,
            unwrap=_refuse_read,
            process_call=_stage_call,
            is_recording=lambda _: True,
            stop_recording=lambda _, reason: self.spoil(reason),
            # Layers below may differentiate the tape, so those above must stay differentiable.
            traits=Traits(follows_ops=True, needs_calls=True, forward_mode=True),
            new_state=lambda: self,
        )
        try:
            results = seat(layer, body)
        except Exception as error:  # If it is a real one, Python control flow will meet it again.
            summary = str(error).partition("\n")[0]
            raise Unstageable(
                f"with no values it raises {type(error).__name__}: {summary}"
            ) from error
        steps = self._steps if self._writes else [_tolerant(step) for step in self._steps]
        sources = [self._sources[storage_of(y)] for y in results]
        outlines = self.quietly(lambda: [ShapeDtype.of(y) for y in results])
        slots = [self._slots[id(y)][0] for y in results]
        return Tape(self.inputs, steps, slots, outlines, sources, self._draws)

    def spoil(self, reason: str) -> NoReturn:
        raise Unstageable(reason)

    def is_input(self, fake: Tensor) -> bool:
        return id(fake) in self._slots and self._slots[id(fake)][0] in self.inputs

    def quietly(self, fn: Callable[[], T]) -> T:
        return private.with_only(self._mode, SavedKeys.of_thread().front, fn)

    def fake_of(self, layer: Interpreter, tensor: Tensor) -> Tensor:
        if isinstance(tensor, Wrapper) and tensor.token is layer.token:
            return tensor.value
        if id(tensor) not in self._captured:
            self._captured[id(tensor)] = self.add_input(tensor)
        return self._captured[id(tensor)]

    def add_op(self, layer: Interpreter, op: Op, args: Args, kwargs: Kwargs) -> Any:
        fakes = map_tensors(lambda x: self.fake_of(layer, x), (args, kwargs))
        was_inside = self._is_inside_step
        for number in leaves_in(torch.SymInt | torch.SymFloat, (args, kwargs)):
            self._capture_sizes(layer, number)
        if op.is_composite:
            # The step keeps it whole, for the rules below. Only its parts tell what it does.
            try:
                self._is_inside_step = True
                results = under(layer, op.run_composite, *args, **kwargs)
            finally:
                self._is_inside_step = was_inside
            made = map_tensors(lambda y: self.fake_of(layer, y), results)
        else:
            made = self._evaluate(op, *fakes)
            results = self._wrapped(layer.token, made)
        if not was_inside:
            self._add_step(op.overload, fakes[0], fakes[1], made)
        return op.hand_back(args, kwargs, results) if op.writes else results

    def add_block(
        self, layer: Interpreter, fn: Any, args: Args, outlines: Sequence[ShapeDtype], draws: bool
    ) -> list[Tensor]:
        """Add a step that is not an op, writes nothing, and returns new tensors."""
        fakes = map_tensors(lambda x: self.fake_of(layer, x), args)
        made = [self._new(outline) for outline in outlines]
        self._note_sources(fakes, made, draws)
        self._add_step(fn, fakes, {}, made)
        results: list[Tensor] = self._wrapped(layer.token, made)
        return results

    def _capture_sizes(self, layer: Interpreter, number: Any) -> None:
        """A subgraph knows only the sizes of its inputs, so add one for each other that it uses."""
        for symbol, size in private.symbols_in(number).items():
            if symbol not in self._sizes:
                self.add_input(under(layer.below, torch.zeros, size, dtype=torch.bool))

    def _evaluate(self, op: Op, args: Args, kwargs: Kwargs) -> Any:
        if op.namespace == NAMESPACE:
            self.spoil("it calls a collective")
        if op.shape_depends_on_values(args) or Tag.data_dependent_output in op.overload.tags:
            self.spoil(f"it needs a tensor's values for {op}")
        written = op.written(args, kwargs) if op.writes else []
        if any(storage_of(x) in self._read_only for x in written):
            self.spoil(f"it writes an operand or a captured tensor with {op}")
        results = self.quietly(lambda: op.overload(*args, **kwargs))
        if not op.is_view:
            self._writes = self._writes or bool(written)
            self._note_sources((args, kwargs), (results, written), op.draws(args, kwargs))
        return results

    def _note_sources(self, operands: Any, results: Any, is_random: bool) -> None:
        known = [self._sources[storage_of(x)] for x in tensors_in(operands)]
        value = frozenset([DRAWS] if is_random else []).union(*(s.value for s in known))
        derivative = frozenset[int]().union(*(s.derivative for s in known))
        self._draws = self._draws or is_random
        for y in tensors_in(results):
            if value and value <= self.numbers and y.dtype is torch.float32:
                self.spoil("it computes a float from a carried int, which a tensor would round")
            sources = Sources(value, derivative if is_differentiable(y) else frozenset())
            self._sources[storage_of(y)] = sources

    def _add_step(self, fn: Any, args: Args, kwargs: Kwargs, results: Any) -> None:
        args, kwargs = map_tensors(lambda x: self._slots[id(x)][0], (args, kwargs))
        slots = [None if id(y) in self._slots else self._new_slot(y) for y in tensors_in(results)]
        modes = torch.is_grad_enabled(), private.is_fwd_grad_enabled()
        self._steps.append(Step(fn, args, kwargs, slots, modes))

    def _new(self, outline: ShapeDtype) -> Tensor:
        shape, dtype, device = outline
        return self.quietly(lambda: torch.empty(shape, dtype=dtype, device=device))

    def _new_slot(self, fake: Tensor) -> Slot:
        return self._slots.setdefault(id(fake), (Slot(len(self._slots)), fake))[0]

    def _wrapped(self, token: Token, fakes: Any) -> Any:
        return self.quietly(lambda: map_tensors(lambda x: mirror(StagedTensor, token, x), fakes))


def stager_for(
    operands: Sequence[Tensor], numbers: Collection[int] = ()
) -> tuple[Stager, list[Tensor]]:
    stager = Stager()
    stager.numbers.update(numbers)
    return stager, [stager.add_input(x) for x in operands]


def process(layer: Interpreter, op: Op, args: Args, kwargs: Kwargs) -> Any:
    stager: Stager = layer.token.state
    if op.namespace == "profiler":
        return layer.below.handlers.process(layer.below, op, args, kwargs)
    if op.name == "lift_fresh":
        # The data of a `torch.tensor(...)` is a constant of the trace around the construct.
        if not owns(layer, args[0]):
            args = (layer.below.handlers.process(layer.below, op, args, kwargs),)
        op = _CLONE
    if op.is_inplace_view:
        if not owns(layer, args[0]) or stager.is_input(args[0].value):
            stager.spoil(f"it reshapes an operand or a captured tensor with {op}")
        return reshape_in_place(layer, op, args, kwargs, process)
    return stager.add_op(layer, op, args, kwargs)


def _refuse_read(layer: Interpreter, tensor: Tensor) -> NoReturn:
    raise Unstageable("it reads a tensor's memory")


def _stage_call(layer: Interpreter, call: FunctionCall, inputs: Args) -> CallResult:
    """A Function stays one step, so that the layers below find its own derivatives."""
    tensors = [i for i, x in enumerate(inputs) if isinstance(x, Tensor)]
    inner, fakes = stager_for([inputs[i] for i in tensors])
    outcomes: list[CallResult] = []

    def forward(*staged: Tensor) -> list[Tensor]:
        given = [staged[tensors.index(i)] if i in tensors else x for i, x in enumerate(inputs)]
        outcomes.append(call.forward(given, [is_differentiable(x) for x in given]))
        return _ends(outcomes[0])

    tape = with_grad_modes(False, False, lambda: inner.stage(forward, fakes))
    if len(inner.inputs) > len(fakes):
        raise Unstageable(f"{call.name} uses a tensor that is not among its arguments")
    step = functools.partial(_run_call, call)
    made = iter(layer.token.state.add_block(layer, step, inputs, tape.outlines, tape.draws))
    outputs, kept = map_tensors(lambda _: next(made), (outcomes[0].outputs, outcomes[0].kept))
    return replace(outcomes[0], outputs=outputs, kept=kept)


def _run_call(call: FunctionCall, *inputs: Any) -> list[Tensor]:
    return _ends(process_call(call, inputs))


def _ends(outcome: CallResult) -> list[Tensor]:
    return list(tensors_in((outcome.outputs, outcome.kept)))


def _tolerant(step: Step) -> Step:
    """A kernel's strides may not be its fake's. Where nothing is written, a copy does as well."""
    is_view = step.fn is aten.view.default or step.fn is aten._unsafe_view.default
    return step._replace(fn=aten.reshape.default) if is_view else step
