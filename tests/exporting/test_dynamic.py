"""One file serves every batch size. The oracle is a loop of plain autograd."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.autograd import functional as AF
from torch.export import Dim
from torch.testing import assert_close

import layerstack
from layerstack import functional_call, grad, hessian, jacfwd, jacrev, jvp, vmap

pytestmark = pytest.mark.filterwarnings("error:Python reads")
F64 = torch.float64


def holds_for_any_batch(path, fn, oracle, make, sizes=(1, 2, 19)):
    example, batch = make(5), Dim("batch")
    layerstack.export(fn, example, path / "f.pt2", dynamic_shapes=[{0: batch} for _ in example])
    loaded = layerstack.load(path / "f.pt2")
    for size in sizes:
        args = make(size)
        assert_close(loaded(*args), oracle(*args))


def looped(fn):
    def stacked(rows):
        if isinstance(rows[0], dict):
            return {key: torch.stack([row[key] for row in rows]) for key in rows[0]}
        return torch.stack(rows)

    return lambda *args: stacked([fn(*row) for row in zip(*args, strict=True)])


def normal(*shape):
    return lambda n: (torch.randn(n, *shape, dtype=F64),)


class Attention(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed = nn.Embedding(11, 8)
        self.block = nn.TransformerEncoderLayer(8, 2, 12, dropout=0.0, batch_first=True)
        self.head = nn.Linear(8, 3)

    def forward(self, tokens):
        return self.head(self.block(self.embed(tokens)).mean(1))


def cnn():
    return nn.Sequential(
        *(nn.Conv2d(2, 4, 3, padding=1), nn.GroupNorm(2, 4), nn.ReLU(), nn.MaxPool2d(2)),
        *(nn.Conv2d(4, 3, 3), nn.BatchNorm2d(3).eval(), nn.AdaptiveAvgPool2d(1), nn.Flatten()),
    )


def strided():
    return nn.Sequential(
        nn.Conv1d(4, 6, 3, stride=2, padding=2, dilation=2, groups=2),
        nn.ConvTranspose1d(6, 3, 2, stride=2, padding=1, output_padding=1, dilation=3, groups=3),
        *(nn.AdaptiveAvgPool1d(1), nn.Flatten()),
    )


MODELS = {
    "strided": (strided, normal(4, 10)),
    "mlp": (lambda: nn.Sequential(nn.Linear(4, 6), nn.GELU(), nn.Linear(6, 3)), normal(4)),
    "cnn": (cnn, normal(2, 8, 8)),
    "attention": (Attention, lambda n: (torch.randint(11, (n, 6)),)),
}


@pytest.mark.parametrize("name", MODELS)
def test_per_sample_gradients(name, tmp_path):
    build, inputs = MODELS[name]
    model = build().double()
    params = dict(model.named_parameters())

    def loss(params, x, y):
        return F.cross_entropy(functional_call(model, params, (x[None],)), y[None])

    def plain(x, y):
        gradients = torch.autograd.grad(F.cross_entropy(model(x[None]), y[None]), params.values())
        return dict(zip(params, gradients, strict=True))

    holds_for_any_batch(
        tmp_path,
        lambda x, y: vmap(grad(loss), in_dims=(None, 0, 0))(params, x, y),
        looped(plain),
        lambda n: (*inputs(n), torch.randint(3, (n,))),
    )


def curve(x):
    return torch.stack([x[0] * x[1], x.sin().sum(), x.softmax(0)[2]]) * x.norm()


def height(x):
    return curve(x).tanh().sum()


def energy(positions):
    first, second = torch.triu_indices(4, 4, 1)
    distance = (positions[first] - positions[second]).norm(dim=-1) + 1
    return (distance**-12 - distance**-6).sum()


class Softplus(torch.autograd.Function):
    """Its backward is three times the true one, so that the two can be told apart."""

    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(x)
        return x.exp().log1p()

    @staticmethod
    def backward(ctx, gradient):
        return 3 * gradient * ctx.saved_tensors[0].sigmoid()


def softened(x):
    return Softplus.apply(x).square().sum()


def by_autograd(x):
    x = x.detach().requires_grad_()
    return torch.autograd.grad(energy(x), x)[0]


def solved(a):
    matrix = a @ a.mT + torch.eye(3, dtype=F64)
    return torch.linalg.solve(matrix, a[0]).sum() + torch.linalg.cholesky(matrix).sum()


def jacobian(fn):
    return lambda x: AF.jacobian(fn, x)


PER_EXAMPLE = {
    "jacrev": (jacrev(curve), jacobian(curve), normal(4)),
    "jacfwd": (jacfwd(curve), jacobian(curve), normal(4)),
    "hessian": (hessian(height), lambda x: AF.hessian(height, x), normal(4)),
    "jvp": (lambda x: jvp(curve, (x,), (x,))[1], lambda x: jacobian(curve)(x) @ x, normal(4)),
    "forces": (grad(energy), jacobian(energy), normal(4, 3)),
    "forces by plain autograd": (by_autograd, jacobian(energy), normal(4, 3)),
    "custom backward": (grad(softened), jacobian(softened), normal(4)),
    "custom hessian": (jacrev(grad(softened)), lambda x: AF.hessian(softened, x), normal(4)),
    "linear algebra": (grad(solved), jacobian(solved), normal(3, 3)),
    "jitted": (layerstack.jit(grad(height)), jacobian(height), normal(4)),
}


@pytest.mark.parametrize("name", PER_EXAMPLE)
def test_a_mapped_derivative(name, tmp_path):
    fn, oracle, make = PER_EXAMPLE[name]
    holds_for_any_batch(tmp_path, vmap(fn), looped(oracle), make)


def pairwise(positions):
    apart = positions[:, None] - positions
    squares = apart.square().sum(-1) + torch.eye(positions.shape[0], dtype=F64)
    return squares.rsqrt().sum() / positions.shape[0]


def dot(a, b):
    return (a * b).sum().sin()


WHOLE = {
    "forces on any number of atoms": (grad(pairwise), jacobian(pairwise)),
    "jacrev": (jacrev(lambda x: x.cumsum(0).sin()), jacobian(lambda x: x.cumsum(0).sin())),
    "jacfwd": (jacfwd(lambda x: x.cumsum(0).sin()), jacobian(lambda x: x.cumsum(0).sin())),
    "hessian": (hessian(pairwise), lambda x: AF.hessian(pairwise, x)),
    "grad of vmap": (grad(lambda x: vmap(softened)(x).sum()), jacobian(softened)),
    "nested vmaps": (
        lambda x: vmap(vmap(dot, (None, 0)), (0, None))(x, x),
        lambda x: (x @ x.T).sin(),
    ),
}


@pytest.mark.parametrize("name", WHOLE)
def test_a_derivative_of_the_whole_batch(name, tmp_path):
    holds_for_any_batch(tmp_path, *WHOLE[name], normal(3), sizes=(1, 2, 7))


def halvings(x):
    return layerstack.while_loop(lambda x: x.norm() > 1, lambda x: (x / 2,), (x,))[0]


def plain_halvings(x):
    while x.norm() > 1:
        x = x / 2
    return x


def test_cond_is_exported_whole(tmp_path):
    left, right = torch.randn(2, 3, dtype=F64)

    def fn(x):
        return layerstack.cond(x[0] > 0, lambda x: dot(x, left), lambda x: x @ right, (x,))

    oracle = jacobian(lambda x: dot(x, left) if x[0] > 0 else x @ right)
    holds_for_any_batch(tmp_path, vmap(grad(fn)), looped(oracle), normal(3))


def test_while_loop_is_exported_whole(tmp_path):
    make = lambda n: (torch.randn(n, 3, dtype=F64) * n**2,)  # noqa: E731
    holds_for_any_batch(tmp_path, vmap(halvings), looped(plain_halvings), make)


def test_scan_is_exported_whole_for_any_length(tmp_path):
    def fn(xs):
        return layerstack.scan(lambda total, x: (total + x, total + x), xs.new_zeros(3), xs)[1]

    holds_for_any_batch(tmp_path, fn, lambda xs: xs.cumsum(0), normal(3))
