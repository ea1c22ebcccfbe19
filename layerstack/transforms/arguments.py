"""Checks of arguments and results that several transforms share."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

from torch import Tensor

from layerstack import private
from layerstack.core.interpreter import RandomnessType
from layerstack.core.ops import is_differentiable as is_differentiable
from layerstack.core.ops import replaced
from layerstack.core.spelling import describe
from layerstack.core.subclasses import look_of, without_look
from layerstack.errors import ArgumentError, ArgumentTypeError, LayerstackError, TransformError
from layerstack.transforms import trees

Argnums = int | tuple[int, ...]
Function = Callable[..., Any]
F = TypeVar("F", bound=Function)


@private.uncompiled
def named_after(func: Function) -> Callable[[F], F]:
    """Mark a transformed function: it has the name of `func`, and `torch.compile` leaves it."""

    @private.uncompiled
    def decorate(transformed: F) -> F:
        functools.update_wrapper(transformed, func, updated=())
        return private.uncompiled(transformed)

    return decorate


def check_choice(who: str, name: str, value: Any, choices: Sequence[str]) -> None:
    if value not in choices:
        raise TransformError(
            f"{who} got {name}={value!r}.",
            "That is not one of its modes.",
            f"Pass one of {', '.join(map(repr, choices))}.",
        )


def as_randomness(who: str, randomness: RandomnessType | str) -> RandomnessType:
    if not isinstance(randomness, RandomnessType):
        check_choice(who, "randomness", randomness, ("error", "same", "different"))
    return RandomnessType(randomness)


def check_chunk_size(who: str, chunk_size: Any) -> None:
    if chunk_size is not None and (not isinstance(chunk_size, int) or chunk_size <= 0):
        raise (ArgumentError if isinstance(chunk_size, int) else ArgumentTypeError)(
            f"{who} got chunk_size={chunk_size!r}.",
            "A chunk is a whole number of examples, at least one.",
            "Pass a positive int, or None to run all at once.",
        )


def positions_of(who: str, argnums: Any, count: int) -> tuple[int, ...]:
    """Check `argnums` against a call with `count` positional arguments."""
    wanted = argnums if isinstance(argnums, tuple) else (argnums,)
    if not wanted or not all(isinstance(i, int) for i in wanted):
        cause = "It must be an int or a non-empty tuple of ints."
    elif not all(-count <= i < count for i in wanted):
        cause = f"The call has only {count} positional arguments."
    elif len({i % count for i in wanted}) != len(wanted):
        cause = "It names one argument twice."
    else:
        return tuple(i % count for i in wanted)
    raise TransformError(
        f"{who} got argnums={argnums!r}.",
        cause,
        "Name each argument to differentiate once, by its position.",
    )


def of_chosen(
    who: str, func: Function, argnums: Argnums, args: Sequence[Any], kwargs: dict[str, Any]
) -> tuple[Function, tuple[Any, ...]]:
    """Return `func` as a function of the arguments that `argnums` names, and their values."""
    positions = positions_of(who, argnums, len(args))

    def restricted(*chosen: Any) -> Any:
        return func(*replaced(args, positions, chosen), **kwargs)

    return restricted, tuple(args[i] for i in positions)


def split_aux(who: str, result: Any, has_aux: bool) -> tuple[Any, Any]:
    if not has_aux:
        return result, None
    if not isinstance(result, tuple) or len(result) != 2:
        raise TransformError(
            f"{who} got has_aux=True.",
            f"The function returned {describe(result)}, not a tuple (output, aux).",
            "Return a pair, or leave has_aux out.",
        )
    return result[0], result[1]


def flatten_primals(
    who: str,
    primals: tuple[Any, ...],
    not_tensor: type[LayerstackError],
    not_float: type[LayerstackError],
) -> tuple[list[Tensor], trees.Structure]:
    """Flatten what is to be differentiated. The error types follow torch.func's."""
    leaves, structure = trees.flatten(primals, plain=True)
    for i, leaf in enumerate(leaves):
        if not is_differentiable(leaf):
            raise (not_float if isinstance(leaf, Tensor) else not_tensor)(
                f"{who} cannot differentiate with respect to input{trees.paths(structure)[i]}.",
                f"It is {describe(leaf)}, and only floating-point and complex tensors have "
                "derivatives.",
                "Make it such a tensor, or pass it in an argument that is not differentiated.",
            )
    return leaves, structure


def check_has_tensor(who: str, output: Any, leaves: Sequence[Any]) -> None:
    if not any(isinstance(leaf, Tensor) for leaf in leaves):
        raise TransformError(
            f"{who} has nothing to differentiate.",
            f"The function returned {describe(output)}, with no tensor in it.",
            "Return a tensor, or a container of tensors.",
        )


def flatten_vectors(
    who: str, name: str, vectors: Any, structure: trees.Structure, partners: Sequence[Any]
) -> list[Any]:
    """Flatten tangents or cotangents, which must mirror their partners' structure and shapes."""
    remedy = f"Give the {name} the structure and shapes of the tensors that they belong to."
    try:
        leaves = trees.leaves_like(structure, vectors)
    except trees.Mismatch as mismatch:
        what = f"{who} cannot use the {name}."
        raise TransformError(what, f"In them, {mismatch}.", remedy) from None
    for i, (leaf, partner) in enumerate(zip(leaves, partners, strict=True)):
        if isinstance(partner, Tensor) and not (
            isinstance(leaf, Tensor) and leaf.shape == partner.shape
        ):
            raise TransformError(
                f"{who} cannot use {name}{trees.paths(structure)[i]}.",
                f"It is {describe(leaf)}, but belongs to {describe(partner)}.",
                remedy,
            )
    return [leaf if look_of(leaf) is None else without_look(leaf) for leaf in leaves]
