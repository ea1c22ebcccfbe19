"""Composite ops that torch writes on a tensor's memory, under each kind of layer."""

from functools import partial

import pytest
import torch
from torch import nn
from torch.nn import functional as F
from torch.nn.utils.rnn import pack_padded_sequence, pad_packed_sequence
from torch.testing import assert_close

from layerstack import functionalize, grad, jvp, vmap
from tests.oracles import loop, plain_grad, rand
from tests.tracing.counting import replayed


def mean_ctc_loss(x):
    return F.ctc_loss(x.log_softmax(-1), torch.tensor([1, 2, 3, 2, 1]), (5, 4, 5), (3, 2, 0))


def ctc_loss_of_one_sequence(x):
    return F.ctc_loss(x[:, 0].log_softmax(-1), torch.tensor([1, 2]), (5,), (2,))


def weighted_by_length(x):
    padded, lengths = pad_packed_sequence(pack_padded_sequence(x, [5, 3, 2]))
    return (padded.sin() * lengths.to(x.device).unsqueeze(1)).sum()


def scaled_by_shape(x):
    return (x.sin().sum() * torch._shape_as_tensor(x).to(x.device)).sum()


@pytest.mark.parametrize(
    "f", [mean_ctc_loss, ctc_loss_of_one_sequence, weighted_by_length, scaled_by_shape]
)
def test_every_layer_gives_what_plain_torch_does(f):
    xs = rand(2, 5, 3, 4)
    x, tangent = xs
    slopes = loop(lambda x: plain_grad(f, x), xs)
    assert_close(vmap(f)(xs), loop(f, xs))
    assert_close(vmap(grad(f))(xs), slopes)
    assert_close(jvp(f, (x,), (tangent,)), (f(x), (slopes[0] * tangent).sum()))
    assert_close(functionalize(f)(x), f(x))
    assert_close(replayed(f, x), f(x))
    assert_close(replayed(grad(f), x), slopes[0])
    assert_close(plain_grad(lambda x: replayed(f, x), x), slopes[0])


@pytest.mark.parametrize("kind", [nn.RNN, nn.GRU, nn.LSTM])
@pytest.mark.parametrize("autocast", [False, True])
def test_a_network_reads_packed_sequences(kind, autocast):
    module, xs = kind(2, 3), torch.randn(2, 5, 3, 2)
    close = partial(assert_close, rtol=3e-2, atol=3e-2)

    def run(x):
        with torch.autocast(x.device.type, enabled=autocast):
            return module(pack_padded_sequence(x, [5, 3, 2]))[0].data

    def f(x):
        return run(x).float().sin().sum()

    close(functionalize(run)(xs[0]), run(xs[0]))
    close(vmap(run)(xs), loop(run, xs))
    close(vmap(grad(f))(xs), loop(partial(plain_grad, f), xs))
