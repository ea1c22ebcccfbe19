"""The fused kernels for the weight gradients of embeddings and convolutions, as products."""

from __future__ import annotations

import math
from typing import Any

import torch
from torch.fx import Node

from layerstack.graphs.graph import meta_of
from layerstack.passes.builder import Builder
from layerstack.passes.factored.contraction import add_rows
from layerstack.passes.factored.terms import Factor, Term, Unfactorable, indices_for
from layerstack.passes.factored.values import Shape, Sum
from layerstack.passes.layouts import is_row_major

aten = torch.ops.aten


def embedding_gradient(
    build: Builder, grad: Node, tokens: Node, count: int, padding: int, by_frequency: bool
) -> Sum:
    """A selector of rows, times their gradients. Those of a repeated token are added up first."""
    length, width = meta_of(tokens).numel, meta_of(grad).shape[-1]
    if not 1 < length < count:
        raise Unfactorable
    tokens = build.copy(build.cast(build.reshape(tokens, [length]), torch.int64))
    numbers = build.first(meta_of(tokens), aten.sort.default, tokens)
    first = build.call([length], aten.searchsorted.Tensor, numbers, tokens)
    rows = add_rows(build, build.reshape(grad, [length, width]), first, length, by_frequency)
    if padding >= 0:
        is_padding = build.compare(aten.eq.Scalar, build.reshape(numbers, [length, 1]), padding)
        rows = build.pointwise(aten.masked_fill.Scalar, rows, is_padding, 0)
    position, row, column = indices_for(length), indices_for(count), indices_for(width)
    factors = Factor(numbers, position, row), Factor(rows, position + column)
    return Sum((count, width), (Term(1.0, factors, row + column),))


def convolution_gradient(
    build: Builder, shape: Shape, grad: Node, x: Node, options: dict[str, Any]
) -> Sum:
    """One image times the patches of the other, summed over samples and pixels."""
    pixels, image = (x, grad) if options["transposed"] else (grad, x)
    (samples, _, *counts), (outputs, inputs, *kernel) = meta_of(pixels).shape, shape
    groups = options["groups"]
    patch_elements = samples * groups * inputs * math.prod([*counts, *kernel])
    if len(counts) != len(kernel) or patch_elements >= math.prod(shape):
        raise Unfactorable
    sample, group, pixel = indices_for(samples), indices_for(groups), indices_for(*counts)
    output, channel, tap = indices_for(outputs // groups), indices_for(inputs), indices_for(*kernel)
    factors = (
        Factor(pixels, sample + group + output + pixel),
        Factor(
            _patches(build, image, counts, kernel, options), sample + group + channel + pixel + tap
        ),
    )
    return Sum(shape, (Term(1.0, factors, group + output + channel + tap),))


def _patches(
    build: Builder, image: Node, counts: list[int], kernel: list[int], options: dict[str, Any]
) -> Node:
    """View (samples, channels, *pixels) as (samples, channels, *counts, *kernel)."""
    strides, paddings, dilations = (
        list(options[name]) * (len(kernel) // len(options[name]))
        for name in ("stride", "padding", "dilation")
    )
    if any(paddings):
        margins = [padding for padding in reversed(paddings) for _ in range(2)]
        # With one pixel, the strides of dims of size 1 could make the result channels last.
        if not is_row_major(meta_of(image)) or max(meta_of(image).shape[2:]) == 1:
            image = build.copy(image)
        lengths = [n + 2 * p for n, p in zip(meta_of(image).shape[2:], paddings, strict=True)]
        shape = *meta_of(image).shape[:2], *lengths
        image = build.call(shape, aten.constant_pad_nd.default, image, (*margins,))
    geometry = zip(counts, kernel, strides, dilations, strict=True)
    for dim, (count, taps, stride, dilation) in enumerate(geometry, start=2):
        span = (taps - 1) * dilation + 1
        image = build.unfold(image, dim, span, stride)
        image = build.narrow(build.narrow(image, dim, 0, count), -1, 0, span, dilation)
    return image
