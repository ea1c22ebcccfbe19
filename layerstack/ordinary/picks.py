"""Views at a position that differs between lanes, such as `y[i]` with a mapped `i`.

No strides describe such a view, so it is gathered into a copy, a *pick*, which is tied to its
source. See NOTE [Ties].
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from layerstack import private
from layerstack.core.aliases import annotate, notes_of
from layerstack.core.modes import Rewrites
from layerstack.core.stack import top
from layerstack.core.wrapper import memory_of
from layerstack.interpreters.ties import Tie, ties_of


def pick(source: Tensor, indices: Sequence[Tensor], padding: Tensor | None = None) -> Tensor:
    """From user code, gather along the leading dims of `source`, with the meaning of a view."""
    tie = Tie(source, indices, padding)
    return _tied(tie.read(), tie)


def pick_laid_out(tie: Tie, strides: Sequence[int]) -> Tensor:
    """Like `pick`, with the strides of the real view, on which `reshape` and its kin decide."""
    copy = tie.read()
    pairs = zip(copy.shape, copy.stride(), strides, strict=True)
    if 0 not in strides and any(n > 1 and own != wanted for n, own, wanted in pairs):
        copy = copy.new_empty_strided(copy.shape, strides).copy_(copy)
    return _tied(copy, tie)


def _tied(copy: Tensor, tie: Tie) -> Tensor:
    if (layer := top()) is not None:
        ties_of(layer).tie(copy, tie)
    return copy


def with_view_strides(picked: Tensor, strides: Sequence[int]) -> Tensor:
    """Note the strides that a real view would have, on which `reshape` and its kin decide."""
    annotate(picked).view_strides = strides
    return picked


def _view_or_copy(func: Any, *args: Any, **kwargs: Any) -> Any:
    """Run `reshape` or its kin on a pick. The result is tied only if a loop would get a view."""
    strides = notes_of(args[0]).view_strides if args else None
    if strides is None:
        return func(*args, **kwargs)
    x, result = args[0], func(*args, **kwargs)
    shape, wanted = x.shape, result.shape
    if len(strides) != len(shape):
        return result
    with private.no_torch_function(), private.no_dispatch(), private.kernels_for(*shape, *strides):
        view = torch.empty_strided(shape, strides, device="meta")
        made = view.reshape(wanted) if func in _RESHAPES else func(view, *args[1:], **kwargs)
        is_view, strides = memory_of(made) == memory_of(view), made.stride()
    if memory_of(result) == memory_of(x):
        return with_view_strides(result, strides) if is_view else result.clone()
    return with_view_strides(_tied(result, Tie(x)), strides) if is_view else result


_RESHAPES = (Tensor.reshape, Tensor.reshape_as, torch.reshape, Tensor.flatten, torch.flatten)
_VIEW_OR_COPY = (*_RESHAPES, Tensor.contiguous, Tensor.ravel, torch.ravel)
REWRITES: Rewrites = dict.fromkeys(_VIEW_OR_COPY, _view_or_copy)
