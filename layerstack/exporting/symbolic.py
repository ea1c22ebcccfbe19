"""Recording a function on fake tensors, whose sizes may be symbols.

NOTE [Two traces]
`torch.export` records above autograd, where the layers have yet to act. So the function is first
recorded by `make_fx`, beneath the whole stack, on the symbolic inputs that `torch.export` makes of
`dynamic_shapes`. That flat graph is then exported like any module, with its weights named, and with
all that the first trace assumed about sizes assumed again.

Fake tensors have no values. When Python asks for one, the graph so far is run on the example to
find it, and a check is added that fails for any other.
"""

from __future__ import annotations

import os
import threading
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Generator, SymFloat, SymInt, Tensor, nn
from torch.fx import Interpreter, Node
from torch.overrides import TorchFunctionMode

from layerstack import private
from layerstack.core.ops import Args, Kwargs, leaves_in, map_leaves, map_tensors, op_of, tensors_in
from layerstack.core.stack import with_grad_modes
from layerstack.errors import SourceLine, UnsupportedError, user_line
from layerstack.exporting.eager import UndoMode
from layerstack.exporting.own_draws import OwnDraws
from layerstack.inspecting.metadata import FAILED_CHECK
from layerstack.inspecting.quantized import unpacked
from layerstack.ordinary.constructors import assemble

aten = torch.ops.aten
_READS = (aten.is_nonzero.default, aten._local_scalar_dense.default, aten.item.default)
_SYMBOLS: Any = (SymInt, SymFloat)
_DATA_PLACES = {torch.tensor: 0, torch.as_tensor: 0, Tensor.new_tensor: 1}


class Place(NamedTuple):
    """Where an op comes from."""

    line: SourceLine | None
    # The name and class of each module that was running, outermost first.
    modules: tuple[tuple[str, str], ...]


class Check(NamedTuple):
    line: SourceLine | None
    what: str


class _Evaluator(Interpreter):
    """Runs a growing graph on the example, as far as it has come."""

    def __init__(self, inputs: Sequence[Tensor], draws: OwnDraws) -> None:
        tracer = private.tracer()
        super().__init__(tracer.root, garbage_collect_values=False, graph=tracer.graph)
        self.args_iter, self._draws = iter(inputs), draws
        self._copies: dict[int, Any] = {}
        self.varying: set[Node] = set()

    def get_attr(self, target: Any, args: Any, kwargs: Any) -> Any:
        value = self.fetch_attr(target)
        if isinstance(value, Tensor) and id(value) not in self._copies:
            self._copies[id(value)] = value.detach().clone()  # The graph may write it.
        return self._copies.get(id(value), value)

    def call_function(self, target: Any, args: Any, kwargs: Any) -> Any:
        if private.is_overload(target) and op_of(target).is_random:
            return self._draws.around(lambda: target(*args, **kwargs))
        return target(*args, **kwargs)

    def value_of(self, node: Node) -> Any:
        def run() -> None:
            for each in self.graph.nodes:
                if each not in self.env:
                    self.env[each] = self.run_node(each)
                    if each.op != "get_attr" and not self._is_fixed(each):
                        self.varying.add(each)

        with private.no_torch_function():
            private.with_no_modes(lambda: with_grad_modes(False, False, run))
        return self.env[node]

    def _is_fixed(self, node: Node) -> bool:
        sources = node.all_input_nodes
        return bool(sources) and self.varying.isdisjoint(sources)


class _SizesAsData(TorchFunctionMode):
    """Keeps a size symbolic in `torch.tensor(size)`, which would read it as a number."""

    def __torch_function__(
        self, func: Any, types: Any, args: Args = (), kwargs: Kwargs | None = None
    ) -> Any:
        kwargs, place = kwargs or {}, _DATA_PLACES.get(func)
        if place is None or not any(True for _ in leaves_in(_SYMBOLS, args[place : place + 1])):
            return func(*args, **kwargs)

        def make(data: Any) -> Any:
            return func(*args[:place], data, *args[place + 1 :], **kwargs)

        # A fraction has the default dtype, unless it is about to be given another.
        fraction = torch.float64 if place or kwargs.get("dtype") else None

        def as_tensor(n: Any) -> Tensor:
            return torch.scalar_tensor(n, dtype=torch.int64 if isinstance(n, SymInt) else fraction)

        # In a list, since torch warns of a lone tensor.
        return assemble(make, [map_leaves(_SYMBOLS, as_tensor, args[place])])[0]


class Observer(private.LeanDispatchMode):
    """Sits between the floor and `make_fx`: it answers reads, and notes where each op is from."""

    supports_higher_order_operators = True

    def __init__(
        self, example: Sequence[Tensor], names: dict[int, str], bystander: UndoMode, pins: bool
    ) -> None:
        """With `pins`, a size that depends on values is held to the example's."""
        private.TorchDispatchMode.__init__(self)
        self.checks: dict[Check, None] = {}
        self._evaluator, self._names, self._pins = _Evaluator(example, bystander.draws), names, pins
        self._bystander = bystander
        self._modules: list[tuple[str, str]] = []
        self._forward_places: dict[int, Place] = {}
        self._unpacked: dict[int, tuple[Tensor, Callable[[], Tensor]]] = {}

    def around(self, fn: Callable[[], Any]) -> Any:
        thread, hooks = threading.get_ident(), nn.modules.module

        def enter(module: nn.Module, args: Any) -> None:
            if threading.get_ident() == thread:
                cls = type(module)
                name = self._names.get(id(module), cls.__name__)
                self._modules.append((name, f"{cls.__module__}.{cls.__qualname__}"))

        def leave(module: nn.Module, args: Any, result: Any) -> None:
            if threading.get_ident() == thread:
                self._modules.pop()

        with (
            hooks.register_module_forward_pre_hook(enter),
            hooks.register_module_forward_hook(leave, always_call=True),
            self,
            _SizesAsData(),
        ):
            return fn()

    def __torch_dispatch__(
        self, func: Any, types: Any, args: Args = (), kwargs: Kwargs | None = None
    ) -> Any:
        if func.namespace == "prim":  # A question about metadata.
            return func(*args, **(kwargs or {}))
        place = self._place()
        self._bystander.note_leaves(args)
        result = self._run(func, args, kwargs or {}, place.line)
        for node in reversed(self._evaluator.graph.nodes):
            if "place" in node.meta:
                break
            node.meta["place"] = place
        return result

    def _place(self) -> Place:
        """An op of a backward pass belongs to the line that it differentiates."""
        running = private.running_autograd_node()
        place = self._forward_places.get(-1 if running is None else running)
        if place is None:
            place = Place(user_line(), tuple(self._modules))
        if (last := private.last_autograd_node()) >= 0:
            self._forward_places.setdefault(last, place)
        return place

    def _run(self, func: Any, args: Args, kwargs: Kwargs, line: SourceLine | None) -> Any:
        if any(leaves_in(Generator, (args, kwargs))):
            raise UnsupportedError(
                f"export cannot save {func}.",
                "It draws from a generator of the program's own, which a file cannot hold.",
                "Draw from the default generator, or pass the random numbers in.",
            )
        if not private.is_overload(func):  # A body is traced on its operands, so none may be real.
            return func(*map_tensors(_as_fake, args), **kwargs)
        if func is aten.dequantize.self and args[0].is_quantized:
            return self._dequantize(args[0])
        if func in _READS:
            return self._read(args[0] != 0 if func is _READS[0] else args[0], line)
        if func is aten.equal.default:
            return args[0].shape == args[1].shape and self._read((args[0] == args[1]).all(), line)
        if func is aten.allclose.default:
            return self._read(torch.isclose(*args, **kwargs).all(), line)
        if func is aten._efficientzerotensor.default:  # It has no memory.
            func = aten.zeros.default
        op = op_of(func)
        if op.writes and not any(map(private.is_fake, tensors_in((args, kwargs)))):
            # With no fake operand, torch would run `steps.add_(1)` on the captured tensor itself.
            return op.hand_back(args, kwargs, func(*map_tensors(_as_fake, args), **kwargs))
        results = func(*args, **kwargs)
        if self._pins:
            for result in tensors_in(results):
                self._pin(result, line)
        return results

    def _real(self, fake: Tensor) -> tuple[Tensor, bool]:
        """Return a tensor's value for the example, and whether other inputs may change it."""
        node = private.node_of(fake)
        assert node is not None
        return self._evaluator.value_of(node), node in self._evaluator.varying

    def _read(self, tensor: Tensor, line: SourceLine | None) -> Any:
        tensor = aten.alias.default(tensor)
        real, varies = self._real(tensor)
        value = private.with_no_modes(real.item)
        holds = tensor.isnan() if value != value else tensor == value
        self._check(holds, Check(line, "a value"), repr(value), varies)
        return value

    def _pin(self, result: Tensor, line: SourceLine | None) -> None:
        for dim, size in enumerate(result.shape):
            if private.depends_on_values(size):
                count = self._real(result)[0].shape[dim]
                holds = torch.scalar_tensor(size, dtype=torch.int64) == count
                self._check(holds, Check(line, "a count of elements"), repr(count), True)
                private.assume(size == count)

    def _check(self, holds: Tensor, check: Check, outcome: str, varies: bool) -> None:
        # On an accelerator a failed assertion has no message, and ends the process's use of it.
        private.assert_true(holds.reshape(()).cpu(), _message(check, outcome))
        if varies:
            self.checks[check] = None

    def _dequantize(self, weight: Tensor) -> Tensor:
        """Fake tensors cannot be quantized, so the integers and scales become weights."""
        if id(weight) not in self._unpacked:
            parts = private.with_no_modes(lambda: unpacked(weight))
            name = self._names.get(id(weight), "weight")
            for part, suffix in zip(parts, ("", "_scale", "_zero_point"), strict=True):
                self._names[id(part)] = name + suffix
            integers, scale, zero_point = parts
            self._unpacked[id(weight)] = weight, lambda: (integers.float() - zero_point) * scale
        return self._unpacked[id(weight)][1]()


def _as_fake(tensor: Tensor) -> Tensor:
    fake: Tensor = tensor if private.is_fake(tensor) else aten.alias.default(tensor)
    return fake


def _message(check: Check, outcome: str) -> str:
    where = "an unknown line"
    if check.line is not None:
        where = f"{os.path.basename(check.line.file)}, line {check.line.line}: {check.line.text}"
    message = f"{FAILED_CHECK} {check.what} of {outcome} at {where}"
    # AOTInductor pastes it into a C++ string.
    safe = message.replace('"', "'").replace("\\", "/")
    return "".join(c if c.isascii() and c.isprintable() else " " for c in safe)
