"""The layers that the tests run, by name."""

from functools import partial

import pytest
import torch
from torch.nn import functional as F
from torch.nn.utils import rnn

from tests.rules.nn.lanes import Layer, constant, index, real, unit

aten = torch.ops.aten
single = partial(real, dtype=torch.float32)


def unpooled(x):
    return F.max_unpool2d(*F.max_pool2d(x, 2, return_indices=True), 2)


def fractional(x, draws):
    return aten.fractional_max_pool2d(x, [2, 2], [3, 2], draws)


def batch_norm(x, weight, bias, mean, variance):
    return F.batch_norm(x, mean, variance, weight, bias)


def bag(mode, **options):
    return lambda table, indices, offsets, *scales: F.embedding_bag(
        indices, table, offsets, mode=mode, per_sample_weights=(*scales, None)[0], **options
    )


def offsets(*end):
    return lambda: torch.tensor([0, *sorted(torch.randint(7, (2,)).tolist()), *end])


def attention(**options):
    return partial(F.scaled_dot_product_attention, **options)


def visible(*shape):
    """Draw a mask that leaves the first key to every query."""
    return lambda: (torch.rand(shape) < 0.6).index_fill(-1, torch.tensor(0), True)


def ctc(scores, targets, *lengths):
    return F.ctc_loss(scores.log_softmax(-1), targets, *lengths, reduction="none")


def network(kind, make=real, packed=False, **options):
    """Return a recurrent layer of its input, its first state, and two of its parameters."""
    dtype = make(1)().dtype
    torch.manual_seed(0)
    module = getattr(torch.nn, kind)(2, 3, dtype=dtype, **options).requires_grad_(False)
    layers = module.num_layers * (1 + module.bidirectional)
    op = {"RNN_TANH": torch.rnn_tanh, "RNN_RELU": torch.rnn_relu, "GRU": torch.gru}.get(
        module.mode, torch.lstm
    )
    others = list(module.parameters())[2:]
    memory = make(layers, 2, 3)()

    def run(x, hidden, *weights):
        state = [hidden, memory.to(x.device)] if kind == "LSTM" else hidden
        parameters = [*weights, *(p.to(x.device) for p in others)]
        settings = parameters, module.bias, module.num_layers, 0.0, True, module.bidirectional
        if packed:
            return op(x, torch.tensor([2, 2, 1], device="cpu"), state, *settings)
        return op(x, state, *settings, module.batch_first)

    shape = (5, 2) if packed else (2, 3, 2) if module.batch_first else (3, 2, 2)
    return Layer(
        run,
        *(make(*shape), make(layers, 2, module.proj_size or 3)),
        *(make(*module.weight_ih_l0.shape), make(*module.weight_hh_l0.shape)),
        tolerance={torch.float64: 1e-8, torch.float32: 1e-4}.get(dtype, 5e-2),
    )


def repacked(x):
    packed = rnn.pack_padded_sequence(x, [2, 3], batch_first=True, enforce_sorted=False)
    return packed.data, *rnn.pad_packed_sequence(packed, padding_value=2.0, total_length=5)


def chunked_loss(x, weight, target):
    if not hasattr(F, "linear_cross_entropy"):
        pytest.skip("this torch has no chunked loss")
    return F.linear_cross_entropy(x, weight, target, options=torch.nn.LinearCrossEntropyOptions())


image, volume = real(2, 4, 4, 6), real(1, 2, 4, 2, 4)
heads = [real(2, 2, 3, 4), real(2, 2, 5, 4), real(2, 2, 5, 4)]
channel = real(4)

LAYERS = {
    "conv1d": Layer(partial(F.conv1d, stride=2), real(2, 5), real(3, 2, 2), real(3)),
    "conv2d": Layer(partial(F.conv2d, padding=1), image, real(3, 4, 3, 2), real(3)),
    "conv2d one sample": Layer(F.conv2d, real(1, 2, 4, 4), real(3, 2, 3, 3)),
    "conv2d groups": Layer(partial(F.conv2d, groups=2, dilation=2), image, real(6, 2, 2, 2)),
    "conv_transpose2d": Layer(
        partial(F.conv_transpose2d, stride=2, output_padding=1), image, real(4, 3, 2, 2), real(3)
    ),
    "conv_transpose3d groups": Layer(
        partial(F.conv_transpose3d, groups=2), volume, real(2, 2, 1, 2, 2), real(4)
    ),
    "conv_tbc": Layer(partial(F.conv_tbc, pad=1), real(4, 2, 3), real(2, 3, 4), real(4)),
    "avg_pool2d": Layer(partial(F.avg_pool2d, kernel_size=2), image),
    "avg_pool2d tiles": Layer(partial(F.avg_pool2d, kernel_size=(2, 3)), real(2, 4, 6)),
    "avg_pool2d overlapping": Layer(partial(F.avg_pool2d, kernel_size=2, stride=1), image),
    "max_pool1d": Layer(partial(F.max_pool1d, kernel_size=2), real(2, 5)),
    "max_pool3d": Layer(partial(F.max_pool3d, kernel_size=2, return_indices=True), volume),
    "adaptive_max_pool2d": Layer(partial(F.adaptive_max_pool2d, output_size=3), real(2, 4, 5)),
    "max_unpool2d": Layer(unpooled, image),
    "fractional_max_pool2d": Layer(fractional, image, constant(unit(2, 4, 2))),
    "fractional_max_pool2d lone": Layer(fractional, real(2, 5, 5), constant(unit(1, 2, 2))),
    "reflect": Layer(partial(F.pad, pad=(1, 2), mode="reflect"), real(2, 4)),
    "replicate": Layer(partial(F.pad, pad=(1, 2, 0, 1), mode="replicate"), image),
    "unfold": Layer(partial(F.unfold, kernel_size=2), real(2, 3, 3)),
    "fold": Layer(partial(F.fold, output_size=3, kernel_size=2), real(8, 4)),
    "pixel_shuffle": Layer(partial(F.pixel_shuffle, upscale_factor=2), real(4, 2, 3)),
    "channel_shuffle": Layer(partial(F.channel_shuffle, groups=2), image),
    "nearest": Layer(partial(F.interpolate, scale_factor=1.5), image),
    "antialias": Layer(partial(F.interpolate, size=3, mode="bicubic", antialias=True), image),
    "grid_sample": Layer(partial(F.grid_sample, align_corners=False), image, real(2, 3, 2, 2)),
    "affine_grid": Layer(lambda x: F.affine_grid(x, [2, 1, 3, 2], False), real(2, 2, 3)),
    "batch_norm": Layer(
        lambda x, *affine: F.batch_norm(x, None, None, *affine, True), image, channel, channel
    ),
    "batch_norm no momentum": Layer(
        lambda x, *running: F.batch_norm(x, *running, training=True, momentum=0.0),
        *(real(3, 4), constant(channel), constant(unit(4))),
    ),
    "batch_norm eval": Layer(
        batch_norm, real(3, 4), channel, channel, constant(channel), constant(unit(4))
    ),
    "instance_norm": Layer(lambda x, w: F.instance_norm(x, weight=w), image, channel),
    "group_norm": Layer(lambda x, *affine: F.group_norm(x, 2, *affine), image, channel, channel),
    "group_norm bare": Layer(partial(F.group_norm, num_groups=2), real(3, 6)),
    "layer_norm": Layer(
        lambda x, *affine: F.layer_norm(x, (4, 6), *affine), image, real(4, 6), real(4, 6)
    ),
    "layer_norm one row": Layer(lambda x, b: F.layer_norm(x, (4,), None, b), channel, channel),
    "rms_norm": Layer(lambda x, w: F.rms_norm(x, (4,), w), real(3, 4), channel),
    "weight_norm": Layer(  # CUDA's kernel takes its square root in single precision.
        lambda v, g: torch._weight_norm(v, g, 0), real(3, 2, 2), real(3, 1, 1), tolerance=1e-5
    ),
    "embedding": Layer(torch.embedding, real(5, 2), index(5, 2, 3)),
    "embedding padding": Layer(partial(torch.embedding, padding_idx=1), real(3, 2), index(3, 6)),
    "embedding frequency": Layer(
        partial(torch.embedding, scale_grad_by_freq=True), real(3, 2), index(3, 6)
    ),
    "bag sum": Layer(bag("sum", padding_idx=1), real(4, 2), index(4, 6), offsets(), real(6)),
    "bag mean": Layer(bag("mean", include_last_offset=True), real(4, 2), index(4, 6), offsets(6)),
    "bag max": Layer(bag("max", padding_idx=2), real(4, 2), index(4, 6), offsets()),
    "mse": Layer(F.mse_loss, real(2, 3), real(2, 3)),
    "huber scalar": Layer(partial(F.huber_loss, reduction="sum"), real(), real()),
    "smooth_l1": Layer(partial(F.smooth_l1_loss, reduction="none"), real(2, 3), real(2, 3)),
    "soft_margin": Layer(F.soft_margin_loss, real(3), constant(real(3))),
    "bce": Layer(F.binary_cross_entropy, unit(3, 1), unit(3, 1), constant(unit(1))),
    "bce logits": Layer(
        lambda x, y, w, p: F.binary_cross_entropy_with_logits(x, y, w, pos_weight=p),
        *(real(2, 3), unit(2, 3), constant(unit(2, 1)), constant(unit(3))),
    ),
    "nll": Layer(F.nll_loss, real(3, 4), index(4, 3)),
    "nll one row": Layer(F.nll_loss, real(4), index(4), constant(unit(4))),
    "nll ignored": Layer(
        partial(F.nll_loss, ignore_index=-1), real(9, 3), index(3, 9, low=-1), constant(unit(3))
    ),
    "nll image": Layer(
        partial(F.nll_loss, reduction="none"), image, index(4, 2, 4, 6), constant(unit(4))
    ),
    "multi_margin": Layer(
        lambda x, y, w: F.multi_margin_loss(x, y, weight=w),
        *(real(3, 4), index(4, 3), constant(unit(4))),
    ),
    "multilabel_margin": Layer(F.multilabel_margin_loss, real(2, 4), index(4, 2, 4, low=-1)),
    "chunked cross entropy": Layer(chunked_loss, real(3, 2), real(4, 2), index(4, 3)),
    "ctc": Layer(ctc, real(6, 2, 4), index(4, 2, 3, low=1), index(7, 2, low=5), index(4, 2)),
    "ctc joined": Layer(
        lambda x, y, n: ctc(x, y, torch.tensor([6, 5]), n + 1),
        *(real(6, 2, 4), index(4, 3, low=1), lambda: torch.randperm(2)),
    ),
    "ctc lists": Layer(lambda x, y: ctc(x, y, [6, 5], [2, 1]), real(6, 2, 4), index(4, 3, low=1)),
    "cdist": Layer(partial(torch.cdist, p=3), real(2, 3, 2), real(4, 2)),
    "cdist products": Layer(torch.cdist, real(26, 2), real(3, 2)),
    "pdist": Layer(partial(F.pdist, p=1.5), real(4, 2)),
    "attention causal": Layer(attention(is_causal=True), *heads),
    "attention mask": Layer(attention(), *heads, visible(3, 5)),
    "attention padding": Layer(attention(), *heads, visible(2, 1, 1, 5)),
    "attention bias": Layer(attention(scale=0.3), *heads, real(1, 2, 3, 5)),
    "attention grouped": Layer(attention(enable_gqa=True), real(2, 4, 3, 4), *heads[1:]),
    "attention no batch": Layer(attention(), real(2, 3, 4), real(5, 4), real(5, 2), visible(3, 5)),
    "rnn": network("RNN", nonlinearity="relu", bias=False, batch_first=True),
    "packing": Layer(repacked, real(2, 4, 3)),
    "gru packed": network("GRU", packed=True, bidirectional=True),
    "lstm projected": network("LSTM", proj_size=2, num_layers=2),
    "lstm float32": network("LSTM", single, bidirectional=True, batch_first=True),
    "lstm float32 no bias": network("LSTM", single, bias=False),
    "lstm_cell": Layer(
        lambda x, h, c, *weights: torch.lstm_cell(x, (h, c), *weights),
        *(real(2, 3), real(2, 2), real(2, 2), real(8, 3), real(8, 2), real(8), real(8)),
    ),
    "gru_cell": Layer(torch.gru_cell, real(2, 3), real(2, 2), real(6, 3), real(6, 2)),
}
