"""Turning in-place ops into functional ones and back, where nothing can see the difference.

The other passes want no writes, since they leave written memory alone. Replay wants them back,
since an op that overwrites a dead operand allocates nothing and stays in the cache.
"""

from __future__ import annotations

import functools
from typing import Any

import torch
from torch.fx import Graph, Node

from layerstack.core.ops import Args, Op, leaves_in, map_leaves, op_of, overloads_of
from layerstack.core.shape_dtype import TensorMeta
from layerstack.graphs.graph import (
    Memory,
    alias_source,
    call_of,
    has_effect,
    is_tensor,
    meta_of,
    op_in,
    operands,
    written_by,
)
from layerstack.graphs.sparse import Opaque
from layerstack.passes.builder import Builder
from layerstack.passes.layouts import LARGE, all_row_major, is_contiguous
from layerstack.passes.rewriting import calls, is_uniform
from layerstack.passes.sizes import Size, in_example

aten = torch.ops.aten
_COMMUTATIVE = (aten.add.Tensor, aten.mul.Tensor)
# These begin by copying their first operand to the result.
_ACCUMULATING = (aten.addmm.default, aten.baddbmm.default)
# Along the last dim, the CPU kernels of these read a whole row before they write any of it. A
# language model's scores are so large that a new block costs more than their arithmetic does.
_BY_ROWS = (
    *(aten._softmax.default, aten._softmax_backward_data.default),
    *(aten._log_softmax.default, aten._log_softmax_backward_data.default),
)
# These pad a gradient with zeros, around the part that a view shows.
_PARTS: dict[Any, Any] = {
    aten.select_backward.default: aten.select.int,
    aten.slice_backward.default: aten.slice.Tensor,
}


class Lifetimes:
    """Tells which operands a call is the last to need."""

    def __init__(self, graph: Graph) -> None:
        memory = Memory(graph)
        # As they are now: a call that comes to write its operand begins a new lifetime.
        self._roots = {node: memory.root(node) for node in graph.nodes}
        self._last_users = {
            self._roots[source]: node for node in graph.nodes for source in node.all_input_nodes
        }

    def ends_at(self, operand: Any, node: Node) -> bool:
        """Whether an operand is a whole buffer, laid out like the result, that dies at `node`."""
        if not is_tensor(operand):
            return False
        if meta_of(operand)._replace(stride=()) != meta_of(node)._replace(stride=()):
            return False
        root = self._roots[operand]
        others = (n for n in node.all_input_nodes if n is not operand)
        return (
            self._last_users[root] is node
            and meta_of(operand).steps == meta_of(node).steps
            and meta_of(root).numel == meta_of(node).numel
            and _is_own(root)
            and all(self._roots[other] is not root for other in others)
        )


def _is_own(root: Node) -> bool:
    """Whether memory is the graph's alone, and not an input's, a constant's or foreign code's."""
    call = call_of(root)
    op = op_in(call)
    return op is not None and op.is_builtin


def give_up_parts(graph: Graph) -> None:
    """Have a sparse tensor take a part with no copy, if that was computed for it alone."""

    def is_spare(part: Any) -> bool:
        return is_tensor(part) and len(part.users) == 1 and not alias_source(part) and _is_own(part)

    for node in graph.nodes:
        if isinstance(node.target, Opaque) and node.target.copies_operands:
            spare = [i for i, x in enumerate(node.args) if is_spare(x) and node.args.count(x) == 1]
            node.target = Opaque(node.target.op, spare)


def remove_writes(graph: Graph) -> None:
    """Make pointwise ops out of place, if only their own result reads what they wrote."""
    if not (memory := Memory(graph)).written:
        return
    places = {node: i for i, node in enumerate(graph.nodes)}
    roots: dict[Node, Node] = {}
    # For each root, the last place that uses any view that has been made of it so far.
    last_uses: dict[Node, int] = {}
    unshared: set[Node] = set()
    last_writes = {memory.root(target): node for node in places for target in written_by(node)}
    for node, place in places.items():
        op = op_in(node)
        twin = op.functional if op and op.writes and not has_effect(node) else None
        if twin is not None and twin.is_pointwise and not twin.is_composite and is_tensor(node):
            target = node.all_input_nodes[0]
            is_last = target in unshared and last_uses[roots[target]] == place
            # A later write changes the history of a view otherwise than that of a base.
            if meta_of(node).requires_grad and target is not roots[target]:
                is_last = is_last and last_writes[memory.root(target)] is node
            if is_last and all_row_major(node) and _keeps_dtype(node, twin):
                node.target = twin.overload
                del node.meta["aliases"]
        source = alias_source(node)
        root = roots[node] = node if source is None else roots[source]
        last_uses[root] = max([last_uses.get(root, place), *map(places.__getitem__, node.users)])
        if _is_own(node) if source is None else source in unshared and _is_plain_view(node, source):
            unshared.add(node)


def _keeps_dtype(node: Node, twin: Op) -> bool:
    """`x.gt_(0)` keeps the dtype of `x`, where `x.gt(0)` does not."""
    if not meta_of(node).dtype.is_floating_point or meta_of(node).offset:
        return False
    return twin.name == "masked_fill" or (
        is_uniform(node) and _result_dtype(twin, node) is meta_of(node).dtype
    )


def _result_dtype(op: Op, node: Node) -> torch.dtype:
    probes = torch.fx.map_arg((node.args, node.kwargs), lambda x: meta_of(x).tiny())
    args, kwargs = map_leaves(Size, in_example, probes)
    dtype: torch.dtype = op.call(*args, **kwargs).dtype
    return dtype


def _is_plain_view(node: Node, source: Node) -> bool:
    op = op_in(node)
    if op is None or op.writes or not (is_tensor(node) and is_tensor(source)):
        return False
    return meta_of(source).requires_grad == meta_of(node).requires_grad


def add_into_parts(graph: Graph) -> None:
    """Add the gradient of `x[i]` to that part of a sum, with no zeros around it. No autograd."""
    if not any(graph.find_nodes(op="call_function", target=pad) for pad in _PARTS):
        return
    lifetimes, memory = Lifetimes(graph), Memory(graph)
    # Each sum's padded term, and the memory that the sum is to overwrite.
    terms, overwritten = dict[Node, Node](), set[Node]()
    for node in graph.nodes:
        is_sum = calls(node, aten.add.Tensor) and not node.kwargs and is_uniform(node)
        for total, term in (node.args, node.args[::-1]) if is_sum else ():
            if _pads(term, node, memory) and lifetimes.ends_at(total, node):
                terms[node] = term
                overwritten.add(memory.root(total))
    # A gradient is read later than it was, so nothing may overwrite it meanwhile.
    safe = [
        node for node in terms if memory.root(terms[node].all_input_nodes[0]) not in overwritten
    ]
    parts: dict[Any, Node] = {}
    for node in safe:
        term = terms[node]
        total = next(x for x in node.all_input_nodes if x is not term)
        grad, _, *place = term.args
        like, build = _part(meta_of(total), term), Builder(node)
        if (key := (_PARTS[term.target], total, *place)) not in parts:
            parts[key] = build.known(like, *key)
        build.known(like, aten.add_.Tensor, parts[key], grad)
        node.replace_all_uses_with(total)
        graph.erase_node(node)
        graph.erase_node(term)


def _part(whole: TensorMeta, term: Node) -> TensorMeta:
    """Describe the part of a sum in which a padded gradient lies."""
    named, stride = operands(term), list(whole.stride)
    dim, start = named["dim"], named["start" if "step" in named else "index"]
    offset = whole.offset + stride[dim] * (
        start if start >= 0 else max(0, whole.shape[dim] + start)
    )
    if "step" in named:
        stride[dim] *= named["step"]
    else:
        del stride[dim]
    shape = meta_of(named["grad_output"]).shape
    return whole._replace(shape=shape, stride=tuple(stride), offset=offset)


def _pads(term: Any, node: Node, memory: Memory) -> bool:
    if not is_tensor(term) or term.target not in _PARTS or term.kwargs or len(term.users) > 1:
        return False
    is_whole = meta_of(term).shape == meta_of(node).shape and len(node.all_input_nodes) == 2
    return is_whole and memory.is_pure(term) and memory.is_stable(node)


def reuse_buffers(graph: Graph, keep: set[Node] | None = None) -> None:
    """Have each op that can overwrite an operand that dies there. Autograd must not be on.

    With `keep`, those nodes get memory of their own, and the others keep even the strides of their
    dims of size 1, and the order of operands that picks one of two NaNs.
    """
    exactly = keep is not None
    lifetimes = Lifetimes(graph)
    for node in graph.nodes:
        op = op_in(node)
        if op is None or not (op.is_pure and op.flat and is_tensor(node)) or node in (keep or ()):
            continue
        candidates = _overwritable(node, op, exactly)
        dying = [i for i, arg in enumerate(candidates) if lifetimes.ends_at(arg, node)]
        dying = [i for i in dying if not exactly or meta_of(candidates[i]) == meta_of(node)]
        if not dying or has_effect(node) or not is_uniform(node):
            continue
        if dying == [1] and op.overload in _COMMUTATIVE and not (node.kwargs or exactly):
            node.args, dying = node.args[::-1], [0]
        if dying[0] == 0 and (twin := writing_twin(op, op.name + "_")) is not None:
            node.target, node.meta["aliases"] = twin.overload, 0
        elif meta_of(node).numel >= LARGE and (twin := writing_twin(op, op.name)) is not None:
            write_into(node, twin, candidates[dying[0]])


def _overwritable(node: Node, op: Op, exactly: bool) -> Args:
    """Return the leading arguments of a call, any of which its kernel may overwrite."""
    if op.is_pointwise:
        return node.args
    if op.overload in _ACCUMULATING and node.args[0] not in node.args[1:]:
        return node.args[:1]
    result = meta_of(node)
    if op.overload in _BY_ROWS and not exactly and result.device.type == "cpu":
        is_last = operands(node)["dim"] in (-1, len(result.shape) - 1)
        return node.args[:1] if is_last and is_contiguous(result) else ()
    return ()


def write_into(call: Node, twin: Op, block: Node) -> None:
    """Have a call put its result into an operand or a new block, by its `out=` twin."""
    block.meta.setdefault("tensor", meta_of(call))
    call.meta["aliases"] = len(list(leaves_in(Node, (call.args, call.kwargs))))
    call.target, call.kwargs = twin.overload, {**call.kwargs, twin.out_parameters[0]: block}


@functools.cache
def writing_twin(op: Op, name: str) -> Op | None:
    """Return the overload of `aten.<name>` that writes what `op` returns."""
    twins = map(op_of, overloads_of(getattr(aten, name, None)))
    return next((twin for twin in twins if twin.writes and twin.functional is op), None)
