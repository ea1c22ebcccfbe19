"""Values that Python reads."""

import pytest
import torch
from torch import nn
from torch.testing import assert_close

from layerstack import DivergenceError, grad, jit, vmap
from tests.oracles import loop, rand
from tests.tracing.counting import Counted, pure_jit

pytestmark = pytest.mark.filterwarnings("ignore::layerstack.RetraceWarning")

READS = {
    "truth": lambda x: x.sin() if x.sum() > 0 else x.cos(),
    "truth of a number": lambda x: x.sin() if x.relu().sum() else x.cos(),
    "item": lambda x: x * (x > 0).sum().item(),
    "slice": lambda x: x[: (x > 0).sum()] * 2,
    "mask": lambda x: x[x > 0] / len(x[x > 0]),
    "nonzero": lambda x: x + x.relu().nonzero().shape[0],
    "unique": lambda x: x.clamp(min=0).unique().mean() * len(x.clamp(min=0).unique()),
    "tolist": lambda x: x * sum((x > 0).tolist()),
    "equal": lambda x: x + torch.equal(x, x.abs()),
    "allclose": lambda x: x + torch.allclose(x, x.abs()),
    "one_hot": lambda x: nn.functional.one_hot((x > 0).long()) * x[:, None],
    "tensor of tensors": lambda x: x.sum() + torch.tensor([x[0].sign(), x[1].sign()]),
    "split": lambda x: torch.tensor_split(x, (x > 0).sum()[None].cpu())[0].sum(),
    "under grad": grad(lambda x: x.square().sum() if x[0] > 0 else x.exp().sum()),
}


@pytest.mark.parametrize("name", READS)
def test_each_path_is_traced_once(name):
    counted = Counted(READS[name])
    for sign in (1, -1, 1, -1, -1):
        x = sign * (rand(3).abs() + 0.1)
        assert_close(counted(x), READS[name](x))
    assert counted.runs <= 2


def test_a_loop_on_a_value_has_a_trace_for_each_trip_count():
    def halve(x):
        while x.abs().max() > 1:
            x = x / 2
        return x

    counted = Counted(halve)
    for size in (3.0, 12.0, 0.5, 13.0, 3.5, 0.7):
        assert_close(counted(torch.tensor([size])), halve(torch.tensor([size])))
    assert counted.runs == 3


def test_nan_is_equal_to_itself_and_the_zeros_differ():
    counted = Counted(lambda x: 1 / (torch.ones(()) * x.item()))
    for value in (float("nan"), 0.0, -0.0) * 2:
        assert_close(counted(torch.tensor(value)), 1 / torch.tensor(value), equal_nan=True)
    assert counted.runs == 3


def test_lanes_that_cease_to_agree_raise():
    fast = pure_jit(vmap(lambda x: x * 2 if x > 0 else x))
    assert_close(fast(torch.tensor([1.0, 2.0])), torch.tensor([2.0, 4.0]))
    with pytest.raises(DivergenceError):
        fast(torch.tensor([1.0, -2.0]))


def test_lanes_that_split_in_another_way_are_traced_again():
    def f(x):
        return x * 2 if x > 0 else x.exp()

    fast = pure_jit(vmap(f, divergence="split"))
    for x in ([1.0, -2.0, 3.0], [2.0, -1.0, 1.0], [-1.0, -2.0, 3.0]):
        assert_close(fast(torch.tensor(x)), loop(f, torch.tensor(x)))


def test_packed_sequences_follow_their_lengths():
    rnn, x = nn.GRU(2, 2).requires_grad_(False), torch.randn(3, 2, 2)

    def f(x, lengths):
        packed = nn.utils.rnn.pack_padded_sequence(x, lengths)
        return nn.utils.rnn.pad_packed_sequence(rnn(packed)[0])[0]

    fast = pure_jit(f)
    for lengths in ([3, 1], [2, 2], [3, 1]):
        lengths = torch.tensor(lengths, device="cpu")
        assert_close(fast(x, lengths), f(x, lengths))


def test_a_failed_guard_repeats_no_write_and_no_draw():
    def run(wrap):
        torch.manual_seed(0)
        generator = torch.Generator(torch.get_default_device()).manual_seed(1)
        count, results = torch.zeros(()), []

        @wrap
        def f(x):
            count.add_(1)
            x[1:].mul_(2)
            noise = torch.rand(3) + torch.rand(3, generator=generator)
            return noise + torch.rand(3) if x.sum() > 0 else noise * count.add_(10)

        for sign in (1.0, -1.0, 1.0, -1.0, -1.0):
            x = torch.full((3,), sign)
            results += [f(x), x]
        return results, count, torch.rand(1), torch.rand(1, generator=generator)

    assert_close(run(jit), run(lambda f: f))


def test_a_write_that_is_undone_leaves_the_right_gradient():
    def f(x):
        x.mul_(x.detach().abs() + 1)
        return x.sin() if x.sum() > 0 else x.cos()

    def gradient(f, value):
        leaf = torch.full((2,), value, requires_grad=True)
        return torch.autograd.grad(f(leaf * 1).sum(), leaf)

    fast = pure_jit(f)
    for value in (1.0, -1.0, 2.0, -2.0):
        assert_close(gradient(fast, value), gradient(f, value))
