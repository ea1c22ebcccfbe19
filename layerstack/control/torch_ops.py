"""Torch's own constructs inside a transform, which become ours.

`torch.cond` and its kin start Dynamo even in eager mode, so they are caught just before that. The
higher-order ops themselves, as a loaded program calls them, are caught like any other call.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from layerstack import private
from layerstack.control.api import cond, scan, while_loop
from layerstack.control.flex import flex_attention
from layerstack.core.modes import Rewrites
from layerstack.core.stack import run_on, top


def _called_cond(entry: Any, *args: Any) -> Any:
    return cond(*args)


def _called_loop(entry: Any, test: Any, body: Any, leaves: Any, unused: Any) -> Any:
    return while_loop(*private.unflattened_loop(test, body, leaves))


def _called_scan(entry: Any, step: Any, init: Any, xs: Any) -> Any:
    return scan(*private.unflattened_scan(step, init), xs)


def _called_map(entry: Any, fn: Any, *flat: Any) -> Any:
    return _map(fn, *private.unflattened_map(entry, *flat))


def _map(fn: Any, xs: Any, args: Any) -> Any:
    return scan(lambda _, x: ((), fn(x, *args)), (), xs)[1]


def _map_op(fn: Any, xs: Any, args: Any) -> Any:
    return _map(lambda slices, *args: fn(*slices, *args), list(xs), args)


def _loop_op(test: Any, body: Any, carry: Any, constants: Any) -> Any:
    return while_loop(lambda *c: test(*c, *constants), lambda *c: body(*c, *constants), carry)


def _scan_op(step: Any, init: Any, xs: Any, additional_inputs: Any) -> Any:
    def on_lists(carry: Any, slices: Any) -> Any:
        results = list(step(*carry, *slices, *additional_inputs))
        return results[: len(carry)], results[len(carry) :]

    carry, ys = scan(on_lists, list(init), list(xs))
    return [*carry, *ys]


def _in_place_of_op(construct: Callable[..., Any]) -> Callable[..., Any]:
    def rewrite(op: Any, *args: Any, **kwargs: Any) -> Any:
        layer = top()
        if layer is None:
            return op(*args, **kwargs)
        kwargs.pop("mutated_arg_indices", None)  # Our constructs see a write for themselves.
        # A rewrite runs with our function mode off, but the construct runs user code.
        return run_on(layer, lambda: construct(*args, **kwargs))

    return rewrite


REWRITES: Rewrites = {
    # These four are names, since torch makes the function that it would compile anew at each call.
    private.COND_ENTRY: _called_cond,
    private.WHILE_ENTRY: _called_loop,
    private.SCAN_ENTRY: _called_scan,
    private.MAP_ENTRY: _called_map,
    private.cond_op: _in_place_of_op(cond),
    private.while_loop_op: _in_place_of_op(_loop_op),
    private.scan_op: _in_place_of_op(_scan_op),
    private.map_op: _in_place_of_op(_map_op),
    private.flex_attention_op: _in_place_of_op(flex_attention),
}
