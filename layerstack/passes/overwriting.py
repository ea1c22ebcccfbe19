"""A large gradient of a language model that can take an operand's memory. No autograd.

It is as large as the vocabulary times the width, so a new block costs more in page faults than its
arithmetic does. This is for the CPU alone.
"""

from __future__ import annotations

import torch
from torch.fx import Graph, Node

from layerstack.graphs.graph import Memory, alias_chain, meta_of, op_in
from layerstack.passes.algebra import fill_of
from layerstack.passes.builder import Builder
from layerstack.passes.layouts import LARGE, is_contiguous
from layerstack.passes.rewriting import calls

aten = torch.ops.aten


def add_rows_in_place(graph: Graph) -> None:
    """Add a tied embedding's rows to its other gradient, with no table of zeros around them."""
    if not graph.find_nodes(op="call_function", target=aten.index_add.default):
        return
    memory = Memory(graph)
    for total in graph.find_nodes(op="call_function", target=aten.add.Tensor):
        if meta_of(total).numel < LARGE or meta_of(total).device.type != "cpu":
            continue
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
