"""Scripted and traced code, which TorchScript optimises after its first calls."""

import pytest
import torch
from torch import nn
from torch.testing import assert_close

import layerstack as ls
from tests import nestings
from tests.oracles import needs_torchscript, rand

pytestmark = [needs_torchscript, pytest.mark.filterwarnings("ignore:.*torch.jit")]


class Potential(nn.Module):
    def __init__(self):
        super().__init__()
        self.net = nestings.mlp(4, 3, 4)

    def forward(self, x):
        return (self.net(x) * x).sin() * x.exp() + x


class Scaled(Potential):
    @torch.jit.export
    def scaled(self, x, by: float = 2.0, shift: float = 0.0):
        return self.forward(x) * by + shift


def wave(x):
    return (x * x).sin() * x.exp() + x


COMPILED = {
    "scripted module": lambda: (m := Potential(), torch.jit.script(m)),
    "traced module": lambda: (m := Potential(), torch.jit.trace(m, rand(4))),
    "scripted function": lambda: (wave, torch.jit.script(wave)),
    "traced function": lambda: (wave, torch.jit.trace(wave, rand(4))),
}
TRANSFORMS = {
    "jacfwd": ls.jacfwd,
    "jacrev": ls.jacrev,
    "hessian": ls.hessian,
    "laplacian": ls.laplacian,
    "vmap of grad": lambda f: lambda x: ls.vmap(ls.grad(lambda x: f(x).sum()))(x.expand(2, 4)),
    "functionalize": ls.functionalize,
}


@pytest.mark.parametrize("warm_calls", [0, 3])
@pytest.mark.parametrize("transform", TRANSFORMS.values(), ids=TRANSFORMS)
@pytest.mark.parametrize("make", COMPILED.values(), ids=COMPILED)
def test_every_call_gives_what_the_python_code_gives(make, transform, warm_calls):
    python, compiled = make()
    for _ in range(warm_calls):
        compiled(rand(4).requires_grad_()).sum().backward()
    for x in rand(3, 4):
        assert_close(transform(compiled)(x), transform(python)(x))


def test_a_method_takes_keywords_and_defaults_and_sees_new_weights():
    model, x = Scaled(), rand(4)
    scripted = torch.jit.script(model)
    for _ in range(2):
        want = torch.autograd.functional.jacobian(lambda x: model.scaled(x, 3.0), x)
        assert_close(ls.jacfwd(lambda x: scripted.scaled(x=x, by=3.0))(x), want)
        assert_close(ls.vmap(scripted.scaled)(x[None])[0], model.scaled(x))
        model.net[0].weight = scripted.net._modules["0"].weight = nn.Parameter(rand(3, 4))
    with pytest.raises(RuntimeError, match="nonsense"):
        ls.vmap(lambda x: scripted.scaled(x, nonsense=1))(x[None])
