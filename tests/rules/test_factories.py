import pytest
import torch

from layerstack import vmap
from tests.rules.looping import batchings, check_rule, lane
from tests.rules.samples import cases


@cases(
    zeros_like=(lambda x: torch.zeros_like(x).add_(x), (3,)),
    full_like=(lambda x: torch.full_like(x, 2, dtype=torch.float32).mul_(x), ()),
    new_ones=(lambda x: x.new_ones(2, 3).mul_(x), (3,)),
    new_empty_strided=(lambda x: x.new_empty_strided((2, 3), (1, 4)).copy_(x), (3,)),
    to=(lambda x: x.to(torch.int32), (3,)),
    channels_last=(lambda x: x.contiguous(memory_format=torch.channels_last), (2, 3, 2, 2)),
    linspace=(lambda start, end: torch.linspace(start, end, 5), (), ()),
    linspace_of_integers=(lambda end: torch.linspace(-2.5, 9 * end, 4, dtype=torch.int64), ()),
    logspace=(lambda start: torch.logspace(start, 1, 3, base=2), ()),
    is_same_size=(lambda x, y: x * x.is_same_size(y), (3,), (3,)),
)
def test_vmap_equals_the_loop(function, makers):
    check_rule(function, makers)


@pytest.mark.parametrize("make", [torch.clone, torch.empty_like, torch.zeros_like])
@pytest.mark.parametrize(
    ("memory_format", "shape"),
    [
        (torch.preserve_format, (2, 3, 4)),
        (torch.contiguous_format, (2, 3, 4)),
        (torch.channels_last, (2, 3, 4, 2)),
        (torch.channels_last_3d, (2, 3, 4, 2, 2)),
    ],
)
def test_a_memory_format_applies_to_each_example(make, memory_format, shape):
    def strides(x):
        return torch.tensor(make(x.transpose(0, 2), memory_format=memory_format).stride())

    for args, in_dims in batchings([shape], 3):
        assert torch.equal(vmap(strides, in_dims)(*args)[0], strides(*lane(args, in_dims, 0)))
