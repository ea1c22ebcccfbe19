import pytest
import torch
from torch import nn
from torch.testing import assert_close

from layerstack import functional_call, replace_all_batch_norm_modules_, stack_module_state, vmap
from tests.oracles import loop


def tied():
    net = nn.Sequential(nn.Linear(2, 2, bias=False), nn.Linear(2, 2, bias=False))
    net[1].weight = net[0].weight
    return net


def test_named_tensors_replace_the_modules_own_for_one_call():
    net, x, w = nn.Linear(2, 3), torch.randn(2), torch.randn(3, 2)
    own = net.weight
    assert_close(functional_call(net, {"weight": w, "unknown": x}, x), w @ x + net.bias)
    assert_close(functional_call(net, ({"weight": w}, {"bias": None}), (), {"input": x}), w @ x)
    with pytest.raises(RuntimeError):
        functional_call(net, {"weight": w}, torch.randn(5))
    assert net.weight is own


def test_tied_weights():
    net, x, w = tied(), torch.randn(2), torch.randn(2, 2)
    assert_close(functional_call(net, {"0.weight": w}, x, strict=True), w @ w @ x)
    assert_close(functional_call(net, {"0.weight": w}, x, tie_weights=False), net[1](w @ x))
    with pytest.raises(ValueError, match="tied"):
        functional_call(net, {"0.weight": w, "1.weight": -w}, x)


def test_buffer_updates_land_in_the_callers_dict():
    class Counter(nn.Module):
        def __init__(self):
            super().__init__()
            self.register_buffer("n", torch.zeros(()))

        def forward(self):
            self.n = self.n + 1

    counter, state = Counter(), {"n": torch.ones(())}
    functional_call(counter, state)
    assert (state["n"], counter.n) == (2, 0)


@pytest.mark.parametrize(
    ("tensors", "options", "error"),
    [
        ([{"bias": None}, {"bias": None}], {}, ValueError),
        ("weight", {}, ValueError),
        ({"weight": 1.0}, {}, TypeError),
        ({"missing.weight": torch.ones(1)}, {}, AttributeError),
        ({}, {"strict": True}, RuntimeError),
    ],
)
def test_functional_call_refuses_bad_tensors(tensors, options, error):
    with pytest.raises(error):
        functional_call(nn.Linear(1, 1), tensors, torch.ones(1), **options)


def test_an_ensemble_equals_its_members():
    nets, x = [tied() for _ in range(3)], torch.randn(2)
    params, buffers = stack_module_state(nets)
    assert (list(params), buffers) == (["0.weight"], {})
    assert params["0.weight"].is_leaf
    assert params["0.weight"].requires_grad
    assert_close(vmap(lambda p: functional_call(nets[0], p, x))(params), loop(lambda n: n(x), nets))


@pytest.mark.parametrize(
    "models",
    [
        [],
        [nn.Linear(1, 1), nn.Tanh()],
        [nn.Linear(1, 1), nn.Linear(1, 1).eval()],
        [nn.Linear(1, 1), nn.Linear(1, 1, bias=False)],
        [nn.Linear(1, 1), nn.Linear(1, 1).requires_grad_(False)],
    ],
)
def test_unlike_models_are_not_stacked(models):
    with pytest.raises(RuntimeError, match="stack_module_state"):
        stack_module_state(models)


def test_batch_norm_maps_once_its_statistics_are_dropped():
    net, xs = nn.Sequential(nn.BatchNorm1d(2)), torch.randn(3, 5, 2)
    want = loop(net, xs)
    with pytest.raises(RuntimeError, match="replace_all_batch_norm_modules_"):
        vmap(net)(xs)
    assert replace_all_batch_norm_modules_(net) is net
    assert_close(vmap(net)(xs), want)


def test_a_parametrized_weight_is_refused_and_the_module_left_as_it_was():
    model = nn.utils.parametrizations.spectral_norm(nn.Linear(2, 2))
    before = {name: tensor.clone() for name, tensor in model.state_dict().items()}
    with pytest.raises(ValueError, match=r"parametrizations\.weight"):
        functional_call(model, {"weight": torch.eye(2)}, torch.ones(2))
    assert_close(model.state_dict(), before)
