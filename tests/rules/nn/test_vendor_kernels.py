"""CUDA's kernels without a GPU: by value where a rule does without them, else by shape."""

from functools import partial

import pytest
import torch
from torch import nn
from torch.nn import functional as F
from torch.testing import assert_close

from layerstack import grad, vmap
from layerstack.errors import RandomnessError
from tests.rules.nn.lanes import SIZE, Layer, looped, mapped, real

aten = torch.ops.aten


def meta(*shape, dtype=torch.float16):
    return lambda: torch.empty(shape, dtype=dtype, device="meta")


def flash(grad, query, key, value, dropout=0.0):
    out, lse, *saved, _ = aten._scaled_dot_product_flash_attention(query, key, value, dropout)
    backward = aten._scaled_dot_product_flash_attention_backward
    return out, *backward(grad, query, key, value, out, lse, *saved[:4], dropout, False, *saved[4:])


def efficient(grad, *inputs, dropout=0.0):
    saved = aten._scaled_dot_product_efficient_attention(*inputs, True, dropout)
    backward = aten._scaled_dot_product_efficient_attention_backward
    return saved[0], *backward(grad, *inputs, *saved, dropout, [True] * 4)


def cudnn(grad, *inputs, dropout=0.0):
    out, lse, *saved, _ = aten._scaled_dot_product_cudnn_attention(*inputs, True, dropout)
    backward = aten._scaled_dot_product_cudnn_attention_backward
    rest = *saved[4:], inputs[3], *saved[:4], dropout, False
    return out, *backward(grad, *inputs[:3], out, lse, *rest)


def lstm_cell(grad, gates, memory, bias):
    hidden, new, workspace = aten._thnn_fused_lstm_cell(gates, gates, memory, bias, bias)
    backward = aten._thnn_fused_lstm_cell_backward_impl
    return hidden, *backward(grad, None, memory, new, workspace, True)


def batch_norm(x, weight):
    return aten.cudnn_batch_norm(x, weight, weight, None, None, True, 0.1, 1e-5)[:3]


def rms_norm_backward(grad, x, rstd, weight):
    return aten._fused_rms_norm_backward(grad, x, [8], rstd, weight, [True, True])


heads = [meta(2, 2, 5, 8), meta(2, 2, 5, 8), meta(2, 2, 7, 8), meta(2, 2, 7, 8)]
exact = partial(meta, dtype=torch.float32)
KERNELS = {
    "flash": Layer(flash, *heads),
    "efficient": Layer(efficient, *heads, meta(2, 2, 5, 7)),
    "cudnn": Layer(cudnn, *heads, meta(1, 1, 5, 7)),
    "lstm_cell": Layer(lstm_cell, meta(2, 4), meta(2, 16), meta(2, 4), meta(16)),
    "batch_norm": Layer(batch_norm, exact(2, 4, 5, 5), exact(4)),
    "rms_norm": Layer(rms_norm_backward, exact(2, 8), exact(2, 8), exact(2, 1), exact(8)),
}


@pytest.mark.parametrize("kernel", KERNELS.values(), ids=KERNELS)
def test_shapes_and_dtypes_equal_the_loop(kernel):
    for in_dims in kernel.patterns():
        args = kernel.draw(in_dims)
        actual, expected = (run(kernel.fn, in_dims)(*args) for run in (mapped, looped))
        assert [(x.shape, x.dtype) for x in actual] == [(x.shape, x.dtype) for x in expected]


@pytest.mark.parametrize("name", ["flash", "efficient", "cudnn"])
def test_fused_dropout_needs_a_randomness(name):
    kernel = KERNELS[name]
    in_dims = (0,) * len(kernel.makers)
    fn, args = partial(kernel.fn, dropout=0.5), kernel.draw(in_dims)
    for randomness in ("same", "different"):
        results = mapped(fn, in_dims, randomness=randomness)(*args)
        assert [x.shape for x in results[:4]] == [x.shape for x in args[:4]]
    with pytest.raises(RandomnessError):
        mapped(fn, in_dims)(*args)


@pytest.fixture
def efficient_attention():
    """Give the memory-efficient forward, without dropout, a CPU kernel."""

    def kernel(query, key, value, bias, wants_lse, dropout=0.0, is_causal=False, *, scale=None):
        assert dropout == 0
        output = F.scaled_dot_product_attention(query, key, value, bias, scale=scale)
        return output, query.new_zeros(query.shape[:-1]), torch.tensor(0), torch.tensor(0)

    library = torch.library.Library("aten", "IMPL")
    library.impl("_scaled_dot_product_efficient_attention", kernel, "CPU")
    with torch.device("cpu"):
        yield aten._scaled_dot_product_efficient_attention
    library._destroy()


def test_lanes_can_share_fused_dropout_in_both_directions(efficient_attention):
    shapes = [(2, 2, 5, 4), (2, 2, 7, 4), (2, 2, 7, 4), (2, 2, 5, 7)]
    args = [real(SIZE, *shape)() for shape in shapes]

    def fused(*inputs):
        return efficient_attention(*inputs, True, 0.25)[0].sin().sum()

    def plain(*inputs):
        query, key, value, bias = (x.requires_grad_() for x in inputs)
        torch.manual_seed(1)
        weights = (query @ key.mT / 2 + bias).softmax(-1) * (torch.rand(2, 2, 5, 7) >= 0.25) / 0.75
        return torch.autograd.grad((weights @ value).sin().sum(), inputs)

    expected = looped(plain, [0] * 4)(*args)
    torch.manual_seed(1)
    assert_close(vmap(grad(fused, (0, 1, 2, 3)), randomness="same")(*args), expected)
    torch.manual_seed(1)
    total = grad(lambda *xs: vmap(fused, randomness="same")(*xs).sum(), (0, 1, 2, 3))
    assert_close(total(*args), expected)


@pytest.fixture
def flash_attention():
    """Give CUDA's flash forward a CPU kernel whose results have only the right shapes."""

    def kernel(query, key, value, *options, scale=None):
        unused = [torch.tensor(0) for _ in range(5)]
        lengths = query.shape[2], key.shape[2]
        sums = query.new_zeros(query.shape[:-1])
        return torch.zeros_like(query), sums, *unused[:2], *lengths, *unused[2:]

    library = torch.library.Library("aten", "IMPL")
    library.impl("_scaled_dot_product_flash_attention", kernel, "CPU")
    with torch.device("cpu"):
        yield aten._scaled_dot_product_flash_attention.default
    library._destroy()


@pytest.mark.parametrize("key_heads", [1, 2, 4])
def test_shared_dropout_keeps_the_causal_mask_of_flash_attention(flash_attention, key_heads):
    args = [real(SIZE, 2, *shape, 4)() for shape in [(4, 5), (key_heads, 7), (key_heads, 7)]]

    def fused(*inputs):
        return flash_attention(*inputs, 0.25, True)[0].sin().sum()

    def plain(*inputs):
        query, key, value = (x.requires_grad_() for x in inputs)
        key, value = (x.repeat_interleave(4 // key_heads, 1) for x in (key, value))
        # The last query sees the last key.
        scores = query @ key.mT / 2 + torch.full((5, 7), -torch.inf).triu(3)
        torch.manual_seed(1)
        weights = scores.softmax(-1) * (torch.rand(2, 4, 5, 7) >= 0.25) / 0.75
        return torch.autograd.grad((weights @ value).sin().sum(), inputs)

    expected = looped(plain, [0] * 3)(*args)
    torch.manual_seed(1)
    assert_close(vmap(grad(fused, (0, 1, 2)), randomness="same")(*args), expected)


def test_cudnn_convolution():
    xs, weights = torch.randn(SIZE, 2, 4, 5, 5), torch.randn(SIZE, 6, 2, 2, 2)
    options = [1, 1], [2, 2], [1, 1], 2, False, False, False
    actual = mapped(lambda x, w: aten.cudnn_convolution(x, w, *options), (0, 0))(xs, weights)
    plain = partial(F.conv2d, padding=1, stride=2, groups=2)
    assert_close(actual, looped(plain, (0, 0))(xs, weights))


def test_cudnn_batch_norm_backward():
    x, weight, bias = (real(*shape)().requires_grad_() for shape in [(3, 2, 4), (2,), (2,)])
    output, *saved = torch.native_batch_norm(x, weight, bias, None, None, True, 0.1, 1e-5)
    cotangents, reserve = real(SIZE, 3, 2, 4)(), torch.empty(0, dtype=torch.uint8)

    def backward(grad):
        return aten.cudnn_batch_norm_backward(x, grad, weight, None, None, *saved, 1e-5, reserve)

    plain = partial(torch.autograd.grad, output, (x, weight, bias), retain_graph=True)
    assert_close(vmap(backward)(cotangents), looped(plain, [0])(cotangents))


@pytest.mark.parametrize("packed", [False, True])
@pytest.mark.parametrize(
    ("mode", "kind"),
    [
        (0, partial(nn.RNN, nonlinearity="relu", bias=False)),
        (1, partial(nn.RNN, batch_first=True)),
        (2, partial(nn.LSTM, proj_size=2, bidirectional=True)),
        (3, partial(nn.GRU, bidirectional=True)),
    ],
)
def test_cudnn_networks_and_their_backward(mode, kind, packed):
    module = kind(2, 3, num_layers=2, dtype=torch.float64)
    weights, count = list(module.parameters()), 2 + 2 * module.bidirectional
    sizes = [2, 2, 1] if packed else []
    shape = (5, 2) if packed else (2, 3, 2) if module.batch_first else (3, 2, 2)
    states = [real(SIZE, count, 2, width)() for width in [[3], [2, 3]][mode == 2]]
    settings = mode, 3, module.proj_size, 2, module.batch_first, 0.0, True, module.bidirectional

    def fused(x, hidden, memory=None):
        start = x, weights, len(weights) // count
        *outs, reserve, buffer = aten._cudnn_rnn(
            *start, None, hidden, memory, *settings, sizes, None
        )
        grads = (*outs[:2], outs[2] if mode == 2 else None)
        *grads, grad_weights = aten._cudnn_rnn_backward(
            *start,
            buffer,
            hidden,
            memory,
            outs[0],
            *grads,
            *settings,
            sizes,
            None,
            reserve,
            [True] * 4,
        )
        return *outs[: 1 + len(states)], *grads[: 1 + len(states)], *grad_weights

    def plain(*args):
        x, *state = (arg.requires_grad_() for arg in args)
        sequences = (
            nn.utils.rnn.PackedSequence(x, torch.tensor(sizes, device="cpu")) if packed else x
        )
        output, final = module(sequences, state if mode == 2 else state[0])
        outs = output.data if packed else output, *(final if mode == 2 else [final])
        return *outs, *torch.autograd.grad(outs, [x, *state, *weights], outs)

    args = real(SIZE, *shape)(), *states
    assert_close(vmap(fused)(*args), looped(plain, [0] * len(args))(*args))
