"""Two large results of a language model that can take an operand's memory. No autograd.

Each is as large as the vocabulary times the tokens or the width, so a new block costs more in page
faults than its arithmetic does. These are for the CPU alone.
"""

from __future__ import annotations

from typing import Any

import torch
from torch.fx import Graph, Node

from layerstack.graphs.graph import Memory, alias_chain, meta_of, op_in, operands
from layerstack.passes.algebra import fill_of
from layerstack.passes.builder import Builder
from layerstack.passes.in_place import Lifetimes, writing_twin
from layerstack.passes.layouts import LARGE, is_contiguous
from layerstack.passes.rewriting import calls, is_uniform

aten = torch.ops.aten
# Along the last dim, these read a whole row before they write any of it.
_BY_ROWS = (
    *(aten._softmax.default, aten._softmax_backward_data.default),
    *(aten._log_softmax.default, aten._log_softmax_backward_data.default),
)


def _large_calls(graph: Graph, *overloads: Any) -> list[Node]:
    found = (n for each in overloads for n in graph.find_nodes(op="call_function", target=each))
    return [n for n in found if meta_of(n).numel >= LARGE and meta_of(n).device.type == "cpu"]


def overwrite_scores(graph: Graph) -> None:
    """Have a softmax, or its gradient, overwrite its first operand if that dies there."""
    if not (nodes := _large_calls(graph, *_BY_ROWS)):
        return
    lifetimes = Lifetimes(graph)
    for node in nodes:
        op, first, result = op_in(node), node.all_input_nodes[0], meta_of(node)
        is_by_rows = operands(node)["dim"] in (-1, len(result.shape) - 1) and is_contiguous(result)
        twin = op and writing_twin(op, op.name)
        if twin and is_by_rows and is_uniform(node) and lifetimes.ends_at(first, node):
            node.target, node.meta["aliases"] = twin.overload, 0
            node.kwargs = {**node.kwargs, twin.out_parameters[0]: first}


def add_rows_in_place(graph: Graph) -> None:
    """Add a tied embedding's rows to its other gradient, with no table of zeros around them."""
    if not graph.find_nodes(op="call_function", target=aten.index_add.default):
        return
    memory = Memory(graph)
    for total in _large_calls(graph, aten.add.Tensor):
        terms = total.all_input_nodes
        is_plain = len(terms) == 2 and not total.kwargs and memory.is_pure(total)
        if not is_plain or not all(_is_spare(term, total, memory) for term in terms):
            continue
        for rows, other in (terms, terms[::-1]):
            scatter = alias_chain(rows)[-1]
            if calls(scatter, aten.index_add.default) and _is_blank(scatter.all_input_nodes[0]):
                build, table = Builder(total), meta_of(scatter)
                args = build.reshape(other, table.shape), *scatter.args[1:]
                added = build.known(table, aten.index_add_.default, *args, **scatter.kwargs)
                total.replace_all_uses_with(build.reshape(added, meta_of(total).shape))
                for node in (total, *alias_chain(rows)):
                    graph.erase_node(node)
                memory = Memory(graph)
                break


def _is_blank(table: Node) -> bool:
    return bool(fill_of(alias_chain(table)[-1]) == 0)


def _is_spare(term: Node, total: Node, memory: Memory) -> bool:
    """Whether a term is the one use of a new tensor, whose elements lie as those of the sum do."""
    whole = meta_of(total)
    return is_contiguous(whole) and all(
        op_in(node)
        and memory.is_pure(node)
        and len(node.users) == 1
        and is_contiguous(like := meta_of(node))
        and like.numel == whole.numel
        and like[2:] == whole[2:]
        for node in alias_chain(term)
    )
