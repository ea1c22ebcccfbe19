"""Making a call with a tensor in place of a Python number, so that the number can change.

Each lifter is called as `lifter(func, args, kwargs)`, with a `Varying` for each such number. It
gives what `func` gives for the number itself, or NotImplemented before it has run any op.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

import torch
from torch import Tensor

from layerstack import private
from layerstack.core.ops import Args, Kwargs, tensors_in
from layerstack.core.shape_dtype import wide_dtype
from layerstack.core.wrapper import is_recorded

if TYPE_CHECKING:
    from layerstack.tracing.segments.steps import Step


class Varying(NamedTuple):
    number: int | float
    # The same on the CPU, with no dims.
    tensor: Tensor


def as_input(number: int | float) -> Tensor:
    dtype = torch.int64 if type(number) is int else torch.float64
    return torch.scalar_tensor(number, dtype=dtype, device="cpu")


def may_lift(func: Any, number: int | float) -> bool:
    """Whether it surely fits. Otherwise torch may raise for the number, but not for a tensor."""
    lifter, limit = LIFTERS[func.__name__]
    return abs(number) <= limit and not (lifter is _power and _has_own_kernel(number))


def match_numbers(step: Step, numbers: Sequence[Any], values: dict[str, Any]) -> bool:
    """Whether a step takes these numbers. Those that are its graph's inputs go into `values`."""
    for known, number in zip(step.numbers, numbers, strict=True):
        is_input = type(known) is str and may_lift(step.key[0], number)
        if number != (values.setdefault(known, number) if is_input else known):
            return False
    return True


def _has_own_kernel(exponent: int | float) -> bool:
    """Whether a power or a derivative of it may be a root or a constant, unlike at -0.0 or inf."""
    return -2.25 < exponent < 4.25 and abs(2 * exponent - round(2 * exponent)) < 1e-6


class Lifted:
    """The changing numbers of one segment. Equal ones share an input, as a loop's turns need."""

    def __init__(self) -> None:
        # The name and the tensor of each, by whether it is an int and its value.
        self.inputs: dict[tuple[bool, Any], tuple[str, Tensor]] = {}

    def call(
        self,
        func: Any,
        args: Args,
        kwargs: Kwargs,
        before: list[Any],
        step: Step,
        add_input: Callable[[Tensor, str], None],
    ) -> Any:
        """Lift the step's numbers that differ from those `before`, and name them in the step."""
        pairs = zip(before, step.numbers, strict=True)
        varying = {id(new) for old, new in pairs if old != new and may_lift(func, new)}
        if not varying:
            return NotImplemented
        names, inputs = dict[int, str](), dict(self.inputs)

        def lifted(x: Any) -> Any:
            if id(x) not in varying:
                return x
            if (number := (type(x) is int, x)) not in inputs:
                with private.no_torch_function(), private.no_dispatch():
                    name, tensor = inputs[number] = f"n{len(inputs)}", as_input(x)
                    add_input(tensor, name)
            names[id(x)], tensor = inputs[number]
            return Varying(x, tensor)

        values = [*map(lifted, args)], {name: lifted(x) for name, x in kwargs.items()}
        result = LIFTERS[func.__name__][0](func, *values)
        if result is not NotImplemented:
            self.inputs, step.numbers = inputs, [names.get(id(x), x) for x in step.numbers]
        return result


def _plain(x: Any) -> Any:
    return x.number if type(x) is Varying else x


def _result_type(args: Args) -> torch.dtype | None:
    """Return the dtype in which two operands meet, unless a number could overflow it."""
    if len(args) < 2 or not all(isinstance(_plain(x), Tensor | int | float) for x in args[:2]):
        return None
    dtype = torch.result_type(*map(_plain, args[:2]))
    return dtype if dtype.is_floating_point or dtype is torch.int64 else None


def _is_any_varying(*values: Any) -> bool:
    return any(type(x) is Varying for x in values)


def _are_tensors(values: Args) -> bool:
    return all(isinstance(x, Tensor) for x in values)


def _arithmetic(func: Any, args: Args, kwargs: Kwargs) -> Any:
    """Kernels keep a number in float32 even for narrower tensors, and so does this."""
    dtype, kwargs = _result_type(args), dict(kwargs)
    factor = next((name for name in ("alpha", "value") if _is_any_varying(kwargs.get(name))), None)
    scale = kwargs.pop(factor) if factor else None
    if dtype is None or kwargs.keys() - {"alpha", "value"} or not _are_tensors(args[2:]):
        return NotImplemented
    if not dtype.is_floating_point and (scale or "div" in func.__name__):
        return NotImplemented
    if scale and (dtype is torch.float16 or "rsub" in func.__name__):  # It must fit the dtype.
        return NotImplemented
    if any(x.dtype is not dtype for x in args[2:]):
        return NotImplemented
    wide = wide_dtype(dtype) if dtype.is_floating_point else dtype
    args = [x.tensor.to(wide) if type(x) is Varying else x for x in args]
    if scale is not None:
        args[1] = args[1] * scale.tensor.to(wide)
    result = func(*args, **kwargs)
    return result if result is args[0] else result.to(dtype)


def _in_dtype(dtype: torch.dtype | None, like: Any, func: Any, args: Args, kwargs: Kwargs) -> Any:
    if dtype is None or not isinstance(like, Tensor) or "out" in kwargs:
        return NotImplemented

    def lifted(x: Any) -> Any:
        if type(x) is Varying:
            return x.tensor.to(like.device, dtype)
        # Torch takes no mix of tensors and numbers.
        return like.new_full((), x, dtype=dtype) if type(x) in (int, float) else x

    return func(*map(lifted, args), **{name: lifted(x) for name, x in kwargs.items()})


def _binary(func: Any, args: Args, kwargs: Kwargs) -> Any:
    like = next((x for x in args if isinstance(x, Tensor)), None)
    return _in_dtype(_result_type(args), like, func, args, kwargs)


def _floating(func: Any, args: Args, kwargs: Kwargs) -> Any:
    """The first operand gives the dtype, if all the tensors that hold numbers have that one."""
    tensors = [x for x in args if isinstance(x, Tensor) and x.dtype is not torch.bool]
    is_fit = tensors and all(x.is_floating_point() and x.dtype is tensors[0].dtype for x in tensors)
    return _in_dtype(tensors[0].dtype, tensors[0], func, args, kwargs) if is_fit else NotImplemented


def _power(func: Any, args: Args, kwargs: Kwargs) -> Any:
    """A base that is a number has another derivative at 0 than one that is a tensor."""
    is_base = "rpow" in func.__name__ or not _are_tensors(args[:1])
    return NotImplemented if is_base else _floating(func, args, kwargs)


def _bounded(func: Any, args: Args, kwargs: Kwargs) -> Any:
    """A bound that is a tensor gives another derivative at a tie or a NaN."""
    is_differentiated = private.dual_level() >= 0 or any(map(is_recorded, tensors_in(args)))
    return NotImplemented if is_differentiated else _floating(func, args, kwargs)


def _factory(func: Any, args: Args, kwargs: Kwargs) -> Any:
    """The number is the last argument, and fills the result."""
    others = *args[:-1], *kwargs.values()
    if not args or not _is_any_varying(args[-1]) or _is_any_varying(*others):
        return NotImplemented
    if kwargs.keys() - {"dtype", "device"}:
        return NotImplemented
    dtype = kwargs.get("dtype") or getattr(args[0], "dtype", torch.int64)
    if not (dtype.is_floating_point or dtype is torch.int64):  # Torch checks that it fits.
        return NotImplemented
    return func(*args[:-1], type(args[-1].number)(), **kwargs).copy_(args[-1].tensor)


def _spellings(names: str) -> list[str]:
    forms = "{}", "{}_", "__{}__", "__r{}__", "__i{}__"
    return [form.format(name) for name in names.split() for form in forms]


_HALF, _SINGLE = torch.finfo(torch.float16).max, float(2**62)
# Up to this, bfloat16 tells an odd number from an even one.
_EXACT = 256
# By the name of the function: its lifter, and the largest number that is left to it.
LIFTERS: dict[str, tuple[Callable[[Any, Args, Kwargs], Any], float]] = {
    name: (lifter, limit)
    for lifter, limit, names in (
        (_arithmetic, _SINGLE, "add sub rsub mul div truediv true_divide addcmul addcdiv"),
        (_binary, _SINGLE, "lt le gt ge eq ne"),
        (_power, _EXACT, "pow"),
        (_bounded, _HALF, "clamp clip clamp_min clamp_max"),
        (_floating, _HALF, "lerp where masked_fill fill"),
        (_factory, _HALF, "tensor as_tensor scalar_tensor full full_like new_full new_tensor"),
    )
    for name in _spellings(names)
}
