"""The layer that finds a Jacobian's pattern. It never looks at a floating-point value.

A tensor that is computed from the inputs carries the nodes of its elements. An op that no rule
knows makes each element of its results depend on all of its operands.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from layerstack.extend import Paired, Transform, constant, map_leaves, read_all_lanes, unseen
from layerstack.extras.dependencies import Dependencies
from layerstack.extras.elements import (
    as_in_result,
    copied,
    is_copy_or_reshape,
    mixed_dims,
    selectors,
)
from layerstack.extras.families import SAFE_TO_OPEN, Family, name_of
from layerstack.extras.leaves import has_derivatives, leaves_of, replaced, values_of

aten = torch.ops.aten
PATTERN = Transform("sparsity", payloads=True, differentiates=True)

# Each element of an operand goes into at most one element of the result, once it is broadcast.
_SCATTERS = Family(
    "index_put _unsafe_index_put index_add index_copy index_reduce put",
    "scatter scatter_add scatter_reduce trace unfold_backward col2im embedding_dense_backward",
    "reflection_pad1d_backward reflection_pad2d_backward reflection_pad3d_backward",
    "replication_pad1d_backward replication_pad2d_backward replication_pad3d_backward",
    "upsample_nearest1d_backward upsample_nearest2d_backward upsample_nearest3d_backward",
)
_STEPS = Family("floor ceil round trunc sign")
# Their second operand only picks a slope.
_GATES = Family("threshold_backward leaky_relu_backward hardtanh_backward")
_POOLS = Family("avg_pool2d avg_pool3d max_pool2d_with_indices max_pool3d_with_indices")


class Sources(NamedTuple):
    """The payload. Masks and indices have it too, with empty sets, to show that they vary."""

    graph: Dependencies
    nodes: Tensor


class _Call(NamedTuple):
    op: Any
    args: Any
    kwargs: Any
    graph: Dependencies
    # The nodes of each `Paired` operand, and the tensors that the op has returned.
    nodes: list[Tensor]
    results: list[Tensor]


@PATTERN.fallback
def any_op(op: Any, *args: Any, **kwargs: Any) -> Any:
    if SAFE_TO_OPEN.has(op) and mixed_dims(op, args, kwargs) is None:
        return NotImplemented
    operands = leaves_of(Paired, (args, kwargs))
    graph = operands[0].payload.graph
    graph.has_function |= not hasattr(op, "overloadpacket")
    deciding = _deciding(op, args, kwargs)
    read = [read_all_lanes(x) for x in values_of(deciding or [])]
    # What has been read is fixed, and as a constant it lets `jit` index the seeds while tracing.
    fixed = {
        id(x): constant(unseen(functools.partial(lanes.squeeze, 0)), x.device)
        for x, lanes in zip(deciding or [], read, strict=True)
        if isinstance(x, Tensor) and len(lanes) == 1
    }
    given, options = values_of(map_leaves(lambda x: fixed.get(id(x), x), (args, kwargs)))
    results = op(*given, **options)
    tensors = leaves_of(Tensor, results)
    find = _rule(
        _Call(op, args, kwargs, graph, [x.payload.nodes for x in operands], tensors),
        None if deciding is None else read,
    )

    def paired(y: Tensor, nodes: Tensor) -> Paired:
        nodes = nodes if has_derivatives(y) and y.numel() else _nothing()
        return Paired(y, Sources(graph, nodes.expand(y.shape)))

    return replaced(Tensor, results, unseen(lambda: list(map(paired, tensors, find()))))


def _nothing() -> Tensor:
    return torch.zeros((), dtype=torch.int64)


def _deciding(op: Any, args: Any, kwargs: Any) -> list[Any] | None:
    """List the indices and masks that decide where a copy or a scatter puts its elements."""
    operands = leaves_of(Paired | Tensor, (args, kwargs))
    varies = any(has_derivatives(x.value) for x in leaves_of(Paired, operands))
    if not varies or any(x.layout is not torch.strided for x in values_of(operands)):
        return None
    if _SCATTERS.has(op) and has_derivatives(values_of(operands[0])):
        return [x for x in operands if not has_derivatives(values_of(x))]
    if not is_copy_or_reshape(op):
        return None
    # A mask that is computed from the inputs may change with each call, so both sides count.
    found = selectors(op, args)
    return None if mixed_dims(op, args, kwargs) and leaves_of(Paired, found) else found


def _rule(call: _Call, read: list[Tensor] | None) -> Callable[[], Sequence[Tensor]]:
    """Return the function that finds the results' nodes, given the values of what is deciding."""
    op, args, kwargs, _, _, results = call
    tensors = values_of(leaves_of(Paired | Tensor, (args, kwargs)))
    varies = any(has_derivatives(x.value) for x in leaves_of(Paired, (args, kwargs)))
    is_step = _STEPS.has(op) or (op is aten.sgn.default and not tensors[0].is_complex())
    if is_step or not varies or not any(map(has_derivatives, results)):
        return lambda: [_nothing()] * len(results)
    if not all(x.layout is torch.strided for x in (*tensors, *results)):
        return _with_sparse_factor(call)
    if _GATES.has(op):
        return lambda: [call.nodes[0] if isinstance(args[0], Paired) else _nothing()]
    if read is not None:
        through = _through_scatter if _SCATTERS.has(op) else _through_copy
        return lambda: through(call, _each_lane(read))
    if (dims := mixed_dims(op, args, kwargs)) is not None:
        return lambda: _along_dims(call, dims)
    return lambda: _through_windows(call) or _dense(call)


def _each_lane(read: list[Tensor]) -> Iterator[list[Tensor]]:
    count = max((len(x) for x in read if len(x) != 1), default=1)
    return ([x[i % len(x)] for x in read] for i in range(count))


def _dense(call: _Call) -> list[Tensor]:
    everything = torch.cat([nodes.flatten() for nodes in call.nodes])
    return [call.graph.merged(everything, [0])[0]] * len(call.results)


def _along_dims(call: _Call, dims: list[tuple[int, ...]]) -> list[Tensor]:
    operands = zip(leaves_of(Paired, (call.args, call.kwargs)), dims, strict=True)
    merged = (
        call.graph.merged(x.payload.nodes, d) for x, d in operands if has_derivatives(x.value)
    )
    nodes = call.graph.union(*merged)
    return [nodes.reshape(as_in_result(nodes.shape, sum(dims, ()), y)) for y in call.results]


def _through_copy(call: _Call, lanes: Iterator[list[Tensor]]) -> list[Tensor]:
    found = [copied(call.op, call.args, call.kwargs, call.nodes, lane) for lane in lanes]
    return [call.graph.union(*each) for each in zip(*found, strict=True)] or _dense(call)


def _through_scatter(call: _Call, lanes: Iterator[list[Tensor]]) -> list[Tensor]:
    """Pulling back each result's position tells each element of an operand where it has gone."""
    operands, shape = leaves_of(Paired | Tensor, (call.args, call.kwargs)), call.results[0].shape
    positions = torch.arange(shape.numel(), dtype=torch.float64).view(shape)
    members, targets = [_nothing()[None][:0]], [_nothing()[None][:0]]
    for lane in map(iter, lanes):
        given = [
            torch.ones(x.shape, dtype=torch.float64, requires_grad=True)
            if has_derivatives(x)
            else next(lane)
            for x in values_of(operands)
        ]
        args, kwargs = replaced(Paired | Tensor, (call.args, call.kwargs), given)
        if name_of(call.op).endswith("index_put"):
            given[-1] = torch.ones_like(aten.index(*args[:2])).detach().requires_grad_()
            args = *args[:2], given[-1], *args[3:]
        result = call.op(*args, **kwargs)
        for x, probe in zip(operands, given, strict=True):
            if isinstance(x, Paired) and probe.requires_grad:
                weight, weighted = (
                    torch.autograd.grad(result, probe, seed, True, materialize_grads=True)[0]
                    for seed in (torch.ones_like(positions), positions)
                )
                nodes, weight, weighted = torch.broadcast_tensors(x.payload.nodes, weight, weighted)
                members.append(nodes[weight != 0])
                targets.append((weighted / weight)[weight != 0].round().long())
    return [call.graph.gathered(torch.cat(members), torch.cat(targets), shape.numel()).view(shape)]


def _with_sparse_factor(call: _Call) -> Callable[[], list[Tensor]]:
    """A sparse constant times a dense operand has the constant's stored elements as its pattern."""
    matrix: Any
    operand: Any
    matrix, operand = (None, None, *call.args)[-2:]
    is_product = call.op in (aten.mm.default, aten.mv.default) and isinstance(matrix, Tensor)
    if (
        not is_product
        or matrix.layout is torch.strided
        or operand.value.layout is not torch.strided
    ):
        return lambda: _dense(call)
    stored = read_all_lanes(matrix.to_sparse_coo().coalesce().indices())

    def find() -> list[Tensor]:
        rows, columns = stored.transpose(0, 1).flatten(1)
        shape = call.results[0].shape
        targets = torch.arange(shape.numel()).view(shape)[rows].flatten()
        members = call.nodes[0][columns].flatten()
        return [call.graph.gathered(members, targets, shape.numel()).view(shape)]

    return find


@PATTERN.decomposition(aten._sparse_addmm.default)
def sparse_affine(op: Any, term: Tensor, left: Tensor, right: Tensor, **scales: Any) -> Any:
    """This is what `torch.sparse.mm` calls."""
    product = scales.get("alpha", 1) * torch.mm(left, right)
    return product.add(term, alpha=beta) if (beta := scales.get("beta", 1)) else product


def _through_windows(call: _Call) -> list[Tensor] | None:
    """Take pools, convolutions with constant weights, and the backward ops of both."""
    name, args, graph, shape = name_of(call.op), call.args, call.graph, call.results[0].shape
    forward = name.removesuffix("_backward")
    is_transposed = forward != name
    options = list(args[1 + is_transposed :])
    nodes = args[0].payload.nodes if args and isinstance(args[0], Paired) else _nothing()
    if len(call.results) > 1 and is_transposed:  # It gives a weight's gradient too.
        return None
    if forward == "convolution":
        weight, _, stride, padding, dilation, flips, _, groups, *wanted = options
        if leaves_of(Paired, options) or (wanted and not wanted[0][0]):
            return None
        kernel, is_transposed = weight.shape[2:], is_transposed != flips
        if nodes.ndim:
            by_group = graph.merged(nodes.unflatten(1, (groups, -1)), [2])[:, :, 0]
            nodes = by_group.repeat_interleave(shape[1] // groups, 1)
    elif forward in _POOLS:
        kernel, stride, padding, dilation = (*options, (), (), ())[:4]
        kernel = [*kernel] * ((3 if "3d" in name else 2) // len(kernel))
        stride, dilation = stride or kernel, dilation if "max" in name else ()
    else:
        return None
    for d in range(-len(kernel), 0) if nodes.ndim else ():
        step, pad = stride[d % len(stride)], padding[d % len(padding)] if padding else 0
        taps = torch.arange(kernel[d]) * (dilation[d % len(dilation)] if dilation else 1) - pad
        places = torch.arange(shape[d])[:, None]
        index = (places - taps) // step if is_transposed else places * step + taps
        is_met = (index >= 0) & (index < nodes.shape[d])
        is_met &= (places - taps) % step == 0 if is_transposed else True
        windows = nodes.movedim(d, -1)[..., index * is_met] * is_met
        nodes = graph.merged(windows, [-1])[..., 0].movedim(-1, d)
    return [nodes] * len(call.results)
