import pytest
import torch
from torch import nn
from torch.nn import functional as F
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.testing import assert_close

import layerstack as ls
from layerstack.control.api import cond, scan
from layerstack.extras import slots
from tests.oracles import central_difference, loop, peak_bytes, plain_grad, rand
from tests.tracing.counting import misses_of


def by_autograd(f, x):
    """The Laplacian of each output element, from plain reverse mode twice."""
    keep_graph = x.requires_grad
    x = x if keep_graph else x.detach().requires_grad_()

    def slope(y, x):
        if not y.requires_grad:
            return torch.zeros_like(x)
        return torch.autograd.grad(y, x, create_graph=True, materialize_grads=True)[0]

    def trace(y):
        return sum(slope(g, x).flatten()[i] for i, g in enumerate(slope(y, x).flatten()))

    with sdpa_kernel(SDPBackend.MATH):
        output = f(x)
    result = torch.stack([trace(y) for y in output.flatten()]).view(output.shape)
    return result if keep_graph else result.detach()


def written_in_pieces(x):
    out = torch.zeros(2, 3, dtype=x.dtype)
    row = out[1]
    out[0] = x[0] * x[1]
    out.t()[1:] += x.sin().t()[:2]
    out.mul_(x)
    return row.exp() * out


def written_at_indices(x):
    y = 2 * x.exp()
    y[torch.tensor([1]), torch.tensor([2])] = x[0, 0] * x[1, 1]
    y[y.detach() > 2] = 1.5
    return y * y


def constant(*shape):
    return torch.linspace(-1, 2, torch.Size(shape).numel(), dtype=torch.float64).view(shape).sin()


PROGRAMS = {
    "identity": lambda x: x,
    "independent": lambda x: constant(2),
    "sums": lambda x: (torch.add(x.sin(), x[0].cos(), alpha=3) - 2 * x).square() + (1 - x).exp(),
    "differences": lambda x: torch.sub(constant(4, 1, 3), x.tanh(), alpha=2)[1::2].sigmoid(),
    "broadcast scalar": lambda x: (x.sum().sin() + constant(2, 2)) * x[0, 0].cos(),
    "products": lambda x: (x @ x.t()) @ x.sin() + torch.mv(x, x[0])[:, None] + x[0] @ x[1],
    "addmm": lambda x: torch.addmm(x.sin(), x[:, :2], x, beta=2, alpha=3),
    "einsum": lambda x: torch.einsum("ij,kj,il->kl", x, x.cos(), x),
    "quotients": lambda x: x / (2 + x.cos()) + 1 / (3 + x * x) + (x.sin() / 2) / constant(3),
    "powers": lambda x: x**3 + (x * x + 1) ** x + 2**x + (x * x + 1).sqrt().log(),
    "binary": lambda x: torch.atan2(x, x.flip(0)) + torch.maximum(x * x, x.sin()),
    "broadcast unary": lambda x: torch.atan2(x[0].sin(), constant(2, 3)),
    "views": lambda x: x.sin().t().reshape(6).unfold(0, 2, 2)[None].expand(2, 3, 2).mT.flatten(),
    "joins": lambda x: torch.cat([x.sin(), constant(1, 3), torch.stack(x.exp().unbind())]).cos(),
    "splits": lambda x: torch.mul(*x.sin().split([1, 2], 1)),
    "selections": lambda x: torch.where(x > 0, x.exp(), 2.0).masked_fill(x > 1, 3.0) ** 2,
    "indexing": lambda x: x.sin()[torch.tensor([1, 1, 0]), 1:].exp(),
    "padding": lambda x: (F.pad(x.sin(), (1, 1), value=2.0) * F.pad(x, (1, 1), "reflect")).exp(),
    "reductions": lambda x: x.exp().cumsum(1).mean(0) * x.prod() + x.var() + x.norm(dim=0),
    "orders": lambda x: x.sin().sort(1).values * x.exp().amax() * x.argmax(),
    "softmax": lambda x: x.sin().softmax(0) + (x * x).log_softmax(-1) + x.logsumexp(1, True),
    "masked softmax": lambda x: x.masked_fill(constant(2, 3) < 0.2, -torch.inf)[1].softmax(0),
    "detach": lambda x: x.sin() * x.detach().cos(),
    "branch": lambda x: x.exp() if x.sum() > -100 else x,
    "slogdet": lambda x: torch.linalg.slogdet(x[:, :2].sin() + x @ x.t()).logabsdet,
    "stacked slogdet": lambda x: torch.slogdet(torch.stack([x[:, :2], x[:, 1:].exp()]))[1],
    "solve": lambda x: torch.linalg.solve(x @ x.t() + torch.eye(2), x.sin()),
    "complex": lambda x: (torch.complex(x, x.sin()) * (1 + 2j)).exp().abs() + x.sum(),
    "fft": lambda x: torch.fft.rfft(x.sin()).abs(),
    "written in pieces": written_in_pieces,
    "written at indices": written_at_indices,
}


@pytest.mark.parametrize("name", PROGRAMS)
def test_laplacian_equals_the_trace_of_the_hessian(name):
    f, x = PROGRAMS[name], rand(2, 3)
    assert_close(ls.laplacian(f)(x), by_autograd(f, x))


class Attention(nn.Module):
    def __init__(self, **options):
        super().__init__()
        self.project, self.options = nn.Linear(2, 6), options

    def forward(self, x):
        heads = self.project(x).view(1, 1, 3, 6).chunk(3, -1)
        return F.scaled_dot_product_attention(*heads, **self.options)


ACTIVATIONS = "Tanh Sigmoid ReLU GELU SiLU ELU Softplus Mish LeakyReLU Hardswish LogSigmoid GLU"
MODULES = {
    **{name: (getattr(nn, name), (2,)) for name in ACTIVATIONS.split()},
    "in-place ReLU": (lambda: nn.ReLU(inplace=True), (2,)),
    "Conv1d": (lambda: nn.Conv1d(2, 2, 2, padding=1, groups=2), (2, 2)),
    "Conv2d": (lambda: nn.Sequential(nn.Conv2d(1, 2, 2), nn.Tanh(), nn.MaxPool2d(1)), (1, 1, 3, 2)),
    "ConvTranspose2d": (lambda: nn.ConvTranspose2d(1, 1, 2), (1, 1, 2, 2)),
    "AvgPool2d": (lambda: nn.AvgPool2d(2), (1, 2, 2)),
    "LayerNorm": (lambda: nn.LayerNorm((2, 2)), (2, 2, 2)),
    "RMSNorm": (lambda: nn.RMSNorm(2), (2, 2)),
    "GroupNorm": (lambda: nn.GroupNorm(2, 4), (1, 4, 2)),
    "InstanceNorm1d": (lambda: nn.InstanceNorm1d(2), (1, 2, 2)),
    "BatchNorm1d": (lambda: nn.BatchNorm1d(2), (3, 2)),
    "eval BatchNorm1d": (lambda: nn.BatchNorm1d(2).eval(), (3, 2)),
    "attention": (Attention, (3, 2)),
    "causal attention": (lambda: Attention(is_causal=True), (3, 2)),
    "encoder": (lambda: nn.TransformerEncoderLayer(2, 1, 4, 0.0, "gelu"), (2, 1, 2)),
}


@pytest.mark.parametrize("name", MODULES)
def test_laplacian_of_a_module(name):
    build, shape = MODULES[name]
    model = nn.Sequential(nn.Linear(2, 2), nn.Tanh(), nn.Linear(2, 2), build()).double()
    for parameter in model.parameters():
        nn.init.normal_(parameter)
    x = rand(*shape)
    assert_close(ls.laplacian(model)(x), by_autograd(model, x))


def test_running_statistics_are_updated_once():
    ours, plain, x = nn.BatchNorm1d(2).double(), nn.BatchNorm1d(2).double(), rand(3, 2)
    ls.laplacian(ours)(x)
    plain(x)
    assert_close(ours.state_dict(), plain.state_dict())


@pytest.mark.parametrize("drop", [F.dropout, lambda x, p: torch.native_dropout(x, p, True)[0]])
def test_a_random_mask_is_drawn_once(drop):
    x = rand(8)
    torch.manual_seed(1)
    result = ls.laplacian(lambda x: drop(x, 0.5) ** 2)(x)
    torch.manual_seed(1)
    assert_close(result, 2 * drop(torch.ones_like(x), 0.5) ** 2)


def wave(x, w):
    return (torch.tanh(w @ x).softmax(0) * x.erf()).sum() / (1 + x.norm())


def test_laplacian_under_vmap():
    xs, ws = rand(4, 3), rand(4, 3, 3)
    expected = loop(lambda x, w: by_autograd(lambda x: wave(x, w), x), xs, ws)
    assert_close(ls.vmap(ls.laplacian(wave))(xs, ws), expected)


def test_laplacian_of_vmap():
    xs, w = rand(2, 3), rand(3, 3)
    expected = by_autograd(lambda xs: loop(lambda x: wave(x, w), xs), xs)
    assert_close(ls.laplacian(ls.vmap(wave, (0, None)))(xs, w), expected)


@pytest.mark.parametrize("differentiate", [ls.grad, lambda f: lambda w: plain_grad(f, w)])
def test_gradient_of_a_residual_loss(differentiate):
    xs, w = rand(3, 3), rand(3, 3)

    def expected(w):
        each = [by_autograd(lambda x: wave(x, w), x.clone().requires_grad_()) for x in xs]
        return torch.stack(each).square().sum()

    def loss(w):
        return ls.vmap(ls.laplacian(wave), (0, None))(xs, w).square().sum()

    assert_close(differentiate(loss)(w), plain_grad(expected, w))


@pytest.mark.parametrize("name", ["slogdet", "softmax", "powers", "written in pieces"])
def test_third_derivatives(name):
    f, x, v = PROGRAMS[name], rand(2, 3), rand(2, 3)
    expected = central_difference(lambda x: by_autograd(f, x), x, v)
    assert_close(ls.jvp(ls.laplacian(f), (x,), (v,))[1], expected, rtol=1e-5, atol=1e-6)
    gradient = ls.grad(lambda x: ls.laplacian(f)(x).sum())(x)
    assert_close((gradient * v).sum(), expected.sum(), rtol=1e-5, atol=1e-6)


def test_laplacian_of_derivatives():
    x, w, v = rand(3), rand(3, 3), rand(3)
    expected = by_autograd(lambda x: plain_grad(lambda x: wave(x, w), x, True), x)
    assert_close(ls.laplacian(ls.grad(wave))(x, w), expected)
    assert_close(
        ls.laplacian(lambda x: ls.jvp(lambda x: wave(x, w), (x,), (v,))[1])(x), expected @ v
    )


def test_laplacian_of_laplacian():
    def f(x):
        return (x[0] * x[1].sin()).exp()

    x = rand(2)
    expected = by_autograd(lambda x: by_autograd(f, x), x)
    assert_close(ls.laplacian(ls.laplacian(f))(x), expected)


def test_containers_and_several_arguments():
    def f(first, scale, second):
        return {"y": (first["a"] * second).sin().sum() * scale * first["b"] ** 3, "n": 1}

    a, b, c = rand(2), rand(), rand(2)
    expected = by_autograd(
        lambda x: f({"a": x[:2], "b": x[2]}, 2, x[3:])["y"], torch.cat([a, b[None], c])
    )
    result = ls.laplacian(f, (0, -1))({"a": a, "b": b}, 2, c)
    assert_close(result["y"], expected)
    assert result["n"] is None


def test_dtypes_follow_the_output():
    x = rand(3).float()
    result = ls.laplacian(lambda x: (x.double() * x.sum()).sin().float() + x.long())(x)
    assert_close(result, by_autograd(lambda x: (x * x.sum()).sin(), x.double()).float())


def test_empty_inputs():
    assert_close(
        ls.laplacian(lambda x: x.exp().sum())(rand(0)), torch.zeros((), dtype=torch.float64)
    )
    assert ls.vmap(ls.laplacian(wave), (0, None))(rand(0, 3), rand(3, 3)).shape == (0,)


def test_a_write_to_the_argument_is_refused():
    with pytest.raises(ls.UnsupportedError, match="clone"):
        ls.laplacian(lambda x: x[0].mul_(x[1]))(rand(2))


@pytest.mark.parametrize(
    ("argnums", "x"), [(1, 1.0), ((0, -1), 1.0), ((), 1.0), ([0], 1.0), (0, 1), (0, 1j)]
)
def test_bad_arguments(argnums, x):
    with pytest.raises(ls.TransformError, match="laplacian"):
        ls.laplacian(torch.sin, argnums)(torch.tensor(x))


def test_laplacian_under_jit():
    def loss(w, xs):
        return ls.vmap(ls.laplacian(wave), (0, None))(xs, w).square().sum()

    step = ls.jit(ls.grad(loss))
    for _ in range(3):
        w, xs = rand(3, 3), rand(2, 3)
        assert_close(step(w, xs), plain_grad(lambda w, xs=xs: loss(w, xs), w))


def test_laplacian_of_a_jitted_function():
    jitted, x, w = ls.jit(wave), rand(3), rand(3, 3)
    jitted(x, w)
    assert_close(ls.laplacian(jitted)(x, w), by_autograd(lambda x: wave(x, w), x))


def test_laplacian_of_a_branch_that_differs_between_lanes():
    def f(x):
        return cond(x.sum() > 0, lambda x: x.sqrt() * x.sum(), lambda x: x.exp(), (x,))

    def branch(x):
        return x.sqrt() * x.sum() if x.sum() > 0 else x.exp()

    xs = rand(2, 3).abs() * torch.tensor([[1], [-1]])
    assert_close(ls.vmap(ls.laplacian(f))(xs), loop(lambda x: by_autograd(branch, x), xs))
    assert_close(ls.laplacian(ls.vmap(f))(xs), by_autograd(lambda xs: loop(branch, xs), xs))


def test_laplacian_of_a_scan():
    def f(x):
        return scan(lambda c, row: (c * row.sin(), c.exp()), x[0], x)[1]

    x = rand(2, 3)
    expected = by_autograd(lambda x: torch.stack([x[0], x[0] * x[0].sin()]).exp(), x)
    assert_close(ls.laplacian(f)(x), expected)


# Jacobians with a few slots


def beside_idle_inputs(f, x):
    """With many more inputs, the Jacobians of `f` keep their slots for as long as they can."""
    return ls.laplacian(lambda idle, x: f(x), (0, 1))(rand(3 * x.numel() + slots.MIN_INPUTS), x)


@pytest.mark.parametrize("name", PROGRAMS)
def test_a_program_with_slots(name):
    f, x = PROGRAMS[name], rand(2, 3)
    assert_close(beside_idle_inputs(f, x), ls.laplacian(f)(x))


def test_a_write_through_a_view_replays():
    """A view catches up with a write by running the rules, which `jit` must not take for calls."""
    fast = ls.jit(lambda x: beside_idle_inputs(written_in_pieces, x))
    for x in rand(3, 2, 3):
        result, misses = misses_of(lambda x=x: fast(x))
        assert_close(result, by_autograd(written_in_pieces, x))
    assert misses == 0


@pytest.mark.parametrize("name", MODULES)
def test_a_module_with_slots(name):
    build, shape = MODULES[name]
    model, x = nn.Sequential(nn.Tanh(), nn.Linear(2, 2), build()).double(), rand(*shape)
    assert_close(beside_idle_inputs(model, x), by_autograd(model, x))


def particles(flat, w):
    x = flat.view(-1, 3)
    gaps = x[:, None] - x
    distances = (gaps.square().sum(-1, keepdim=True) + 1).sqrt()
    pairs = (torch.cat([gaps, distances], -1) @ w[:4]).tanh().mean(1)
    alone = ls.vmap(lambda one: F.layer_norm(F.silu(one @ w[:3]), (len(w),)))(x)
    return ((alone @ w).softmax(-1).sum(0).sin() * (alone + pairs).mean(0)).sum()


def test_particles_under_other_transforms():
    xs, w = rand(2, 15), rand(4, 4)

    def expected(w):
        return sum(ls.hessian(particles)(x, w).trace() for x in xs)

    def ours(w):
        return ls.vmap(ls.laplacian(particles), (0, None))(xs, w).sum()

    want = ls.grad_and_value(expected)(w)
    for jit in (ls.jit, lambda f: ls.jit(f, pure=True)):
        step = jit(ls.grad_and_value(ours))
        step(2 * w), step(3 * w)
        assert_close(step(w), want)


def test_particles_that_are_treated_alone_need_no_dense_jacobian():
    x, w = rand(500, 3), rand(3, 32)
    f = ls.laplacian(lambda x: ((x @ w).tanh() @ w.t()).sin().mean(0).prod())
    assert peak_bytes(lambda: f(x)) < x.nbytes * 500 * 32 / 20


@pytest.mark.parametrize("reduce", [torch.prod, torch.var, torch.logsumexp, torch.amax])
@pytest.mark.parametrize(
    "windows",
    [
        lambda x: x.unfold(0, 3, 2),
        lambda x: x.as_strided((3, 3), (1, 1)),
        lambda x: x[:, None].expand(-1, 2),
    ],
)
def test_a_view_whose_elements_repeat(windows, reduce):
    def f(x):
        return reduce(windows(x), 1).exp().sum()

    x = rand(slots.MIN_INPUTS + 1)
    assert_close(ls.laplacian(f)(x), by_autograd(f, x))
