"""Long runs, deep nests and large inputs. Work is counted in calls, never timed."""

import contextlib
import gc
import sys

import pytest
import torch
from torch.testing import assert_close

import layerstack
from layerstack import functionalize, grad, hessian, jacrev, jvp, vjp, vmap
from tests.oracles import peak_bytes, rand
from tests.tracing.counting import pure_jit


def python_calls(run):
    run()  # Anything that is loaded or cached once.
    count = 0

    def profile(frame, event, arg):
        nonlocal count
        count += 1

    sys.setprofile(profile)
    try:
        run()
    finally:
        sys.setprofile(None)
    return count


def f(x):
    y = torch.zeros(2, dtype=x.dtype)
    y[0] = x.sin().sum()
    return (y * x).sum()


def failing(x):
    with contextlib.suppress(layerstack.DivergenceError):
        vmap(grad(lambda x: f(x) if x[0] > 0 else x.sum()))(torch.stack([x, -x]))


@layerstack.set_replay(False)  # A recording is garbage that only the collector frees.
def test_5000_calls_with_the_collector_off_leave_nothing():
    x, xs, jitted = rand(2), rand(3, 2), layerstack.jit(vmap(grad(f)))
    programs = [
        (1000, lambda: vmap(grad(f))(xs)),
        (1000, lambda: jvp(functionalize(f), (x,), (x,))),
        (1000, lambda: vjp(f, x)[1](x[0])),
        (1700, lambda: jitted(xs)),
        (100, lambda: hessian(f, chunk_size=1)(x)),
        (100, lambda: vmap(lambda x: x if x[0] > 0 else -x, divergence="split")(xs)),
        (100, lambda: failing(x)),
    ]

    def census():
        objects = gc.get_objects()
        return sum(issubclass(type(each), torch.Tensor) for each in objects), len(objects)

    for _, program in 3 * programs:
        program()
    gc.collect()
    gc.disable()
    try:
        tensors, objects = census()
        for count, program in programs:
            for _ in range(count):
                program()
        assert census()[0] == tensors
        assert census()[1] < objects + 500
    finally:
        gc.enable()


def test_a_jacobians_peak_memory_is_bounded_by_the_chunk():
    x = torch.randn(64, device="cpu")

    def peak(jacobian, chunk_size):
        transformed = jacobian(lambda x: x.outer(x).sin().sum(0), chunk_size=chunk_size)
        return peak_bytes(lambda: transformed(x))

    for jacobian in (jacrev, layerstack.jacfwd):
        assert peak(jacobian, 4) < peak(jacobian, None) / 8


NESTS = {
    "vmap": lambda g: lambda x: vmap(g)(x[None])[0],
    "functionalize": functionalize,
    # Each level runs the inner ones and differentiates only its own product.
    "grad": lambda g: lambda x: grad(lambda a: a * g(x))(x),
    "jvp": lambda g: lambda x: jvp(lambda a: a * g(x), (x,), (torch.ones_like(x),))[1],
}


def nest(names, depth):
    g = torch.sin
    for level in range(depth):
        g = NESTS[names[level % len(names)]](g)
    return g


@pytest.mark.parametrize("names", [*([name] for name in NESTS), list(NESTS)], ids="-".join)
def test_sixteen_layers_work_in_polynomial_time(names):
    x = rand()
    assert_close(nest(names, 16)(x), x.sin())
    eight, sixteen = (python_calls(lambda depth=depth: nest(names, depth)(x)) for depth in (8, 16))
    assert sixteen < 8 * eight


def test_the_depth_limit_is_a_clear_error():
    x = rand()
    assert_close(nest(list(NESTS), 32)(x), x.sin())
    with pytest.raises(layerstack.UnsupportedError, match="32 layers"):
        nest(list(NESTS), 33)(x)


@pytest.mark.parametrize("transform", [vmap, grad, functionalize, jacrev, "jit"])
def test_a_cyclic_container_is_a_clear_error(transform):
    transform = pure_jit if transform == "jit" else transform
    cycle = [rand(2)]
    cycle += [{"a": cycle, "b": cycle}]
    with pytest.raises(ValueError, match="contains itself"):
        transform(lambda c: c[0].sum())(cycle)
    with pytest.raises(ValueError, match="contains itself"):
        transform(lambda x: cycle)(rand(2))


def test_a_cyclic_container_may_be_passed_through():
    x, cycle = rand(), []
    cycle.append(cycle)
    assert_close(vmap(grad(lambda x, c: x * len(c)), (0, None))(x[None], cycle), x.new_ones(1))


def many_ops(n):
    def chain(x):
        total = torch.zeros(3, dtype=x.dtype)
        for i in range(n):
            total[i % 3] += x.sin().sum()
        return total.sum()

    return lambda: vmap(grad(chain))(rand(2, 3))


def many_leaves(n):
    tree = {i: rand(2, 3) for i in range(n)}
    return lambda: vmap(
        grad(lambda t: sum((x * torch.zeros(3).add_(x)).sum() for x in t.values()))
    )(tree)


def many_lanes(n):
    return lambda: vmap(grad(f), chunk_size=2)(rand(n, 2))


@pytest.mark.parametrize("program", [many_ops, many_leaves, many_lanes])
def test_ten_times_the_size_is_ten_times_the_work(program):
    assert python_calls(program(200)) < 11 * python_calls(program(20))
