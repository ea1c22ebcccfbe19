"""Whatever stops a transform, and wherever, the thread is left as it was."""

import contextlib
import gc
import itertools
import random
import signal
import sys
import time

import pytest
import torch
from torch import nn
from torch.testing import assert_close
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.checkpoint import checkpoint

import layerstack
from layerstack import functional_call, functionalize, grad, jvp, vmap
from tests.oracles import rand, thread_state


class Square(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(x)
        return x * x

    @staticmethod
    def backward(ctx, g):
        return 2 * g * ctx.saved_tensors[0]


def body(x):
    y = torch.zeros(2, dtype=x.dtype)
    y[0] += Square.apply(x).sum()
    return (y * x.sin()).sum()


def nested(xs):
    return vmap(lambda x: jvp(grad(functionalize(body)), (x,), (x,))[1])(xs)


def checkpointed(xs):
    return grad(lambda xs: vmap(lambda x: checkpoint(body, x, use_reentrant=False))(xs).sum())(xs)


def traced(xs):
    return layerstack.jit(vmap(grad(body)))(xs)


programs = pytest.mark.parametrize("program", [nested, checkpointed, traced])


class Fault(Exception):
    pass


class FailAt(TorchDispatchMode):
    """Raises from the kernel of the nth op: inside a rule, a backward pass or a trace."""

    def __init__(self, n):
        super().__init__()
        self.left = n

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        self.left -= 1
        if self.left == -1:
            raise Fault
        return func(*args, **(kwargs or {}))


@programs
def test_a_fault_at_any_op_leaves_no_state(program):
    xs = rand(3, 2)
    want, before = program(xs), thread_state()
    for n in itertools.count():
        mode = FailAt(n)
        try:
            with mode:
                got = program(xs)
        except Fault:
            assert thread_state() == before
            continue
        assert_close(got, want)  # A fault may be survived, but must not change the answer.
        if mode.left >= 0:
            break
    assert n > 10


def interruptible(run):
    try:
        run()
    except KeyboardInterrupt:
        pass
    except RuntimeError as error:  # How native `apply` reports an interrupted attribute lookup.
        if "autograd.Function is missing" not in str(error):
            raise


def interrupted_at(n, run):
    """Raise KeyboardInterrupt where Python would deliver it: as the nth function starts."""
    count = itertools.count()

    def trace(frame, event, arg):
        # Torch's own context managers are not ours to make atomic.
        if "layerstack" in frame.f_globals.get("__name__", "") and next(count) == n:
            raise KeyboardInterrupt

    try:
        sys.settrace(trace)
        interruptible(run)
    finally:
        sys.settrace(None)
    return next(count)


@pytest.mark.filterwarnings("ignore::pytest.PytestUnraisableExceptionWarning")
@programs
def test_an_interrupt_in_any_function_leaves_no_state(program):
    xs = rand(3, 2)
    want, before = program(xs), thread_state()
    calls = interrupted_at(-1, lambda: program(xs))
    ends = [*range(60), *range(calls - 60, calls)]  # Where layers come and go.
    for n in [*ends, *random.Random(0).sample(range(calls), 120)]:
        interrupted_at(n, lambda: program(xs))
        assert thread_state() == before, f"interrupted in call {n} of {calls}"
    assert_close(program(xs), want)


def interrupted_after(name, n, run):
    """Raise KeyboardInterrupt as a native function returns for the nth time."""
    count = itertools.count()

    def profile(frame, event, function):
        if event == "c_return" and function.__name__ == name and next(count) == n:
            raise KeyboardInterrupt

    try:
        sys.setprofile(profile)
        interruptible(run)
    finally:
        sys.setprofile(None)
    return next(count) > n


@pytest.mark.parametrize("native", ["_enter_dual_level", "_exit_dual_level"])
def test_an_interrupt_as_the_dual_level_changes_leaves_it_closed(native):
    xs = rand(3, 2)
    want, before = nested(xs), thread_state()
    assert interrupted_after(native, 0, lambda: nested(xs))
    assert thread_state() == before
    assert_close(nested(xs), want)


@pytest.mark.skipif(not hasattr(signal, "setitimer"), reason="needs POSIX timers")
@pytest.mark.filterwarnings("ignore::pytest.PytestUnraisableExceptionWarning")
def test_signals_at_random_moments_leave_no_state():
    net, xs, moments = (
        nn.Sequential(nn.Linear(2, 2), nn.Tanh()).double(),
        rand(3, 2),
        random.Random(0),
    )
    params = dict(net.named_parameters())

    def program():
        def loss(p, x):
            return functional_call(net, p, x).sum()

        return nested(xs), vmap(grad(loss), (None, 0))({k: 2 * p for k, p in params.items()}, xs)

    want, before = program(), thread_state()
    start = time.perf_counter()
    program()
    duration = time.perf_counter() - start

    def timed():
        signal.setitimer(signal.ITIMER_REAL, moments.uniform(1e-5, duration))
        program()
        signal.setitimer(signal.ITIMER_REAL, 0)

    previous = signal.signal(signal.SIGALRM, signal.default_int_handler)
    try:
        for _ in range(150):
            interruptible(timed)
            assert thread_state() == before
            assert all(p is params[name] for name, p in net.named_parameters())
    finally:
        signal.setitimer(signal.ITIMER_REAL, 0)
        signal.signal(signal.SIGALRM, previous)
    assert_close(program(), want)


@pytest.mark.parametrize("wrap", [lambda f: f, layerstack.jit])
@pytest.mark.parametrize("is_inside", [False, True])
def test_an_interrupt_while_torch_has_lifted_our_mode_leaves_no_state(wrap, is_inside):
    """Torch lifts it in a generator, which puts it back when it is freed, however late."""

    def interrupt(frame, event, arg):
        is_lifted = event == "c_return" and arg is next and frame.f_code is entering
        if is_lifted and frame.f_locals["self"].gen.__name__ == "_pop_mode_temporarily":
            raise KeyboardInterrupt

    def softened(x):
        sys.setprofile(interrupt)
        try:
            return nn.functional.softmax(x, 0)
        finally:
            sys.setprofile(None)

    def f(xs):
        ys = vmap(softened if is_inside else torch.sin)(xs)
        return ys if is_inside else softened(ys)

    entering, before = contextlib._GeneratorContextManager.__enter__.__code__, thread_state()
    with contextlib.suppress(KeyboardInterrupt):
        wrap(f)(rand(3, 2))
    gc.collect()
    assert thread_state() == before
