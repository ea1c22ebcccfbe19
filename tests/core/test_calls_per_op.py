"""The common op must not pay for the rare ones. This counts calls, and times nothing."""

import sys

import pytest
import torch

import layerstack as ls

PACKAGE = ls.__path__[0]


def calls_in_package(run):
    count, profiler = 0, sys.getprofile()

    def note(frame, event, arg):
        nonlocal count
        count += event == "call" and frame.f_code.co_filename.startswith(PACKAGE)

    sys.setprofile(note)
    try:
        run()
    finally:
        sys.setprofile(profiler)
    return count


@pytest.mark.parametrize(
    ("transform", "op", "most"),
    [
        (ls.vmap, torch.sin, 13),
        (ls.grad, torch.sin, 45),
        (lambda f: ls.vmap(ls.grad(f)), torch.sin, 70),
        (lambda f: lambda x: ls.jvp(f, (x,), (x,)), lambda x: x @ torch.eye(3), 125),
        (ls.functionalize, torch.sin, 82),
    ],
    ids=["vmap", "grad", "vmap(grad)", "jvp", "functionalize"],
)
def test_python_calls_for_one_more_op(transform, op, most):
    def count(length):
        def f(x):
            for _ in range(length):
                x = op(x)
            return x.sum()

        return calls_in_package(lambda: transform(f)(torch.ones(3, 3)))

    count(2)  # The first call fills caches.
    assert 0 < (count(12) - count(2)) / 10 <= most
