"""Torch still says what the code that catches its errors listens for."""

import pytest
import torch
from torch.autograd import forward_ad

from layerstack import private
from layerstack.private import TorchMessage


def forward_mode_of_zeta():
    with forward_ad.dual_level():
        torch.special.zeta(forward_ad.make_dual(torch.ones(1) + 1, torch.ones(1)), 2)


def pointer_of_a_wrapper():
    private.forbid_pointer(tensor := torch.ones(1))
    tensor.data_ptr()


def leaf():
    return torch.ones((), requires_grad=True)


PROVOKING = {
    TorchMessage.NO_FORWARD_FORMULA: [forward_mode_of_zeta],
    TorchMessage.NO_BACKWARD_FORMULA: [lambda: torch.special.zeta(leaf() + 1, 2).backward()],
    TorchMessage.NOT_RECORDED: [
        lambda: torch.ones(()).backward(),
        lambda: torch.autograd.grad(leaf() * 2, torch.ones(())),
    ],
    TorchMessage.NO_POINTER: [pointer_of_a_wrapper],
}


@pytest.mark.parametrize("message", TorchMessage)
def test_torch_raises_it_and_no_other_matches(message):
    for provoke in PROVOKING[message]:
        with pytest.raises(RuntimeError) as caught:
            provoke()
        assert [each for each in TorchMessage if each.is_in(caught.value)] == [message]
