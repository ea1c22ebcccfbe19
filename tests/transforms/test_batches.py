"""Containers that know their batch dims: one of the user's, and TensorDict if it is there."""

import dataclasses

import pytest
import torch
from torch import nn
from torch.testing import assert_close

from layerstack import DivergenceError, UnsupportedError, grad, jit, jvp, scan, vmap
from tests.oracles import loop, plain_grad, rand


@dataclasses.dataclass
class Rays:
    origins: torch.Tensor
    batch_size: torch.Size

    def _of(self, origins):
        return Rays(origins, origins.shape[:-1])

    def __getitem__(self, index):
        return self._of(self.origins[index])

    def expand(self, batch_size):
        return self._of(self.origins.expand(*batch_size, -1))


@pytest.mark.parametrize("wrap", [lambda f: f, jit])
@pytest.mark.parametrize("chunk_size", [None, 2])
def test_a_container_of_the_users(wrap, chunk_size):
    def spread(rays):
        assert rays.batch_size == (3,)
        return Rays(rays.origins / rays.batch_size.numel(), rays.batch_size)

    mapped = wrap(vmap(spread, -1, -2, chunk_size=chunk_size))
    for _ in range(3):
        origins = rand(3, 5, 3)
        got = mapped(Rays(origins, origins.shape[:2]))
        assert got.batch_size == (5, 3)
        assert_close(got.origins, origins.transpose(0, 1) / 3)


@pytest.mark.parametrize("dim", [0, 1])
def test_scan_steps_through_a_batch_dim(dim):
    def step(total, rays):
        assert rays.batch_size == (3,)
        return total + rays.origins.sum(), rays

    origins = rand(3, 3, 3)
    total, rays = scan(step, origins.new_zeros(()), Rays(origins, origins.shape[:2]), dim=dim)
    assert rays.batch_size == (3, 3)
    assert_close((total, rays.origins), (origins.sum(), origins))


def test_only_a_batch_dim_is_mapped():
    with pytest.raises(IndexError, match=r"batch_size is \[3\]"):
        vmap(lambda rays: rays.origins, 1)(Rays(rand(3, 3), torch.Size([3])))


@pytest.fixture
def td():
    return pytest.importorskip("tensordict")


def episodes(td):
    inner = td.TensorDict(b=rand(3, 3, 3, 2), batch_size=[3, 3, 3])
    entries = {"a": rand(3, 3, 3), "inner": inner, "task": "reach"}
    return td.TensorDict(entries, batch_size=[3, 3], names=["run", "time"])


def assert_same(got, want):
    assert type(got) is type(want) and got.batch_size == want.batch_size
    assert got.names == want.names and got[1, 2]["task"] == "reach"
    assert got["inner"].batch_size == want["inner"].batch_size
    assert_close((got["a"], got["inner", "b"]), (want["a"], want["inner", "b"]))


@pytest.mark.parametrize("wrap", [lambda f: f, jit])
@pytest.mark.parametrize(("dim", "out_dim"), [(0, 0), (1, 0), (-1, -1), (0, 1)])
def test_tensordict_as_argument_and_result(td, dim, out_dim, wrap):
    def f(episode):
        assert episode.batch_size == (3,) and episode["inner"].batch_size == (3, 3)
        return episode.apply(lambda x: x.cumsum(0) / episode.numel())

    mapped = wrap(vmap(f, dim, out_dim, chunk_size=2))
    for _ in range(3):
        data = episodes(td)
        assert_same(mapped(data), torch.stack([f(x) for x in data.unbind(dim)], out_dim))


def test_tensordict_in_nested_transforms(td):
    data = episodes(td).exclude("task")
    loss = lambda step: (step["a"].sin().sum() + step["inner"].sum(0)["b"].prod()) * step.numel()  # noqa: E731
    got = vmap(vmap(grad(loss)))(data)
    assert got.batch_size == (3, 3) and got["inner"].batch_size == (3, 3, 3)
    assert_close(got["a"], data["a"].cos())
    assert_close(grad(lambda data: vmap(vmap(loss))(data).sum())(data)["a"], data["a"].cos())
    tangent = jvp(vmap(lambda x: x * 2), (data,), (data,))[1]
    assert_close(tangent["a"], 2 * data["a"])


def test_a_tensorclass(td):
    @td.tensorclass
    class Step:
        reward: torch.Tensor

    steps = Step(rand(3, 3), batch_size=[3])
    got = vmap(lambda step: Step(step.reward / step.numel(), batch_size=[3]))(steps)
    assert type(got) is Step and got.batch_size == (3, 3)
    assert_close(got.reward, steps.reward)


def test_a_lazy_stack(td):
    rows = [td.TensorDict(a=rand(2, 2), batch_size=[2]) for _ in range(3)]
    stack = td.lazy_stack(rows)
    for dim in (0, 1):
        assert_close(vmap(lambda x: x["a"].sum(0), dim)(stack), stack["a"].sum(1 - dim))
        assert_close(vmap(lambda x: x.contiguous(), dim, 1)(stack)["a"], stack["a"].movedim(dim, 1))
    with pytest.raises(UnsupportedError, match="keeps its examples apart"):
        vmap(lambda x: x["a"].add_(1))(stack)
    rows[0]["task"], rows[1]["task"], rows[2]["task"] = "reach", "push", "push"
    with pytest.raises(DivergenceError, match="not tensors"):
        vmap(lambda x: x["a"])(stack)


@pytest.mark.parametrize("wrap", [lambda f: f, jit])
def test_an_ensemble_of_critics(td, wrap):
    nets = [nn.Linear(3, 2).double() for _ in range(4)]
    critics = [td.nn.TensorDictModule(net, ["state"], ["value"]) for net in nets]
    params = td.nn.TensorDictParams(td.TensorDict.from_modules(*critics))

    def call(data, params):
        with params.to_module(critics[0]):
            return critics[0](data)

    mapped = wrap(vmap(call, (None, 0)))
    for _ in range(3):
        params.data.mul_(2)
        params.zero_grad()
        data = td.TensorDict(state=rand(4, 3), batch_size=[4])
        weights, biases = params["module", "weight"], params["module", "bias"]
        want = loop(lambda w, b: data["state"] @ w.T + b, weights, biases)  # noqa: B023
        got = mapped(data, params)
        assert got.batch_size == (4, 4) and "value" not in data
        assert_close(got["value"], want)
        got["value"].sin().sum().backward()
        assert_close(weights.grad, torch.autograd.grad(want.sin().sum(), weights)[0])


def test_the_gradient_in_tensordict_parameters(td):
    net, x = nn.Linear(3, 2).double(), rand(3)

    def loss(params):
        with params.to_module(net):
            return net(x).sin().sum()

    got = grad(loss)(td.TensorDict.from_module(net, as_module=True))
    assert_close(got["bias"], plain_grad(lambda b: (net.weight @ x + b).sin().sum(), net.bias))
