"""The handlers of each kind of layer, and `install`, which puts the whole package to work."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

from layerstack.control import floor as floor_constructs
from layerstack.control import grad_rule, jvp_rule, torch_ops
from layerstack.control import vmap_rule as vmap_constructs
from layerstack.core import keys
from layerstack.core.interpreter import HANDLERS, Handlers, Interpreter, Traits, TransformType
from layerstack.core.modes import REWRITES, run_kernel
from layerstack.core.ops import Args, Kwargs, Op
from layerstack.core.requests import Outermost
from layerstack.core.wrapper import unwrap
from layerstack.functions import custom_ops, nodes, wrapped
from layerstack.functions import vmap_rule as vmap_calls
from layerstack.interpreters.autodiff import grad, jvp
from layerstack.interpreters.autodiff.tracked import AutogradState
from layerstack.interpreters.functionalize import layer as functionalize
from layerstack.interpreters.vmap import layer as vmap
from layerstack.interpreters.vmap.state import VmapState
from layerstack.ordinary import (
    constructors,
    deep_copies,
    indexing,
    layers,
    moving_numbers,
    patches,
    picks,
    raw_reads,
    recurrent,
    scalars,
)
from layerstack.ordinary.autograd import backward, data, duals, flags, gradients, hooks
from layerstack.ordinary.ragged import handler as ragged
from layerstack.rules import load_rules
from layerstack.tracing.plain_calls import call_plainly
from layerstack.tracing.segments import shortcuts

TORCH = Handlers(
    process=run_kernel,
    send_to_next=run_kernel,
    unwrap=unwrap,
    process_call=nodes.at_floor,
    process_construct=floor_constructs.at_floor,
)
VMAP = Handlers(
    process=vmap.process,
    send_to_next=vmap.process,  # The batching rule is what unwraps and wraps.
    unwrap=unwrap,
    unwrap_for_read=vmap.unwrap_for_read,
    lend=vmap.lend,
    process_call=vmap_calls.over_lanes,
    process_construct=vmap_constructs.at_vmap,
    retry_diverged=scalars.once_per_value,
    traits=Traits(has_lanes=True, needs_calls=True, repeatable=True),
    new_state=VmapState,
)
GRAD = Handlers(
    process=grad.process,
    send_to_next=grad.send_to_next,
    unwrap=unwrap,
    process_call=nodes.at_level,
    process_construct=grad_rule.at_grad,
    process_custom_op=custom_ops.run_as_function,
    traits=Traits(has_graph=True, reverse_mode=True, needs_calls=True, repeatable=True),
    own_keys=keys.AUTOGRAD,
    new_state=AutogradState,
)
JVP = replace(
    GRAD,
    process=jvp.process,
    send_to_next=jvp.send_to_next,
    process_construct=jvp_rule.at_jvp,
    traits=replace(GRAD.traits, reverse_mode=False, forward_mode=True),
)
FUNCTIONALIZE = Handlers(
    process=functionalize.process,
    send_to_next=functionalize.send_to_next,
    unwrap=functionalize.unwrap,
    unwrap_for_read=functionalize.unwrap_for_read,
    lend=functionalize.lend,
    process_call=wrapped.through,
    process_construct=floor_constructs.at_functionalize,
    traits=Traits(defers_writes=True),
    own_keys=keys.FUNCTIONALIZE,
    new_state=functionalize.FunctionalizeState,
)


def _pass_on(layer: Interpreter, op: Op, args: Args, kwargs: Kwargs) -> Any:
    return layer.below.handlers.process(layer.below, op, args, kwargs)


# What `Interpreter.custom` starts from: a layer that changes nothing.
CUSTOM = Handlers(
    process=_pass_on,
    send_to_next=_pass_on,
    unwrap=unwrap,
    process_call=wrapped.through,
    process_construct=floor_constructs.refuse,
    traits=Traits(follows_ops=True),
)

_REWRITERS: tuple[Any, ...] = (
    *(constructors, deep_copies, indexing, layers, moving_numbers, picks, raw_reads, recurrent),
    *(scalars, backward, data, duals, flags, gradients, hooks, ragged, torch_ops),
)


def install() -> None:
    """Run before each outermost transform, since more libraries may have been imported."""
    if not HANDLERS:
        load_rules()
        for module in (layers, moving_numbers, recurrent):  # Their rules ask about the stack.
            module.register_rules()
        for module in _REWRITERS:
            REWRITES.update(module.REWRITES)
        patches.install()
        shortcuts.install()
        Outermost.call = call_plainly
        # Last and in one step, so that no other thread starts before all is ready.
        rows = TORCH, VMAP, GRAD, JVP, FUNCTIONALIZE, CUSTOM
        HANDLERS.update(dict(zip(TransformType, rows, strict=True)))
    patches.install_late()
