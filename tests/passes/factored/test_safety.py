"""The cases in which rearranging a sum of products could change a result, or cost more."""

import sys

import pytest
import torch
from torch.testing import assert_close

import layerstack as ls
from layerstack import passes
from layerstack.graphs.graph import is_tensor, meta_of
from layerstack.passes.factored import factor_products
from tests.tracing.counting import as_graph

SHAPE = 16, 192, 160


def factors(inner=1, dtype=torch.float32):
    lanes, rows, columns = SHAPE
    return torch.randn(lanes, rows, inner).to(dtype), torch.randn(lanes, inner, columns).to(dtype)


def count_products(fn, *args):
    """Count the calls that allocate a tensor as large as the product."""
    nodes = ls.jit(fn).graph(*args).graph.nodes
    fresh = [n for n in nodes if is_tensor(n) and n.all_input_nodes and "aliases" not in n.meta]
    return sum(meta_of(node).numel >= torch.Size(SHAPE).numel() for node in fresh)


def norms(a, b):
    return (a @ b).flatten(1).norm(dim=1)


def test_a_factor_may_be_written_after_the_product():
    def fn(a, b):
        product = a * b
        a.mul_(3)
        return product.square().sum((1, 2))

    a, b = factors()
    want, tripled = (a * b).square().sum((1, 2)), 3 * a
    assert count_products(fn, a, b) == 0
    assert_close(as_graph(fn)(a, b), want)
    assert_close(a, tripled)


def test_a_write_to_the_product_is_seen():
    def fn(a, b):
        product = a * b
        flat = product.flatten(1)
        product[:, 0] = 5
        return flat.norm(dim=1)

    a, b = factors(dtype=torch.float64)
    assert_close(as_graph(fn)(a, b), fn(a, b))


@pytest.mark.parametrize("dtype", [torch.complex64, torch.int64])
def test_other_kinds_of_number_are_left_alone(dtype):
    def fn(a, b):
        product = a * b
        return (product * product.conj()).sum((1, 2))

    a, b = (torch.randint(-3, 4, x.shape).to(dtype) for x in factors())
    a = a * 1j + 1 if dtype.is_complex else a
    assert count_products(fn, a, b) > 0
    assert_close(as_graph(fn)(a, b), fn(a, b))


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
@pytest.mark.parametrize("inner", [1, 4])
def test_half_precision_is_accumulated_in_single(dtype, inner):
    a, b = factors(inner, dtype)
    a, b = a * 1000, b / 1000  # Their squares are out of the range of float16.
    assert count_products(norms, a, b) == 0
    assert_close(as_graph(norms)(a, b), norms(a.double(), b.double()).to(dtype))


def test_a_cast_that_rounds_is_kept():
    def fn(a, b):
        return (a * b).bfloat16().double().sum(0)

    a, b = factors(dtype=torch.float64)
    assert_close(as_graph(fn)(a, b), fn(a, b))


def test_the_squares_of_factors_may_leave_the_range_of_float32():
    a, b = factors()
    assert count_products(norms, a, b) == 0
    assert_close(as_graph(norms)(a * 1e25, b * 1e-25), norms(a.double(), b.double()).float())


@pytest.mark.parametrize("gap", [0, 1e-4])
def test_products_that_cancel_keep_their_digits(gap):
    a, b = factors()
    a, b = torch.cat([a, 3 * a], 2), torch.cat([3 * b, -b + gap * torch.randn_like(b)], 1)
    assert count_products(norms, a, b) == 0
    want = norms(a.double(), b.double()).float()
    assert_close(as_graph(norms)(a, b), want, rtol=1e-5, atol=5e-5)


def test_a_squared_norm_is_never_negative():
    a, b = factors(dtype=torch.float64)
    a, b = torch.cat([a, 3 * a], 2), torch.cat([3 * b, -b], 1)

    def einsum(a, b):
        return torch.einsum("bij,bij->b", a @ b, a @ b)

    for fn in (norms, einsum, lambda a, b: (a @ b).square().mean((1, 2))):
        assert count_products(fn, a, b) == 0
        assert (as_graph(fn)(a, b) >= 0).all()


def test_a_difference_is_not_multiplied_out():
    def fn(a, b, c):
        return (a * b - a * c).flatten(1).norm(dim=1)

    a, b = factors(dtype=torch.float64)
    c = b + 1e-12 * torch.randn_like(b)
    assert_close(as_graph(fn)(a, b, c), fn(a, b, c), rtol=1e-3, atol=0)


def test_a_norm_of_zero_has_a_gradient_of_zero():
    a, b = factors(2, torch.float64)
    a[3] = 0
    a.requires_grad_()
    assert count_products(norms, a, b) == 0
    assert_close(*(torch.autograd.grad(fn(a, b).sum(), a) for fn in (as_graph(norms), norms)))


def test_detaching_a_product_detaches_its_factors():
    def fn(a, b):
        product = a * b
        return (product * product.detach()).sum()

    a, b = (x.requires_grad_() for x in factors(dtype=torch.float64))
    assert count_products(fn, a, b) == 0
    assert_close(*(torch.autograd.grad(f(a, b), (a, b)) for f in (as_graph(fn), fn)))


def test_a_nan_stays_in_its_lane():
    a, b = factors(2, torch.float64)
    a[3, 0, 0] = torch.nan
    assert_close(as_graph(norms)(a, b), norms(a, b), equal_nan=True)


@pytest.mark.parametrize(("lanes", "inner"), [(0, 1), (16, 0), (1, 1)])
def test_empty_and_single_sizes(lanes, inner):
    a, b = (x[:lanes] for x in factors(inner, torch.float64))
    assert_close(as_graph(norms)(a, b), norms(a, b))


def test_a_product_that_is_returned_is_not_computed_twice():
    def fn(a, b, weights):
        product = a @ b
        return product, weights @ product.flatten(1)

    graph = ls.jit(fn).graph(*factors(32), torch.randn(SHAPE[0])).graph
    first, *_ = graph.find_nodes(op="placeholder")
    assert len(first.users) == 1


def test_a_product_with_many_positions_is_kept():
    assert count_products(norms, *factors(200)) == 1


def test_the_work_is_linear_in_the_graph(monkeypatch):
    counts = []

    def counted(graph):
        def count(*event):
            counts[-1] += 1

        counts.append(0)
        sys.setprofile(count)
        try:
            factor_products(graph)
        finally:
            sys.setprofile(None)

    def chain(a, b, length):
        product, results = a * b, []
        for step in range(length):
            product = (product * (1 + 1 / (step + 2))).transpose(1, 2)
            results.append(product.square().sum((1, 2)))
        return torch.stack(results)

    pipeline = [counted if run is factor_products else run for run in passes.PIPELINE]
    monkeypatch.setattr(passes, "PIPELINE", pipeline)
    for length in (10, 100):
        assert count_products(chain, *factors(), length) == 0
    assert counts[1] < 11 * counts[0]
