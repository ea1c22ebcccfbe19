"""Batching rules in torch's own form: a Function's `vmap`, or what `register_vmap` was given."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from torch import Tensor

from layerstack.core.ops import Args, Kwargs, leaves_in
from layerstack.errors import TransformError
from layerstack.private import OpOverload, registered_vmap
from layerstack.rules.batched import Batched, BatchInfo, any_batched


def registered_rule(op: OpOverload, info: BatchInfo, *args: Any, **kwargs: Any) -> Any:
    """Batch a custom op by what `torch.library.register_vmap` was given for it, if anything."""
    rule = registered_vmap(op)
    if rule is None or not any_batched(args):
        return NotImplemented
    return follow_given_rule(op, rule, info, args, kwargs)


def follow_given_rule(
    name: object, rule: Callable[..., Any], info: BatchInfo, args: Args, kwargs: Kwargs
) -> Any:
    """Call `rule(info, in_dims, *values)`, and return its outputs as `Batched` where they are."""
    split = [_values_and_dims(arg) for arg in args]
    result = rule(info, tuple(dims for _, dims in split), *(value for value, _ in split), **kwargs)

    def refuse(cause: str) -> TransformError:
        return TransformError(
            f"vmap cannot use what the vmap rule of {name} returned.",
            cause,
            "Return (output, out_dims), with the dim of the examples, or None, for each output.",
        )

    def join(output: Any, dims: Any) -> Any:
        if isinstance(output, list | tuple):
            each = dims if isinstance(dims, list | tuple) else [dims] * len(output)
            if len(each) != len(output):
                raise refuse(f"It has {len(output)} outputs, but {len(each)} out_dims.")
            joined = [join(*pair) for pair in zip(output, each, strict=True)]
            return joined if isinstance(output, list) else tuple(joined)
        if isinstance(dims, list | tuple):
            if len(dims) != 1:
                raise refuse(f"It has one output, but {len(dims)} out_dims.")
            return join(output, dims[0])
        if dims is None or not isinstance(output, Tensor):
            return output
        in_range = isinstance(dims, int) and -output.ndim <= dims < output.ndim
        if not in_range or output.shape[dims] != info.batch_size:
            raise refuse(
                f"An output of shape {tuple(output.shape)} does not have the "
                f"{info.batch_size} examples at dim {dims!r}."
            )
        return Batched(output, dims % output.ndim)

    if not isinstance(result, tuple) or len(result) != 2:
        raise refuse("It is not a pair.")
    return join(*result)


def _values_and_dims(arg: Any) -> tuple[Any, Any]:
    if isinstance(arg, Batched):
        return arg.value, arg.dim
    if type(arg) in (list, tuple) and next(leaves_in(Batched | Tensor, arg), None) is not None:
        values, dims = zip(*map(_values_and_dims, arg), strict=True)
        return type(arg)(values), type(arg)(dims)
    return arg, None
