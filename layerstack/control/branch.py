"""The layer around code that only some lanes should run: a branch, or one turn of a loop.

All lanes run the code, since the layers around it keep one batch size. Each tensor from outside, be
it an operand or captured, is replaced on first use by a *stand-in*, in which the lanes that should
not run the code hold a donor's values. See NOTE [Donors].

A view of such a tensor counts as from outside too. A write to either is made on a copy of its
stand-in, and then stored in the tensor itself for the lanes that run the code, so every alias
sees it.
"""

from __future__ import annotations

from collections.abc import Callable, Hashable
from functools import cached_property
from typing import Any, TypeVar

import torch
from torch import Tensor

from layerstack import private
from layerstack.core.aliases import AliasTable
from layerstack.core.interpreter import CustomInterpreterMeta, Interpreter, RandomnessType, Traits
from layerstack.core.modes import under
from layerstack.core.ops import Args, Kwargs, Op, each_tensor, map_tensors, tensors_in
from layerstack.core.stack import current_stack, run_on, seat, with_grad_modes
from layerstack.core.wrapper import Wrapper, memory_of
from layerstack.errors import UnsupportedError
from layerstack.functions.protocol import CallResult, FunctionCall, process_call
from layerstack.interpreters.vmap.axes import axis_of
from layerstack.interpreters.vmap.batched_tensor import batch
from layerstack.interpreters.vmap.collective_ops import NAMESPACE
from layerstack.interpreters.vmap.divergence import donated, donor_of, mask_lanes
from layerstack.interpreters.vmap.state import lanes_of, vmap_state
from layerstack.rules.batched import Batched

T = TypeVar("T")


class Fork:
    """One vmap whose lanes each decide for themselves. `layers` runs from the top down to it."""

    def __init__(self, layers: list[Interpreter], mask: Tensor, lanes: Batched) -> None:
        self.layers, self.vmap, self.mask, self._lanes = layers, layers[-1], mask, lanes

    @cached_property
    def _donor(self) -> Tensor:
        return donor_of(self._lanes.value)

    def stand_in(self, x: Tensor) -> Tensor:
        """From user code on the top layer, replace the other lanes. See NOTE [Donors]."""
        if not self._concerns(x):
            return x
        substitute = self._donated(self.layers, x.detach())
        for tensor in (self.mask, substitute):  # Enclosing branches did not see these being made.
            for layer in self.layers:
                if isinstance(layer.token.state, Branch):
                    layer.token.state.inside.note(tensor, False)
        return mask_lanes(self.mask, x, substitute)

    def _concerns(self, x: Tensor) -> bool:
        """Whether each lane has its own value of `x`, or will have its own gradient."""
        grads = [layer.token for layer in self.layers if layer.traits.reverse_mode]
        fresh = vmap_state(self.vmap).fresh
        with private.no_torch_function():
            while isinstance(x, Wrapper) and x not in fresh:
                if x.token is self.vmap.token or (x.token in grads and x.requires_grad):
                    return True
                x = x.value
        if not fresh.any_promoted or x not in fresh:
            return False
        return isinstance(run_on(self.vmap, lambda: lanes_of(self.vmap, x)), Batched)

    def _donated(self, layers: list[Interpreter], x: Tensor) -> Tensor:
        """Take `x` down to the vmap, and bring the donor's value back up."""
        layer, rest = layers[0], layers[1:]

        def below(fn: Callable[[], Tensor]) -> Tensor:
            return run_on(layer.below, fn)

        if not layer.traits.has_lanes:
            return below(lambda: self._donated(rest, layer.unwrap_for_read(x)))
        lanes = lanes_of(layer, x)
        if not isinstance(lanes, Batched):
            return below(lambda: self._donated(rest, lanes)) if rest else lanes
        value, dim = lanes.value, lanes.dim
        if rest:
            return batch(Batched(below(lambda: self._donated(rest, value)), dim), layer.token)
        return below(lambda: donated(self._donor, value, dim))


class ActiveLanes:
    """The lanes, of all enclosing vmaps, in which a 0-d boolean tensor is true."""

    def __init__(self, mask: Tensor) -> None:
        self.forks: list[Fork] = []
        self._mask = mask
        stack = list(reversed(current_stack()))
        while stack and not stack[-1].traits.has_lanes:
            stack.pop()
        for depth in range(len(stack)):
            mask = self._lower(stack[: depth + 1], mask)
        # Whether there is any, as a tensor of the layer beneath the outermost vmap.
        self._any = mask

    def _lower(self, layers: list[Interpreter], mask: Tensor) -> Tensor:
        layer = layers[-1]
        if not layer.traits.has_lanes:
            return run_on(layer.below, lambda: layer.unwrap_for_read(mask))
        lanes = run_on(layer, lambda: lanes_of(layer, mask))
        if not isinstance(lanes, Batched):
            return lanes
        self.forks.append(Fork(layers, mask, lanes))
        return run_on(layer.below, lanes.value.any)

    def exist(self) -> bool:
        return bool(self._any)

    def run(self, who: str, fn: Callable[[], T], are_all: bool) -> T:
        """Run `fn` for these lanes. What the others get from it is to be thrown away."""
        if not self.forks:
            return fn()
        state = Branch(who, self._mask, self.forks, are_all)
        layer = Interpreter.custom(
            CustomInterpreterMeta(who),
            process=process,
            send_to_next=send_to_next,
            unwrap=unwrap,
            process_call=_pass_call_on,
            traits=Traits(follows_ops=True, needs_calls=True),
            new_state=lambda: state,
        )
        try:
            return seat(layer, lambda _: fn())
        finally:
            state.stand_ins.clear()
            state.views.clear()


class Branch:
    """Tells the tensors that were made under the layer from those that need a stand-in."""

    def __init__(self, who: str, mask: Tensor, forks: list[Fork], all_take_it: bool) -> None:
        self.who, self.mask, self.forks, self.all_take_it = who, mask, forks, all_take_it
        self.stand_ins: dict[Hashable, tuple[Tensor, Tensor]] = {}
        # Each outside view's recipe and base. The base is held, since the recipe uses its id.
        self.views = AliasTable[tuple[Hashable, Tensor]]()
        # The tensors that were made under the layer, and whether each may be written.
        self.inside = AliasTable[bool]()

    def is_inside(self, tensor: Tensor) -> bool:
        return id(tensor) in self.inside

    def may_write(self, tensor: Tensor) -> bool:
        return self.inside.get(id(tensor), False)

    def needs_stand_in(self, tensor: Tensor) -> bool:
        return not self.all_take_it and not self.is_inside(tensor)

    def key_of(self, tensor: Tensor) -> Hashable:
        """Equal views share a stand-in, so `weight.T` in a loop is copied only once."""
        return self.views[id(tensor)][0] if id(tensor) in self.views else id(tensor)


def unwrap(layer: Interpreter, tensor: Tensor) -> Tensor:
    branch: Branch = layer.token.state
    if not branch.needs_stand_in(tensor):
        return tensor

    def replace() -> Tensor:
        stand_in = tensor
        for fork in branch.forks:
            stand_in = fork.stand_in(stand_in)
        return stand_in

    key = branch.key_of(tensor)
    if key not in branch.stand_ins:
        # A first use under no_grad must not cut the later ones off.
        branch.stand_ins[key] = tensor, with_grad_modes(True, True, replace)
    return branch.stand_ins[key][1]


def send_to_next(layer: Interpreter, op: Op, args: Args, kwargs: Kwargs) -> Any:
    branch: Branch = layer.token.state
    below = layer.below

    def value_of(tensor: Tensor) -> Tensor:
        return under(below, unwrap, layer, tensor) if branch.needs_stand_in(tensor) else tensor

    return below.handlers.process(below, op, *map_tensors(value_of, (args, kwargs)))


def process(layer: Interpreter, op: Op, args: Args, kwargs: Kwargs) -> Any:
    if op.is_composite:
        return under(layer, op.run_composite, *args, **kwargs)
    branch: Branch = layer.token.state
    if op.is_random or op.namespace == NAMESPACE:
        _check_reach(branch, op, args, kwargs)
    if op.writes:
        written = op.written(args, kwargs)
        outside = [] if op.is_inplace_view else [x for x in written if not branch.is_inside(x)]
        _check_writes(branch, op, [x for x in written if all(x is not y for y in outside)])
        if outside:
            return _write_outside(layer, op, args, kwargs, outside)
    elif op.is_view and not branch.is_inside(args[0]):
        return _view_outside(layer, op, args, kwargs)
    results = send_to_next(layer, op, args, kwargs)
    if op.namespace != NAMESPACE or op.name != "axis_index":  # An index needs a donor's value too.
        may_write = not op.is_view or branch.may_write(args[0])
        for result in tensors_in(results):
            if not branch.is_inside(result):
                branch.inside.note(result, may_write)
    return results


def _view_outside(layer: Interpreter, op: Op, args: Args, kwargs: Kwargs) -> Any:
    branch: Branch = layer.token.state
    base = args[0]
    views = layer.below.handlers.process(layer.below, op, args, kwargs)
    # A detached tensor may become a leaf with a gradient of its own.
    if op.name != "detach" and not any(True for _ in tensors_in((args[1:], kwargs))):
        recipe = branch.key_of(base), op, repr((args[1:], kwargs)), torch.is_grad_enabled()
        for i, view in enumerate(tensors_in(views)):
            if id(view) not in branch.views:
                branch.views.note(view, ((recipe, i), base))
    return views


def _write_outside(
    layer: Interpreter, op: Op, args: Args, kwargs: Kwargs, targets: list[Tensor]
) -> Any:
    branch: Branch = layer.token.state

    def write() -> Any:
        copies = {} if branch.all_take_it else {id(x): unwrap(layer, x).clone() for x in targets}
        given = map_tensors(
            lambda x: copies[id(x)] if id(x) in copies else unwrap(layer, x), (args, kwargs)
        )
        results = op.overload(*given[0], **given[1])
        for x in targets if copies else ():
            x.copy_(torch.where(branch.mask.to(x.device), copies[id(x)], x))
        return results

    results = op.hand_back(args, kwargs, under(layer.below, write))
    branch.stand_ins.clear()  # Any of them may stand for an alias of what was written.
    for result in tensors_in(results):
        if all(result is not x for x in targets):
            branch.inside.note(result, True)
    return results


def _pass_call_on(layer: Interpreter, call: FunctionCall, inputs: Args) -> CallResult:
    """A Function gets stand-ins, so that its backward finds them among what it saved."""
    branch: Branch = layer.token.state
    outside = [x for x in tensors_in(inputs) if not branch.may_write(x)]
    values = run_on(layer.below, lambda: each_tensor(lambda x: unwrap(layer, x), inputs))
    outcome = run_on(layer.below, lambda: process_call(call, values))
    _check_writes(branch, call.name, [inputs[i] for i in outcome.dirty.values()])
    borrowed = {memory_of(x) for x in (*outside, *(s for _, s in branch.stand_ins.values()))}
    for result in tensors_in((outcome.outputs, outcome.kept)):
        if not branch.is_inside(result):
            branch.inside.note(result, memory_of(result) not in borrowed)
    return outcome


def _check_writes(branch: Branch, writer: object, written: list[Tensor]) -> None:
    if not all(map(branch.may_write, written)):
        raise UnsupportedError(
            f"{branch.who} cannot run {writer} here.",
            "It reshapes an operand or a captured tensor in place, or writes one through an "
            "autograd.Function, in code that each example decides for itself whether to run.",
            "Return the new value instead, or write a clone.",
        )


def _check_reach(branch: Branch, op: Op, args: Args, kwargs: Kwargs) -> None:
    """Refuse what needs every lane of an axis to take part."""
    named, draws = op.bind(args, kwargs), op.draws(args, kwargs)
    for axis in filter(None, (axis_of(fork.vmap) for fork in branch.forks)):
        if op.name in ("psum", "all_gather") and named["name"] == axis.name:
            raise UnsupportedError(
                f"{op.name} cannot reach all the examples of the axis {axis.name!r}.",
                f"It is inside a {branch.who} whose predicate may differ between them.",
                f"Call it outside the {branch.who}, or decide by a value that they share, such as "
                "the result of a psum.",
            )
        is_joint = named.get("generator") is not None
        if draws and axis.shard and (is_joint or axis.shard.randomness is RandomnessType.SAME):
            raise UnsupportedError(
                f"{branch.who} cannot run {op} here.",
                "The ranks of the mesh must make this draw together, and some may skip it.",
                f"Draw the numbers before the {branch.who}.",
            )
