from functools import partial

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.nn import functional as F
from torch.testing import assert_close

from layerstack import grad, jet, jvp, vjp, vmap
from tests.rules.looping import ResultLog, check_against_loop, check_rule
from tests.rules.samples import cases, cplx, ints, mask, real

sizes = st.integers(0, 3)
scaled = {"beta": 0.5, "alpha": -2}
unscaled = {"beta": 0.5, "alpha": 0}


@cases(
    {
        "mm": (torch.mm, real(2, 3), real(3, 4)),
        "mm of a large left side": (torch.mm, cplx(6, 7), cplx(7, 2)),
        "bmm": (torch.bmm, real(3, 2, 4), real(3, 4, 3)),
        "bmm outer": (torch.bmm, real(2, 3, 1), real(2, 1, 3)),
        "mv": (torch.mv, cplx(3, 3), cplx(3)),
        "dot": (torch.dot, cplx(3), cplx(3)),
        "vdot": (torch.vdot, cplx(3), cplx(3)),
        "addmm row": (partial(torch.addmm, **scaled), real(4), real(2, 3), real(3, 4)),
        "addmm matrix": (torch.addmm, real(3, 3), real(3, 2), real(2, 3)),
        "addmm scalar": (partial(torch.addmm, **scaled), real(), real(3, 1), real(1, 3)),
        "addmm skips its term": (
            lambda c, a, b: torch.addmm(c * torch.nan, a, b, beta=0),
            *(real(3), real(2, 3), real(3, 3)),
        ),
        "addmv": (partial(torch.addmv, **scaled), real(1), real(2, 3), real(3)),
        "addmm unscaled": (partial(torch.addmm, **unscaled), real(4), real(2, 3), real(3, 4)),
        "addmv unscaled": (partial(torch.addmv, **unscaled), real(1), real(2, 3), real(3)),
        "baddbmm unscaled": (
            partial(torch.baddbmm, **unscaled),
            *(real(3), real(3, 2, 4), real(3, 4, 3)),
        ),
        "addr": (partial(torch.addr, **scaled), real(3), real(2), real(3)),
        "addr of bools": (torch.addr, mask(2, 3), mask(2), mask(3)),
        "baddbmm": (partial(torch.baddbmm, **scaled), real(2, 1), real(3, 2, 4), real(3, 4, 3)),
        "addbmm": (partial(torch.addbmm, **scaled), real(3), real(3, 2, 4), real(3, 4, 3)),
        "addmm with gelu": (
            partial(torch._addmm_activation, use_gelu=True),
            *(real(3), real(2, 3), real(3, 3)),
        ),
        "bilinear": (F.bilinear, real(2, 3), real(2, 4), real(3, 3, 4)),
    }
)
def test_product(function, makers):
    check_rule(function, makers)


# The ranks of the term and of the two factors.
WITH_ALPHA = {
    torch.addmm: (2, 2, 2),
    torch.addmv: (1, 2, 1),
    torch.addr: (2, 1, 1),
    torch.baddbmm: (2, 3, 3),
    torch.addbmm: (1, 3, 3),
    torch._addmm_activation: (1, 2, 2),
}


@pytest.mark.parametrize("op", WITH_ALPHA, ids=lambda op: op.__name__)
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("size", [2, 8])
def test_an_alpha_of_zero_spreads_a_nan_only_if_the_kernel_does(op, dtype, size):
    def product(term, left, right):
        return op(term, left, right * torch.nan, alpha=0)

    makers = [real(*[size] * rank, dtype=dtype) for rank in WITH_ALPHA[op]]
    check_against_loop(product, makers)
    args = tuple(make() for make in makers)
    series = tuple((x, x) for x in args)
    for value, _ in (vjp(product, *args), jvp(product, args, args), jet(product, args, series)):
        assert_close(value, product(*args), equal_nan=True)


def test_int8_products_accumulate_in_int32():
    def product(a, b):
        return torch._int_mm(a.to(torch.int8), b.to(torch.int8))

    check_against_loop(product, [ints(-128, 128, 32, 32), ints(-128, 128, 32, 32)])


def test_scales_do_not_promote_a_product_of_integers():
    with torch.device("cpu"):
        makers = [ints(0, 9, 2), ints(0, 9, 2, 3), ints(0, 9, 3)]
        check_against_loop(partial(torch.addmv, beta=1.5, alpha=2.5), makers)
        check_against_loop(partial(torch.addr, beta=3, alpha=2), [mask(3), mask(2), mask(3)])


@settings(max_examples=20, derandomize=True, deadline=None)
@given(n=sizes, k=sizes, m=sizes, lanes=st.integers(1, 3))
def test_mm_equals_the_loop_and_can_be_viewed_flat(n, k, m, lanes):
    check_against_loop(lambda a, b: (a @ b).view(n * m), [real(n, k), real(k, m)], lanes)


@pytest.mark.parametrize("in_dims", [(0, None), (None, 0)])
@pytest.mark.parametrize("stack", [(), (2,)])
def test_the_shared_side_is_not_repeated_even_in_its_gradient(in_dims, stack):
    shared, lanes = torch.randn(*stack, 32, 32, requires_grad=True), 8
    if in_dims[0] is None:
        args = shared, torch.randn(lanes, *stack, 32, 2)
    else:
        args = torch.randn(lanes, *stack, 2, 32), shared
    with ResultLog() as log:
        vmap(torch.bmm if stack else torch.mm, in_dims)(*args).sum().backward()
    assert max(x.numel() for _, x in log.calls if isinstance(x, torch.Tensor)) == shared.numel()


def test_a_linear_layer_stays_one_fused_product():
    x, weight, bias = torch.randn(5, 2, 3), torch.randn(4, 3), torch.randn(4)
    with ResultLog() as log:
        vmap(F.linear, (0, None, None))(x, weight, bias)
    kernels = [op for op, _ in log.calls if not op.is_view and "view" not in op.name()]
    assert kernels == [torch.ops.aten.addmm.default]


@cases(
    {
        "mm of vectors": (torch.mm, real(3), real(3, 3)),
        "mm that would broadcast": (torch.mm, real(3, 1), real(3, 3)),
        "mm of two dtypes": (torch.mm, real(3, 1), real(1, 3, dtype=torch.float32)),
        "dot of scalars": (torch.dot, real(), real()),
        "bmm of unequal stacks": (torch.bmm, real(1, 3, 1), real(3, 1, 3)),
        "addmm with a larger term": (torch.addmm, real(3, 3), real(1, 3), real(3, 3)),
    }
)
def test_what_one_example_cannot_multiply_is_refused(function, makers):
    with pytest.raises(RuntimeError):
        vmap(function)(*(torch.stack([make()] * 3) for make in makers))


@pytest.mark.filterwarnings("ignore:Sparse")
@pytest.mark.parametrize("layout", [torch.sparse_coo, torch.sparse_csr])
@pytest.mark.parametrize(
    "product",
    [
        lambda s, x: s @ x,
        lambda s, x: x @ s,
        lambda s, x: s @ x[0],
        lambda s, x: torch.addmm(x, s, x, beta=2),
        lambda s, x: torch.sparse.mm(s, x),
    ],
    ids=["left", "right", "vector", "addmm", "sparse.mm"],
)
def test_a_sparse_constant_acts_as_its_dense_twin(layout, product):
    dense, xs = real(4, 4)().relu(), real(3, 4, 4)()

    def results(matrix):
        def loss(x):
            return product(matrix, x).sin().sum()

        return (
            vmap(loss)(xs),
            vmap(grad(loss))(xs),
            grad(lambda xs: vmap(loss)(xs).sum())(xs),
            vmap(lambda x: jvp(loss, (x,), (x.cos(),)))(xs),
        )

    assert_close(results(dense.to_sparse(layout=layout)), results(dense))


@pytest.mark.parametrize("inner", [1, 2])
@pytest.mark.parametrize("recorded", [False, True])
def test_a_product_too_large_for_small_pages(inner, recorded):
    left, right = torch.randn(5, 512, inner, requires_grad=recorded), torch.randn(5, inner, 520)
    got = vmap(torch.mm)(left, right)
    torch.testing.assert_close(got, torch.stack([a @ b for a, b in zip(left, right, strict=True)]))
    assert got.requires_grad == recorded
