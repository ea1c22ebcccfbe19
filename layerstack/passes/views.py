"""Chains of views: each becomes one view of an earlier tensor, or that tensor itself."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator

import torch
from torch.fx import Graph, Node

from layerstack.core.shape_dtype import TensorMeta
from layerstack.graphs.graph import alias_source, has_effect, is_tensor, meta_of, op_in
from layerstack.passes.builder import Builder
from layerstack.passes.layouts import all_row_major, broadcast_shape, is_contiguous, is_row_major
from layerstack.passes.rewriting import Sweep, calls, is_uniform

aten = torch.ops.aten
# Chains shrink as the pass goes, so looking further back would find little.
_MAX_STEPS = 12
_BROADCASTS = aten.expand.default, aten.unsqueeze.default, aten.view.default


def merge_views(graph: Graph) -> None:
    Sweep(graph).apply(_merged)


def _merged(sweep: Sweep, build: Builder, node: Node) -> Node | None:
    op = op_in(node)
    assert op is not None
    if "aliases" not in node.meta:
        # Torch never has to broadcast in a backward kernel, and some of oneDNN's cannot.
        broadcasts = op.is_pointwise and op.flat and not op.name.endswith("_backward")
        may_drop = broadcasts and any(calls(a, *_BROADCASTS) for a in node.args)
        if may_drop and is_uniform(node) and all_row_major(node):
            _drop_broadcasts(node)
        return None
    if _is_passed_over(node):
        return None
    target, sources = meta_of(node), list(_sources(node))
    for source in reversed(sources):
        if (meta_of(source).shape, meta_of(source).steps) == (target.shape, target.steps):
            return source
    for source in reversed(sources[1:]):
        if is_contiguous(meta_of(source)) and is_contiguous(target):
            return build.reshape(source, target.shape)
        if (order := _order(meta_of(source), target)) is not None:
            return build.permute(source, order)
    return None


def _is_passed_over(node: Node) -> bool:
    """Whether a node's one user reshapes it again, and will do so from an earlier tensor."""
    user = next(iter(node.users)) if len(node.users) == 1 else None
    if user is None or "aliases" not in user.meta or op_in(user) is None or not is_tensor(user):
        return False
    before, after = meta_of(node), meta_of(user)
    is_same = before[2:] == after[2:] and before.numel == after.numel
    return is_same and is_contiguous(before) and is_contiguous(after)


def _sources(node: Node) -> Iterator[Node]:
    """Yield, nearest first, the tensors up the chain of which `node` has all the elements."""
    target = meta_of(node)
    kind, part = _kind(target), (target.numel, target.offset)
    for _ in range(_MAX_STEPS):
        source = alias_source(node)
        if source is None or _kind(like := meta_of(source)) != kind or has_effect(node):
            return
        if target.requires_grad and 0 in like.steps:
            return  # Elements that share memory still have a gradient each.
        if (like.numel, like.offset) == part:
            yield source
        node = source


def _kind(tensor: TensorMeta) -> object:
    """Return what a view must keep. Lazy tensors never match: `lazy` may be conj or neg."""
    return tensor.dtype, tensor.requires_grad, tensor.lazy and object()


def _order(source: TensorMeta, target: TensorMeta) -> list[int] | None:
    """Return the permutation of dims that turns one geometry into the other."""

    def dims(tensor: TensorMeta) -> list[tuple[int, int] | None]:
        return [
            dim if dim[0] > 1 else None for dim in zip(tensor.shape, tensor.stride, strict=True)
        ]

    have, want = dims(source), dims(target)
    if Counter(have) != Counter(want) or not target.numel:
        return None
    order: list[int] = []
    for dim in want:
        order.append(next(i for i, other in enumerate(have) if other == dim and i not in order))
    return order


def _drop_broadcasts(node: Node) -> None:
    """A pointwise op broadcasts by itself, so it needs no `expand` or leading `unsqueeze`."""
    for i, operand in enumerate(node.args):
        while calls(operand, *_BROADCASTS):
            assert isinstance(operand, Node)
            source = operand.all_input_nodes[0]
            shape, whole = meta_of(source).shape, meta_of(operand).shape
            if (
                operand.target is not aten.expand.default
                and whole != (1,) * (len(whole) - len(shape)) + shape
            ):
                break
            others = [arg for j, arg in enumerate(node.args) if j != i and is_tensor(arg)]
            keeps_shape = broadcast_shape(source, *others) == meta_of(node).shape
            if not keeps_shape or not is_row_major(meta_of(source)):
                break
            node.update_arg(i, operand := source)
