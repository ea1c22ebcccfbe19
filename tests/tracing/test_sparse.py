"""Sparse results, constants and arguments are replayed."""

import pytest
import torch
from torch.testing import assert_close

import layerstack as ls
from tests.oracles import rand
from tests.tracing.counting import misses_of

pytestmark = pytest.mark.filterwarnings("ignore:Sparse")
PLACES = torch.tensor([[0, 1, 2, 2], [1, 0, 0, 2]])
MATRIX = torch.sparse_coo_tensor(PLACES, rand(4), check_invariants=True)
ROWS = MATRIX.to_sparse_csr()
WEIGHT = rand(3).requires_grad_()
slope = ls.grad(lambda x: x.sin().sum())


def made(x):
    return torch.sparse_coo_tensor(PLACES[:, :3], slope(x), (3, 3))


def energy(x):
    return (x * x.roll(1)).sin().sum()


PROGRAMS = {
    "result": made,
    "used": lambda x: (2 * made(x).t()) @ x + made(x).to_dense().sum(0),
    "parts": lambda x: (y := made(x).coalesce(), y.values() + 1, y.indices() + 1),
    "constant": ls.vmap(ls.grad(lambda t: (MATRIX @ (t * WEIGHT.detach())).sin().sum())),
    "compressed": lambda x: ROWS @ slope(x),
    "jacobian": ls.sparse_jacobian(lambda x: x[PLACES[1]] * x[PLACES[0]].exp()),
    "linear": ls.sparse_jacobian(lambda x: 2 * x.flip(0)),
    "of a constant": ls.sparse_jacobian(lambda x: MATRIX @ x.sin()),
    "hessian": lambda x: ls.sparse_hessian(energy)(x) @ x,
    "tracked": ls.sparse_hessian(lambda x: energy(x * WEIGHT)),
}


@pytest.mark.parametrize("name", PROGRAMS)
@pytest.mark.parametrize("pure", [False, True])
def test_a_replay_gives_the_same(name, pure):
    f = PROGRAMS[name]
    fast = ls.jit(f, pure=pure)
    fast(rand(3)), fast(rand(3))
    for x in rand(2, 3):
        result, misses = misses_of(lambda x=x: fast(x))
        assert_close(result, f(x))
        assert not misses, str(ls.replay_stats())
        if name == "tracked":
            assert_close(*(torch.autograd.grad(y.values().sum(), WEIGHT) for y in (result, f(x))))
        elif name == "linear":  # The next result must not see these.
            result.values().zero_(), result.indices().zero_()


@pytest.mark.filterwarnings("ignore::layerstack.RetraceWarning")
@pytest.mark.parametrize("pure", [False, True])
@pytest.mark.parametrize("layout", [torch.sparse_coo, torch.sparse_csr])
def test_a_sparse_argument_may_change_its_pattern(pure, layout):
    def f(x, matrix):
        return ls.sparse_jacobian(lambda x: matrix @ x.sin())(x), matrix.values().exp().cumsum(0)

    fast = ls.jit(f, pure=pure)
    for k in (0, 0, 0, 1, 1, -1, -1, 2):
        args = rand(4), rand(4).diag(0).roll(k, 1).triu(k).to_sparse(layout=layout)
        assert_close(fast(*args), f(*args))
    product = ls.jit(lambda x, matrix: matrix @ slope(x), pure=pure)
    for matrix in (args[1].to_dense(), args[1], args[1], args[1].to_dense()) * 2:
        assert_close(product(args[0], matrix), matrix @ args[0].cos())


@pytest.mark.filterwarnings("ignore::layerstack.RetraceWarning")
@pytest.mark.parametrize("pure", [False, True])
def test_a_write_to_a_part_reaches_the_sparse_tensor(pure):
    def f(x):
        values = slope(x)
        y = torch.sparse_coo_tensor(PLACES[:, :3], values, (3, 3))
        values.mul_(2)
        return y

    fast = ls.jit(f, pure=pure)
    for x in rand(4, 3):
        assert_close(fast(x), f(x))


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore::layerstack.RetraceWarning")
def test_compiled_products_follow_a_changed_index():
    def f(x, index):
        return (x[index] - x).tanh().square().sum()

    fast = ls.jit(ls.sparse_hessian(f), "inductor", pure=True)
    x, first = rand(80), torch.randperm(80)
    for index in (first, first, first.roll(1)):
        assert_close(fast(x, index).to_dense(), ls.hessian(f)(x, index))
