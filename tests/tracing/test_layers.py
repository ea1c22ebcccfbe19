"""Layers of torch.nn replay, forward and backward, with no fall back to Python."""

import pytest
import torch
from torch import nn
from torch.testing import assert_close

from layerstack import functional_call, grad, vmap
from tests.tracing.counting import Counted

LAYERS = {
    "convolution": lambda: nn.Sequential(
        nn.Conv1d(4, 1, 1), nn.ReLU(True), nn.Conv1d(1, 2, 3), nn.MaxPool1d(2)
    ),
    "channels": lambda: nn.Sequential(
        nn.Unflatten(2, (2, 2)), nn.Conv2d(4, 1, 2), nn.Conv2d(1, 3, 1), nn.Flatten()
    ),
    "norms": lambda: nn.Sequential(
        nn.LayerNorm(4), nn.GroupNorm(2, 4), nn.InstanceNorm1d(4), nn.RMSNorm(4)
    ),
    "lstm": lambda: nn.LSTM(4, 3, batch_first=True),
    "encoder": lambda: nn.TransformerEncoderLayer(4, 2, 8, dropout=0.5, batch_first=True),
    "weight norm": lambda: nn.utils.parametrizations.weight_norm(nn.Linear(4, 2)),
}


@pytest.mark.filterwarnings("ignore::layerstack.LoopWarning")
@pytest.mark.parametrize("name", LAYERS)
@pytest.mark.parametrize("per_sample", [False, True])
def test_a_layer_has_the_same_gradients_when_replayed(name, per_sample):
    model = LAYERS[name]().double()
    params = dict(model.named_parameters())

    def loss(params, x):
        y = functional_call(model, params, (x,))
        return (y[0] if isinstance(y, tuple) else y).sin().sum()

    def gradients(f, seed):
        torch.manual_seed(seed)
        x = torch.randn(3, 2, 4, 4, dtype=torch.float64)
        if per_sample:
            return f({key: p.detach() for key, p in params.items()}, x)
        return torch.autograd.grad(f(params, x[0]), list(params.values()))

    f = vmap(grad(loss), (None, 0), randomness="different") if per_sample else loss
    counted = Counted(f)
    gradients(counted, 0)
    assert_close(gradients(counted, 1), gradients(f, 1))
    assert counted.runs == 1


def test_an_attention_kernel_that_returns_its_lengths_is_replayed():
    def attend(x):
        return torch.ops.aten._scaled_dot_product_flash_attention(x, x, x)[0]

    counted, x = Counted(attend), torch.empty(2, 2, 8, 16, dtype=torch.float16, device="meta")
    assert [counted(x).shape for _ in range(2)] == [x.shape] * 2
    assert counted.runs == 1
