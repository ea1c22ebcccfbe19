"""Convolutions. Lanes that share a weight are more samples; otherwise they are more groups."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from layerstack import private
from layerstack.core.ops import op_of
from layerstack.private import OpOverload
from layerstack.rules.batched import Batched, Operand, lanes_first, rank_of
from layerstack.rules.nn.folding import fold, laid_out_like, per_channel, sized_rule, summed, unfold
from layerstack.rules.registry import available, batching_decomposition, register_decomposition

aten = torch.ops.aten


def _laid_out(result: Batched, x: Operand, weight: Operand) -> Batched:
    if x.device.type == "cuda" and x.dtype is torch.float64:  # No such kernel is channels-last.
        return laid_out_like(result)
    return laid_out_like(result, x, weight)


@sized_rule(aten.convolution)
def batch_convolution(
    op: OpOverload, size: int, x: Operand, weight: Operand, bias: Operand | None, *options: Any
) -> Batched:
    *geometry, groups = options
    transposed = geometry[3]
    if not isinstance(weight, Batched):
        if not isinstance(bias, Batched):
            return unfold(op(fold(x, size), weight, bias, *options), size)
        if isinstance(x, Batched):
            unbiased = batch_convolution(op, size, x, weight, None, *options).value
        else:
            unbiased = op(x, weight, None, *options)
        return _laid_out(Batched(unbiased + per_channel(bias, rank_of(x))), x, weight)

    biases = None if bias is None else fold(bias, size)
    if not isinstance(x, Batched) and groups == 1:
        # One input feeds the output channels of all lanes.
        result = op(x, fold(weight, size, int(transposed)), biases, *options)
    else:
        result = op(fold(x, size, 1), fold(weight, size), biases, *geometry, groups * size)
    return _laid_out(unfold(result, size, 1), x, weight)


@sized_rule(aten.convolution_backward)
def batch_convolution_backward(
    op: OpOverload, size: int, grad: Operand, x: Operand, weight: Operand, _: Any, *options: Any
) -> tuple[Batched | None, ...]:
    *geometry, groups, (wants_input, wants_weight, wants_bias) = options

    def backward(which: int, grad: Tensor, x: Tensor, weight: Tensor, groups: int) -> Tensor:
        mask = [which == 0, which == 1, False]
        # The weight for its own gradient is a blank, which a copy would make as large as that.
        operands = (
            *map(_with_plain_strides, (grad, x)),
            weight if which else _with_plain_strides(weight),
        )
        result: Tensor = op(*operands, None, *geometry, groups, mask)[which]
        return result

    grad_input = grad_weight = grad_bias = None
    if wants_input and not isinstance(weight, Batched):
        grad_input = unfold(backward(0, fold(grad, size), fold(x, size), weight, groups), size)
    elif wants_input:
        folded = backward(
            0, fold(grad, size, 1), fold(x, size, 1), fold(weight, size), groups * size
        )
        grad_input = _laid_out(unfold(folded, size, 1), x, weight)
    if wants_weight and isinstance(size, torch.SymInt) and private.is_faking():
        sides = lanes_first(grad, size), lanes_first(x, size)
        grad_weight = Batched(_weight_gradients(*sides, weight.shape, geometry, groups))
    elif wants_weight:
        if not isinstance(x, Batched) and groups == 1:
            inputs, dim = x, int(geometry[3])
        else:
            inputs, dim, groups = fold(x, size, 1), 0, groups * size
        # Only the shape of the weight matters here.
        shape = [length * size if i == dim else length for i, length in enumerate(weight.shape)]
        blank = torch.zeros((), dtype=weight.dtype, device=weight.device).expand(shape)
        folded = backward(1, fold(grad, size, 1), inputs, blank, groups)
        grad_weight = _laid_out(unfold(folded, size, dim), x, weight)
    if wants_bias:
        grads = lanes_first(grad, size)
        grad_bias = Batched(summed(grads, [1, *range(3, grads.ndim)]))
    return grad_input, grad_weight, grad_bias


def _with_plain_strides(x: Tensor) -> Tensor:
    """Give an image of one position row-major strides.

    Folding leaves its dims of size 1 with the strides of a lane. The CPU kernels then take the
    whole for row-major and each group for channels-last, and refuse their own gradient.
    """
    is_one_position = all(isinstance(n, int) and n == 1 for n in x.shape[2:])
    if is_one_position and any(step != 1 for step in x.stride()[2:]):
        return x.clone(memory_format=torch.contiguous_format)
    return x


def _weight_gradients(
    grads: Tensor, inputs: Tensor, shape: Sequence[int], geometry: list[Any], groups: int
) -> Tensor:
    """Multiply by the input's windows, since compiled code needs a fixed number of groups.

    `jit` does not come here: it rehearses on no fake tensors, and the grouped kernel is faster.
    """
    rank = len(shape) - 2
    stride, padding, dilation = ((list(each) * rank)[:rank] for each in geometry[:3])
    if geometry[3]:  # A transposed convolution is the gradient of one from `grads` to `inputs`.
        grads, inputs = inputs, grads
    windows = aten.constant_pad_nd(inputs, [each for each in reversed(padding) for _ in range(2)])
    for dim, (length, step, gap) in enumerate(zip(shape[2:], stride, dilation, strict=True), 3):
        windows = windows.unfold(dim, (length - 1) * gap + 1, step)[..., ::gap]
        windows = windows.narrow(dim, 0, grads.shape[dim])
    places, taps = "xyz"[:rank], "uvw"[:rank]
    products = torch.einsum(
        f"lngo{places},lngi{places}{taps}->lgoi{taps}",
        *(each.unflatten(2, (groups, -1)) for each in (grads, windows)),
    )
    return products.flatten(1, 2).contiguous()


def as_convolution(op: OpOverload, *args: Any, **kwargs: Any) -> Any:
    """Rewrite the kernel of one backend as the general op, which chooses a backend again."""
    facts = op_of(op)
    named = facts.bind(args, kwargs)
    x, weight = args[:2]
    result = aten.convolution(
        x,
        weight,
        named.get("bias"),
        named["stride"],
        named["padding"],
        named.get("dilation", [1]),
        named.get("transposed", "transpose" in facts.name),
        named.get("output_padding", [0]),
        named.get("groups", x.shape[1] if "depthwise" in facts.name else 1),
    )
    if "z" in named:
        result = result.add(named["z"], alpha=1 if named["alpha"] is None else named["alpha"])
    return result.relu() if facts.name.endswith("relu") else result


register_decomposition(
    as_convolution,
    aten._convolution.default,
    *available("cudnn_convolution", "cudnn_convolution_transpose"),
    *available("cudnn_convolution_relu", "cudnn_convolution_add_relu"),
    *available("miopen_convolution", "miopen_convolution_transpose"),
    *available("miopen_convolution_relu", "miopen_convolution_add_relu"),
    *available("miopen_depthwise_convolution", "_conv_depthwise2d", "conv_depthwise3d"),
    *available("mkldnn_convolution", "_slow_conv2d_forward", "slow_conv3d_forward"),
)


@batching_decomposition(aten.conv_tbc)
def conv_tbc(x: Tensor, weight: Tensor, bias: Tensor, pad: int) -> Tensor:
    """Convolve (time, batch, channels) with (width, channels in, channels out)."""
    result = torch.conv1d(x.permute(1, 2, 0), weight.permute(2, 1, 0), bias, padding=pad)
    return result.permute(2, 0, 1).contiguous()
