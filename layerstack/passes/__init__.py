"""Passes over a recorded graph. Each changes it in place, in time linear in its size.

The graph's sizes may be symbolic. See NOTE [Sizes].
"""

from __future__ import annotations

from collections.abc import Callable

from torch.fx import Graph, Node

from layerstack.graphs.graph import is_tensor, meta_of
from layerstack.passes.algebra import simplify_algebra
from layerstack.passes.assertions import assert_checks
from layerstack.passes.checks import add_checks, drop_needless_checks
from layerstack.passes.common import merge_common_calls
from layerstack.passes.constants import fold_constants
from layerstack.passes.dead_code import remove_dead_code, remove_unused_numbers
from layerstack.passes.embeddings import scatter_embedding_gradients
from layerstack.passes.factored import factor_products, has_nothing_wider
from layerstack.passes.fusion import box_numbers, fuse_sums
from layerstack.passes.in_place import add_into_parts, give_up_parts, remove_writes, reuse_buffers
from layerstack.passes.kernels import avoid_slow_kernels
from layerstack.passes.ordering import reduce_early
from layerstack.passes.overwriting import add_rows_in_place
from layerstack.passes.results import Results
from layerstack.passes.sizes import comparable_sizes
from layerstack.passes.untracked import forget_autograd
from layerstack.passes.views import merge_views

# Each is followed by `remove_dead_code`.
PIPELINE: list[Callable[[Graph], None]] = [
    fold_constants,
    merge_views,
    simplify_algebra,
    factor_products,
    scatter_embedding_gradients,
    merge_views,
    merge_common_calls,
]


def simplify(graph: Graph, differentiable: bool) -> None:
    """Run the passes that suit every back end."""
    with comparable_sizes(graph):
        add_checks(graph)
        tracked = [n for n in graph.find_nodes(op="placeholder") if _requires_grad(n)]
        if not differentiable:
            forget_autograd(graph)
        remove_dead_code(graph)
        remove_writes(graph)
        results = Results(graph, tracked, differentiable)
        for run_pass in PIPELINE:
            run_pass(graph)
            remove_dead_code(graph)
        results.restore()
        reduce_early(graph)
        if not differentiable:
            add_rows_in_place(graph)
            give_up_parts(graph)
        drop_needless_checks(graph)


def _requires_grad(node: Node) -> bool:
    return is_tensor(node) and meta_of(node).requires_grad


def simplify_for_export(graph: Graph) -> None:
    """Run the passes that suit a file: they add no constant."""
    with comparable_sizes(graph):
        add_checks(graph)
        remove_dead_code(graph)
        remove_writes(graph)
        factor_products(graph, has_nothing_wider)  # A branch in a file is slow to compile.
    remove_dead_code(graph)
    remove_unused_numbers(graph)
    prune_for_export(graph)


def prune_for_export(graph: Graph) -> None:
    """Remove dead code, and leave an assertion for each op that goes and could have failed."""
    remove_dead_code(graph)
    drop_needless_checks(graph)
    assert_checks(graph)


def tune_for_replay(graph: Graph, differentiable: bool) -> None:
    """Run the passes that pay only where each op is a call from Python."""
    with comparable_sizes(graph):
        avoid_slow_kernels(graph)
        remove_dead_code(graph)
        fuse_sums(graph)
        remove_dead_code(graph)
        box_numbers(graph)
        if not differentiable:
            add_into_parts(graph)
            reuse_buffers(graph)
