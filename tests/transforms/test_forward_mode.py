"""Forward mode among the state that plain autograd keeps: levels, flags, grad mode and hooks."""

import threading

import pytest
import torch
from torch.autograd import forward_ad
from torch.testing import assert_close

import layerstack as ls
from tests.oracles import rand


@pytest.mark.parametrize(
    "f", [lambda x: x.mul_(2), lambda x: x[1:].sin_(), lambda x: x.view(3, 1).zero_()]
)
@pytest.mark.parametrize("mapped", [False, True])
def test_writing_a_primal_spares_the_callers_tangent(f, mapped):
    x, vs = rand(3), rand(2, 3)
    kept = vs.clone()

    def slope(v):
        return ls.jvp(lambda x: f(x).sum() * v, (x.clone(),), (v,))[1]

    jacobian = torch.autograd.functional.jacobian(lambda x: f(x.clone()).sum(), x)
    got = ls.vmap(slope)(vs)[1] if mapped else slope(vs[1])
    assert_close((got, vs), (jacobian @ kept[1] * kept[1], kept))


def test_a_hook_that_writes_its_gradient_spares_the_callers_cotangent():
    def f(x):
        y = x.sin()
        y.register_hook(lambda g: g.mul_(2))
        return y

    x, u = rand(3), torch.ones(3, dtype=torch.float64)
    pull = ls.vjp(f, x)[1]
    assert_close((pull(u)[0], pull(u)[0]), (2 * x.cos(), 2 * x.cos()))


def test_jvp_keeps_a_level_that_another_thread_leaves():
    opened, may_close = threading.Event(), threading.Event()

    def hold():
        with forward_ad.dual_level():
            opened.set()
            may_close.wait()

    def f(x):
        y = x.sin()
        may_close.set()
        thread.join()
        return y * 2

    thread, x = threading.Thread(target=hold, daemon=True), rand(3)
    thread.start()
    opened.wait()
    assert_close(ls.jvp(f, (x,), (x,))[1], 2 * x * x.cos())
    with forward_ad.dual_level():  # It would refuse to nest.
        pass


@pytest.mark.parametrize("mapped", [False, True])
def test_a_copying_saved_tensor_hook_keeps_a_tangent_from_outside(mapped):
    def f(x):
        with torch.autograd.graph.saved_tensors_hooks(lambda t: t.detach().clone(), lambda t: t):
            return x.sin().sum()

    x, v = rand(2, 3)
    with forward_ad.dual_level():
        slope = (ls.vmap(ls.grad(f)) if mapped else ls.grad(f))(forward_ad.make_dual(x, v))
        assert_close(forward_ad.unpack_dual(slope).tangent, -x.sin() * v)
