"""The passes that keep every bit, stride and alias, for calls that replay with no `jit`.

Which kernel runs can depend on the stride of a dim of size 1, and on where a tensor begins. So a
node is replaced only by one of the very same geometry. No call moves, and no large tensor lives
longer than it did.
"""

from __future__ import annotations

import functools
import itertools
from collections.abc import Hashable

import torch
from torch import Tensor
from torch.fx import Graph, Node

from layerstack.core.allocation import MIN_BYTES, in_huge_pages
from layerstack.core.shape_dtype import TensorMeta
from layerstack.graphs.graph import (
    add_call,
    alias_chain,
    call_of,
    is_tensor,
    line_of,
    meta_of,
    op_in,
    outputs_of,
    results_of,
)
from layerstack.passes.algebra import fill_of, spell_with_tensors
from layerstack.passes.builder import Builder
from layerstack.passes.checks import add_checks, drop_needless_checks
from layerstack.passes.common import key_of
from layerstack.passes.constants import fold
from layerstack.passes.dead_code import remove_dead_code
from layerstack.passes.fusion import box_numbers
from layerstack.passes.in_place import reuse_buffers, write_into
from layerstack.passes.recycling import out_twin
from layerstack.passes.rewriting import Sweep, calls, is_uniform
from layerstack.passes.untracked import forget_autograd

aten = torch.ops.aten
# A tensor of up to this many elements may become a constant, or be kept for a second use.
_SMALL = 1 << 12


def simplify_exactly(graph: Graph, differentiable: bool) -> None:
    """A differentiable graph only loses its dead code: any more would reorder a gradient's sums."""
    add_checks(graph)
    if not differentiable:
        forget_autograd(graph)
        remove_dead_code(graph)
        _drop_repeated_work(graph)
    remove_dead_code(graph)
    drop_needless_checks(graph)


def _results(graph: Graph) -> set[Node]:
    """Return the results and all that they are views of, which stay just as they were made."""
    return {node for result in outputs_of(graph) for node in alias_chain(result)}


def tune_exactly(graph: Graph, differentiable: bool) -> None:
    if differentiable:
        return
    spell_with_tensors(graph)
    box_numbers(graph)
    reuse_buffers(graph, keep=_results(graph))
    for node in list(filter(is_tensor, graph.nodes)):
        like = meta_of(node)
        is_large = like.device.type == "cpu" and like.numel * like.dtype.itemsize >= MIN_BYTES
        if is_large and (twin := out_twin(node)) is not None:
            with graph.inserting_before(node):
                block = add_call(graph, functools.partial(_block, like), (), None, line_of(node))
            write_into(node, twin, block)
    for node in _results(graph):
        call = call_of(node)
        if (op := op_in(call)) is not None and op.is_view:
            call.meta.update(knows_base=True, no_grad=node.meta.get("no_grad"))


def _block(like: TensorMeta) -> Tensor:
    return in_huge_pages(
        torch.empty_strided(like.shape, like.stride, dtype=like.dtype, device="cpu")
    )


def _drop_repeated_work(graph: Graph) -> None:
    sweep, first, kept = Sweep(graph), dict[Hashable, Node](), _results(graph)

    def replace(old: Node, new: Node | None) -> bool:
        return new is not None and meta_of(new) == meta_of(old) and sweep.replace(old, new)

    for node in sweep:
        if (op := op_in(node)) is None or not sweep.memory.is_pure(node):
            continue
        results = list(results_of(node))
        if not kept.isdisjoint(results):
            if is_tensor(node) and op.is_view:
                _shorten(node, _sources(node))
            continue
        is_small = all(meta_of(x).numel <= _SMALL for x in results)
        if is_small and (constants := fold(Builder(node), node)):
            for result, constant in constants.items():
                replace(result, constant)
        elif is_tensor(node):
            if replace(node, _same_view(node) if op.is_view else _same_values(sweep, node)):
                continue
            if (
                is_small
                and (earlier := first.setdefault((key_of(node), *node.all_input_nodes), node))
                is not node
            ):
                replace(node, earlier)


def _sources(view: Node) -> list[Node]:
    """List, nearest first, the tensors that could give a view by `as_strided`."""
    like, sources = meta_of(view), list[Node]()
    chain = alias_chain(view)
    # An input may begin anywhere, so the distance to its views' beginnings must be none.
    is_anchored = chain[-1].op != "placeholder"
    for node, source in itertools.pairwise(chain):
        if not (op := op_in(node)) or not op.is_view or not is_tensor(source):
            break
        if meta_of(source).dtype is not like.dtype or meta_of(source).lazy or like.lazy:
            break
        if op.overload is aten.detach.default or op.name.startswith("_"):
            break  # Its result has no base.
        if meta_of(source).offset != like.offset and not is_anchored:
            break
        sources.append(source)
    return sources


def _shorten(view: Node, sources: list[Node]) -> None:
    """Make a chain of views one call."""
    like = meta_of(view)
    if len(sources) > 1 and like.numel:
        offset = () if meta_of(sources[-1]).offset == like.offset else (like.offset,)
        # Autograd refuses to write a view that was made, or comes of one made, under `no_grad`.
        view.meta["no_grad"] = any(x.meta.get("no_grad") for x in (view, *sources[:-1]))
        view.target, view.kwargs = aten.as_strided.default, {}
        view.args = sources[-1], like.shape, like.stride, *offset


def _same_view(node: Node) -> Node | None:
    """Return a tensor that a view is just like, or else shorten it."""
    sources = _sources(node)
    same = next((source for source in sources if meta_of(source) == meta_of(node)), None)
    if same is None:
        _shorten(node, sources)
    return same


def _same_values(sweep: Sweep, node: Node) -> Node | None:
    """Return the operand of a copy, a first power, or a product with one."""
    if not is_uniform(node) or meta_of(node).dtype.is_complex:
        return None
    is_first_power = calls(node, aten.pow.Tensor_Scalar) and node.args[1] == 1
    same = node.args[0] if is_first_power or calls(node, aten.clone.default) else None
    if calls(node, aten.mul.Tensor, aten.mul.Scalar) and meta_of(node).dtype.is_floating_point:
        x, y = node.args
        same = x if fill_of(y) == 1 else y if fill_of(x) == 1 else None
    if not isinstance(same, Node) or meta_of(root := sweep.memory.root(same)).numel > _SMALL:
        return None
    return None if root.op == "placeholder" else same  # An input may begin anywhere.
