"""A placeholder's methods reach the session as they would by way of torch."""

import operator
from unittest import mock

import pytest
import torch
from torch.overrides import TorchFunctionMode

from layerstack import vmap
from layerstack.tracing.segments.shortcuts import OPERATORS
from tests.tracing.segments.programs import LATE, same_with_jit


class Listener(TorchFunctionMode):
    def __init__(self):
        self.heard = []

    def __torch_function__(self, func, types, args=(), kwargs=None):
        self.heard.append((func, *map(id, args)))
        return func(*args, **(kwargs or {}))


@pytest.mark.parametrize("name", OPERATORS)
def test_an_operator_is_passed_on_as_torch_names_it(name):
    x = torch.ones(2)
    args = (x,) if name == "__neg__" else (x, x.clone() if name == "__matmul__" else 2.5)
    with Listener() as listener:
        getattr(torch.Tensor, name)(*args)
    assert listener.heard == [(getattr(torch.Tensor, OPERATORS[name]), *map(id, args))]


@pytest.mark.parametrize("name", ["add", "sub", "mul", "truediv", "pow", "matmul", "mod", "lt"])
def test_a_plain_tensor_on_the_left_keeps_its_own_operator(name):
    tiny = torch.full((4,), 1e-39)  # Its reciprocal is infinite.

    def make(wrap):
        fast = wrap(vmap(lambda x: getattr(operator, name)(tiny, x.abs() * 0 + 1e-39)))
        return lambda i, x: fast(x)

    same_with_jit(make, replays=True, dtype=torch.float32)


@pytest.mark.parametrize("name", ["add", "sub", "mul"])
@pytest.mark.parametrize("left", [3, -1.5, 2j, torch.tensor(2.0), torch.ones(4).long()])
def test_a_placeholder_on_the_right_gives_what_its_tensor_does(name, left):
    def make(wrap):
        fast = wrap(vmap(lambda x: getattr(operator, name)(left, x.sin())))
        return lambda i, x: fast(x)

    same_with_jit(make, replays=True, dtype=torch.float32)


def test_an_operand_may_take_an_operator_over():
    class Doubler:
        def __rmul__(self, x):
            return x + x

    def make(wrap):
        fast = wrap(vmap(lambda x: x.sin() * Doubler()))
        return lambda i, x: fast(x)

    same_with_jit(make, replays=True)


def test_a_patched_method_and_a_users_mode_see_placeholders():
    def make(wrap):
        turn, listener = [0], Listener()

        def f(x):
            if turn[0] < LATE:
                return x.sin()
            with mock.patch.object(torch.Tensor, "sin", torch.Tensor.cos):
                x = x.sin()
            with listener:
                return x.exp()

        fast = wrap(vmap(f))
        return lambda i, x: (turn.insert(0, i), fast(x), len(listener.heard))[1:]

    same_with_jit(make)


def test_a_matrix_product_with_a_number_is_not_implemented():
    def make(wrap):
        fast = wrap(vmap(lambda x: x * 2 if x.__matmul__(2) is NotImplemented else x))
        return lambda i, x: fast(x)

    same_with_jit(make, replays=True)
