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
