"""The layer that records a branch or a loop's body without computing anything.

It sits on top of the stack and sends nothing on: ops run on fake tensors, so a branch can be staged
whatever the values are. Each tensor from outside that the function uses becomes one more input.
"""

from __future__ import annotations

from collections.abc import Callable, Collection, Sequence
from dataclasses import replace
from functools import partial
from typing import Any, ClassVar, NoReturn, TypeVar

import torch
from torch import Generator, Tensor
from torch.fx import Graph, Node

from layerstack import private
from layerstack.control.bodies import Body, find_sources
from layerstack.control.signatures import Flat
from layerstack.core.generators import HIDDEN, generator_of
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
    picked,
    replaced,
    tensors_in,
)
from layerstack.core.reshaping import reshape_in_place
from layerstack.core.sameness import digest
from layerstack.core.shape_dtype import ShapeDtype
from layerstack.core.stack import grad_modes, run_on, seat, with_grad_modes
from layerstack.core.wrapper import Wrapper, mirror, owns
from layerstack.errors import SourceLine, summary_of, user_line
from layerstack.functions.protocol import CallResult, FunctionCall, process_call
from layerstack.graphs.draws import StagedDraws
from layerstack.graphs.graph import WholeCall, line_of, meta_of, op_in, outputs_of
from layerstack.graphs.outline import outline
from layerstack.graphs.recorder import Recorder
from layerstack.interpreters.vmap.collective_ops import NAMESPACE

T = TypeVar("T")
aten = torch.ops.aten
_CLONE = op_of(aten.clone.default)


class Unstageable(BaseException):
    """The construct must run as Python instead. No `except Exception` of the user's stops this."""

    def __init__(self, reason: str, line: SourceLine | None = None) -> None:
        self.reason, self.line = reason, line or user_line()


class Impure(Unstageable):
    """A loop's functions did other things on its second turn than on its first.

    They have been called for those turns, so `turns` has the graphs to run in their place.
    """

    def __init__(self, turns: list[list[Flat]]) -> None:
        super().__init__("its turns differ")
        self.turns = turns


class StagedTensor(Wrapper):
    """Its value is a fake tensor."""

    outlives_layer: ClassVar[bool] = False

    def like(self, value: Tensor) -> StagedTensor:
        return mirror(StagedTensor, self.token, value)

    def describe(self) -> str:
        return "staged"


class Stager:
    """Stages the functions of one construct. Their graphs share one list of inputs."""

    def __init__(self, operands: Sequence[Tensor] = (), numbers: Collection[int] = ()) -> None:
        """The operands are each function's arguments. Those at `numbers` were Python numbers."""
        # The tensor that each input stands for, and the fake one that the functions get for it.
        self.operands: list[Tensor] = []
        self._inputs: list[Tensor] = []
        self._captured: dict[int, Tensor] = {}
        self._literals: dict[object, Tensor] = {}
        self._numbers, self._sizes = set(numbers), set[object]()
        self._mode, self._recorder = private.running_or_new_fake_mode(), Recorder()
        self._draws = StagedDraws()
        for operand in operands:
            self.add_input(operand)

    def add_input(self, operand: Tensor, like: ShapeDtype | None = None) -> Tensor:
        """Add an input that is like `operand`, or like one of its slices."""
        if operand.layout is not torch.strided:
            raise Unstageable("it uses a sparse tensor")
        like = like or ShapeDtype.of(operand)
        private.share_sizes(self._mode, like.shape)
        fake = self._new(like)
        self._sizes.update(map(private.expression_of, fake.shape))
        self.operands.append(operand)
        self._inputs.append(fake)
        self._on_fakes(lambda: self._recorder.tensors.add_input(fake, "input"))
        return fake

    def stage(self, fn: Callable[..., Sequence[Tensor]], count: int) -> Body:
        """Record `fn`, whose arguments are the first `count` inputs."""

        def run(layer: Interpreter) -> list[Tensor]:
            results = fn(*self._wrapped(layer.token, self._inputs[:count]))
            fakes = [self._fake_of(layer, y) for y in results]
            # A replay reads each symbol from an input that has just that for a size.
            shapes = [] if private.is_faking() else [tuple(x.shape) for x in self._inputs]
            for size in leaves_in(torch.SymInt, shapes):
                self._capture_sizes(layer, size)
            return fakes

        layer = Interpreter.custom(
            CustomInterpreterMeta("staged branch"),
            process=self._process,
            send_to_next=self._process,
            unwrap=lambda *_: _refuse("it reads a tensor's memory"),
            process_call=self._process_call,
            process_construct=self._process_construct,
            is_recording=lambda _: True,
            stop_recording=lambda _, reason: _refuse(reason),
            # Layers below may differentiate the graph, so those above must stay differentiable.
            traits=Traits(follows_ops=True, needs_calls=True, forward_mode=True),
        )
        try:
            results = self._draws.run(lambda: seat(layer, run))
        except Exception as error:  # Python control flow will raise it, if it is real.
            raise Unstageable(f"with no values it raises {summary_of(error)}") from error
        self._check_draws()
        graph, self._recorder = self._recorder.finish(results), Recorder()
        self._on_fakes(lambda: [self._recorder.tensors.add_input(x, "input") for x in self._inputs])
        sources = find_sources(graph)
        for node, (value, _) in sources.items():
            if value and value <= self._numbers and meta_of(node).dtype is torch.float32:
                reason = "it computes a float from a carried int, which a tensor would round"
                raise Unstageable(reason, line_of(node))
        return Body(graph, [sources[y] for y in outputs_of(graph)])

    def stage_loop(self, functions: Sequence[Flat], count: int, twice: bool) -> tuple[Body, ...]:
        """Record a loop's functions. With `twice`, make sure that a second turn is the same."""
        turns = self._draws.run(
            lambda: [[self.stage(fn, count) for fn in functions] for _ in range(1 + twice)]
        )
        self._check_draws()
        if [outline(body.graph) for body in turns[0]] != [outline(b.graph) for b in turns[-1]]:
            captured = self.operands[count:]

            def closed(body: Body) -> Flat:
                return lambda *inputs: body(*inputs, *captured)

            raise Impure([list(map(closed, bodies)) for bodies in zip(*turns, strict=True)])
        if twice and self._numbers:
            for body in turns[0]:
                _check_numbers(body.graph, self._numbers)
        return tuple(turns[0])

    def _check_draws(self) -> None:
        if self._draws.is_disturbed:
            raise Unstageable("it seeds a generator, or puts one back")

    def _note_draws(self, node: Node, generators: Sequence[Generator]) -> None:
        node.meta["generators"] = generators
        for generator in generators:
            self._draws.note(generator)

    # Ops

    def _process(self, layer: Interpreter, op: Op, args: Args, kwargs: Kwargs) -> Any:
        if op.namespace == "profiler":
            return layer.below.handlers.process(layer.below, op, args, kwargs)
        if op.name == "lift_fresh":
            # The data of a `torch.tensor(...)` is a constant of the trace around the construct.
            if not owns(layer, args[0]):
                args = (self._literal(layer.below, op, args[0]),)
            op = _CLONE
        if op.is_inplace_view:
            if not owns(layer, args[0]) or any(args[0].value is x for x in self._inputs):
                raise Unstageable(f"it reshapes an operand or a captured tensor with {op}")
            return reshape_in_place(layer, op, args, kwargs, self._process)
        fakes = self._fake_of(layer, (args, kwargs))
        for number in leaves_in(torch.SymInt | torch.SymFloat, fakes):
            self._capture_sizes(layer, number)
        if op.is_composite:
            results = self._run_composite(layer, op, args, kwargs)
        else:
            results = self._wrapped(layer.token, self._run_primitive(op, *fakes))
        return op.hand_back(args, kwargs, results) if op.writes else results

    def _literal(self, below: Interpreter, op: Op, data: Tensor) -> Tensor:
        """Equal data is one input, so that two graphs of a pure function come out equal."""
        with private.no_torch_function(), private.no_dispatch():
            is_real = type(data) is Tensor and not data.is_meta
            key = (ShapeDtype.of(data), digest(data.tolist())) if is_real else object()
        if key not in self._literals:
            self._literals[key] = below.handlers.process(below, op, (data,), {})
        return self._literals[key]

    def _run_primitive(self, op: Op, args: Args, kwargs: Kwargs) -> Any:
        if op.namespace == NAMESPACE:
            raise Unstageable("it calls a collective")
        if op.shape_depends_on_values(args) or op.reads_values:
            raise Unstageable(f"it needs a tensor's values for {op}")
        if op.writes and any(map(self._recorder.tensors.inputs_sharing, op.written(args, kwargs))):
            raise Unstageable(f"it writes an operand or a captured tensor with {op}")
        results = self._on_fakes(lambda: op.overload(*args, **kwargs))
        node = self._record(op.overload, args, kwargs, results)
        if op.draws(args, kwargs):
            if (generator := generator_of(op, args, kwargs)) is None:
                raise Unstageable(HIDDEN)
            self._note_draws(node, [generator])
        return results

    def _run_composite(self, layer: Interpreter, op: Op, args: Args, kwargs: Kwargs) -> Any:
        """Record the op's parts, which tell what it writes and draws, and mark them as one call."""

        def nodes_of(tensors: Any) -> Any:
            return map_tensors(self._recorder.tensors.node_of, self._fake_of(layer, tensors))

        (values, options), start = nodes_of((args, kwargs)), self._recorder.last_node()
        results = under(layer, op.run_composite, *args, **kwargs)
        tensors = nodes_of(list(tensors_in((args, kwargs, results))))
        parts = list(self._recorder.nodes_after(start))
        whole = WholeCall(op.overload, values, options, grad_modes(), parts, tensors)
        for part in parts:
            part.meta["whole"] = whole
        return results

    def _capture_sizes(self, layer: Interpreter, number: Any) -> None:
        """A graph knows only the sizes of its inputs, so any other size gets an input."""
        private.share_sizes(self._mode, [number])
        for symbol, size in private.symbols_in(number).items():
            if symbol not in self._sizes:
                self.add_input(run_on(layer.below, partial(torch.zeros, size, dtype=torch.bool)))

    # Functions and constructs. Each stays one node, so that the layers below can apply its rules.

    def _process_call(self, layer: Interpreter, call: FunctionCall, inputs: Args) -> CallResult:
        tensors = [i for i, x in enumerate(inputs) if isinstance(x, Tensor)]
        inner, outcomes = Stager(picked(inputs, tensors)), list[CallResult]()

        def forward(*staged: Tensor) -> list[Tensor]:
            given = replaced(inputs, tensors, staged)
            outcomes.append(call.forward(given, [is_differentiable(x) for x in given]))
            return _tensors_made(outcomes[0])

        def repeat(*inputs: Any) -> list[Tensor]:
            return _tensors_made(process_call(call, inputs))

        body = with_grad_modes(False, False, lambda: inner.stage(forward, len(tensors)))
        if len(inner.operands) > len(tensors):
            raise Unstageable(f"{call.name} uses a tensor that is not among its arguments")
        repeat.__name__ = call.name
        made = iter(self._add_block(layer, repeat, inputs, body, foreign=True, forward=body))
        outputs, kept = map_tensors(lambda _: next(made), (outcomes[0].outputs, outcomes[0].kept))
        return replace(outcomes[0], outputs=outputs, kept=kept)

    def _process_construct(self, layer: Interpreter, construct: Any, operands: Args) -> Any:
        return self._add_block(layer, construct, operands, construct, foreign=construct.is_foreign)

    def _add_block(
        self, layer: Interpreter, target: Any, args: Args, like: Any, **meta: Any
    ) -> Any:
        """Add a call that writes nothing, and whose results and draws are those of `like`."""
        results = [self._new(y) for y in like.returns]
        node = self._record(target, self._fake_of(layer, args), {}, results)
        node.meta.update(draws=like.draws, **meta)
        self._note_draws(node, like.generators)
        return self._wrapped(layer.token, results)

    # Fake tensors

    def _record(self, target: Any, args: Args, kwargs: Kwargs, results: Any) -> Node:
        node = self._on_fakes(lambda: self._recorder.record(target, args, kwargs, results))
        node.meta["grad_modes"] = grad_modes()
        return node

    def _fake_of(self, layer: Interpreter, values: Any) -> Any:
        """Put fakes in place of the tensors in `values`, capturing those from outside."""

        def fake(tensor: Tensor) -> Tensor:
            if isinstance(tensor, Wrapper) and tensor.token is layer.token:
                return tensor.value
            if id(tensor) not in self._captured:
                self._captured[id(tensor)] = self.add_input(tensor)
            return self._captured[id(tensor)]

        return map_tensors(fake, values)

    def _new(self, like: ShapeDtype) -> Tensor:
        return self._on_fakes(lambda: torch.empty(like.shape, dtype=like.dtype, device=like.device))

    def _wrapped(self, token: Token, fakes: Any) -> Any:
        return self._on_fakes(lambda: map_tensors(lambda x: mirror(StagedTensor, token, x), fakes))

    def _on_fakes(self, fn: Callable[[], T]) -> T:
        """Run `fn` where the mode of fake tensors sees it, and nothing else does."""
        return private.with_only(self._mode, SavedKeys.of_thread().front, fn)


def _check_numbers(graph: Graph, numbers: set[int]) -> None:
    """Refuse a body in which a tensor does not act as the Python number that it stands for."""
    sources, growing = find_sources(graph), set[Node]()
    derived = {node for node, (value, _) in sources.items() if value and value <= numbers}
    for node in sources:
        op, dtype = op_in(node), meta_of(node).dtype
        ours = [x for x in leaves_in(Node, (node.args, node.kwargs)) if x in derived]
        if op is None or not any(meta_of(x).dtype is dtype for x in ours):
            continue
        others = {meta_of(x).dtype for x in node.all_input_nodes if x not in derived}
        if others - {torch.bool} and dtype not in others | {torch.bool}:
            raise Unstageable(f"a carried number would make a result {dtype}", line_of(node))
        is_count = op.name not in ("mul", "pow", "__lshift__") and len(ours) == 1
        if node in derived and dtype is torch.int64 and (not is_count or ours[0] in growing):
            growing.add(node)
    for i, node in enumerate(outputs_of(graph)):
        if i in numbers and node in growing:
            raise Unstageable("a carried int could outgrow 64 bits", line_of(node))


def _refuse(reason: str) -> NoReturn:
    raise Unstageable(reason)


def _tensors_made(outcome: CallResult) -> list[Tensor]:
    return list(tensors_in((outcome.outputs, outcome.kept)))
