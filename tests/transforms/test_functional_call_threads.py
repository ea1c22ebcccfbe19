"""The tensors of a `functional_call` belong to the thread that made it."""

import contextlib
import copy
import io
import os
import pickle
import threading
import warnings
from collections import OrderedDict
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch import nn
from torch.nn.utils import parametrizations, parametrize, prune
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

from layerstack import functional_call, grad, jit
from tests.oracles import needs_torchscript

_pause = threading.local()


def pause():
    getattr(_pause, "now", lambda: None)()


class Paused(nn.Module):
    """Stops before and after its part runs."""

    def __init__(self, part):
        super().__init__()
        self.part = part

    def forward(self, x):
        y = self.part(x)
        pause()
        z = self.part(x)
        return y[0] + z[0] if isinstance(y, tuple) else y + z


class Plain(nn.Module):
    def __init__(self):
        super().__init__()
        self.scale = torch.randn(3)

    def forward(self, x):
        return self.scale * x


class Scratch(nn.Linear):
    def forward(self, x):
        self.doubled = 2 * self.weight
        pause()
        return x @ self.doubled


class Sliced(nn.Module):
    def __init__(self):
        super().__init__()
        self.weights = nn.ParameterList(torch.randn(3) for _ in range(3))

    def forward(self, x):
        return sum(w * x for w in self.weights[1:]) + self.weights[0]


def tied():
    net = nn.Sequential(nn.Linear(3, 3), nn.Linear(3, 3))
    net[1].weight = net[0].weight
    return net


def hooked(add_hook):
    with warnings.catch_warnings(), torch.no_grad():  # A weight with history cannot be copied.
        warnings.simplefilter("ignore", FutureWarning)
        return add_hook(nn.Linear(3, 3))


PARTS = {
    "tied": tied,
    "buffers": lambda: nn.BatchNorm1d(3).eval(),
    "plain attribute": Plain,
    "scratch attribute": lambda: Scratch(3, 3, bias=False),
    "parameter list": Sliced,
    "lstm": lambda: nn.LSTM(3, 3),
    "parametrization": lambda: parametrizations.weight_norm(nn.Linear(3, 3)),
    "weight_norm": lambda: hooked(nn.utils.weight_norm),
    "pruned": lambda: hooked(lambda layer: prune.identity(layer, "weight")),
}


def tensors_of(net):
    plain = {"part.scale": net.part.scale} if isinstance(net.part, Plain) else {}
    return {**dict(net.named_parameters()), **plain}


@contextlib.contextmanager
def in_another_call(net, tensors, x):
    """Hold another thread in the middle of a call. The future has its result."""
    inside, done = threading.Event(), threading.Event()

    def wait():
        inside.set()
        assert done.wait(120)

    def call():
        _pause.now = wait
        return functional_call(net, tensors, x)

    with ThreadPoolExecutor(1) as pool:
        future = pool.submit(call)
        future.add_done_callback(lambda _: inside.set())
        try:
            inside.wait()
            yield future
        finally:
            done.set()


@pytest.mark.parametrize("name", PARTS)
def test_each_thread_sees_only_its_own_tensors(name):
    net, first, second = (Paused(PARTS[name]()) for _ in range(3))
    for each in (first, second):
        for tensor in each.parameters():
            tensor.data.normal_()
    x, state = torch.randn(2, 3), copy.deepcopy(net.state_dict())
    attributes = set(vars(type(net.part)))
    with torch.no_grad():
        want = net(x)
    with in_another_call(net, tensors_of(first), x) as future:
        assert_close(net.state_dict(), state)
        if name != "scratch attribute":
            assert_close(copy.deepcopy(net)(x), want)
        if name != "parametrization":
            assert_close(pickle.loads(pickle.dumps(net))(x), want)
        assert_close(net(x), want)
        got = grad(lambda p: functional_call(net, p, x).square().sum())(tensors_of(second))
        leaves = [t.requires_grad_() for t in tensors_of(second).values()]
        assert_close(tuple(got.values()), torch.autograd.grad(second(x).square().sum(), leaves))
    assert_close(future.result(), first(x))
    assert_close(net(x), want)
    assert set(vars(type(net.part))) - attributes <= {"__slotnames__"}
    assert all(type(each._parameters) is dict for each in net.modules())


def test_an_optimiser_step_during_another_threads_call_moves_the_module():
    net, x = Paused(nn.Linear(3, 1, bias=False)), torch.randn(3)
    before, zeros = net.part.weight.detach().clone(), torch.zeros(1, 3)
    with in_another_call(net, {"part.weight": zeros}, x) as future:
        net(x).sum().backward()
        torch.optim.SGD(net.parameters(), lr=1).step()
    assert_close(net.part.weight, before - 2 * x)
    assert not future.result().any() and not zeros.any()


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
@pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
def test_a_forked_child_has_the_modules_own_tensors():
    net, x = Paused(nn.Linear(3, 1, bias=False)), torch.ones(3)
    own = net.part.weight
    with in_another_call(net, {"part.weight": torch.zeros(1, 3)}, x):
        if not (child := os.fork()):
            is_right = False
            try:
                value = functional_call(net, {"part.weight": torch.ones(1, 3)}, x)
                is_right = value == 6 and dict.get(net.part._parameters, "weight") is own
            finally:
                os._exit(0 if is_right else 1)
    assert os.waitpid(child, 0)[1] == 0


@pytest.mark.parametrize("use_reentrant", [False, True])
@pytest.mark.parametrize("name", ["tied", "plain attribute", "lstm", "weight_norm"])
def test_a_region_is_recomputed_with_its_tensors_in_any_thread(name, use_reentrant):
    class Region(Paused):
        def forward(self, x):
            return checkpoint(super().forward, x, use_reentrant=use_reentrant)

    net, other = Region(PARTS[name]()), Paused(PARTS[name]())
    x = torch.randn(2, 3, requires_grad=True)
    y = functional_call(net, tensors_of(other), x).square().sum()
    with ThreadPoolExecutor(1) as pool:
        pool.submit(y.backward).result()
    assert_close(x.grad, torch.autograd.grad(other(x).square().sum(), x)[0])
    assert all(p.grad is None for p in net.parameters())


def test_cached_parametrizations_are_not_shared_with_the_module():
    net, other = (Paused(PARTS["parametrization"]()) for _ in range(2))
    x, runs = torch.randn(3), []
    want = net(x), other(x), net(x)
    net.part.parametrizations.weight.register_forward_hook(lambda *_: runs.append(1))
    with parametrize.cached():
        assert_close((net(x), functional_call(net, tensors_of(other), x), net(x)), want)
    assert len(runs) == 2


@pytest.mark.parametrize("name", ["tied", "plain attribute", "lstm"])
def test_a_copy_made_inside_the_call_has_the_given_tensors(name):
    class Copier(Paused):
        def forward(self, x):
            return Paused(copy.deepcopy(self.part))

    other, x = Paused(PARTS[name]()), torch.randn(2, 3)
    assert_close(functional_call(Copier(PARTS[name]()), tensors_of(other), x)(x), other(x))


def test_an_inner_call_adds_to_the_outer_one():
    class Twice(nn.Linear):
        def forward(self, x, again=True):
            self.calls = self.calls + 1
            inner = functional_call(self, {"weight": torch.eye(2)}, (x, False)) if again else 0
            return inner + super().forward(x)

    net, x, w, b = Twice(2, 2), torch.randn(2), torch.randn(2, 2), torch.randn(2)
    net.register_buffer("calls", torch.zeros(()))
    state = {"weight": w, "bias": b, "calls": torch.ones(())}
    assert_close(functional_call(net, state, x), x + w @ x + 2 * b)
    assert (state["calls"], net.calls) == (3, 0)


def test_a_property_is_set_through_its_setter():
    class Logarithmic(nn.Module):
        log = torch.zeros(())
        scale = property(lambda self: self.log.exp(), lambda self, t: setattr(self, "log", t.log()))

        def forward(self):
            return self.log

    net = Logarithmic()
    assert_close(functional_call(net, {"scale": torch.tensor(2.0)}), torch.tensor(2.0).log())
    assert net.scale == 1 and "log" not in vars(net)


@pytest.mark.filterwarnings("ignore::layerstack.RetraceWarning")
@pytest.mark.parametrize("name", ["tied", "plain attribute", "lstm"])
def test_a_jitted_part_is_replayed_only_with_the_tensors_that_it_saw(name):
    class Fast(Paused):
        forward = jit(Paused.forward)

    net, x = Fast(PARTS[name]()), torch.randn(2, 3)
    others = [Paused(PARTS[name]()) for _ in range(2)]
    for other in others * 2:
        assert_close(functional_call(net, tensors_of(other), x), other(x))
        assert_close(net(x), Paused.forward(net, x))


@pytest.mark.slow
@pytest.mark.parametrize("name", ["tied", "plain attribute"])
def test_a_compiled_part_sees_its_threads_tensors(name):
    net, other, x = Paused(PARTS[name]()), Paused(PARTS[name]()), torch.randn(2, 3)
    want = net(x)
    part = net.part
    whole = torch.compile(backend="eager", fullgraph=True)
    part.forward = whole(lambda x: type(part).forward(part, x))
    assert_close(net(x), want)
    with in_another_call(net, tensors_of(other), x) as future:
        assert_close(net(x), want)
    assert_close(future.result(), other(x))
    assert_close(net(x), want)


@pytest.mark.slow
def test_a_module_that_assigns_an_attribute_still_compiles_whole():
    class Keeper(nn.Linear):
        def forward(self, x):
            self.last = super().forward(x)
            return self.last

    net, x = Keeper(3, 3), torch.randn(3)
    functional_call(net, {}, x)
    assert_close(torch.compile(net, backend="eager", fullgraph=True)(-x), net.bias - net.weight @ x)
    assert_close(net.last, net.bias - net.weight @ x)


@pytest.mark.filterwarnings("ignore:.*torch.jit.*")
@pytest.mark.parametrize("name", ["tied", "plain attribute"])
@needs_torchscript
def test_the_module_can_be_scripted_and_saved_afterwards(name):
    part, other = (nn.Sequential(OrderedDict(part=PARTS[name]())) for _ in range(2))
    x = torch.randn(2, 3)
    want = part(x)
    grad(lambda p: functional_call(part, p, x)[0].sum())(tensors_of(other))
    torch.save(part, io.BytesIO())
    assert_close(torch.jit.script(part)(x), want)


@pytest.mark.filterwarnings("ignore:.*torch.jit.*")
@pytest.mark.parametrize("traces", [False, True])
@needs_torchscript
def test_a_scripted_part_runs_but_takes_no_tensors(traces):
    part, x = nn.Linear(3, 3), torch.randn(3)
    part = torch.jit.trace(part, x) if traces else torch.jit.script(part)
    net = nn.Sequential(part, nn.Linear(3, 3))
    assert_close(functional_call(net, {"1.weight": torch.eye(3)}, x), net[0](x) + net[1].bias)
    with pytest.raises(RuntimeError, match="its own copies"):
        functional_call(net, {"0.weight": torch.eye(3)}, x)
