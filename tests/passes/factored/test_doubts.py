"""A result from factors is as right as that of the product, at any scale and any cancellation."""

import random

import pytest
import torch
from torch.testing import assert_close

import layerstack as ls
from layerstack.passes.factored import fallback
from tests.passes.factored.test_safety import SHAPE, count_products, factors, norms
from tests.tracing.counting import pure_jit

DTYPES = torch.float32, torch.bfloat16, torch.float64
LANES, ROWS, COLUMNS = SHAPE


@pytest.fixture
def redone(monkeypatch):
    """List the graphs that fallbacks have run."""
    graphs, evaluate = [], fallback.evaluate
    monkeypatch.setattr(fallback, "evaluate", lambda g, xs: graphs.append(g) or evaluate(g, xs))
    return graphs


def replaying(fn, *args):
    assert count_products(fn, *args) == 0
    jitted = pure_jit(fn)
    jitted(*args)
    return jitted


def squared_norms(a, b):
    return (a @ b).square().sum((1, 2))


def two_uses(a, b):
    return (a[..., :1] @ b[:, :1] + a[..., 1:] @ b[:, 1:]).flatten(1).norm(dim=1)


def scaled(rng, a, b):
    """Move each sample's factors far apart, and their product less far."""
    reach = 300 if a.dtype is torch.float64 else 36

    def powers(most):
        return torch.tensor([10 ** rng.uniform(-most, most) for _ in a], dtype=torch.float64)

    apart, both = powers(rng.choice([0.1, 0.5, 0.75]) * reach), powers(reach / 5)
    return (
        x.mul(scale.view(-1, 1, 1)).to(x.dtype)
        for x, scale in ((a, both * apart), (b, both / apart))
    )


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize(
    ("fn", "inner"), [(norms, 1), (norms, 3), (squared_norms, 1), (squared_norms, 3), (two_uses, 2)]
)
def test_each_norm_is_right_at_any_scale(fn, inner, dtype):
    rng, jitted = random.Random(0), replaying(fn, *factors(inner, dtype))
    for _ in range(8):
        a, b = factors(inner, dtype)
        lanes = rng.sample(range(LANES), rng.choice([1, LANES]))
        a[lanes], b[lanes] = scaled(rng, a[lanes], b[lanes])
        want = fn(a.double(), b.double())
        assert_close(jitted(a, b).double(), want, rtol=torch.finfo(dtype).eps ** 0.7, atol=0)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize(("fn", "inner"), [(norms, 2), (norms, 12), (two_uses, 2)])
def test_each_norm_is_right_however_its_terms_cancel(fn, inner, dtype):
    jitted, eps = replaying(fn, *factors(inner, dtype)), torch.finfo(dtype).eps
    for lane in range(LANES):
        (a, b), half, gap = factors(inner, dtype), inner // 2, eps ** (lane / LANES)
        a[lane], b[lane, :half] = a[lane, :, :1].clone(), b[lane, :1].clone()
        b[lane, half:] = gap * torch.randn(COLUMNS, dtype=dtype) - b[lane, :1]
        want = fn(a.double(), b.double())
        # The product itself is off by `eps` of its terms.
        slack = 2 * eps * fn(a.double().abs(), b.double().abs()) + max(eps, eps**0.6 / 2) * want
        assert ((jitted(a, b) - want).abs() <= slack).all(), gap


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize(
    "fn",
    [lambda a, b: (a @ b).square().mean(0), lambda a, b: (a @ b).flatten(1) @ (a @ b).flatten(1).T],
    ids=["fisher", "kernel"],
)
def test_other_products_of_products_keep_their_range(fn, dtype):
    a, b = factors(1, dtype)
    jitted, want = replaying(fn, a, b), fn(a.double(), b.double())
    for apart in (2.0**70, 2.0**-80, *[2.0**600] * (dtype is torch.float64)):
        error = jitted(a * apart, b / apart) - want
        assert error.abs().max() <= torch.finfo(dtype).eps ** 0.7 * want.max()


@pytest.mark.parametrize("inner", [1, 8])
def test_usual_values_and_masked_samples_take_no_second_way(inner, redone):
    a, b = factors(inner)
    jitted = replaying(norms, a, b)
    a[3], b[5] = 0, 1e-9 * b[5]
    assert_close(jitted(a, b), norms(a, b), rtol=1e-5, atol=0)
    assert not redone
    nodes = ls.jit(norms).graph(a, b).graph.nodes
    assert all(n.meta["tensor"].dtype is torch.float32 for n in nodes if "tensor" in n.meta)


def test_the_second_way_of_float32_forms_no_product(redone):
    a, b = factors(2)
    replaying(norms, a, b)(a * 1e25, b * 1e-25)
    (graph,) = redone
    assert max(node.meta["tensor"].numel for node in list(graph.nodes)[:-1]) < ROWS * COLUMNS


def test_the_second_way_can_be_differentiated():
    a, b = factors(2)
    a, b = (a * 1e25).requires_grad_(), b * 1e-25
    got, want = (torch.autograd.grad(f(a, b).sum(), a)[0] for f in (replaying(norms, a, b), norms))
    assert_close(got * 1e25, want * 1e25, rtol=1e-4, atol=1e-5)


def test_a_graph_is_right_under_a_transform():
    a, b = factors(2)
    module = ls.jit(norms).graph(a, b)
    got = ls.vmap(lambda scale: module(a * scale, b / scale))(torch.tensor([1, 1e25]))
    assert_close(got, norms(a, b).expand(2, -1))


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_a_file_is_as_safe(dtype, tmp_path):
    a, b = factors(2, dtype)
    shapes = [{0: torch.export.Dim("lanes")}] * 2
    ls.export(norms, (a, b), tmp_path / "norms.pt2", dynamic_shapes=shapes)
    loaded, limits = ls.load(tmp_path / "norms.pt2"), torch.finfo(dtype)
    a, b = a[:5], b[:5]
    assert_close(loaded(a * limits.max**0.6, b / limits.max**0.6), norms(a, b))
    a[..., 1], b[:, 1] = a[..., 0], limits.eps**0.6 * b[:, 1] - b[:, 0]
    assert_close(loaded(a, b), norms(a.double(), b.double()).to(dtype), rtol=1e-2, atol=0)
