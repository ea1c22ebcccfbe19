"""Under vmap, a hook or `retain_grad` sees one example's whole gradient, or the pass is refused."""

import pytest
import torch
from torch.testing import assert_close

import layerstack as ls
from tests.nestings import FUNCTIONAL, MAPPED, REVERSE, under
from tests.oracles import loop, rand

BACKWARD = MAPPED + FUNCTIONAL + REVERSE
RUNS = {
    "vmap": lambda f, xs: ls.vmap(f)(xs),
    "chunks": lambda f, xs: ls.vmap(f, chunk_size=3)(xs),
    "nested": lambda f, xs: ls.vmap(ls.vmap(f))(xs.view(2, 2, 4)),
    "vmap of grad": lambda f, xs: ls.vmap(ls.grad(f))(xs),
    "grad of vmap": lambda f, xs: ls.grad(lambda xs: ls.vmap(f)(xs).sum())(xs),
    "jvp of vmap": lambda f, xs: ls.jvp(ls.vmap(f), (xs,), (xs,)),
    "functionalize": lambda f, xs: ls.functionalize(ls.vmap(f))(xs),
}
runs = pytest.mark.parametrize("run", RUNS.values(), ids=RUNS)


def clip(g):
    return g.clamp(-0.1, 0.1)


@runs
def test_hooks_of_a_shared_parameter_run_for_each_example(run):
    xs, start = rand(4, 4), rand(4)

    def train(mapper):
        w, b, totals = start.clone().requires_grad_(), start.clone().requires_grad_(), []
        w.register_hook(clip)
        b.register_post_accumulate_grad_hook(lambda b: totals.append(b.grad.tolist()))

        def step(x):
            (w * x.detach() + b).sin().sum().backward()
            return x.sum()

        mapper(step, xs)
        return w.grad, b.grad, totals

    assert_close(train(run), train(loop))


def test_a_hook_that_steps_a_shared_parameter_is_refused():
    w = rand(4).requires_grad_()
    optimiser = torch.optim.SGD([w], lr=0.1)
    w.register_post_accumulate_grad_hook(lambda _: optimiser.step())
    with pytest.raises(ls.SharedWriteError, match="A hook has changed a parameter"):
        ls.vmap(lambda x: ((w + x).sin().sum().backward(), x)[1])(rand(3, 4))


def test_hooks_on_both_a_shared_and_a_mapped_tensor_are_refused_in_backward():
    w = rand(4).requires_grad_()
    w.register_hook(clip)

    def step(x):
        h = w * x
        h.register_hook(clip)
        h.sum().backward()
        return x

    with pytest.raises(ls.UnsupportedError, match=r"autograd\.grad"):
        ls.vmap(step)(rand(3, 4))


@under(BACKWARD)
def test_a_mapped_hook_adds_nothing_to_other_examples_gradients():
    w = rand(4).requires_grad_()

    def f(x):
        h = w * x.detach()
        h.register_hook(lambda g: g / g.norm() + 1)
        return torch.autograd.grad(h.sin().sum(), w)[0] * x

    return f


class Normalise(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x.clone()

    @staticmethod
    def backward(ctx, g):
        return g / g.norm()


def hooked_module(x):
    module = torch.nn.Tanh()
    module.register_full_backward_hook(lambda _, grads, __: (grads[0] + 1,))
    return module(x)


@runs
@pytest.mark.parametrize("step", [Normalise.apply, hooked_module])
def test_a_backward_that_is_not_linear_adds_nothing_to_other_examples(run, step):
    xs, w = rand(4, 4), rand(4).requires_grad_()
    w.register_hook(lambda g: g.tanh())

    def loss(x):
        return step(w * x.detach()).sin().sum()

    def gradient(x):
        return torch.autograd.grad(loss(x), w)[0]

    want = loop(gradient, xs)
    assert_close(ls.vmap(gradient)(xs), want)
    run(lambda x: (loss(x).backward(), x.sum())[1], xs)
    assert_close(w.grad, want.sum(0))


SHARED = {
    "product": lambda w: w * 2,
    "view of a product": lambda w: (w.repeat(2) * 2)[2:6],
    "view of the parameter": lambda w: w.view(4),
    "new parameter": lambda w: torch.nn.Parameter(torch.ones_like(w)),
}
shared = pytest.mark.parametrize("make", SHARED.values(), ids=SHARED)


@shared
@pytest.mark.parametrize("nesting", BACKWARD)
def test_a_shared_value_that_is_hooked_before_its_use(make, nesting):
    w = rand(4).requires_grad_()

    def f(x):
        h, other = make(w), w.sin()
        h.register_hook(clip)
        h.retain_grad()
        loss = (h * x.detach() + other).sin().sum() + h.square().sum()
        loss.backward()
        return h.grad * x

    assert_close(*nesting(f))


@shared
@runs
@pytest.mark.parametrize("call", ["register_hook", "retain_grad"])
@pytest.mark.parametrize("finish", [torch.autograd.grad, lambda loss, h: loss.backward()])
def test_a_hook_after_a_use_sees_that_use_or_is_refused(make, run, call, finish):
    w, xs = rand(4).requires_grad_(), rand(4, 4)

    def f(x):
        h, seen = make(w), []
        early = (h * x.detach()).sum()
        h.register_hook(seen.append) if call == "register_hook" else h.retain_grad()
        returned = finish(early + h.sin().sum(), h)
        grad = seen[0] if seen else returned[0] if h.grad is None else h.grad
        return (grad.detach() * x).sum()

    try:
        got = run(f, xs)
    except ls.UnsupportedError as error:
        assert f"Call {call} right after" in str(error)
    else:
        assert_close(got, run(lambda x: ((x.detach() + make(w).detach().cos()) * x).sum(), xs))


def test_an_outer_pass_notices_an_earlier_use_too():
    def total(w, xs, mapper, is_late):
        def f(x):
            h = w * 2
            early = (h if is_late else w) * x
            h.register_hook(clip)
            return (early + h * x).sin()

        return mapper(f, xs).sum()

    w, xs = rand(4).requires_grad_(), rand(3, 4)
    (want,) = torch.autograd.grad(total(w, xs, loop, False), w)
    assert_close(ls.grad(total)(w, xs, RUNS["vmap"], False), want)
    with pytest.raises(ls.UnsupportedError, match="used before"):
        ls.grad(total)(w, xs, RUNS["vmap"], True)
