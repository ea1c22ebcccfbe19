"""A jitted function under ordinary autograd, and inside other transforms."""

import threading

import pytest
import torch
from torch import nn
from torch.autograd import forward_ad, gradcheck, gradgradcheck
from torch.fx.experimental.proxy_tensor import make_fx
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

from layerstack import functionalize, grad, hessian, jit, jvp, vmap
from tests.oracles import plain_grad, rand
from tests.tracing.counting import Counted, forget_steps, pure_jit, replayed, segment_jit


def energy(x):
    return (x.sin() * x.roll(1)).sum()


def partly_tracked(x):
    y = x.exp()
    with torch.no_grad():
        scale = y.norm()
        z = y * 1
    z[0] = y[1] * x[0]
    return z * scale + x.detach() * x


def written_untracked(x):
    y = x * 2
    with torch.no_grad():
        y.add_(x.sin())
    return y * x


def force(x):
    shifted = (x * 2).detach().requires_grad_()
    return torch.autograd.grad(energy(shifted * x), shifted, create_graph=True)[0]


@pytest.mark.parametrize("f", [energy, grad(energy), hessian(energy), vmap(grad(torch.tanh))])
def test_ordinary_autograd_differentiates_a_replay_twice(f):
    counted, x = Counted(f), rand(3).requires_grad_()
    assert gradcheck(counted, x) and gradgradcheck(counted, x)
    assert counted.runs <= 2


@pytest.mark.parametrize("f", [partly_tracked, written_untracked, force])
def test_what_the_function_hides_from_autograd_stays_hidden(f):
    x = rand(3).requires_grad_()
    assert_close(
        plain_grad(lambda x: replayed(f, x).square().sum(), x),
        plain_grad(lambda x: f(x).square().sum(), x),
    )


def test_results_require_grad_as_the_functions_do():
    def f(x):
        with torch.enable_grad():
            return x * 2, x.detach(), x.detach()[0], torch.zeros(2, requires_grad=True), x.argmax()

    x = rand(3).requires_grad_()
    with torch.no_grad():
        assert [y.requires_grad for y in replayed(f, x)] == [True, False, False, True, False]
    assert not any(y.requires_grad for y in replayed(lambda x: (x.detach(), x.detach()[0]), x))


def test_a_parameter_can_be_updated_under_no_grad():
    weight = nn.Parameter(torch.ones(2))

    @torch.no_grad()
    def step(rate):
        weight.sub_(rate * grad(lambda w: w.square().sum())(weight))

    counted = Counted(step)
    for _ in range(3):
        counted(torch.tensor(0.25))
    assert_close(weight.detach(), torch.full((2,), 0.125))
    assert counted.runs == 1 and weight.is_leaf


@pytest.mark.filterwarnings("ignore::layerstack.RetraceWarning")
def test_the_function_may_ask_for_the_gradient_of_its_argument():
    fast = pure_jit(
        lambda x: torch.autograd.grad(energy(x.requires_grad_()), x, create_graph=True)[0]
    )
    for x in (rand(3), rand(3)):
        assert_close(fast(x), plain_grad(energy, x))
        assert x.requires_grad


def with_dual(f, x):
    with forward_ad.dual_level():
        return forward_ad.unpack_dual(f(forward_ad.make_dual(x, x.cos()))).tangent


AROUND = {
    "vmap": lambda f, x: vmap(f)(torch.stack([x, x * 2])),
    "grad": lambda f, x: grad(f)(x),
    "jvp": lambda f, x: jvp(f, (x,), (x.cos(),)),
    "hessian": lambda f, x: hessian(f)(x),
    "functionalize": lambda f, x: functionalize(f)(x),
    "jit": lambda f, x: replayed(lambda x: f(x) * 2, x),
    "torch.func": lambda f, x: torch.func.grad(f)(x),
    "forward_ad": with_dual,
    "make_fx": lambda f, x: make_fx(lambda x: f(x))(x * 2)(x),
    "checkpoint": lambda f, x: plain_grad(lambda x: checkpoint(f, x, use_reentrant=False), x),
}


@pytest.mark.parametrize("wrap", [pure_jit, segment_jit], ids=["pure", "default"])
@pytest.mark.parametrize("name", [*AROUND])
def test_a_jitted_function_works_inside_anything(name, wrap):
    fast, x = (
        (jit(energy) if (name, wrap) == ("torch.func", segment_jit) else wrap(energy)),
        rand(3),
    )
    fast(x)
    assert_close(AROUND[name](fast, x), AROUND[name](energy, x))


def test_a_captured_tensor_can_be_differentiated_through_a_jitted_function():
    def outer(w):
        return jit(lambda x: (x * w).sum())(x)

    x = rand(3)
    assert_close(grad(outer)(rand(3)), x)


def written_through_a_view(x):
    base = torch.zeros_like(x)
    view = base[0].add_(vmap(torch.sin)(x)[1])
    return base, view


def reshaped_after_a_view(x):
    base = vmap(torch.sin)(x) * 2
    view = base[0]
    return base.unsqueeze_(0), view.add_(x[1])


@pytest.mark.filterwarnings("ignore::layerstack.RetraceWarning")
@pytest.mark.parametrize("pure", [False, True])
@pytest.mark.parametrize("f", [written_through_a_view, reshaped_after_a_view])
def test_a_view_keeps_its_gradient_by_a_base_whose_history_changed(f, pure):
    fast, x = jit(lambda x: f(vmap(torch.cos)(x)), pure=pure), rand(3, 4).requires_grad_()
    for _ in range(3):
        base, view = fast(x)
        (by_base,) = torch.autograd.grad(view.sum(), base)
        assert by_base.view(3, 4).sum(1).tolist() == [4, 0, 0]


@pytest.mark.filterwarnings("ignore::layerstack.RetraceWarning")
def test_a_view_keeps_its_base_while_another_thread_runs_compiled_code():
    def wait(x):
        torch.compiler.disable(begun.set, recursive=False)()
        done.wait()
        return x

    begun, done = threading.Event(), threading.Event()
    thread = threading.Thread(target=torch.compile(wait, backend="eager"), args=(rand(1),))
    thread.start()
    try:
        assert begun.wait(60)
        forget_steps()
        test_a_view_keeps_its_gradient_by_a_base_whose_history_changed(reshaped_after_a_view, False)
    finally:
        done.set()
        thread.join()
