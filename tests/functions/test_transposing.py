"""Forward mode from a backward alone: right if that is linear, and refused if it is not."""

import gc

import numpy as np
import pytest
import torch
from torch.autograd.function import once_differentiable
from torch.testing import assert_close

from layerstack import UnsupportedError, jacfwd, jit, jvp, linearize, vmap, while_loop
from tests.functions.nestings import FORWARD, SECOND, check
from tests.functions.test_protocol import function, loops
from tests.oracles import rand

MATRIX = [[3.0, 0.5, 0.2], [0.5, 2.0, 0.3], [0.2, 0.3, 4.0]]


def conjugate_gradients(a, b, tolerance=0.0):
    x, residual, direction = torch.zeros_like(b), b, b
    for _ in range(3):
        if tolerance and residual.norm() < tolerance:
            break
        before = residual @ residual
        step = before / (direction @ a @ direction)
        x, residual = x + step * direction, residual - step * (a @ direction)
        direction = residual + residual @ residual / before * direction
    return x


def unbounded(a, b):
    """On a huge `b`, rounding may keep it from ever ending."""
    x = b * 0
    while abs(b - a @ x).max() > 1e-13:
        x = x + (b - a @ x) / 4
    return x


def by_while_loop(a, b):
    def unsolved(x):
        return (b - a @ x).norm() > 1e-12

    return while_loop(unsolved, lambda x: (x + (b - a @ x) / 4,), (b / 4,))[0]


SOLVERS = {
    "tolerance": lambda a, g: conjugate_gradients(a, g, 1e-12),
    "fixed steps": conjugate_gradients,
    "skips zero": lambda a, g: torch.linalg.solve(a, g) if g.any() else g,
    "normalises": lambda a, g: torch.linalg.solve(a, g / g.norm()) * g.norm(),
    "normalises by a number": lambda a, g: torch.linalg.solve(a, g / g.norm().item()) * g.norm(),
    "unbounded": unbounded,
    "while_loop": by_while_loop,
}


def solver(solve):
    return function(
        lambda ctx, b: torch.linalg.solve(b.new_tensor(MATRIX), b),
        lambda ctx, g: solve(g.new_tensor(MATRIX), g),
    )


def with_backward(backward):
    return function(lambda ctx, x: x * 1, lambda ctx, g: backward(g))


def by_linearize(f):
    return lambda x: vmap(linearize(f, x)[1], out_dims=1)(torch.eye(len(x), dtype=x.dtype))


@loops
@pytest.mark.parametrize("transform", [jacfwd, by_linearize, lambda f: jit(jacfwd(f))])
@pytest.mark.parametrize("name", SOLVERS)
def test_solver(name, transform):
    jacobian = transform(solver(SOLVERS[name]))
    for b in rand(2, 3):
        assert_close(jacobian(b), b.new_tensor(MATRIX).inverse())


@loops
@pytest.mark.parametrize("nesting", FORWARD | SECOND)
@pytest.mark.parametrize("name", ["skips zero", "while_loop"])
def test_solver_under_nestings(name, nesting):
    f, plain = solver(SOLVERS[name]), solver(torch.linalg.solve)
    check(nesting, lambda w, x: f(w * x).sin().sum(), lambda w, x: plain(w * x).sin().sum())


@loops
def test_solver_in_numpy_is_stopped_on_a_huge_cotangent():
    f = solver(lambda a, g: g.new_tensor(unbounded(a.cpu().numpy(), g.cpu().numpy())))
    assert_close(jacfwd(f)(b := rand(3)), b.new_tensor(MATRIX).inverse())


@loops
def test_solver_that_autograd_cannot_transpose():
    f = with_backward(lambda g: g.sign() * g.abs().max().item() * (g.abs() / g.abs().max()) / 2)
    assert_close(jacfwd(f)(rand(3)), torch.eye(3).double() / 2)


NONLINEAR = {
    "clamp": lambda g: g.clamp(-0.5, 0.5),
    "clamp at 100": lambda g: g.clamp(-100, 100),
    "clip by norm": lambda g: g * (100 / g.norm()).clamp(max=1),
    "clip in Python": lambda g: g * 100 / g.norm() if g.norm() > 100 else g,
    "clip in NumPy": lambda g: g.new_tensor(np.clip(g.double().cpu().numpy(), -100, 100)),
    "normalise": lambda g: g / g.norm(),
    "dead zone": lambda g: g * (g.abs() > 0.02),
    "relu": torch.relu,
    "sign": torch.sign,
    "square": lambda g: g * g,
    "largest only": lambda g: g * (g.abs() == g.abs().max()),
    "offset": lambda g: g + 0.1,
    "offset by a tensor": lambda g: g + g.new_ones(3),
    "offset by a mask": lambda g: g + g.new_ones(3, dtype=torch.bool),
    "offset in place": lambda g: torch.zeros_like(g).fill_(1).add_(g),
    "product in part of a constant": lambda g: (t := torch.ones_like(g), t[0].mul_(g[0]))[0],
    "constant": torch.ones_like,
    "in another Function": function(lambda ctx, g: g.tanh(), lambda ctx, g: g),
}


@loops
@pytest.mark.parametrize("dtype", [torch.float64, torch.float32, torch.bfloat16, torch.float16])
@pytest.mark.parametrize("name", NONLINEAR)
def test_nonlinear_backward_is_refused(name, dtype):
    with pytest.raises(UnsupportedError, match="not linear"):
        jacfwd(with_backward(NONLINEAR[name]))(rand(3).to(dtype))


@loops
@pytest.mark.parametrize(
    "transform", [by_linearize, lambda f: jit(jacfwd(f)), lambda f: jacfwd(vmap(f))]
)
@pytest.mark.parametrize("backward", [lambda g: g.clamp(-100, 100), lambda g: g + 1e-6])
@pytest.mark.parametrize("wrap", [lambda f: f, once_differentiable])
def test_nonlinear_backward_is_refused_everywhere(wrap, backward, transform):
    f = function(lambda ctx, x: x * 1, wrap(lambda ctx, g: backward(g)))
    with pytest.raises(UnsupportedError, match="not linear"):
        transform(f)(rand(3))


def test_garbage_collection_does_not_hide_a_dead_zone():
    def callback(phase, info):
        for _ in range(len(calls) % 7):
            pass
        calls.append(phase)

    calls, thresholds = [], gc.get_threshold()
    gc.callbacks.append(callback)
    gc.set_threshold(5, 10**6)
    try:
        with pytest.raises(UnsupportedError, match="not linear"):
            jacfwd(with_backward(NONLINEAR["dead zone"]))(rand(3))
    finally:
        gc.set_threshold(*thresholds)
        gc.callbacks.remove(callback)


def test_jvp_staticmethod_is_the_way_out():
    f = function(lambda ctx, x: x * 1, lambda ctx, g: g.clamp(-0.1, 0.1), jvp=lambda ctx, t: t)
    for transform in (jacfwd, by_linearize):
        assert_close(transform(f)(rand(3)), torch.eye(3).double())


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
@pytest.mark.parametrize("size", [1, 2, 5000])
@pytest.mark.parametrize(
    "linear",
    [
        lambda g: g - g.mean(),
        lambda g: g.nan_to_num(),
        lambda g: g.half().nan_to_num().to(g.dtype),
        lambda g: (g - g.mean()).nan_to_num() * 30,
        lambda g: torch.fft.fft(g.float()).real.to(g.dtype) / 64,
    ],
)
def test_rounding_is_not_taken_for_nonlinearity(linear, size, dtype):
    """Each of these maps is its own transpose."""
    x, v = rand(2, size).to(dtype)
    expected = linear(v)
    bound = 0.03 * float(expected.abs().max()) + 1e-6
    assert_close(jvp(with_backward(linear), (x,), (v,))[1], expected, rtol=0, atol=bound)


def test_plainly_linear_backward_runs_once():
    runs = []
    f = with_backward(lambda g: runs.append(1) or torch.zeros_like(g).add_(g.flip(0) * 2) - g / 2)
    jacfwd(f)(rand(3))
    assert len(runs) == 1


def test_backward_that_writes_what_was_saved():
    f = function(
        lambda ctx, x: ctx.save_for_backward(x.cos()) or x.sin(),
        lambda ctx, g: ctx.saved_tensors[0].mul_(g).nan_to_num(),
    )
    assert_close(jacfwd(f)(x := rand(3)), x.cos().diag())
