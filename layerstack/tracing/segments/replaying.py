"""Answering requests from the tree, with placeholders, and giving those their values."""

from __future__ import annotations

import sys
import threading
import warnings
from collections.abc import Callable, Iterator
from itertools import compress
from typing import Any, TypeVar
from weakref import getweakrefcount

from torch import Generator, Tensor

from layerstack import private
from layerstack.core.placeholder import Placeholder, fill, own_object
from layerstack.core.requests import THREAD, Call
from layerstack.errors import UnsupportedError
from layerstack.graphs.guards import GuardFailed
from layerstack.graphs.symbols import all_hold, carrier
from layerstack.tracing.executable import Executable, Lowering
from layerstack.tracing.replay import Mispredicted
from layerstack.tracing.segments.general import Cursor, agreeing, entering, parts_of, split
from layerstack.tracing.segments.lent import Loans
from layerstack.tracing.segments.numbers import as_input, match_numbers
from layerstack.tracing.segments.spelling import Names, Passengers, build
from layerstack.tracing.segments.state import NO_MODES
from layerstack.tracing.segments.steps import Callback, Compiled, Ending, Key, Step, Tree

T = TypeVar("T")
_NUMPY_WROTE = "NumPy writes the memory of a tensor that it has used"
_UNFORESEEN = "a size or a number does not suit the graph that serves other sizes"


class Unfit(Exception):
    """A graph does not apply after all. The message says why, as a clause."""


class NoEnding(Unfit):
    """No graph gives the tensors that are in use."""


class Spares(dict[str, Any]):
    """The placeholders by name. A reply may name an input too."""

    inputs: dict[str, Tensor]

    def __missing__(self, name: str) -> Tensor:
        return self.inputs[name]


class Replay:
    """A segment whose requests have all been found so far."""

    def __init__(self, tree: Tree, lower: Lowering) -> None:
        self.tree, self.at, self.lower = tree, tree.root, lower
        self.names = Names()
        # By name: the placeholders, and the tensors that stand for draws and changing numbers.
        self.spares = Spares()
        self.spares.inputs = self.names.inputs
        self.retired: list[dict[str, Any] | None] = []
        self.extras: dict[str, Tensor] = {}
        # The transforms that have begun and not ended, outermost first.
        self.open_calls: list[tuple[Call, Passengers]] = []
        # The calls whose functions may be called later, by the length of the path to each.
        self.lasting: dict[int, Call] = {}
        # What it takes to repeat a step: its numbers, and its generators' states before it.
        self.numbers: dict[Step, list[Any]] = {}
        self.states: dict[Step, list[tuple[Generator, Tensor]]] = {}
        self.loans: Loans | None = None
        # The tensor that the latest step reads.
        self.value_read: Tensor | None = None
        # Why the latest step with the right key did not apply.
        self.objection: str | None = None
        self.first: Step | None = None
        self._lifted: dict[str, int | float] = {}
        # Once it answers with copies of steps: where it is among their originals. The first
        # has given the latest step.
        self.cursors: list[Cursor] = []
        self.is_rehearsed = self._has_warned = False
        # What the latest duty has measured, and the values of the cursor that is being tried.
        self._measured: list[int] = []
        self._values: dict[str, Any] = {}

    def take(self, key: Key) -> Step | None:
        """Move on to the step for a request, if there is one, and do its duty."""
        step, numbers = self.at.after.get(key), self.names.numbers
        while step is not None and (step.has_conditions or step.numbers != numbers):
            if self._meets(step, numbers):
                break
            step = step.other
        if step is None:
            return self._take_general(key) if self.tree.general_root.after else None
        self.spares |= step.make_spares() if step.spares is None else step.spares
        self.names.ids |= step.spare_names
        self.at = step
        return step

    def _take_general(self, key: Key) -> Step | None:
        if self.is_rehearsed:
            return None
        cursors, parts = self._general_cursors(), split(key)
        options = entering(cursors, parts, self.names.numbers)
        if self.cursors:
            is_known = any(parts[0] in cursor.step.after for cursor in cursors)
            self.objection = _UNFORESEEN if is_known else "it takes another path"
        for cursor in options:
            if (step := self.take_copy(cursor, key)) is not None:
                self.cursors += agreeing((c for c in options if c is not cursor), step)
                return step
        return None

    def _general_cursors(self) -> list[Cursor]:
        if self.cursors:
            return self.cursors
        cursors = [Cursor(self.tree.general_root, {})]
        for step in self.at.path():
            numbers = self.numbers.get(step, step.numbers)
            cursors = cursors and agreeing(entering(cursors, parts_of(step), numbers), step)
        return cursors

    def take_copy(self, cursor: Cursor, key: Key) -> Step | None:
        """Take a copy of the step that a cursor has entered, and do its duty."""
        self._values, self._measured = cursor.values, []
        if not self._meets(cursor.step, cursor.step.numbers, cursor):
            return None
        settled = cursor.settle(self._measured)
        assert settled is not None
        step = settled.instance(self.at, key, self.names.numbers, self._measured)
        if cursor.step in self.states:
            self.states[step] = self.states.pop(cursor.step)
        self.spares.update(step.make_spares())
        self.names.ids.update(step.spare_names)
        self.at, self.cursors = step, [settled]
        return step

    def follow(self, steps: list[Step]) -> bool:
        """Go on from a rehearsal's steps, which stand for those that have been taken."""
        cursors = [Cursor(self.tree.root, {})]
        for step, taken in zip(steps, self.at.path(), strict=True):
            numbers = self.numbers.get(taken, taken.numbers)
            entered = (cursor.enter(step, parts_of(taken)[1], numbers) for cursor in cursors)
            cursors = agreeing(filter(None, entered), taken)
        self.cursors, self.is_rehearsed = cursors, True
        return bool(cursors)

    def open(self, call: Call, passengers: Passengers) -> None:
        """Note the call whose step has just been taken."""
        self.open_calls.append((call, passengers))
        if call.lasts:
            self.lasting[self.at.length] = call._replace(options=None)

    def reply_in_call(self) -> Any:
        """Build the latest reply of a transform: its result, or the arguments for a callback."""
        reply, objects = self.at.reply, self.open_calls[-1][1].objects
        if type(reply) is Callback:
            reply = reply.arguments
        else:
            self.open_calls.pop()
        return build(reply, self.spares, lambda code: objects[code[1]])

    def _meets(self, step: Step, numbers: list[Any], cursor: Cursor | None = None) -> bool:
        try:
            if step.expected is not None and (name := step.expected.difference()):
                raise Unfit(f"{name} changed")
            if step.needs_no_grads and self.names.has_any_input_grad():
                raise Unfit("it uses .grad")
            if self.at.parent is None:
                self.first = step
            lifted = self._lift(step, numbers) if step.numbers != numbers else None
            if step.lent or step.duty is not None:
                self._unheard(lambda: self._do_duty(step, cursor))
        except Unfit as objection:
            self.objection = str(objection)
            return False
        if lifted is not None:
            self._lifted, self.numbers[step] = lifted, numbers
        for each in () if self.is_rehearsed else step.warnings:  # A rehearsal has given them.
            self._has_warned = True
            warnings.warn_explicit(*each)
        return True

    def _lift(self, step: Step, numbers: list[Any]) -> dict[str, int | float]:
        """Make inputs of the numbers that change. Return all those of the segment, by name."""
        lifted = dict(self._lifted)
        if not match_numbers(step, numbers, lifted):
            raise Unfit("a number changed")
        for name in lifted.keys() - self._lifted.keys():
            self.extras[name] = _tensor_for(name, lifted[name])
        return lifted

    def _do_duty(self, step: Step, cursor: Cursor | None) -> None:
        for name in step.lent:
            self.loans = self.loans or Loans()
            if not self.loans.note_read(name, self.names.inputs[name]):
                raise Unfit(_NUMPY_WROTE)
        if (duty := step.duty) is None:
            return
        states = [(generator, generator.get_state()) for generator in duty.generators]
        try:
            outputs = self._run(duty.compiled(self.lower))
            if cursor is not None and not step.is_read:
                self._measured = [size for x in outputs[len(duty.draws) :] for size in x.shape]
                if cursor.settle(self._measured) is None:
                    raise GuardFailed(0, repr(self._measured))
        except Exception as error:  # The layers will raise it, if it is the function's own.
            for generator, state in states:
                generator.set_state(state)
            if isinstance(error, GuardFailed | Mispredicted):
                raise Unfit("Python sees another value or size of a tensor") from None
            raise Unfit(str(error) if type(error) is Unfit else "an op raises") from None
        if step.is_read:
            self.value_read = outputs[0]
        elif states:
            self.states[step] = states
            self.extras.update(zip(duty.draws, outputs, strict=False))

    def read(self, func: Any, args: Any, kwargs: Any) -> Any:
        """Give the reply of a step that reads a tensor."""
        value, self.value_read = self.value_read, None
        return self._unheard(lambda: func(value, *args[1:], **(kwargs or {})))

    def _unheard(self, fn: Callable[[], T]) -> T:
        """Run `fn` in the state in which the segment began, where no mode sees it."""
        first = self.first
        assert first is not None
        if first.switches.suffices():
            return fn()
        result: T = NO_MODES.run(first.switches.run, fn)
        return result

    def _run(self, compiled: Compiled, is_last: bool = False) -> tuple[Any, ...]:
        assert self.first is not None
        executable, known, extras = compiled.executable, self.names.inputs, self.extras
        if self._values:
            if not all_hold(compiled.conditions, self._values):
                raise Unfit("its compiled code is for other sizes")
            extras = {**extras, **{name: _tensor_for(name, x) for name, x in self._values.items()}}
        inputs = [known[name] if name[0] == "i" else extras[name] for name in compiled.sources]
        if executable.offsets and not executable.takes(inputs):
            raise Unfit("a tensor begins at another place in its memory")
        if self.loans is not None and not self.loans.are_intact():
            raise Unfit(_NUMPY_WROTE)
        try:
            # The steps have given the kernels' warnings, unless they were made with no kernel.
            THREAD.repeats_unseen = not (is_last and executable.is_predicted)
            if executable.is_predicted or self._has_warned:
                run = self.first.for_graphs.run
                return private.with_python_warnings(lambda: run(executable, inputs))
            return self.first.for_graphs.run(executable, inputs)
        finally:
            THREAD.repeats_unseen = False

    # The end of the segment

    def check_inputs(self) -> None:
        """A thread that is still running may write a tensor at any time, so that is no fault."""
        if self.names.is_any_input_written() and threading.active_count() == 1:
            raise UnsupportedError(
                "jit cannot compute what it has put off.",
                "A tensor that it needs has since been written by code that jit cannot hear: "
                "native code, `set_` or another thread.",
                "Make that write before the first transform, or outside the jitted function.",
            )

    def held(self) -> tuple[str, ...]:
        """Name the placeholders that user code still refers to."""
        spares = self.spares
        while True:
            held = tuple(compress(spares, map(_OURS.__lt__, _references(spares))))
            every = spares.values()
            if not any(map(vars, every)) and not any(map(getweakrefcount, every)):
                return held
            # One that only has an attribute or a weak reference must die, as its tensor would.
            marked = [
                name for name in spares if vars(spares[name]) or getweakrefcount(spares[name])
            ]
            if not (dropped := tuple(set(marked).difference(held))):
                return held
            self.give_up(dropped)
            for name in dropped:
                del self.names.ids[id(spares[name])], spares[name]
                for table in filter(None, self.retired):
                    table.pop(name, None)

    def finish(self, lower: Lowering, made: Ending | None = None) -> Executable | None:
        """Fill the placeholders that are in use, by the graph that is returned.

        `made` is the ending of a rehearsal.
        """
        held = self.held()
        ending, (names, steps) = self._ending_for(held, made)
        self.tree.endings.move_to_end(ending)
        if self.cursors:
            makers = {name: step for step in self.at.path() for name in step.made}
            steps = [makers[name] for name in held]
        executable, values = None, {}
        if names:
            executable, values = self._unheard(lambda: self._compute(ending, names, lower))
        with private.no_torch_function():
            for i, name in enumerate(held):
                self._hand_over(name, steps[i], values.pop(name, None))
        return executable

    def _ending_for(self, held: tuple[str, ...], made: Ending | None) -> Any:
        self._values = self.cursors[0].values if self.cursors else {}
        for ending in [made] if made else self.at.endings:
            if (plan := ending.plan(held)) is not None:
                return ending, plan
        is_general = made is None and self.tree.general_root.after
        for cursor in self._general_cursors() if is_general else ():
            for ending in cursor.step.endings:
                if (plan := ending.plan(held)) is not None:
                    self.cursors, self._values = [cursor], cursor.values
                    return ending, plan
        if any(type(self.spares[name]) is not Placeholder for name in held):
            raise Unfit("it keeps a function that vjp or linearize has returned")
        raise NoEnding(
            "it keeps other tensors than before" if self.at.endings else "it ends at a new place"
        )

    def _compute(self, ending: Ending, names: tuple[str, ...], lower: Lowering) -> Any:
        compiled = ending.compiled(names, lower, self.tree)
        values, known, taken = {}, self.names.ids, set()
        for i, value in enumerate(self._run(compiled, is_last=True)):
            values[names[i]] = (
                own_object(value) if id(value) in taken or id(value) in known else value
            )
            taken.add(id(value))
        return compiled.executable, values

    def _hand_over(self, name: str, step: Step, value: Tensor | None) -> None:
        spares, placeholder = self._retire(step), self.spares[name]
        if value is not None and type(placeholder) is Placeholder:
            fill(placeholder, value)
            # The emptied object serves next time, unless native code still has it.
            if spares is not None and not private.is_held_natively(value):
                spares[name], step.spare_names[id(value)] = value, name
                del step.spare_names[id(placeholder)]
                step.spares = spares

    def give_up(self, held: tuple[str, ...]) -> None:
        """Leave some placeholders to the user, so that no later call answers with them."""
        names = set(held)
        for step in self.at.path():
            if not names.isdisjoint(step.made):
                self._retire(step)

    def _retire(self, step: Step) -> dict[str, Any] | None:
        """Have a step make new placeholders. `held` still counts the old table's references."""
        spares, step.spares = step.spares, None
        self.retired.append(spares)
        return spares


def _tensor_for(name: str, number: Any) -> Tensor:
    """Make the graph's input for a changing number, or for a symbol."""
    with private.no_torch_function(), private.no_dispatch():
        return as_input(number) if name[0] == "n" else carrier(number)


def _references(spares: dict[str, Any]) -> Iterator[int]:
    return map(sys.getrefcount, spares.values())


# What that gives for a placeholder that only a replay and its step refer to.
_OURS = next(_references({"": object()})) + 1
