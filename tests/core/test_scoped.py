"""The library's context variables leave those of the user's alone."""

from contextvars import ContextVar, copy_context

import pytest
import torch
from torch.testing import assert_close

import layerstack as ls
from layerstack.core.scoped import with_value
from tests.oracles import plain_grad, rand

CALLS = ContextVar("calls", default=0)


class Counting(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x * 1

    @staticmethod
    def backward(ctx, g):
        CALLS.set(CALLS.get() + 1)
        return g * CALLS.get()


def test_what_a_backward_sets_stays_set():
    def f(x):
        return Counting.apply(Counting.apply(x)).sum()

    x = rand(3).cpu()
    assert_close(copy_context().run(ls.grad(f), x), copy_context().run(plain_grad, f, x))


def test_an_exception_leaves_the_context_as_it_was():
    before = copy_context()
    with pytest.raises(ZeroDivisionError):
        with_value(CALLS, 1, lambda: 1 / (CALLS.get() - 1))
    assert copy_context() == before


@pytest.mark.parametrize("wrap", [ls.jit, lambda f: f], ids=["jit", "plain"])
def test_nested_functions_share_the_users_variables_on_every_call(wrap):
    def inner(x):
        CALLS.set(CALLS.get() * 3)
        return x.sum()

    def outer(x):
        CALLS.set(2)
        return ls.grad(inner)(x) * CALLS.get()

    f = wrap(ls.vmap(outer))
    assert {copy_context().run(f, torch.ones(1)).item() for _ in range(12)} == {6.0}


def test_a_backward_runs_in_the_callers_thread_and_context_after_a_miss():
    @ls.jit
    def count(x, n):
        def f(x):
            for _ in range(n):
                x = Counting.apply(x).sin()
            return x.sum()

        CALLS.set(0)
        ls.grad(f)(x)
        return CALLS.get()

    lengths = [1, 1, 1, 2, 2]
    assert [copy_context().run(count, rand(3).cpu(), n) for n in lengths] == lengths
