"""Other spellings for the calls on which torch's CPU kernels are several times slower."""

from __future__ import annotations

import torch
from torch.fx import Graph, Node

from layerstack.graphs.graph import meta_of, operands
from layerstack.passes.builder import Builder
from layerstack.passes.layouts import LARGE, contiguous, is_contiguous, is_row_major
from layerstack.passes.rewriting import Sweep, calls, is_uniform
from layerstack.passes.sizes import is_static

aten = torch.ops.aten
_SLOW = aten.sum.dim_IntList, aten.avg_pool2d_backward.default
_SHORT = 1024
_COMPLEX = {torch.float32: torch.complex64, torch.float64: torch.complex128}


def avoid_slow_kernels(graph: Graph) -> None:
    Sweep(graph).apply(_respelled, *_SLOW, aten.roll.default)


def _respelled(sweep: Sweep, build: Builder, node: Node) -> Node | None:
    if calls(node, aten.roll.default) and not sweep.is_differentiable:
        return _rolled(build, node)
    if not calls(node, *_SLOW):
        return None
    result, x = meta_of(node), meta_of(node.all_input_nodes[0])
    if x.numel < LARGE or result.device.type != "cpu" or result.dtype not in _COMPLEX:
        return None
    if sweep.is_differentiable or x.lazy or not is_uniform(node) or not is_contiguous(result):
        return None
    return _sum(build, node) if node.target is aten.sum.dim_IntList else _unpooled(build, node)


def _rolled(build: Builder, node: Node) -> Node | None:
    """A short vector is gathered in half the time that it takes to cut it and join the parts."""
    like, x, shifts = meta_of(node), node.args[0], operands(node)["shifts"]
    if len(like.shape) != 1 or len(shifts) != 1 or not is_static((like.shape, shifts)):
        return None
    if like.numel > _SHORT or like.device.type != "cpu" or like.dtype not in _COMPLEX:
        return None
    order = build.constant(torch.arange(like.numel, device="cpu").roll(shifts[0]))
    return build.call(like.shape, aten.index_select.default, x, 0, order)


def _sum(build: Builder, node: Node) -> Node | None:
    """Sum in the order of the operand's memory, and transpose only the result."""
    named = operands(node)
    x, was = named["self"], meta_of(named["self"])
    dims = range(len(was.shape))
    summed = {dim % len(dims) for dim in named["dim"] or dims}
    shape = tuple(1 if dim in summed else was.shape[dim] for dim in dims)
    if is_row_major(was._replace(shape=shape)) or 0 in was.steps:
        return None
    order = sorted(dims, key=was.stride.__getitem__, reverse=True)
    moved, sizes = tuple(map(order.index, sorted(summed))), [shape[dim] for dim in order]
    total = build.call(sizes, aten.sum.dim_IntList, build.permute(x, order), moved, True)
    total = build.copy(build.permute(total, [order.index(dim) for dim in dims]))
    return build.reshape(total, meta_of(node).shape)


def _unpooled(build: Builder, node: Node) -> Node | None:
    """The gradient of an average over windows two wide that tile the image only repeats values."""
    named, whole = operands(node), meta_of(node).shape
    height, width = (list(named["kernel_size"]) * 2)[:2]
    strides = (list(named["stride"] or (height, width)) * 2)[:2]
    *outer, rows, columns = meta_of(named["grad_output"]).shape
    tiles = strides == [height, width] and whole[-2:] == (rows * height, columns * width)
    if not tiles or width != 2 or any(named["padding"]):
        return None
    count = named["divisor_override"] or height * width
    share = build.pointwise(aten.div.Tensor, named["grad_output"], count)
    # Making complex numbers is the one quick way to interleave two tensors.
    was = meta_of(share)
    pairs = build.known(was._replace(dtype=_COMPLEX[was.dtype]), aten.complex.default, share, share)
    as_real = contiguous(was._replace(shape=(*was.shape, 2)))
    doubled = build.known(as_real, aten.view_as_real.default, pairs)
    lines = build.reshape(doubled, [*outer, rows, 1, 2 * columns])
    repeated = build.copy(build.expand(lines, [*outer, rows, height, 2 * columns]))
    return build.reshape(repeated, whole)
