"""Programs that use plain autograd inside a transform."""

import pytest
import torch
from torch import nn
from torch.autograd import forward_ad, functional
from torch.testing import assert_close

import layerstack as ls
from tests.nestings import (
    ALL,
    FUNCTIONAL,
    MAPPED,
    REVERSE,
    mlp,
    program,
    under,
    vmap_hessian,
)
from tests.oracles import loop, rand

BACKWARD = MAPPED + FUNCTIONAL + REVERSE


@under(ALL)
def test_forces_from_an_energy():
    energy = mlp(4, 3, 1)

    def force(x):
        r = (x * 1).requires_grad_()
        return -torch.autograd.grad(energy(r).sum(), r, create_graph=True)[0]

    return force


@under(ALL)
def test_pinn_on_a_grid_made_inside():
    net = mlp(1, 3, 4)

    def residual(x):
        t = torch.linspace(0, 1, 3, dtype=x.dtype).unsqueeze(1).requires_grad_()
        s = torch.ones(3, 1, dtype=x.dtype, requires_grad=True)
        u = net(t * s) @ x
        du, ds = torch.autograd.grad(u, (t, s), torch.ones_like(u), create_graph=True)
        (ddu,) = torch.autograd.grad(du.sum(), t, create_graph=True)
        return ddu + du * ds

    return residual


@under(ALL)
def test_inner_step_on_captured_parameters():
    net = mlp(4, 3, 1)

    def adapt(x):
        names, params = zip(*net.named_parameters(), strict=True)
        grads = torch.autograd.grad(net(x).square().sum(), params, create_graph=True)
        fast = {name: p - 0.1 * g for name, p, g in zip(names, params, grads, strict=True)}
        return ls.functional_call(net, fast, x.flip(0))

    return adapt


@under(BACKWARD)
def test_gradient_through_a_feature_computed_outside():
    w = rand(4).requires_grad_()
    feature = w.sin()

    def f(x):
        (g,) = torch.autograd.grad((feature * x + w * w).sin().sum(), w, retain_graph=True)
        return g * x

    return f


@under(BACKWARD)
def test_requires_grad_changes_nothing_on_a_value_that_is_recorded():
    w = rand(4).requires_grad_()

    def f(x):
        h = w * 2
        early = (h * x.detach()).sin().sum()
        return torch.autograd.grad(early + h.requires_grad_().sum(), h)[0] * x

    return f


@under(BACKWARD)
def test_integrated_gradients_with_zero_grad():
    net = mlp(4, 3, 1)

    def attribute(x):
        total = torch.zeros(4, dtype=x.dtype)
        for step, set_to_none in ((0.3, True), (0.6, False), (1.0, True)):
            point = (step * x).detach()
            point.requires_grad = True
            net.zero_grad(set_to_none)
            net(point).backward()
            total += point.grad
        return total * x

    return attribute


@pytest.mark.parametrize("optimiser", [torch.optim.SGD, torch.optim.Adam, torch.optim.RMSprop])
@pytest.mark.parametrize("nesting", [*MAPPED, *REVERSE])
@pytest.mark.parametrize(
    "start",
    [
        lambda x: torch.zeros(4, dtype=x.dtype, requires_grad=True),
        lambda x: nn.Parameter(torch.ones(4, dtype=x.dtype)),
        lambda x: nn.Parameter(x.detach().cos()),
    ],
    ids=["zeros", "parameter", "mapped parameter"],
)
def test_an_optimiser_fits_a_local_leaf(start, nesting, optimiser):
    def fit(x):
        z = start(x)
        steps = optimiser([z], lr=0.1)
        for _ in range(2):
            steps.zero_grad()
            (z.sin() - x.detach()).square().sum().backward()
            steps.step()
        return z.detach() * x

    assert_close(*nesting(fit))


@under(MAPPED + REVERSE)
def test_projected_gradient_attack_with_data():
    net = mlp(4, 3, 1)

    def attack(x):
        delta = torch.zeros_like(x, requires_grad=True)
        for _ in range(2):
            net(x.detach() + delta).sum().backward()
            delta.data = (delta.data + 0.1 * delta.grad.data).clamp(-0.05, 0.05)
            delta.grad.zero_()
        return net(x + delta.detach())

    return attack


@under(BACKWARD)
def test_grad_cam_with_retained_and_hooked_activations():
    net = mlp(4, 3, 2)

    def cam(x):
        seen = []
        hidden = net[:2](x.detach())
        hidden.retain_grad()
        handle = hidden.register_hook(seen.append)
        assert hidden.retains_grad and not hidden.is_leaf and hidden.grad_fn is not None
        net[2](hidden).max().backward()
        handle.remove()
        return hidden.grad * seen[0] * x[:3]

    return cam


@program([n for n in ALL if n is not vmap_hessian])
def test_a_hook_clips_each_examples_gradient(x):
    h = x.exp()
    if h.requires_grad:
        h.register_hook(lambda g: g / g.norm() * x.detach()[g.argmax()])
    return h.sin()


@under(REVERSE)
def test_a_hook_on_a_value_that_the_examples_share():
    w = rand(4).requires_grad_()

    def f(x):
        h = w * 2
        h.register_hook(lambda g: g.clamp(-0.1, 0.1))
        return torch.autograd.grad((h * x.detach()).sum(), w)[0] * x

    return f


@under(BACKWARD)
def test_module_backward_hooks():
    net = mlp(4, 3, 2)
    net[1].register_full_backward_hook(lambda m, gin, gout: (gin[0] / gout[0].norm(),))
    net[2].register_full_backward_pre_hook(lambda m, gout: (gout[0] - gout[0].mean(),))

    def guided(x):
        leaf = x.detach().requires_grad_()
        net(leaf).square().sum().backward()
        return net(x * leaf.grad)

    return guided


@pytest.mark.parametrize("vectorize", [False, True])
@pytest.mark.parametrize("nesting", [*BACKWARD, vmap_hessian])
def test_autograd_functional(nesting, vectorize):
    def g(y):
        return y.sin() * y.roll(1)

    def f(x):
        options = {"create_graph": True}
        jacobian = functional.jacobian(g, x, vectorize=vectorize, **options)
        hessian = functional.hessian(lambda y: g(y).sum(), x, vectorize=vectorize, **options)
        return (jacobian + hessian) @ functional.jvp(g, x, x.cos(), **options)[1]

    assert_close(*nesting(f), rtol=1e-5, atol=1e-5)


@program(BACKWARD)
def test_plain_forward_mode(x):
    with forward_ad.dual_level():
        y = forward_ad.make_dual(x.sin(), x.cos())
        z = forward_ad.make_dual(torch.ones_like(x), x)
        primal, tangent = forward_ad.unpack_dual((y * z).exp())
    return primal * tangent


@program(BACKWARD)
def test_unused_inputs(x):
    a, b = x.detach().requires_grad_(), x.detach().requires_grad_()
    assert torch.autograd.grad(a.sum(), [a, b], allow_unused=True)[1] is None
    with pytest.raises(RuntimeError, match="not have been used"):
        torch.autograd.grad(a.sum(), b)
    with pytest.raises(RuntimeError, match="scalar outputs"):
        torch.autograd.grad(a * 2, a)
    (a * b).sum().backward(inputs=[b])
    assert a.grad is None
    return x * b.grad + torch.autograd.grad(a.sum(), b, materialize_grads=True)[0]


@pytest.mark.parametrize(
    "run",
    [
        lambda f, xs: ls.vmap(f)(xs),
        lambda f, xs: ls.vmap(ls.vmap(f))(xs[:, None]),
        lambda f, xs: ls.vmap(ls.grad(f))(xs),
        lambda f, xs: ls.grad(lambda xs: ls.vmap(f)(xs).sum())(xs),
        lambda f, xs: ls.jvp(ls.vmap(f), (xs,), (xs,)),
        lambda f, xs: ls.functionalize(ls.vmap(f))(xs),
    ],
)
def test_backward_sums_the_examples_into_captured_parameters(run):
    net, xs = mlp(4, 3, 1), rand(3, 4)

    def step(x):
        net(x.detach()).sum().backward()
        net[0].weight.square().sum().backward()
        return x.sum()

    loop(step, xs)
    want = [p.grad for p in net.parameters()]
    net.zero_grad()
    run(step, xs)
    assert_close([p.grad for p in net.parameters()], want)


def test_the_summed_gradient_is_not_passed_off_as_one_examples():
    net = mlp(4, 1)

    def per_example(x):
        net.zero_grad()
        net(x).sum().backward()
        return net[0].weight.grad.clone()

    with pytest.raises(ls.SharedWriteError, match=r"autograd\.grad"):
        ls.vmap(per_example)(rand(3, 4))


def test_per_example_gradients_of_shared_parameters_in_a_large_batch():
    net, xs = mlp(4, 3, 1), rand(37, 4)

    def f(x):
        return torch.autograd.grad(net(x).square().sum(), list(net.parameters()))

    assert_close(ls.vmap(f)(xs), loop(f, xs))


def test_an_example_is_not_the_batch_that_it_came_from():
    particles = rand(3, 2).requires_grad_()

    def repulsion(x):
        return torch.autograd.grad((-(x - particles).square().sum(1)).exp().sum(), x)[0]

    assert_close(ls.vmap(repulsion)(particles), loop(repulsion, particles))


def test_a_hook_on_the_node_of_a_whole_batch_is_refused():
    with pytest.raises(ls.UnsupportedError, match="SinBackward"):
        ls.vmap(lambda x: x.sin().grad_fn.register_hook(print))(rand(3).requires_grad_())


def test_requires_grad_tells_the_truth_and_leaves_the_batch_alone():
    xs, w, flags = rand(3, 2), rand(2).requires_grad_(), []

    def f(x):
        flags.extend([x.requires_grad, (x * w).requires_grad, (x * w).is_leaf])
        flags.extend([x.requires_grad_().requires_grad, x.is_leaf])
        return x

    ls.vmap(f)(xs)
    assert flags == [False, True, False, True, True]
    assert not xs.requires_grad


def test_per_sample_gradients_of_a_pinn_that_marks_its_argument():
    net, ts = mlp(1, 3, 1), rand(3, 1)

    def loss(params, t):
        t.requires_grad_()
        u = ls.functional_call(net, params, t)
        return torch.autograd.grad(u.sum(), t, create_graph=True)[0].square().sum() + u.sum()

    params = dict(net.named_parameters())
    got = ls.vmap(ls.grad(loss), (None, 0))({k: p.detach() for k, p in params.items()}, ts)
    want = loop(lambda t: torch.autograd.grad(loss(params, t), list(params.values())), ts)
    assert_close(tuple(got.values()), want)
    assert not any(g.requires_grad for g in got.values())


@under(BACKWARD)
def test_freezing_and_thawing_a_captured_module():
    net = mlp(4, 2)

    def f(x):
        net.requires_grad_(False)
        assert not net(x.detach()).requires_grad
        net.requires_grad_(True)
        assert net(x.detach()).requires_grad
        return net(x)

    return f
