"""The ops that can raise because of their operands' values, and checks that stand in for them.

NOTE [Checks]
An error is a result too, so it must outlive a call that a pass drops or rewrites. Most such ops
only demand that an index lies in a range. Before the passes each gets a `Check`, which reads the
index alone and has an effect. After them, a check goes again if its op is still there. The other
ops, such as `eigh`, are their own check, and are marked as having an effect.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any

from torch import Tensor
from torch.fx import Graph, Node

from layerstack.core.ops import MASK_DTYPES, Kwargs, Op, map_leaves
from layerstack.core.shape_dtype import TensorMeta
from layerstack.graphs.graph import (
    add_call,
    has_effect,
    is_tensor,
    line_of,
    meta_of,
    op_in,
    operands,
    results_of,
    written_by,
)
from layerstack.graphs.tensors import is_plain
from layerstack.passes.layouts import contiguous
from layerstack.passes.ranges import Range, Ranges
from layerstack.passes.sizes import ANY_SYMBOLIC, is_static

# Stands for every number but zero. No other range has these ends.
NONZERO = Range(1, -1)
# The range that an op demands of each of some operands. None if ranges do not tell.
Demands = Sequence[tuple[Node, Range]] | None


def check_for(node: Node) -> Node | None:
    """Return a node that raises whenever this call of an op would, or None if that cannot fail.

    It is a `Check` just before the call, or else the call itself.
    """
    demands = open_demands(node)
    if demands is None:
        node.meta["has_effect"] = True
        return node
    if not demands:
        return None
    if not _stands_in(node.prev, node):
        _add_check(node, demands)
    return node.prev


def open_demands(node: Node) -> Demands:
    """Return those demands of a call that the graph before it does not show to be met."""
    demands = () if node.meta.get("checked") else demands_of(node)
    if not demands:
        return demands
    known = Ranges(node, _demanded)
    return [(x, allowed) for x, allowed in demands if not _is_met(allowed, known.of(x))]


def add_checks(graph: Graph) -> None:
    for node in list(graph.nodes):
        if not node.meta.get("checked"):
            check_for(node)
        elif _stands_in(node.prev, node):
            node.prev.meta["has_effect"] = False
        elif op_in(node):
            node.meta.pop("has_effect", None)
        elif isinstance(node.target, Check):
            node.meta["has_effect"] = False


def drop_needless_checks(graph: Graph) -> None:
    """Drop each check whose op still follows it, with nothing in between that could be seen."""
    waiting: list[Node] = []
    for node in list(graph.nodes):
        if isinstance(node.target, Check):
            waiting.append(node)
        elif waiting:
            for check in [check for check in waiting if _stands_in(check, node)]:
                waiting.remove(check)
                graph.erase_node(check)
            if has_effect(node) or written_by(node):
                waiting.clear()


class Check:
    """Takes some operands of a call, then the range of each, and raises as the call would."""

    __name__ = "check_values"

    def __init__(self, overload: Any, arguments: Any) -> None:
        self.overload, self._arguments = overload, arguments

    def __call__(
        self, tensors: Sequence[Tensor], *ranges: tuple[Any, Any, Any], sizes: Sequence[Any] = ()
    ) -> None:
        # The values of a transform's tensors cannot be read.
        if not all(map(is_plain, tensors)) or not all(map(_lies_in, tensors, ranges)):
            # The class of the error depends on the kernel's path, so the kernel must raise it.
            given = [*(tensor.clone() for tensor in tensors), *sizes]

            def value(leaf: Any) -> Any:
                if isinstance(leaf, _Given):
                    return given[leaf]
                like = TensorMeta(*map_leaves(_Given, value, leaf))
                return (like if like.stride else contiguous(like)).example()

            args, kwargs = map_leaves((_Given, TensorMeta), value, self._arguments)
            self.overload(*args, **kwargs)


class _Given(int):
    """A position among the tensors, and then the symbolic sizes, that a `Check` is given."""


def _add_check(node: Node, demands: Sequence[tuple[Node, Range]]) -> None:
    tensors, ranges = zip(*demands, strict=True)
    sizes: list[Any] = []

    def stand_in(leaf: Any) -> Any:
        if not isinstance(leaf, Node):
            sizes.append(leaf)
            return _Given(len(tensors) + len(sizes) - 1)
        if leaf in tensors:
            return _Given(tensors.index(leaf))
        if not is_tensor(leaf):
            return 1
        if is_static(like := meta_of(leaf)):
            return like
        shape = map_leaves(ANY_SYMBOLIC, stand_in, like.shape)
        return like._replace(shape=shape, stride=(), offset=0)  # It is to be contiguous.

    check = Check(
        node.target, map_leaves((Node, *ANY_SYMBOLIC), stand_in, (node.args, node.kwargs))
    )
    with node.graph.inserting_before(node):
        args, kwargs = (tensors, *map(tuple, ranges)), {"sizes": sizes} if sizes else None
        add_call(node.graph, check, args, kwargs, line_of(node))


def is_allowed(tensor: Tensor, allowed: tuple[Any, Any, Any]) -> Tensor:
    """Tell for each element whether it lies in a `Range`."""
    low, high, extra = allowed
    if isinstance(high, int) and allowed == NONZERO:
        return tensor != 0
    inside: Tensor = (tensor >= low) & (tensor <= high)
    return inside if extra is None else inside | (tensor == extra)


def _lies_in(tensor: Tensor, allowed: tuple[Any, Any, Any]) -> bool:
    if not tensor.numel():
        return True
    least, most = tensor.aminmax()
    if allowed[0] <= least.item() and most.item() <= allowed[1]:
        return True
    return bool(is_allowed(tensor, allowed).all())


def _stands_in(check: Node, node: Node) -> bool:
    if not isinstance(check.target, Check) or check.target.overload is not node.target:
        return False
    tensors: Any = check.args[0]
    # By spelling, since comparing a symbolic size would fix it.
    demands = {(x, repr(tuple(allowed))) for x, allowed in demands_of(node) or ()}
    return demands.issuperset(zip(tensors, map(repr, check.args[1:]), strict=True))


def _is_met(allowed: Range, known: Range | None) -> bool:
    if known is None or not allowed.is_static:
        return known is not None and repr(known) == repr(allowed)
    if allowed is NONZERO:
        return known.is_static and known.extra is None and bool(known.low > 0 or known.high < 0)
    return allowed.covers(known)


def _demanded(call: Node, tensor: Node) -> Range | None:
    ranges = (allowed for x, allowed in demands_of(call) or () if x is tensor)
    return next((allowed for allowed in ranges if allowed is not NONZERO), None)


def has_demands(op: Op) -> bool:
    return op.is_builtin and op.name.strip("_") in {*_RULES, *_UNCHECKED, *_OWN_CHECKS}


def demands_of(node: Node, also_unchecked: bool = False) -> Demands:
    """Look a call up in the table. `also_unchecked` adds the ops that trust their indices."""
    op = op_in(node)
    if op is None:
        return ()
    name = op.name.strip("_")
    if not op.is_builtin or name in _OWN_CHECKS or "check_errors" in op.parameters:
        return None if _may_raise(op, operands(node)) else ()
    rule = _RULES.get(name) or (_UNCHECKED.get(name) if also_unchecked else None)
    # Elsewhere a kernel's failure cannot be caught, and a check would wait for the device.
    if rule is None or not all(map(_is_on_cpu, node.all_input_nodes)):
        return ()
    demands = rule(operands(node))
    # Whether a kernel with nothing to do looks at its indices differs from one to the next.
    tensors = filter(is_tensor, (*node.all_input_nodes, *results_of(node)))
    return None if demands and any(_is_empty(meta_of(x)) for x in tensors) else demands


def _may_raise(op: Op, named: Kwargs) -> bool:
    if op.name == "normal":
        return is_tensor(named.get("std"))
    if op.name.startswith("bernoulli"):
        return is_tensor(named.get("p", named["self"]))
    return bool(named.get("check_errors", True))


def _is_on_cpu(node: Node) -> bool:
    return not is_tensor(node) or meta_of(node).device.type == "cpu"


def _is_empty(tensor: TensorMeta) -> bool:
    return any(isinstance(size, int) and size == 0 for size in tensor.shape)


def _size(tensor: Node, dim: int) -> int:
    return (meta_of(tensor).shape or (1,))[dim]


def _below(count: int, wraps: bool = False, extra: int | None = None) -> Range:
    return Range(-count if wraps else 0, count - 1, extra)


def _along_dim(wraps: bool) -> Callable[[Kwargs], Demands]:
    return lambda a: [(a["index"], _below(_size(a["self"], a["dim"]), wraps))]


def _flat(a: Kwargs) -> Demands:
    return [(a["index"], _below(meta_of(a["self"]).numel, wraps=True))]


def _subscripts(a: Kwargs) -> Demands:
    given = [(dim, index) for dim, index in enumerate(a["indices"]) if index is not None]
    if not any(meta_of(index).dtype in MASK_DTYPES for _, index in given):
        return [(index, _below(_size(a["self"], dim), wraps=True)) for dim, index in given]
    # The number of elements that a mask picks must suit the other indices and the values.
    suits_any = len(given) == 1 and ("values" not in a or not meta_of(a["values"]).shape)
    return () if suits_any else None


def _labels(a: Kwargs) -> Demands:
    classes = _size(a["self"], 1 if len(meta_of(a["self"]).shape) > 1 else 0)
    return [(a["target"], _below(classes, extra=a.get("ignore_index")))]


def _unpooling(a: Kwargs) -> Demands:
    return [(a["indices"], _below(math.prod(a["output_size"])))]


def _divisor(a: Kwargs) -> Demands:
    tensors = [meta_of(x) for x in (a["self"], a["other"]) if is_tensor(x)]
    is_whole = not any(x.is_differentiable for x in tensors) and not isinstance(a["self"], float)
    if not is_whole or not is_tensor(a["other"]) or a.get("rounding_mode", "floor") is None:
        return ()
    return [(a["other"], NONZERO)]


def _pivots(factors: str, pivots: str) -> Callable[[Kwargs], Demands]:
    def rule(a: Kwargs) -> Demands:
        is_read = a.get("unpack_pivots", True)
        return [(a[pivots], Range(1, _size(a[factors], -2)))] if is_read else ()

    return rule


# By the op's name less any underscores around it, so that in-place variants share a row.
_RULES: dict[str, Callable[[Kwargs], Demands]] = {
    **dict.fromkeys(("gather", "scatter", "scatter_add", "scatter_reduce"), _along_dim(False)),
    **dict.fromkeys(("index_select", "index_add", "index_copy", "index_reduce"), _along_dim(False)),
    "index_fill": _along_dim(True),
    **dict.fromkeys(("take", "put"), _flat),
    **dict.fromkeys(("index", "index_put", "index_put_impl"), _subscripts),
    "embedding": lambda a: [(a["indices"], _below(_size(a["weight"], 0)))],
    **dict.fromkeys(("nll_loss_forward", "nll_loss2d_forward", "multi_margin_loss"), _labels),
    **dict.fromkeys(("max_unpool2d", "max_unpool3d"), _unpooling),
    **dict.fromkeys(("floor_divide", "remainder", "fmod"), _divisor),
    "div": lambda a: _divisor(a) if "rounding_mode" in a else (),
    "binary_cross_entropy": lambda a: [(a["self"], Range(0, 1)), (a["target"], Range(0, 1))],
    "lu_unpack": _pivots("LU_data", "LU_pivots"),
    "linalg_lu_solve": _pivots("LU", "pivots"),
    "searchsorted": lambda a: (
        [(a["sorter"], _below(_size(a["sorted_sequence"], -1)))] if a["sorter"] else ()
    ),
    **dict.fromkeys(
        (
            *("embedding_bag", "embedding_bag_forward_only", "embedding_renorm", "segment_reduce"),
            *("masked_scatter", "multilabel_margin_loss_forward", "ctc_loss", "repeat_interleave"),
            *("multinomial", "poisson", "assert_async"),
        ),
        lambda a: None,
    ),
}
# These rely on an earlier op having checked their indices.
_UNCHECKED: dict[str, Callable[[Kwargs], Demands]] = {
    **dict.fromkeys(("nll_loss_backward", "nll_loss2d_backward"), _labels),
    **dict.fromkeys(("unsafe_index", "unsafe_index_put"), _subscripts),
    "embedding_dense_backward": lambda a: [(a["indices"], _below(a["num_weights"]))],
}
# These raise on every device, and only running them tells whether they will.
_OWN_CHECKS = frozenset(
    (
        *("cholesky", "cholesky_inverse", "linalg_check_errors", "linalg_ldl_solve"),
        *("linalg_eig", "linalg_eigvals", "linalg_eigh", "linalg_svd", "linalg_pinv"),
        *("linalg_lstsq", "histc", "histogram", "histogramdd_bin_edges", "bincount"),
        *("histogramdd_from_bin_cts", "normal", "bernoulli"),
    )
)
