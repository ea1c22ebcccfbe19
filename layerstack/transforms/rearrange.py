"""`rearrange`: reorder, split and merge dims by name, in the notation of einops."""

from __future__ import annotations

import math
import re
from collections.abc import Sequence

import torch
from torch import Tensor

from layerstack.errors import ArgumentError

# Each dim of a tensor is a group of named axes.
Groups = list[list[str]]
_ELLIPSIS = "..."
_TERM = re.compile(r"\s*(?:\(([^()]*)\)|([^\s()]+))")


class _Misfit(Exception):
    """The pattern is malformed, or does not describe the tensor."""


def rearrange(tensor: Tensor | Sequence[Tensor], pattern: str, **axes_lengths: int) -> Tensor:
    """Rearrange dims by a pattern such as "b (h w) c -> b c h w".

    Parentheses group axes into one dim, `...` stands for any number of dims, and `1` or `()` for
    one of size 1. `axes_lengths` gives the sizes that the shape alone does not. A list of tensors
    is stacked first.
    """
    x = tensor if isinstance(tensor, Tensor) else torch.stack(list(tensor))
    try:
        before, after = _parse(pattern, x.ndim)
        sizes = _sizes(before, x.shape, axes_lengths)
    except _Misfit as misfit:
        raise ArgumentError(
            f"rearrange cannot apply {pattern!r} to a tensor of shape {tuple(x.shape)}.",
            str(misfit),
            'Name each axis once on each side, as in "b (h w) -> b h w", and pass the lengths '
            "that a split needs, as in h=4.",
        ) from None
    axes = [axis for group in before for axis in group]
    x = x.reshape([sizes[axis] for axis in axes])
    x = x.permute([axes.index(axis) for group in after for axis in group])
    return x.reshape([math.prod(sizes[axis] for axis in group) for group in after])


def _parse(pattern: str, rank: int) -> tuple[Groups, Groups]:
    sides = pattern.replace("\N{HORIZONTAL ELLIPSIS}", _ELLIPSIS).split("->")
    if len(sides) != 2 or any(_TERM.sub("", side).strip() for side in sides):
        raise _Misfit("A pattern has one arrow, and parentheses that match and do not nest.")
    before, after = (_TERM.findall(side) for side in sides)
    if any(_ELLIPSIS in grouped for grouped, _ in before):
        raise _Misfit("An ellipsis cannot be inside parentheses on the left.")
    has_ellipsis = ("", _ELLIPSIS) in before
    if rank < len(before) - 1 or (rank != len(before) and not has_ellipsis):
        raise _Misfit(f"The left side describes {len(before)} dims.")
    names = [[name for term in side for name in " ".join(term).split()] for side in (before, after)]
    left, right = (sorted(name for name in side if name != "1") for side in names)
    for name in {*left, *right} - {_ELLIPSIS}:
        if not name.isidentifier() or name.startswith("_") or name.endswith("_"):
            raise _Misfit(f"{name!r} is not a name for an axis.")
    if left != right or len(set(left)) != len(left):
        raise _Misfit(f"The left side has the axes {left}, and the right side {right}.")
    skipped = [f"{_ELLIPSIS}{i}" for i in range(rank - len(before) + 1)]
    return _groups(before, skipped), _groups(after, skipped)


def _groups(terms: list[tuple[str, str]], skipped: list[str]) -> Groups:
    groups: Groups = []
    for grouped, lone in terms:
        if lone == _ELLIPSIS:
            groups += [[axis] for axis in skipped]
        else:
            names = [name for name in (grouped or lone).split() if name != "1"]
            groups.append([a for n in names for a in (skipped if n == _ELLIPSIS else [n])])
    return groups


def _sizes(groups: Groups, shape: Sequence[int], given: dict[str, int]) -> dict[str, int]:
    if unknown := set(given) - {axis for group in groups for axis in group}:
        raise _Misfit(f"The pattern has no axes {sorted(unknown)}.")
    sizes = dict(given)
    for group, size in zip(groups, shape, strict=True):
        missing = [axis for axis in group if axis not in given]
        known = math.prod(given[axis] for axis in group if axis in given)
        if len(missing) > 1:
            raise _Misfit(f"The lengths of {missing} cannot all be worked out.")
        if missing and known:
            sizes[missing[0]] = size // known
        if math.prod(sizes.setdefault(axis, 0) for axis in group) != size:
            raise _Misfit(f"The axes ({' '.join(group)}) do not fit a dim of size {size}.")
    return sizes
