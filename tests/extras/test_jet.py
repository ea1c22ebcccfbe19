import gc
import math

import pytest
import torch
from torch import nn
from torch.testing import assert_close

import layerstack as ls
from layerstack.core.ops import op_of
from layerstack.extras.families import SAFE_TO_OPEN
from layerstack.extras.series import SLOPES
from layerstack.rules.plans import plan_for
from tests.extras.test_laplacian import MODULES, PROGRAMS, wave
from tests.oracles import DoubledSlope, OpLog, central_difference, loop, plain_grad, rand
from tests.tracing.counting import misses_of


def by_jvp(f, x, series):
    """Differentiate along the polynomial that has these derivatives."""

    def along(t):
        return f(
            x + sum(v * math.prod([t] * k) / math.factorial(k) for k, v in enumerate(series, 1))
        )

    t, terms = x.new_zeros(()), []
    for _ in series:
        along = lambda t, g=along: ls.jvp(g, (t,), (torch.ones_like(t),))[1]  # noqa: E731
        terms.append(along(t))
    return f(x), terms


def check(f, x, order=3):
    series = [torch.randn_like(x) for _ in range(order)]
    assert_close(ls.jet(f, (x,), (series,)), by_jvp(f, x, series))


@pytest.mark.parametrize("name", PROGRAMS)
def test_jet_equals_nested_jvp(name):
    check(PROGRAMS[name], rand(2, 3))


@pytest.mark.parametrize("name", MODULES)
def test_jet_of_a_module(name):
    build, shape = MODULES[name]
    check(nn.Sequential(nn.Linear(2, 2), nn.Tanh(), build()).double(), rand(*shape))


@pytest.mark.parametrize("op", SLOPES, ids=str)
def test_each_slope(op):
    options = [2.5] if "pow" in str(op) else []
    check(lambda x: op(x, *options), torch.rand(3).double() * 0.8 + 0.1 + ("acosh" in str(op)))


@pytest.mark.parametrize("exponent", [0, 1, 2, 3.0, 3.5, True])
def test_powers_of_zero(exponent):
    check(lambda x: x**exponent, torch.tensor([0.0, 2.0]).double())


@pytest.mark.parametrize("f", [nn.LogSigmoid(), nn.SiLU(), nn.Softplus(), nn.ELU(), torch.abs])
def test_at_zero(f):
    check(f, torch.zeros(2).double())


def test_a_high_order():
    x = rand(2)
    _, terms = ls.jet(lambda x: (2 * x).exp() * x.cos(), (x,), ([x * 0 + 1] + [x * 0] * 24,))
    assert_close(terms[-1], ((2 + 1j) ** 25 * ((2 + 1j) * x).exp()).real)


@pytest.mark.parametrize("activation", [nn.Tanh, nn.GELU, nn.SiLU, nn.ReLU, lambda: nn.Softmax(0)])
def test_the_work_is_quadratic_in_the_order(activation):
    model, x = nn.Sequential(nn.Linear(2, 2), activation(), nn.LayerNorm(2)), torch.randn(2)

    def count(order):
        with OpLog() as log:
            ls.jet(model, (x,), ([x] * order,))
        return len(log.ops)

    assert count(16) < 4 * count(8)


@pytest.mark.parametrize("name", sorted(SAFE_TO_OPEN))
def test_the_ops_that_are_opened_have_a_decomposition(name):
    assert "decomposition" in [
        kind for kind, _ in plan_for(op_of(getattr(torch.ops.aten, name).default))
    ]


def test_containers_and_several_arguments():
    def f(first, second):
        return {"y": first["a"].sin() * second, "n": 1, "index": second.argmax()}

    x, series = rand(2, 3), [rand(2, 3), rand(2, 3)]
    output, terms = ls.jet(
        f, ({"a": x[0]}, x[1]), ([{"a": v[0]} for v in series], [v[1] for v in series])
    )
    expected = by_jvp(lambda x: x[0].sin() * x[1], x, series)
    assert_close((output["y"], [term["y"] for term in terms]), expected)
    assert (output["n"], terms[1]["n"], terms[1]["index"]) == (1, None, 0)


def test_complex_and_low_precision_inputs():
    z, v = torch.randn(2, 3, dtype=torch.complex128)
    _, terms = ls.jet(lambda z: z.exp() / z.conj(), (z,), ([v, 0 * v],))
    assert_close(
        terms,
        by_jvp(
            lambda x: (z + x * v).exp() / (z + x * v).conj(),
            z.real * 0,
            [v.real * 0 + 1, v.real * 0],
        )[1],
    )
    x = torch.randn(3).bfloat16()
    assert {t.dtype for t in ls.jet(lambda x: x.tanh() * x, (x,), ([x] * 3,))[1]} == {x.dtype}


def test_a_function_keeps_its_backward():
    check(lambda x: DoubledSlope.apply(x * x), rand(2))


def test_a_random_mask_is_drawn_once():
    x = rand(16)
    y, terms = ls.jet(lambda x: torch.native_dropout(x, 0.5, True)[0], (x,), ([x] * 3,))
    assert_close(terms, [y] * 3)


def third(x, w):
    return ls.jet(lambda x: wave(x, w), (x,), ([x.cos(), x, x * x],))[1][-1]


def expected_third(x, w):
    return by_jvp(lambda x: wave(x, w), x, [x.cos(), x, x * x])[1][-1]


def test_jet_under_other_transforms():
    xs, ws, v = rand(2, 3), rand(2, 3, 3), rand(3, 3)
    x, w = xs[0], ws[0]
    assert_close(ls.vmap(third)(xs, ws), loop(expected_third, xs, ws))
    slope = central_difference(lambda w: expected_third(x, w), w, v)
    gradients = ls.grad(third, 1)(x, w), plain_grad(lambda w: third(x, w), w)
    slopes = ls.jvp(lambda w: third(x, w), (w,), (v,))[1], *((g * v).sum() for g in gradients)
    assert_close(slopes, (slope,) * 3, rtol=1e-5, atol=1e-6)


@pytest.mark.parametrize(
    "inner",
    [
        ls.grad,
        ls.laplacian,
        ls.jit,
        lambda f: lambda x: ls.vmap(f)(torch.stack([x, 2 * x])),
        lambda f: lambda x: ls.jet(f, (x,), ([x, x],))[1][-1],
    ],
)
def test_jet_of_other_transforms(inner):
    w = rand(3, 3)
    check(inner(lambda x: wave(x, w)), rand(3), order=2)


@pytest.mark.parametrize("pure", [False, True])
def test_jet_is_replayed(pure):
    fast = ls.jit(third, pure=pure)
    fast(rand(3), rand(3, 3)), fast(rand(3), rand(3, 3))
    x, w = rand(3), rand(3, 3)
    result, misses = misses_of(lambda: fast(x, w))
    assert_close(result, expected_third(x, w))
    assert not misses


def test_no_cycle_keeps_a_tensor():
    x = rand(7, 11)
    ls.jet(torch.sin, (x,), ([x] * 3,))
    gc.collect()
    try:
        gc.set_debug(gc.DEBUG_SAVEALL)
        ls.jet(lambda x: x.sin().tanh().erf(), (x,), ([x] * 3,))
        gc.collect()
        assert not [each for each in gc.garbage if type(each) is torch.Tensor]
    finally:
        gc.set_debug(0)
        gc.garbage.clear()


X = torch.ones(2)


@pytest.mark.parametrize(
    ("primals", "series"),
    [
        (X, ([X],)),
        ((), ()),
        ((X,), (X,)),
        ((X,), [X, X]),
        ((X,), ([],)),
        ((X, X), ([X], [X, X])),
        ((X,), ([X, X[0]],)),
        ((X,), ([X, None],)),
        ((X,), ([X.long()],)),
        ((X.long(),), ([X],)),
        ((1.0,), ([1.0],)),
    ],
)
def test_bad_arguments(primals, series):
    with pytest.raises(ls.LayerstackError, match="jet"):
        ls.jet(torch.sin, primals, series)
