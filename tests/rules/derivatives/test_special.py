"""The functions of `torch.special` that PyTorch cannot differentiate, against mpmath."""

import functools
import itertools

import mpmath
import pytest
import torch
from torch import special
from torch.testing import assert_close

import layerstack as ls

SIGNED = [-30.5, -7.0, -3.0, -1.0, -1e-6, 0.0, 1e-3, 1.0, 2.9, 3.1, 9.0]
POSITIVE = [1e-3, 0.5, 1.0, 4.0, 24.0, 26.0, 300.0]
ENDS = [-1.5, -1.0, -1 + 1e-9, 0.0, 1e-9, 0.3, 0.5, 1.0, 2.0]


def from_neighbours(function, weight):
    """Bessel functions have `2 f'[n] = f[n - 1] +- f[n + 1]`, up to a sign."""

    def derivative(index, x, order):
        terms = (
            weight(order, j) * mpmath.binomial(order, j) * function(index - order + 2 * j, x)
            for j in range(order + 1)
        )
        return sum(terms).real / 2**order

    return derivative


J = from_neighbours(mpmath.besselj, lambda order, j: (-1) ** j)
Y = from_neighbours(mpmath.bessely, lambda order, j: (-1) ** j)
GROWING = from_neighbours(lambda n, x: mpmath.besseli(abs(n), x), lambda order, j: 1)
K = from_neighbours(
    functools.cache(lambda n, x: mpmath.besselk(abs(n), x)), lambda order, j: (-1) ** order
)


def scaled_k(index, x, order):
    return mpmath.exp(x) * sum(mpmath.binomial(order, j) * K(index, x, j) for j in range(order + 1))


def chebyshev(kind, n, x):
    second = mpmath.chebyu(n, x), mpmath.chebyu(n - 1, x)
    return {
        "t": mpmath.chebyt(n, x),
        "u": second[0],
        "v": second[0] - second[1],
        "w": second[0] + second[1],
    }[kind]


FUNCTIONS = {
    "airy_ai": (lambda x, order: mpmath.diff(mpmath.airyai, x, order), SIGNED),
    "spherical_bessel_j0": (lambda x, order: mpmath.diff(mpmath.sinc, x, order), SIGNED),
    **{
        f"{name}{index}": (functools.partial(derivative, index), points)
        for name, derivative, points in [
            ("bessel_j", J, SIGNED),
            ("bessel_y", Y, POSITIVE),
            ("modified_bessel_i", GROWING, SIGNED),
            ("modified_bessel_k", K, POSITIVE),
            ("scaled_modified_bessel_k", scaled_k, POSITIVE),
        ]
        for index in (0, 1)
    },
}
POLYNOMIALS = {
    **{f"chebyshev_polynomial_{kind}": functools.partial(chebyshev, kind) for kind in "tuvw"},
    **{
        f"shifted_chebyshev_polynomial_{kind}": lambda n, x, k=kind: chebyshev(k, n, 2 * x - 1)
        for kind in "tuvw"
    },
    "hermite_polynomial_h": mpmath.hermite,
    "hermite_polynomial_he": lambda n, x: mpmath.hermite(n, x / mpmath.sqrt(2)) / 2 ** (n / 2),
    "laguerre_polynomial_l": lambda n, x: mpmath.laguerre(n, 0, x),
    "legendre_polynomial_p": mpmath.legendre,
}


def backward(f):
    return ls.grad(lambda x: f(x).sum())


def forward(f):
    return lambda x: ls.jvp(f, (x,), (torch.ones_like(x),))[1]


NESTINGS = [[backward], [forward], [backward, forward], [forward, forward, backward, backward]]


def nested(modes, f):
    return functools.reduce(lambda f, mode: mode(f), modes, f)


@pytest.mark.parametrize("name", FUNCTIONS)
def test_bessel_and_airy_functions(name):
    derivative, points = FUNCTIONS[name]
    x = torch.tensor(points, dtype=torch.float64)
    for modes in NESTINGS:
        with mpmath.workdps(30):
            expected = x.new_tensor([float(derivative(point, len(modes))) for point in points])
        slopes = nested(modes, getattr(special, name))
        # In places PyTorch's J, Y and Ai have only six digits.
        atol = 1e-6 if name.startswith(("bessel", "airy")) else 1e-13 * (points is SIGNED)
        assert_close(slopes(x), expected, rtol=1e-8, atol=atol)
        assert_close(slopes(x.float()), expected.float(), rtol=1e-3, atol=1e-5)


def interpolated(polynomial, n, order):
    """Evaluate a derivative at `ENDS`, from the n + 1 values that determine the polynomial."""
    with mpmath.workdps(40):
        nodes = [mpmath.mpf(k + 0.1) / 7 for k in range(n + 1)]
        powers = mpmath.matrix([[node**k for k in range(n + 1)] for node in nodes])
        series = mpmath.lu_solve(powers, [polynomial(n, node) for node in nodes])
        derived = [series[k] * mpmath.ff(k, order) for k in range(order, n + 1)]
        return [float(sum(c * mpmath.mpf(x) ** k for k, c in enumerate(derived))) for x in ENDS]


@pytest.mark.parametrize("name", POLYNOMIALS)
def test_polynomials_at_the_ends_of_their_intervals_too(name):
    x, function = torch.tensor(ENDS, dtype=torch.float64), getattr(special, name)
    for n, modes in itertools.product((0, 1, 2, 9), NESTINGS):
        slopes = nested(modes, lambda x, n=n: function(x, n))(x)
        assert_close(slopes, x.new_tensor(interpolated(POLYNOMIALS[name], n, len(modes))))


@pytest.mark.parametrize("name", ["bessel_y", "modified_bessel_k", "scaled_modified_bessel_k"])
def test_slopes_at_a_pole_are_those_from_the_right(name):
    x = torch.tensor([0.0, 1e-3])
    for index in (0, 1):
        for modes in NESTINGS:
            at_pole, nearby = nested(modes, getattr(special, f"{name}{index}"))(x)
            assert at_pole == nearby.sign() * torch.inf


def legendre_slopes(x):
    """Of the degrees -1 to 3."""
    return torch.stack([0 * x, 0 * x, x**0, 3 * x, 7.5 * x**2 - 1.5])


def test_degrees_may_be_mapped_broadcast_fractional_or_negative():
    x, degrees = torch.tensor([-1.0, 0.2, 1.0]), torch.tensor([-1, 0, 1, 2, 3])
    slope = ls.grad(lambda x, n: special.legendre_polynomial_p(x, n).sum())
    assert_close(ls.vmap(slope, (None, 0))(x, degrees), legendre_slopes(x))
    assert_close(slope(x, degrees[:, None] + 0.5), legendre_slopes(x).sum(0))
    along_degree = ls.grad(lambda n: special.legendre_polynomial_p(x, n).sum())
    assert along_degree(torch.tensor(2.0)) == 0
    jitted = ls.jit(slope)
    for degree, expected in zip(degrees, legendre_slopes(x), strict=True):
        assert_close(jitted(x, degree), expected)


def energy(x):
    return (special.bessel_j0(x) + special.legendre_polynomial_p(x, 3)).sum()


def energy_slope(x):
    return legendre_slopes(x)[4] - special.bessel_j1(x)


def energy_curvature(x):
    return 15 * x - special.bessel_j0(x) + special.bessel_j1(x) / x


def by_plain_autograd(f, x):
    x = x.clone().requires_grad_()
    return torch.autograd.grad(f(x).sum(), x)[0]


def replayed(f, x):
    jitted = ls.jit(f)
    jitted(x + 3)
    return jitted(x)


def in_a_branch(x):
    return ls.cond(x.sum() > 0, energy, torch.sum, (x,))


SLOPES = {
    "vmap_grad": lambda x: ls.vmap(ls.grad(energy))(x),
    "grad_vmap": lambda x: backward(ls.vmap(energy))(x),
    "jacfwd": lambda x: ls.jacfwd(energy)(x),
    "linearize": lambda x: ls.vmap(ls.linearize(energy, x)[1])(torch.eye(3, dtype=x.dtype)),
    "jit": lambda x: replayed(ls.grad(energy), x),
    "grad_jit": lambda x: ls.grad(ls.jit(energy))(x),
    "functionalize_grad": lambda x: ls.functionalize(ls.grad(energy))(x),
    "grad_functionalize": lambda x: ls.grad(ls.functionalize(energy))(x),
    "cond": lambda x: ls.vmap(ls.grad(in_a_branch))(x),
    "grad_vmap_cond": lambda x: backward(ls.vmap(in_a_branch))(x),
}
CURVATURES = {
    "hessian": lambda x: ls.hessian(energy)(x).diagonal(),
    "jit_hessian": lambda x: replayed(ls.hessian(energy), x).diagonal(),
    "laplacian": lambda x: ls.vmap(ls.laplacian(energy))(x),
    "autograd_grad": lambda x: by_plain_autograd(ls.grad(energy), x),
    "autograd_jit_grad": lambda x: by_plain_autograd(lambda x: replayed(ls.grad(energy), x), x),
    "autograd_jvp": lambda x: by_plain_autograd(forward(energy), x),
}


@pytest.mark.parametrize("how", [*SLOPES, *CURVATURES])
def test_with_other_transforms(how):
    x = torch.tensor([0.3, 1.0, 4.0], dtype=torch.float64)
    expected = energy_slope(x) if how in SLOPES else energy_curvature(x)
    assert_close((SLOPES | CURVATURES)[how](x), expected)
