"""Answering requests with the real layers, and writing down the steps and their graph."""

from __future__ import annotations

import contextvars
import functools
import weakref
from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar

import torch
from torch import Tensor
from torch.fx import Node

from layerstack import private
from layerstack.core.aliases import notes_of
from layerstack.core.interpreter import Interpreter
from layerstack.core.mode_stack import with_function_mode
from layerstack.core.modes import user_front
from layerstack.core.ops import Args, Kwargs, leaves_in, tensors_in
from layerstack.core.placeholder import as_called, with_real_tensors
from layerstack.core.ragged import Ragged
from layerstack.core.requests import THREAD, Call, Closure
from layerstack.core.scoped import with_values_of
from layerstack.core.shape_dtype import TensorMeta
from layerstack.core.stack import PYTHON_API, current_stack, seat
from layerstack.core.wrapper import Wrapper, innermost, without_dead_wrappers
from layerstack.errors import user_line
from layerstack.graphs import guards
from layerstack.graphs.graph import draws
from layerstack.graphs.guarded import Cause
from layerstack.graphs.hollow import Hollow
from layerstack.graphs.python_api import guard_sizes
from layerstack.graphs.symbols import example_of
from layerstack.graphs.tensors import Untraceable, check_relations, is_followed, is_plain
from layerstack.interpreters.vmap.queries import is_mapped
from layerstack.tracing.layer import recording_layer
from layerstack.tracing.segments import exact, keys, recording, settings
from layerstack.tracing.segments.calls import KINDS, Kind, changes_state, name_of
from layerstack.tracing.segments.general import split
from layerstack.tracing.segments.heeding import tables_heeded
from layerstack.tracing.segments.numbers import Lifted
from layerstack.tracing.segments.recording import Cut, Recording, SegmentRecorder
from layerstack.tracing.segments.spelling import Break, Names, Passengers, spell_reply
from layerstack.tracing.segments.state import NO_MODES, Modes, Switches, function_modes
from layerstack.tracing.segments.steps import Callback, Duty, Ending, Key, Step, Tree
from layerstack.tracing.unwritten import check_all_written

T = TypeVar("T")
MAX_STEPS = 50_000
# A recorded transform takes several times as many of Python's frames as a plain one.
MAX_NESTED = 6
_TRANSFORM_LENGTH = 256
INTERRUPTED = "it is interrupted"
# Those that a placeholder can have.
_LAYOUTS = torch.strided, torch.sparse_coo
_SCALARS: Any = (int, float, complex, str)


class _Running(NamedTuple):
    """How the library has called a function. Around a Function's methods it adds to both."""

    modes: Modes
    context: contextvars.Context


class Live:
    """A segment that runs under the layers. Once it is *spoiled* it goes on, but is not kept."""

    # False in a rehearsal.
    has_values = True
    _process = staticmethod(recording.process)

    def __init__(
        self, tree: Tree, names: Names, heard: Modes, recorder: SegmentRecorder | None = None
    ) -> None:
        """`heard` are the modes that user code gets in a callback."""
        self.names, self._tree, self._heard = names, tree, heard
        self.spoiled: Cause | None = None
        # Whether it is spoiled in a way that the next call will not avoid.
        self.is_hopeless = self._has_found_break = False
        self.steps: list[Step] = []
        # The callbacks that are running, outermost first.
        self.callbacks: list[_Running] = []
        # The tensors and closures that the replies have named.
        self.made: weakref.WeakValueDictionary[str, Any] = weakref.WeakValueDictionary()
        # Set by `catch_up`: the step whose request comes next, with its numbers.
        self.repeating: tuple[Step, list[Any]] | None = None
        with private.no_dispatch():
            self.recorder = recorder or SegmentRecorder()
        self.recording = Recording(self.recorder.graph, tree.is_exact)
        self._layer = recording_layer(
            self.recorder, exact.process if tree.is_exact else self._process, tree.is_exact
        )
        # The step of the tree that has had the same keys, and so shows which numbers change.
        self.known: Step | None = tree.root
        # The inputs whose memory NumPy may write.
        self.lent: set[str] = set()
        self.lifted = Lifted()
        self._watches: list[Any] = []
        # Most steps share their settings, by whose id these go, and heed the same tables.
        self._expected: dict[tuple[int, ...], settings.Expected] = {}
        self._lookout = exact.Lookout() if tree.is_exact else None
        self._count = self._input_count = 0
        self._step: Step
        # Whether a request has had no reply yet. Otherwise, only Ctrl-C leaves one so.
        self._is_unanswered = False
        # The last node before the open step, and the last that the recording has taken in.
        self._last_node: Node | None = None
        self._last_taken: Node | None = None
        self._start, self._urgent = 0, list[Node]()

    def spoil(self, reason: str) -> None:
        self.spoiled = self.spoiled or Cause(reason, user_line())
        self.recorder.refuse(reason)
        # The recorder becomes the floor, so that the rest runs just as it would with no `jit`.
        for seated in self._layer.token.seats:
            floor = seated.below
            seated.key, seated.meta, seated.handlers = floor.key, floor.meta, floor.handlers
            seated.level = 0
        for running in self.callbacks:
            _renumber(running.modes.dispatch[-1].layer)

    def spell(self, spell: Callable[[Names], Key]) -> Key:
        """Spell the next request."""
        if self._is_unanswered:
            self.spoil(INTERRUPTED)
        self._is_unanswered = True
        return spell(self.names)

    def withdraw(self) -> None:
        """Note that the request which was spelled ends the segment, and gets no step."""
        self._is_unanswered = False

    # Requests

    def op(self, kind: Kind, func: Any, args: Args, kwargs: Kwargs, key: Key | None) -> Any:
        """Make a call of torch's. The tensors are real."""
        self._open(lambda: key)
        looks: list[Any] = []

        def look() -> list[Any]:
            found = [_geometry_of(x) for x in tensors_in((args, kwargs))]
            return [*found, _is_tracked(args[0])] if func is Tensor.requires_grad_ else found

        def call() -> Any:
            looks.extend(look())
            if (
                kind is Kind.READ
                and not self.has_values
                and _value_to_read(name_of(func), args[0]) is not None
            ):
                return None
            guard_sizes(self.recorder, func, args, kwargs)
            result = self._with_varying_numbers(func, args, kwargs)
            return as_called(func, args)(*args, **kwargs) if result is NotImplemented else result

        def finish(result: Any) -> Any:
            if looks != look():
                raise Break(f"{name_of(func)} changes the shape or the flags of a tensor in place")
            return self._finish_op(kind, func, args, result)

        return self._serve(call, finish)

    def exchange(self, call: Call, passengers: Passengers, key: Key | None) -> Any:
        """Make a call of the library's."""
        self._open(lambda: key)
        maker, live = len(self.steps) + 1, weakref.ref(self)
        given, own = call.functions, None if call.lasts else passengers

        def stand_in(position: int, function: Any) -> Any:
            def callback(*args: Any, **kwargs: Any) -> Any:
                if (run := live()) is None or not run._is_serving():
                    return function(*args, **kwargs)
                return run._call_back(function, (maker, position), own, args, kwargs)

            return functools.update_wrapper(callback, function, updated=())

        functions = [stand_in(i, each) if callable(each) else each for i, each in enumerate(given)]
        return self._serve(
            lambda: call.entry(functions, with_real_tensors(call.options), call.arguments),
            lambda result: self._close(spell_reply(result, self._name, passengers.in_results())),
        )

    def _is_serving(self) -> bool:
        """Whether a callback would be the reply of a step."""
        if self._is_unanswered and user_front() is None:
            self.spoil("the library calls a function where no layer sees it")
        return self.spoiled is None and self._is_unanswered

    def _call_back(
        self,
        function: Callable[..., Any],
        place: tuple[int, int],
        passengers: Passengers | None,
        args: Args,
        kwargs: Kwargs,
    ) -> Any:
        running, switches = _Running(Modes.here(), contextvars.copy_context()), Switches.here()

        def close() -> None:
            code = spell_reply(
                (args, kwargs), self._name, passengers.positions if passengers else {}
            )
            is_dual = any(layer.traits.uses_forward_ad for layer in current_stack())
            self._step.defers_writes |= any(layer.traits.defers_writes for layer in current_stack())
            self._close(Callback(*place, code, switches, is_dual))

        def run() -> Any:
            before, call = Switches.here(), functools.partial(function, *args, **kwargs)
            result = self._lookout.run(call) if self._lookout else call()
            if Switches.here() != before:
                self.spoil("a transformed function leaves grad mode or autocast changed")
            self._open(
                lambda: self.spell(lambda names: keys.key_of_return(names, passengers, result))
            )
            return result

        self._attempt(close)
        depth = len(self.callbacks)
        try:
            self.callbacks.append(running)
            THREAD.warnings = None
            return self._heard.run(run)
        except BaseException as error:
            self.spoil(f"{type(error).__name__} leaves a transformed function")
            raise
        finally:
            del self.callbacks[depth:]

    def observed(self, fn: Callable[[], T]) -> T:
        """In a spoiled segment, make a call as the library would see it with no `jit`."""
        modes, context = self.callbacks[-1]
        present = function_modes()
        for mode in modes.function:
            if mode is not PYTHON_API and mode not in present:
                fn = functools.partial(with_function_mode, mode, fn)
        return with_values_of(context, fn)

    def _serve(self, call: Callable[[], T], finish: Callable[[T], Any]) -> T:
        """Run `call` as user code would, but unheard."""

        def run(_: Any = None) -> T:
            result = call()
            self._attempt(lambda: finish(result))
            return result

        outer = THREAD.on_unrepeatable
        try:
            THREAD.on_unrepeatable = self.spoil
            if self.callbacks:
                modes, context = self.callbacks[-1]
                return with_values_of(context, lambda: modes.run(run))
            return NO_MODES.run(lambda: seat(self._layer, run))
        except BaseException as error:
            self.spoil(f"a call raises {type(error).__name__}")
            raise
        finally:
            THREAD.on_unrepeatable, THREAD.warnings = outer, None

    def _attempt(self, note: Callable[[], Any]) -> None:
        if self.recorder.refusal:
            self.spoiled = self.spoiled or self.recorder.refusal
            self.spoil(self.spoiled.reason)
        if self.spoiled is None:
            try:
                with private.no_torch_function(), private.no_dispatch():
                    note()
            except (Break, Untraceable) as reason:
                self.spoil(str(reason))

    # Steps

    def _open(self, spell: Callable[[], Key | None]) -> None:
        if self.spoiled is not None:
            return
        try:
            key = self.repeating[0].key if self.repeating else spell()
        except Break as reason:
            self.spoil(str(reason))
            return
        assert key is not None
        self._is_unanswered = True
        parent = self.steps[-1] if self.steps else self._tree.root
        if self.repeating:
            old, numbers = self.repeating
            step = self._step = Step(parent, key, old.line)
            step.switches, step.settings = old.switches, old.settings
            step.numbers, step.input_count = numbers, old.input_count
            self.known, self.repeating = old, None
        else:
            step = self._step = Step.requested(parent, key, self.names)
            self.known = self.known and self.known.after.get(key)
        if not self.callbacks:
            step.outer_length += 1 if key[0] in KINDS else _TRANSFORM_LENGTH
        THREAD.warnings = step.warnings
        self._attempt(self._begin)

    def _begin(self) -> None:
        step, recorder = self._step, self.recorder
        if self.steps and (
            name := settings.changed(self.steps[0].settings, step.settings, settings.FIXED)
        ):
            raise Break(f"{name} changes inside a transform")
        if self._tree.is_exact and step.switches.is_inference:
            raise Break("it makes inference tensors")
        if len(self.callbacks) > MAX_NESTED:
            raise Break(f"it nests more than {MAX_NESTED} transforms")
        if step.length > MAX_STEPS:
            raise Break(f"one transform makes more than {MAX_STEPS} calls")
        for i in range(self._input_count, step.input_count):
            tensor = self.names.inputs[f"i{i}"]
            if recorder.tensors.is_in_made_memory(tensor):
                raise Break("it gets at a tensor's memory with no call")
            self.recording.sources[recorder.tensors.add_input(tensor, "input")] = f"i{i}"
            if private.is_foreign(tensor):
                self.lent.add(f"i{i}")
                if self._tree.is_exact and tensor.nbytes > exact.MAX_KEPT_BYTES:
                    raise Break("it would have to copy memory that NumPy may write")
        self._input_count, self._start, self._urgent = step.input_count, self.recording.mark(), []
        self._last_node = self._last_taken = recorder.last_node()
        recorder.begin_step()

    def _with_varying_numbers(self, func: Any, args: Args, kwargs: Kwargs) -> Any:
        """Make the call with a tensor for each number that has had another value here."""
        step, known = self._step, self.known
        if self.spoiled or known is None or not step.numbers:
            return NotImplemented
        if self._tree.is_exact and not exact.lifts_exactly(func, args, kwargs):
            return NotImplemented

        def add_input(tensor: Tensor, name: str) -> None:
            self.recording.sources[self.recorder.tensors.add_input(tensor, name)] = name

        return self.lifted.call(func, args, kwargs, known.numbers, step, add_input)

    def _finish_op(self, kind: Kind, func: Any, args: Args, result: Any) -> None:
        name, nodes = name_of(func), self._new_nodes()
        if kind is Kind.READ and (value := _value_to_read(name, args[0])) is not None:
            return self._close(None, self.recorder.tensors.node_of(value))
        is_guarded = any(node.target is guards.guard for node in nodes)
        is_python = next(leaves_in(_SCALARS, result), None) is not None
        if (kind is Kind.READ or (is_python and kind is not Kind.QUERY)) and not is_guarded:
            raise Break(f"it calls {name}, whose result no graph can check")
        if name == "grad" and kind is Kind.QUERY:
            if result is not None or self.names.has_any_input_grad():
                raise Break("it uses .grad")
            self._step.needs_no_grads = True
        elif name in ("grad", "requires_grad_"):
            if any(x.requires_grad for x in self.names.inputs.values()):
                raise Break(f"it calls {name} while a tensor from outside requires grad")
        elif not nodes and changes_state(name, result):
            raise Break(f"it calls {name}, which changes a tensor with no op")
        return self._close(spell_reply(result, self._name, {}))

    def _new_nodes(self) -> list[Node]:
        return list(self.recorder.nodes_after(self._last_node))[::-1]

    def _take_in(self) -> None:
        """Hand the open step's latest nodes to the recording."""
        if not self.recorder.tensors.inputs.keys() <= self.recording.sources.keys():
            raise Break("it uses a tensor that no call was given")
        nodes = list(self.recorder.nodes_after(self._last_taken))[::-1]
        is_transformed = bool(self.callbacks) or self._step.key[0] not in KINDS
        self._urgent += self.recording.add_step(nodes, self._step.line, is_transformed)
        self._last_taken = self.recorder.last_node()

    def cut_so_far(self, outputs: list[Node]) -> Cut:
        """In the middle of a step, find what some nodes need."""
        self._take_in()
        return self.recording.cut(outputs)

    def _close(self, reply: Any, read: Node | None = None) -> None:
        """End the step that is open. With `read`, the reply is made from that node's value."""
        step, recorder, graph = self._step, self.recorder, self.recording
        recorder.end_step()
        if recorder.written:
            raise Break("it writes a tensor from outside")
        self._take_in()
        start, nodes, urgent = self._start, self._new_nodes(), self._urgent
        layer = self.callbacks[-1].modes.dispatch[-1].layer if self.callbacks else None
        if graph.is_exact:
            graph.check_draws(exact.MAX_KEPT_BYTES)
        elif any(map(draws, nodes)) and not _is_under_grad(layer):  # Autograd keeps masks anyway.
            graph.check_draws()
        if self.steps and settings.changed(
            self.steps[0].settings, step.settings, settings.AT_RUN_TIME
        ):
            graph.run_under(settings.Expected(step.settings, settings.AT_RUN_TIME), nodes)
        drawn = [node for node in nodes if node in graph.sources]
        checked: list[Any] = [n.args for n in urgent if n.target is guards.guard and read is None]
        shapes = {x.args[0]: shape for x, shape, _ in checked if x.target is guards.shape_of}
        if read is not None or urgent:
            outputs = [*drawn, *shapes] if graph.symbols else drawn
            cut = (
                graph.cut(outputs, urgent, start) if read is None else graph.cut([read], (), start)
            )
            graph.charge(cut)
            step.duty = Duty(cut, [graph.sources[n] for n in drawn], list(set(recorder.used)))
        step.reply, step.is_read = reply, read is not None
        step.depth = len(self.callbacks) + (type(reply) is Callback)
        step.outcomes = tuple(
            repr(seen) for x, seen, _ in checked if x.target is not guards.shape_of
        )
        step.measured = tuple(example_of(size) for shape in shapes.values() for size in shape)
        step.lent = sorted(self.lent & graph.inputs_read_by(nodes)) if self.lent else ()
        if tables := tables_heeded(step, nodes):
            key = id(step.settings), *map(id, tables)
            step.expected = self._expected.get(key) or settings.Expected(step.settings, *tables)
            self._expected[key] = step.expected
        if not self.steps:
            step.for_graphs = settings.Expected(step.settings, settings.AT_RUN_TIME, settings.FIXED)
        step.has_conditions = any(
            (step.expected, step.duty, step.lent, step.warnings, step.needs_no_grads)
        )
        self.steps.append(step)
        self._is_unanswered = False

    def _name(self, made: Tensor | Closure) -> str:
        made = with_real_tensors(made)  # After a miss, a transform may hand on a placeholder.
        name = self.names.ids.get(id(made))
        if name is None:
            is_tensor = isinstance(made, Tensor)
            if isinstance(made, Tensor) and (made.layout not in _LAYOUTS or made.is_nested):
                raise Break("it makes a nested tensor, or a sparse one that is not COO")
            name, self._count = f"t{self._count}", self._count + 1
            self._step.made[name] = TensorMeta.of(made) if is_tensor else None
            if is_mapped(made) and not self._tree.is_exact:
                self._step.mapped[name] = None
            self.made[name] = made
            if self._lookout and self.callbacks and type(made) is Tensor:
                self._lookout.has_plain_tensors = True
            self.introduce(made, name)
        return name

    def introduce(self, made: Any, name: str) -> None:
        """Have requests spell an object by this name, for as long as it lives."""
        self.names.ids[id(made)] = name
        self._watches.append(
            weakref.ref(made, functools.partial(dict.pop, self.names.ids, id(made)))
        )

    # The end of the segment

    def finish(self) -> Ending | None:
        """Add the steps to the tree, with an ending that gives the tensors which are in use."""
        if self._is_unanswered or not self.steps:
            self.spoil(INTERRUPTED)
        if self.names.is_any_input_written():
            self.spoil("a tensor that it has used is written with no call")
        if self._lookout and (reason := self._lookout.objection()):
            self.spoil(reason)
        self._attempt(self._add_ending)
        self.is_hopeless = self.spoiled is not None and not self._has_found_break
        return None if self.spoiled else next(reversed(self._tree.endings))

    def forget(self) -> None:
        """Drop the weak references, with which `swap_tensors` would refuse a tensor."""
        tensors = self.recorder.tensors
        for table in (self.made, self._watches, tensors.known, tensors.inputs):
            table.clear()

    def keep_until(self, key: Key) -> None:
        """Add the steps before one that has spoiled the segment, and mark that as a break."""
        last = self._tree.add(self.steps)
        last.add_break(split(key)[0])
        self._has_found_break = True
        if last.parent is not None and not last.endings:  # An empty one, to be evicted by.
            self._tree.add_ending(Ending(last, self.recording, {}))

    def _add_ending(self) -> None:
        table, self._last_node = self.recorder.tensors, self.recorder.last_node()
        nodes: dict[str, Node | None] = {}
        for name, made in list(self.made.items()):
            # A stored tensor of a layer's would look different, so an exact graph gives none.
            if isinstance(made, Tensor) and not (self._tree.is_exact and isinstance(made, Wrapper)):
                value = plain_value(made)
                nodes[name] = None if value is None else table.node_of(value)
        self.recording.add_step(self._new_nodes(), self.steps[-1].line)
        if not table.inputs.keys() <= self.recording.sources.keys():
            raise Break("it keeps a tensor that no call has made")
        check_all_written(self.recorder.graph)
        check_relations(filter(None, nodes.values()))
        self._tree.add_ending(Ending(self._tree.add(self.steps), self.recording, nodes))


def _is_under_grad(layer: Interpreter | None) -> bool:
    while layer is not None and layer.level and not layer.traits.reverse_mode:
        layer = layer.below
    return layer is not None and layer.level > 0


def _renumber(layer: Interpreter) -> int:
    layer.level = layer.level and _renumber(layer.below) + 1
    return layer.level


def plain_value(tensor: Tensor) -> Tensor | None:
    """Return what a tensor is once all transforms have ended, unless it has escaped from one."""
    value = without_dead_wrappers(tensor)
    return value if is_followed(value) and notes_of(value).stand_in is None else None


def _geometry_of(tensor: Tensor) -> Any:
    """Return what a placeholder shows of a tensor."""
    with private.no_torch_function():
        tensor = tensor.padded if type(tensor) is Ragged else tensor
        strides = tensor.stride() if tensor.layout is torch.strided else ()
        return [*map(example_of, (*tensor.shape, *strides))]


def _is_tracked(tensor: Tensor) -> bool:
    """Whether it is a leaf of plain autograd. Functionalize may have to run ops to tell."""
    with private.no_torch_function():
        plain = innermost(tensor.padded if type(tensor) is Ragged else tensor)
        return plain.is_leaf and plain.requires_grad


def _value_to_read(name: str, tensor: Tensor) -> Tensor | None:
    """Return the plain tensor that gives the same reply, if there is one."""
    shows_history = name == "__repr__" or (name == "__format__" and tensor.ndim > 0)
    if is_mapped(tensor) or (
        shows_history and (tensor.requires_grad or type(tensor) not in (Tensor, Hollow))
    ):
        return None
    while isinstance(tensor, Wrapper) and tensor.writes_value:
        tensor = tensor.value
    return tensor if is_plain(tensor) else None
