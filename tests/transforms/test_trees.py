"""Arguments that are only passed on may be written in any container that a transform can open."""

import collections
import dataclasses
from types import SimpleNamespace

import pytest
import torch
from torch.testing import assert_close
from torch.utils import _pytree

import layerstack as ls
from tests.oracles import rand


@dataclasses.dataclass(slots=True)
class Scratch:
    buffer: torch.Tensor
    parent: object = None


class Registered:
    def __init__(self, buffer):
        self.buffer = buffer

    def flatten(self):
        if self.buffer is None:
            raise ValueError("it is empty")
        return [self.buffer], None


_pytree.register_pytree_node(Registered, Registered.flatten, lambda xs, _: Registered(*xs))


HOLDERS = {
    "dataclass": Scratch,
    "namespace": lambda buffer: SimpleNamespace(buffer=buffer),
    "user dict": lambda buffer: collections.UserDict(buffer=buffer),
    "registered": Registered,
}
TRANSFORMS = [ls.grad, ls.jacrev, ls.jacfwd, lambda f: ls.jit(ls.grad(f))]


@pytest.mark.filterwarnings("ignore::layerstack.RetraceWarning")
@pytest.mark.parametrize("transform", TRANSFORMS)
@pytest.mark.parametrize("holder", HOLDERS.values(), ids=HOLDERS)
def test_a_differentiated_value_may_be_written_into_another_argument(holder, transform):
    def f(x, held):
        buffer = held["buffer"] if isinstance(held, collections.UserDict) else held.buffer
        return buffer.copy_(x.sin()).sum()

    transformed = transform(f)
    for _ in range(3):
        x, buffer = rand(3), rand(3)
        assert_close(transformed(x, holder(buffer)), x.cos())
        assert_close(buffer, x.sin())


def test_an_argument_that_cannot_be_opened_is_passed_on():
    x = rand(3)
    assert_close(ls.grad(lambda x, _: x.sin().sum())(x, Registered(None)), x.cos())


def test_a_tensor_is_found_in_a_record_that_contains_itself():
    x, scratch = rand(3), Scratch(rand(3))
    scratch.parent = [scratch]
    assert_close(ls.grad(lambda x, s: s.buffer.copy_(x.sin()).sum())(x, scratch), x.cos())
