"""`torch.compile` around a transform."""

import functools
import random
from collections import namedtuple

import pytest
import torch
from torch import nn
from torch.testing import assert_close
from torch.utils import _pytree as pytree
from torch.utils.checkpoint import checkpoint

import layerstack as ls
from layerstack import functional_call, grad, vmap
from tests.oracles import rand

pytestmark = pytest.mark.slow
Pair = namedtuple("Pair", "first second")


@pytest.fixture(autouse=True)
def fresh_dynamo():
    torch.compiler.reset()


def whole(fn, backend="aot_eager", **options):
    return torch.compile(fn, backend=backend, fullgraph=True, **options)


def _pulled(f, x):
    y, pull = ls.vjp(f, x)
    return y, vmap(pull)(torch.stack([y, 2 * y]))


def _pushed(f, x):
    y, push = ls.linearize(f, x)
    return y, push(x)


def _written(f, x):
    y = f(x).clone()
    y[0] = x[1]
    return y.mul_(2)


def _gathered(f, x):
    return ls.psum(f(x), "i") + ls.all_gather(x, "i").sum(0) * ls.axis_index("i")


def _branched(f, x):
    return ls.cond(x[0] > 0, lambda: f(x).sum(), lambda: f(-x).prod())


def _doubled(f, xs):
    return ls.while_loop(lambda i, y: i < 3, lambda i, y: (i + 1, 2 * y), (0, f(xs).detach()))[1]


PROGRAMS = {
    "vmap_grad": lambda f, xs: vmap(grad(lambda x: f(x).sum()))(xs),
    "chunks": lambda f, xs: vmap(func=f, in_dims=0, out_dims=1, chunk_size=3)(xs),
    "containers": lambda f, xs: ls.grad_and_value(
        lambda p, scale: (f(p["a"].first).sum() * scale, {"n": 3, "x": p["a"].second}), has_aux=True
    )({"a": Pair(xs, xs[0]), "b": None}, scale=2.5),
    "jacrev": lambda f, xs: ls.jacrev(f)(xs[0]),
    "jacfwd": lambda f, xs: ls.jacfwd(f)(xs[0]),
    "hessian": lambda f, xs: ls.hessian(lambda x: f(x).sum())(xs[0]),
    "laplacian": lambda f, xs: ls.laplacian(lambda x: f(x).sum())(xs[0]),
    "jvp": lambda f, xs: ls.jvp(f, (xs,), (xs,)),
    "vjp": _pulled,
    "linearize": _pushed,
    "functionalize": lambda f, xs: ls.functionalize(_written)(f, xs),
    "collectives": lambda f, xs: vmap(_gathered, (None, 0), axis_name="i")(f, xs),
    "cond": lambda f, xs: vmap(grad(_branched, 1), (None, 0))(f, xs),
    "while_loop": _doubled,
    "scan": lambda f, xs: ls.scan(lambda c, x: (f(c) + x, c.sum()), xs[0], xs),
}
# The back end of the others runs Dynamo's graph as it is, which is quicker.
TRACED_THROUGH = "vmap_grad", "jvp", "vjp", "functionalize", "collectives", "scan"


@pytest.mark.parametrize("name", PROGRAMS)
def test_a_transform_is_in_one_graph_and_autograd_reaches_what_it_captures(name):
    weight = rand(3).requires_grad_()
    program = functools.partial(PROGRAMS[name], lambda x: (x * weight).sin())
    compiled = whole(lambda xs: program(xs), "aot_eager" if name in TRACED_THROUGH else "eager")

    def with_slope(fn, xs):
        result = fn(xs)
        tracked = [y for y in pytree.tree_leaves(result) if getattr(y, "requires_grad", False)]
        return result, tracked and torch.autograd.grad(sum(y.sum() for y in tracked), weight)

    for xs in rand(2, 4, 3):
        weight.data += 1
        assert_close(with_slope(compiled, xs), with_slope(program, xs))


def test_nothing_that_the_function_reads_goes_stale():
    net = nn.Sequential(nn.Linear(3, 3), nn.Dropout(1.0), nn.Linear(3, 1)).double()
    state = {"gain": 2.0, "shift": rand(3), "act": torch.sin}
    slopes = vmap(grad(lambda x: net(state["act"](x + state["shift"])).sum() * state["gain"]))
    compiled, xs = whole(slopes, "eager"), rand(4, 3)
    changes = [
        net.eval,
        lambda: state.update(gain=3.0),
        lambda: state.update(gain=4.0, shift=rand(3)),
        lambda: state.update(act=torch.cos),
        lambda: setattr(net[2], "weight", nn.Parameter(rand(1, 3))),
        lambda: net.append(nn.Tanh()),
    ]
    compiled(xs)
    for change in changes:
        change()
        assert_close(compiled(xs), slopes(xs))


def test_one_graph_serves_every_batch_size():
    graphs = []
    backend = lambda module, _: graphs.append(module) or module  # noqa: E731
    compiled = whole(vmap(grad(lambda x: x.sin().sum() * len(x))), backend, dynamic=True)
    for xs in (rand(4, 3), rand(5, 2), rand(9, 7)):
        assert_close(compiled(xs), xs.cos() * xs.shape[1])
    assert len(graphs) == 1


def test_programs_do_not_share_dynamos_limit_on_graphs():
    x = rand(2)
    for i in range(3):
        with torch._dynamo.config.patch(recompile_limit=1):
            assert_close(whole(vmap(eval(f"lambda x: x + {i}")), "eager")(x), x + i)


def test_transforms_that_share_their_code_are_told_apart():
    apply, x = whole(lambda transform, x: transform(torch.sin)(x), "eager"), rand(2)
    assert_close([apply(vmap, x), apply(ls.jacrev, x)], [x.sin(), x.cos().diag()])


def test_functional_call_keeps_ties_and_leaves_the_module_alone():
    net = nn.Sequential(nn.Linear(3, 3), nn.BatchNorm1d(3), nn.Linear(3, 3)).double()
    net[2].weight = net[0].weight
    own, xs = {name: x.clone() for name, x in net.state_dict().items()}, rand(4, 3)

    def run(call):
        torch.manual_seed(0)
        buffers = {name: x.clone() for name, x in net.named_buffers()}
        return call(net, ({"0.weight": rand(3, 3)}, buffers), xs), buffers

    assert_close(run(whole(functional_call)), run(functional_call))
    assert_close(net.state_dict(), own)


def test_a_module_may_be_changed_after_functional_call():
    def step(x):
        y = functional_call(net, {"running_mean": x[0]}, x)
        net.running_mean = y[1]
        return y

    net, x = nn.BatchNorm1d(3).double().eval(), rand(2, 3)
    assert_close(whole(step, "eager")(x)[1], net.running_mean)


def test_per_sample_gradients_of_a_module():
    net = nn.Sequential(nn.Linear(3, 4), nn.Tanh(), nn.Linear(4, 2)).double()

    def loss(params, x, y):
        return nn.functional.cross_entropy(functional_call(net, params, x), y)

    slopes = vmap(grad(loss), (None, 0, 0))
    args = (
        {k: x.detach() + 1 for k, x in net.named_parameters()},
        rand(3, 3),
        torch.tensor([0, 1, 1]),
    )
    assert_close(whole(slopes)(*args), slopes(*args))


@pytest.mark.parametrize("chunk_size", [None, 2])
def test_draws_are_the_same_or_different_as_asked(chunk_size):
    def rows(randomness):
        noisy = vmap(lambda x: x + torch.rand(3), randomness=randomness, chunk_size=chunk_size)
        return torch.compile(noisy, backend="aot_eager")(torch.zeros(4, 3)).unique(dim=0)

    assert len(rows("same")) == 1
    assert len(rows("different")) == 4
    with pytest.raises(ls.RandomnessError):
        rows("error")


class _Rounded(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x.round()

    @staticmethod
    def backward(ctx, gradient):
        return gradient

    @staticmethod
    def jvp(ctx, tangent):
        return tangent


class _Counting(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("steps", torch.zeros(()))

    def forward(self, x):
        self.steps = self.steps + 1
        return x * self.steps


def _counted(xs):
    seen = []
    return vmap(lambda x: seen.append(1) or x * len(seen), chunk_size=2)(xs)


def _rebound(xs):
    buffers = {"steps": torch.ones(())}
    return functional_call(_COUNTING, buffers, xs), buffers


def _hooked(x):
    y = x.sin()
    y.register_hook(lambda gradient: 2 * gradient)
    return y.sum()


def _forces(x):
    x = x.detach().requires_grad_()
    return torch.autograd.grad(x.sin().sum(), x)[0]


def _late_pull(xs):
    y, pull = ls.vjp(torch.sin, xs)
    torch._dynamo.graph_break()
    return pull(y)


_COUNTING, _JITTED = _Counting(), ls.jit(vmap(torch.sin))
_NORMED = nn.utils.spectral_norm(nn.Linear(3, 3)).double().eval()
BREAKING = {
    "function": lambda xs: ls.jvp(_Rounded.apply, (xs,), (xs,)),
    "effect": _counted,
    "python_draw": lambda xs: ls.scan(lambda c, x: (c * random.random(), c), xs[0], xs),
    "read": grad(lambda xs: xs.sum() * 2 if xs[0, 0] > 0 else xs.sum()),
    "split": vmap(lambda x: x * 2 if x[0] > 0 else x, divergence="split"),
    "stack": vmap(lambda x: x * len(ls.current_stack())),
    "rebound": _rebound,
    "derived": lambda xs: functional_call(_NORMED, {"weight_orig": xs[:3]}, xs),
    "jit": lambda xs: _JITTED(xs),
}
OTHERS = {
    "hook": vmap(grad(_hooked)),
    "checkpoint": vmap(grad(lambda x: checkpoint(torch.sin, x, use_reentrant=False).sum())),
    "plain_autograd": vmap(_forces),
    "data": vmap(grad(lambda x: (x.data * x).sum())),
    "mask": grad(lambda xs: xs[xs > 0].square().sum()),
    "late_pull": _late_pull,
    "no_grad": lambda xs: torch.no_grad()(grad(lambda x: x.sin().sum()))(xs),
}


@pytest.mark.filterwarnings("ignore:Dynamo does not know")
@pytest.mark.parametrize("name", [*BREAKING, *OTHERS])
def test_what_no_graph_can_hold_gives_the_right_value(name):
    program = {**BREAKING, **OTHERS}[name]

    def results(fn):
        random.seed(0)
        return [fn(xs) for xs in (batch, -batch)]

    batch = rand(4, 3)
    assert_close(results(torch.compile(program, backend="aot_eager")), results(program))


@pytest.mark.parametrize("name", BREAKING)
def test_with_fullgraph_the_error_names_the_way_out(name):
    with pytest.raises(RuntimeError, match=r"(?i)leave out fullgraph=True"):
        whole(BREAKING[name], "eager")(rand(4, 3))
