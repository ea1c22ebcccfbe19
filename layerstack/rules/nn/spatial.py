"""Pooling, padding, resampling and the other ops that treat each sample of an image alone."""

from __future__ import annotations

import functools
import math
from typing import Any

import torch
from torch import Tensor

from layerstack.core.ops import op_of
from layerstack.private import OpOverload
from layerstack.rules.batched import Batched, Operand, lanes_first, rank_of
from layerstack.rules.dims import is_channels_last
from layerstack.rules.nn.folding import fold, fold_all, sized_rule, unfold_all
from layerstack.rules.registry import available

aten = torch.ops.aten

_SMALL_WINDOW = 4


def _with_backward(*names: str) -> list[Any]:
    return available(*names, *(f"{name}_backward" for name in names))


_POOLS = _with_backward(
    *("avg_pool3d", "_adaptive_avg_pool2d", "_adaptive_avg_pool3d"),
    *("max_pool2d_with_indices", "max_pool3d_with_indices", "max_unpool2d", "max_unpool3d"),
    *("adaptive_max_pool2d", "adaptive_max_pool3d", "max_pool2d"),
)
_PADS = _with_backward(
    *("reflection_pad1d", "reflection_pad2d", "reflection_pad3d"),
    *("replication_pad1d", "replication_pad2d", "replication_pad3d"),
)
_SHUFFLES = available(
    *("im2col", "col2im", "pixel_shuffle", "pixel_unshuffle"),
    *("channel_shuffle", "native_channel_shuffle"),
)
_UPSAMPLERS = _with_backward(
    *("upsample_nearest1d", "upsample_nearest2d", "upsample_nearest3d"),
    *("_upsample_nearest_exact1d", "_upsample_nearest_exact2d", "_upsample_nearest_exact3d"),
    *("upsample_linear1d", "upsample_bilinear2d", "upsample_trilinear3d", "upsample_bicubic2d"),
    *("_upsample_bilinear2d_aa", "_upsample_bicubic2d_aa", "_upsample_lanczos2d_aa"),
    "_upsample_inter_area2d",
)
_GRIDS = _with_backward(
    *("grid_sampler_2d", "grid_sampler_3d", "_grid_sampler_2d_cpu_fallback", "cudnn_grid_sampler"),
    *("affine_grid_generator", "cudnn_affine_grid_generator"),
)


@sized_rule(aten.avg_pool2d_backward, *_POOLS, *_PADS, *_SHUFFLES, *_UPSAMPLERS, *_GRIDS)
@sized_rule(aten.fractional_max_pool2d_backward, aten.fractional_max_pool3d_backward)
def batch_by_sample(op: OpOverload, size: int, *args: Any) -> Any:
    """Fold into dim 0: the samples or, for a lone image, the channels, which are as independent."""
    folded = []
    for name, value in zip(op_of(op).parameters, fold_all(args, size), strict=True):
        if name in ("input_size", "size"):
            value = [size * value[0], *value[1:]]
        elif name == "N":
            value = size * value
        elif name == "indices":
            value = value.contiguous()  # Some kernels ignore its strides.
        folded.append(value)
    return unfold_all(op(*folded), size)


def _tiles_evenly(x: Batched, window: list[int], stride: list[int], padding: list[int]) -> bool:
    """Tell whether small windows cover each image exactly once."""
    if x.rank not in (3, 4) or len(window) != 2 or list(stride or window) != list(window):
        return False
    sides = zip(x.shape[-2:], window, strict=True)
    return not any(padding) and all(1 < k <= min(n, _SMALL_WINDOW) and n % k == 0 for n, k in sides)


@sized_rule(aten.avg_pool2d)
def batch_avg_pool(op: OpOverload, size: int, x: Batched, *options: Any) -> Any:
    window, stride, padding, _, _, divisor = options
    # The CPU kernel is vectorised only across channels that lie innermost. For the usual layout,
    # adding whole rows and then whole columns is several times faster.
    is_slow = x.device.type == "cpu" and not is_channels_last(x)
    is_exact = x.dtype in (torch.float32, torch.float64) and divisor is None
    if not (is_slow and is_exact and _tiles_evenly(x, window, stride, padding)):
        return batch_by_sample(op, size, x, *options)
    total = x.at(0)
    for dim, length in zip((-2, -1), window, strict=True):
        tiles = total.unflatten(dim, (total.shape[dim] // length, length))
        total = functools.reduce(torch.add, tiles.unbind(dim))
    return Batched((total / math.prod(window)).contiguous())


@sized_rule(aten.fractional_max_pool2d, aten.fractional_max_pool3d)
def batch_fractional_max_pool(
    op: OpOverload, size: int, x: Operand, window: list[int], shape: list[int], draws: Operand
) -> Any:
    # The draws are (samples, channels, dims) even for a lone image, and may have rows to spare.
    rows: Tensor = lanes_first(draws, size)
    if rank_of(x) == draws.shape[-1] + 1:
        rows = rows.select(1, 0).flatten(0, 1).unsqueeze(0)
    else:
        rows = rows.narrow(1, 0, x.shape[0]).flatten(0, 1)
    return unfold_all(op(fold(x, size), window, shape, rows.contiguous()), size)
