"""Which values on a ctx `forward` may have computed, and how to compute them again.

See NOTE [Intermediates].
"""

from __future__ import annotations

import dis
import functools
import inspect
import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from types import CodeType
from typing import TYPE_CHECKING, Any

from torch import Tensor

from layerstack.core.ops import (
    Args,
    Kwargs,
    is_differentiable,
    leaves_in,
    picked,
    replaced,
    tensors_in,
)
from layerstack.core.shape_dtype import ShapeDtype
from layerstack.functions.context import CallTensors, Refilled, TensorRef, loose_values
from layerstack.functions.cuts import is_differentiated
from layerstack.functions.intermediates import Intermediates
from layerstack.functions.protocol import backward_of, listed
from layerstack.interpreters.autodiff.tracked import TrackedTensor

if TYPE_CHECKING:
    from layerstack.functions.user_call import UserCall


@dataclass(frozen=True)
class Origin:
    """A call that has run, with its tensors left out."""

    call: UserCall
    inputs: Args
    outputs: Args
    is_single: bool
    attributes: Kwargs
    # Where the intermediates are among the call tensors.
    positions: list[int]
    # Whether the ctx has others with no position, such as numbers or tensors in an object.
    has_loose_values: bool
    has_written: bool

    def restored(self, tensors: Args) -> tuple[Args, Tensor | None]:
        """Return the tensors with their derivatives, and if needed a 1 to scale the results by."""
        inputs = [x if isinstance(x, Tensor) else None for x in tensors[: len(self.inputs)]]
        positions = [i for i in self.positions if tensors[i] is not None]
        if not (positions or self.has_loose_values) or not any(map(is_differentiated, inputs)):
            return tensors, None
        # A `setup_context` that needs only the inputs can do without `forward`.
        ways = (True, False) if self.call.setup_context else (False,)
        repeats = [functools.partial(self._repeat, positions, skips) for skips in ways]
        call = Intermediates(self.call.name, repeats, len(inputs), self.has_written)
        values, one = call.attached(inputs, picked(tensors, positions))
        return replaced(tensors, positions, values), one if self.has_loose_values else None

    def _repeat(
        self, positions: list[int], skips_forward: bool, tensors: Args
    ) -> tuple[list[Any], list[Any]]:
        inputs = [y if x is Tensor else x for x, y in zip(self.inputs, tensors, strict=True)]
        call = self.call
        if skips_forward:
            # The outputs are NaNs that depend on the inputs, so a value made from one is refused.
            unknown = sum(x.sum().real for x in tensors if is_differentiable(x)) * math.nan
            outputs = [_unknown(y, unknown) if type(y) is ShapeDtype else y for y in self.outputs]
            call = replace(call, given=(outputs[0] if self.is_single else tuple(outputs),))
        needs = self.attributes["needs_input_grad"].container
        ctx, result = call.run_methods(shown := call.shown(inputs, needs), needs)
        found: dict[int, Any] = {}
        for name, marked in self.attributes.items():
            found.update(_matched(marked, getattr(ctx, name, None)))
        given = given_to(call, shown) | {id(x) for x in (*found.values(), *tensors_in(result))}
        loose = list(loose_values(list(vars(ctx).values()), given)) if self.has_loose_values else []
        return [found.get(i) for i in positions], loose


def _unknown(like: ShapeDtype, unknown: Any) -> Tensor:
    zeros = like.zeros()
    return zeros + unknown.to(zeros) if is_differentiable(zeros) else zeros


def _matched(marked: Any, value: Any) -> Iterator[tuple[int, Any]]:
    """Pair the positions in a marked attribute with the tensors that a second run put there."""
    if type(marked) is TensorRef:
        yield marked.position, value if isinstance(value, Tensor) else None
    elif type(marked) is Refilled and type(marked.container) is type(value):
        items: Any = (x.values() if isinstance(x, dict) else x for x in (marked.container, value))
        for pair in zip(*items, strict=False):
            yield from _matched(*pair)


def origin_of(
    call: UserCall,
    inputs: Args,
    result: Any,
    attributes: Kwargs,
    tensors: CallTensors,
    varying: list[int],
    loose: Args,
    has_written: bool,
) -> Origin | None:
    """Describe a call that has just run, if its ctx has more than inputs and outputs."""
    outputs = listed(result)
    made = enumerate([*outputs, *tensors.kept])
    ignored = _ignored_cotangents(backward_of(call.function)) if len(outputs) > 1 else ()
    constants = [i for i, y in made if is_differentiable(y) and (i not in varying or i in ignored)]
    used = {ref.position for ref in leaves_in(TensorRef, list(attributes.values()))}
    positions = sorted(used & {len(inputs) + i for i in constants})
    # `forward` computes on values, so a tracked tensor is one that it closed over.
    is_loose = any(not isinstance(x, TrackedTensor) for x in loose)
    if not positions and not is_loose:
        return None
    return Origin(
        replace(call, given=()),
        [Tensor if isinstance(x, Tensor) else x for x in inputs],
        [ShapeDtype.of(y) if isinstance(y, Tensor) else y for y in outputs],
        not isinstance(result, tuple),
        attributes,
        positions,
        is_loose,
        has_written,
    )


def given_to(call: UserCall, inputs: Args) -> set[int]:
    """Return the ids of the arguments, and of the literals in the code that fills the ctx."""
    code = getattr(call.setup_context or call.function.forward, "__code__", None)
    return set(map(id, (*inputs, *call.keywords.values(), *(code.co_consts if code else ()))))


def _ignored_cotangents(backward: Any) -> frozenset[int]:
    """Return the outputs whose cotangent is never looked at. They are only there to be saved."""
    code = getattr(inspect.unwrap(backward), "__code__", None)
    return _unused_parameters(code) if code else frozenset()


@functools.lru_cache(maxsize=256)
def _unused_parameters(code: CodeType) -> frozenset[int]:
    """Return the positions of the parameters that `code` never reads. 0 is the one after ctx."""
    steps = (step for step in dis.get_instructions(code) if "LOAD" in step.opname)
    used = {*code.co_cellvars, *leaves_in(str, [step.argval for step in steps])}
    names = code.co_varnames[1 : code.co_argcount]
    return frozenset(i for i, name in enumerate(names) if name not in used)
