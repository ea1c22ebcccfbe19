import numpy as np
import pytest
import scipy.optimize
import scipy.sparse.linalg
import torch
from torch import nn
from torch.testing import assert_close

import layerstack as ls
from layerstack.extras import root as root_module
from tests.oracles import DoubledSlope, loop, plain_grad, rand
from tests.tracing.counting import misses_of

W = torch.tensor([[0.1, -0.2, 0.0], [0.2, 0.1, 0.1], [-0.1, 0.0, 0.2]], dtype=torch.float64)


def step(z, x):
    return torch.tanh((W * x.cos()) @ z + x)


def iterate(fn, z, turns=25):
    for _ in range(turns):
        z = z + fn(z)
    return z


def by_scipy(fn, z):
    return scipy.optimize.fsolve(lambda v: fn(torch.tensor(v)).numpy(), z.numpy(), xtol=1e-12)


def unrolled(x):
    return iterate(lambda z: step(z, x) - z, torch.zeros_like(x))


def implicit(x, solve=iterate, **options):
    return ls.custom_root(lambda z: step(z, x) - z, torch.zeros_like(x), solve, **options)


def by_matrix(matvec, b):
    return torch.linalg.solve(torch.stack([matvec(e) for e in torch.eye(len(b)).to(b)], 1), b)


def by_autograd(f):
    return lambda x: plain_grad(lambda x: f(x).sin().sum(), x, True)


def jvp(f):
    return lambda x: ls.jvp(f, (x,), (x.sin(),))[1]


def grad(f):
    return ls.grad(lambda x: f(x).sin().sum())


def vmap(f):
    return lambda x: ls.vmap(f)(torch.stack([x, x * x])).sum(0)


NESTINGS = {
    "value": lambda f: f,
    "grad": grad,
    "jvp": jvp,
    "jacrev": ls.jacrev,
    "linearize": lambda f: lambda x: ls.linearize(f, x)[1](x),
    "vmap_grad": lambda f: vmap(grad(f)),
    "grad_vmap": lambda f: grad(vmap(f)),
    "jvp_vmap": lambda f: jvp(vmap(f)),
    "grad_grad": lambda f: grad(grad(f)),
    "jvp_grad": lambda f: jvp(grad(f)),
    "grad_jvp": lambda f: grad(jvp(f)),
    "jvp_jvp": lambda f: jvp(jvp(f)),
    "grad_jvp_grad": lambda f: grad(jvp(grad(f))),
    "autograd": by_autograd,
    "autograd thrice": lambda f: by_autograd(by_autograd(by_autograd(f))),
    "autograd_grad": lambda f: by_autograd(grad(f)),
    "functionalize_grad": lambda f: ls.functionalize(grad(f)),
    "laplacian": ls.laplacian,
    "jet": lambda f: lambda x: ls.jet(f, (x,), ([x, x, x],))[1],
}


@pytest.mark.parametrize("name", NESTINGS)
def test_derivatives_are_those_of_the_unrolled_iteration(name):
    x, nest = rand(3), NESTINGS[name]
    assert_close(nest(implicit)(x), nest(unrolled)(x))


@pytest.mark.parametrize(
    "name", ["jacrev", "jvp", "vmap_grad", "jvp_grad", "grad_grad", "grad_jvp"]
)
@pytest.mark.parametrize("linear_solve", [None, by_matrix])
def test_other_linear_solves(name, linear_solve, monkeypatch):
    monkeypatch.setattr(root_module, "MAX_DENSE", 0)
    x, nest = rand(3), NESTINGS[name]
    assert_close(nest(lambda x: implicit(x, linear_solve=linear_solve))(x), nest(unrolled)(x))


@pytest.mark.filterwarnings("ignore::layerstack.LoopWarning")
@pytest.mark.parametrize("name", ["value", "jvp", "vmap_grad", "grad_vmap", "jvp_grad", "autograd"])
@pytest.mark.parametrize("jit", [lambda f: f, ls.jit, lambda f: ls.jit(f, pure=True)])
def test_scipy_as_the_solver(name, jit):
    nest = NESTINGS[name]
    f = jit(nest(lambda x: implicit(x, by_scipy)))
    for x in rand(2, 3):
        assert_close(f(x), nest(unrolled)(x))


@pytest.mark.filterwarnings("ignore::layerstack.LoopWarning")
def test_scipy_as_the_linear_solver():
    def gmres(matvec, b):
        operator = scipy.sparse.linalg.LinearOperator(
            (3, 3), lambda v: matvec(torch.tensor(v)).numpy(), dtype=np.float64
        )
        return scipy.sparse.linalg.gmres(operator, b.numpy(), rtol=1e-12)[0]

    x = rand(3)
    assert_close(ls.jacrev(lambda x: implicit(x, linear_solve=gmres))(x), ls.jacrev(unrolled)(x))


@pytest.mark.filterwarnings("ignore::layerstack.LoopWarning")
def test_a_scalar_root_whose_search_differs_between_examples():
    def cube_root(a):
        def bisect(fn, z):
            return scipy.optimize.brentq(lambda t: float(fn(z + t)), -5, 5, xtol=1e-14)

        return ls.custom_root(lambda z: z**3 - a if z > 0 else z - a, torch.zeros_like(a), bisect)

    a = torch.tensor([8.0, 27.0]).double()
    assert_close(ls.vmap(ls.grad(cube_root))(a), a ** (-2 / 3) / 3)


def test_a_large_system_forms_no_matrix():
    def f(x):
        def fn(z):
            return torch.tanh(0.3 * z.roll(1) - 0.2 * z.roll(-2) + x) - z

        return ls.custom_root(fn, torch.zeros_like(x), lambda f, z: iterate(f, z, 40)), fn

    x = rand(60_000)
    expected = grad(lambda x: iterate(f(x)[1], torch.zeros_like(x), 40))(x)
    assert_close(grad(lambda x: f(x)[0])(x), expected)


@pytest.mark.parametrize("pure", [False, True])
@pytest.mark.parametrize("max_dense", [0, 3])
def test_it_is_replayed(pure, max_dense, monkeypatch):
    monkeypatch.setattr(root_module, "MAX_DENSE", max_dense)
    fast = ls.jit(ls.vmap(grad(implicit)), pure=pure)
    *others, xs = rand(3, 2 + max_dense, 3)  # Another shape, or the other solver is replayed.
    fast(others[0]), fast(others[1])
    result, misses = misses_of(lambda: fast(xs))
    assert_close(result, loop(grad(unrolled), xs))
    assert not misses, ls.replay_stats()


def test_a_module_a_container_and_a_function_inside():
    model = nn.Sequential(nn.Linear(2, 2), nn.ReLU(inplace=True), nn.LayerNorm(2)).double()

    def moved(z):
        return {
            "a": 0.1 * model(z["a"]).tanh() + 0.2 * z["b"],
            "b": 1 + 0.1 * DoubledSlope.apply(z["a"].sum()),
        }

    def solve(fn, z):
        for _ in range(40):
            z = moved(z)
        return z

    guess = {"a": rand(3, 2), "b": rand()}
    root = ls.custom_root(lambda z: [y - z[k] for k, y in moved(z).items()], guess, solve)
    ours, theirs = (
        torch.autograd.grad(z["a"].exp().sum() * z["b"], [*model.parameters()])
        for z in (root, solve(None, guess))
    )
    assert_close(ours, theirs)


def test_derivatives_leave_running_statistics_alone():
    norm, x = nn.BatchNorm1d(2).double(), rand(4, 2).requires_grad_()

    def fn(z):
        return 0.01 * norm(z + x) + x - z

    root = ls.custom_root(fn, x, iterate)
    before = norm.running_mean.clone()
    ours = torch.autograd.grad(root.sin().sum(), x)
    assert torch.equal(norm.running_mean, before)
    assert_close(ours, torch.autograd.grad(iterate(fn, x.detach()).sin().sum(), x))


def test_a_root_inside_a_root():
    def outer(inner, find):
        return lambda x: find(lambda z: 0.2 * inner(z + x) - z, torch.zeros_like(x))

    x, few = rand(3), lambda fn, z: iterate(fn, z, 15)
    ours = outer(implicit, lambda fn, z: ls.custom_root(fn, z, few))
    assert_close(grad(ours)(x), by_autograd(outer(unrolled, few))(x))


def test_the_guess_has_no_derivative_and_is_not_written():
    guess = rand(3)
    before, jacobian = (
        guess.clone(),
        ls.jacrev(lambda g: ls.custom_root(lambda z: z - 1, g, lambda f, z: z.fill_(1)))(guess),
    )
    assert_close((jacobian, guess), (torch.zeros(3, 3).double(), before))


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_low_precision(dtype):
    def root(a):
        return ls.custom_root(lambda z: z * z - a, a, lambda f, z: z.sqrt())

    assert_close(ls.grad(root)(torch.tensor(4.0, dtype=dtype)), torch.tensor(0.25, dtype=dtype))


@pytest.mark.filterwarnings("ignore::layerstack.RetraceWarning")
@pytest.mark.parametrize("scale", [1e-12, 1, 1e12])
@pytest.mark.parametrize("jit", [lambda f: f, ls.jit, lambda f: ls.jit(f, pure=True)])
def test_a_result_that_is_no_root_raises(scale, jit):
    def root(a, error):
        return ls.custom_root(lambda z: scale * (z * z - a), a, lambda f, z: a.sqrt() + error)

    f, a = jit(ls.vmap(root)), torch.tensor([2.0, 3.0]).double()
    f(a, 0 * a), f(a, 0 * a)
    for error in (1e-3, torch.nan, torch.inf):
        with pytest.raises(ls.TransformError, match="no root from solve in example 1"):
            f(a, torch.tensor([0, error]).double())


def test_a_linear_solve_that_fails_raises():
    with pytest.raises(ls.TransformError, match="did not converge"):
        grad(lambda x: implicit(x, linear_solve=lambda matvec, b: b))(rand(3))
    with pytest.raises(ls.TransformError, match="singular"):
        grad(lambda x: ls.custom_root(lambda z: (z - x) ** 2, x, lambda f, z: z))(rand(3))


X = torch.ones(2)


@pytest.mark.parametrize(
    "change",
    [
        {"fn": None},
        {"fn": torch.sum},
        {"fn": torch.zeros_like},
        {"fn": lambda z: z > 0},
        {"guess": 1.0},
        {"guess": X.long()},
        {"guess": X * 1j},
        {"solve": X},
        {"solve": lambda f, z: None},
        {"solve": lambda f, z: z[0]},
        {"linear_solve": "cg"},
        {"tolerance": 0},
    ],
)
def test_bad_arguments(change):
    with pytest.raises(ls.LayerstackError, match="custom_root"):
        ls.custom_root(**{"fn": lambda z: z - 1, "guess": X, "solve": lambda f, z: z, **change})


@pytest.mark.parametrize(
    ("root", "scales"), [([1.0, 5.0], [1e3, 1.0]), ([1.0, 5.0], [1.0, 1e-9]), ([1e6, 5.0], [1, 1])]
)
def test_each_equation_and_unknown_has_its_own_scale(root, scales):
    root, scales = torch.tensor(root), torch.tensor(scales)

    def checked(z):
        return ls.custom_root(lambda z: (z - root) * scales, z, lambda f, z: z)

    assert_close(checked(root * 1.0001), root * 1.0001)
    with pytest.raises(ls.TransformError, match="no root"):
        checked(root - torch.tensor([0, 4]))


def test_a_linear_solve_that_neglects_a_small_equation_raises():
    def root(a):
        scales = torch.tensor([1e3, 1.0])
        return ls.custom_root(
            lambda z: (z - a) * scales, a, lambda f, z: z, linear_solve=lambda matvec, b: b / 1e3
        )

    with pytest.raises(ls.TransformError, match="did not converge"):
        ls.jvp(root, (X,), (X,))


@pytest.mark.filterwarnings("ignore::layerstack.LoopWarning")
def test_numpy_as_the_linear_solver_in_two_forward_modes():
    def by_numpy(matvec, b):
        columns = [matvec(e).numpy() for e in torch.eye(len(b)).to(b)]
        return np.linalg.solve(np.stack(columns, 1), b.numpy())

    def cube_root(a):
        return ls.custom_root(
            lambda z: z**3 - a, a, lambda f, z: z ** (1 / 3), linear_solve=by_numpy
        )

    a = torch.tensor([1.0, 8.0]).double()
    assert_close(ls.jacfwd(ls.jacfwd(cube_root))(a), ls.hessian(lambda a: a ** (1 / 3))(a))
