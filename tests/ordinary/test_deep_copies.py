"""A copy of a tensor keeps what torch's keeps."""

import copy
import pickle

import pytest
import torch
from torch import nn

import layerstack as ls
from tests.nestings import ALL, FUNCTIONAL, MAPPED, REVERSE, program

pytestmark = pytest.mark.filterwarnings("ignore::layerstack.RetraceWarning")


@program(ALL)
def test_a_deep_copy_has_its_own_grad_and_attributes(x):
    t = torch.ones(4, dtype=x.dtype, requires_grad=True)
    t.grad, t.scales = torch.full_like(t, 3.0), [5.0]
    twin = copy.deepcopy(t)
    t.grad.zero_()
    t.scales.clear()
    return x * twin.grad * twin.scales[0]


@program(MAPPED + FUNCTIONAL + REVERSE)
def test_the_grad_and_the_attributes_may_differ_between_examples(x):
    t = x.detach().clone()
    t.grad, t.other = t.sin(), t.cos()
    twin = copy.deepcopy(t)
    return x * twin.grad * twin.other


@program(ALL)
def test_a_shallow_copy_has_the_same_attributes(x):
    mapped, written = x.detach() * 0, torch.zeros(4, dtype=x.dtype)
    written += mapped
    mapped.scale, written.scale = 2.0, 3.0
    return x * copy.copy(mapped).scale * copy.copy(written).scale


@program(ALL)
def test_a_deep_copy_of_a_parameter_is_a_parameter_and_nothing_more(x):
    weight = nn.Parameter(x.detach() * 0 + 2)
    weight.scale = 3.0
    twin = copy.deepcopy(weight)
    assert isinstance(twin, nn.Parameter) and not hasattr(twin, "scale")
    return x * twin.detach()


class Tagged(torch.Tensor):
    pass


@program(ALL)
def test_a_pickle_keeps_the_subclass_and_the_attributes(x):
    plain = x.detach() * 0 + 2
    tagged = plain.as_subclass(Tagged)
    plain.scale, tagged.scale = 3.0, 5.0
    plain, tagged = (pickle.loads(pickle.dumps(each)) for each in (plain, tagged))
    assert isinstance(tagged, Tagged) and not isinstance(plain, Tagged)
    return x * plain * plain.scale * tagged.scale


def _pickled(x):
    return pickle.loads(pickle.dumps(x))


@pytest.mark.parametrize("duplicate", [copy.copy, copy.deepcopy, _pickled])
def test_attributes_are_copied_in_a_call_that_began_as_a_replay(duplicate):
    def f(x):
        y = x.detach() * 2
        y.gain = 3.0
        return (x * duplicate(y).gain).sum()

    fast = ls.jit(ls.grad(f))
    assert {fast(torch.ones(())).item() for _ in range(4)} == {3.0}


def test_a_pickle_keeps_the_flag_and_a_lazy_conjugation():
    def f(x):
        assert _pickled(nn.Parameter(x.detach())).requires_grad
        return (_pickled(torch.complex(x.detach(), x.detach()).conj()).imag * x).sum()

    assert ls.grad(f)(torch.ones(2)).tolist() == [-1.0, -1.0]
