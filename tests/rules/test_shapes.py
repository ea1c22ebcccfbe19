import torch
import torch.nn.functional as F

from tests.rules.looping import check_refused_like_one_example, check_rule
from tests.rules.samples import cases, ints, real

aten = torch.ops.aten


def flat_pixels(images):
    """Only images that are laid out channels-last allow this view."""
    return images.movedim(1, -1).view(-1)


@cases(
    stack=(lambda x, y: torch.stack([x, y], -1), (3,), (3,)),
    stack_scalars=(lambda x, y: torch.stack([x, y]), (), real(dtype=torch.float32)),
    cat=(lambda x, y: torch.cat([x, y], -1), (3, 1), (3, 2)),
    cat_empty_vector=(lambda x, y: torch.cat([x, y], 1), (0,), real(3, 2, dtype=torch.float32)),
    cat_only_empty_vectors=(lambda x: torch.cat([x, x], 1), (0,)),
    cat_then_view=(lambda x: torch.cat([x.permute(2, 0, 1)] * 2).view(-1), (2, 2, 3)),
    pad_then_view=(lambda x: F.pad(x.permute(2, 0, 1), (1, 1)).view(-1), (2, 2, 3)),
    cat_channels_last=(lambda x: flat_pixels(torch.cat([x.movedim(-1, 1)] * 2, 1)), (2, 2, 2, 3)),
    pad_channels_last=(lambda x: flat_pixels(F.pad(x.movedim(-1, 1), (1, 1))), (2, 2, 2, 3)),
    block_diag=(torch.block_diag, (2, 3), ints(0, 5, 2), ()),
    flip=(lambda x: x.flip(0, -1), (3, 2, 3)),
    flip_scalar=(lambda x: x.flip(0), ()),
    roll=(lambda x: x.roll((1, -1), (0, -1)), (3, 3)),
    roll_flat=(lambda x: x.roll(2), (3, 3)),
    rot90=(torch.rot90, (3, 2)),
    repeat=(lambda x: x.repeat(2, 1, 2), (3,)),
    tril=(lambda x: x.tril(-1), (3, 3)),
    pad=(lambda x: F.pad(x, (1, -1, 0, 2), value=7), (3, 3)),
    diag_embed=(lambda x: torch.diag_embed(x, 1, 0, -1), (2, 3)),
    select_backward=(lambda g: aten.select_backward(g, (3, 3), -1, -1), (3,)),
    slice_backward=(lambda g: aten.slice_backward(g, (3, 3), 0, 0, 3, 2), (2, 3)),
    diagonal_backward=(lambda g: aten.diagonal_backward(g, (3, 3), 1, 1, 0), (2,)),
    unfold_backward=(lambda g: aten.unfold_backward(g, (3,), 0, 2, 1), (2, 2)),
    unfold_backward_scalar=(lambda g: aten.unfold_backward(g, (), 0, 1, 1), (1,)),
    select_scatter=(lambda x, y: x.select_scatter(y, -1, -1), (3, 3), (3,)),
    slice_scatter=(lambda x, y: x.slice_scatter(y, 1, 1), (3, 3), (3, 2)),
    diagonal_scatter=(lambda x, y: x.diagonal_scatter(y, -1), (3, 3), (2,)),
)
def test_vmap_equals_the_loop(function, makers):
    check_rule(function, makers)


@cases(
    cat_scalars=(lambda x: torch.cat([x, x]), ()),
    tril_of_vector=(torch.tril, (2,)),
    pad_too_many_dims=(lambda x: F.pad(x, (1, 1, 1, 1)), (2,)),
    repeat_too_few_dims=(lambda x: x.repeat(2), (2, 2)),
    diag_embed_scalar=(torch.diag_embed, ()),
)
def test_what_one_example_cannot_do_is_refused(function, makers):
    check_refused_like_one_example(function, makers)
