import pytest
import torch
from torch.testing import assert_close

from layerstack import rearrange, vmap


@pytest.mark.parametrize(
    ("pattern", "lengths", "by_hand"),
    [
        ("a b c -> c a b", {}, lambda x: x.permute(2, 0, 1)),
        ("a b c -> (c a) b", {}, lambda x: x.permute(2, 0, 1).reshape(8, 3)),
        ("a b (h w) -> w a b h", {"h": 2}, lambda x: x.view(2, 3, 2, 2).permute(3, 0, 1, 2)),
        ("... c -> c ...", {}, lambda x: x.movedim(-1, 0)),
        ("a ... -> (...) a", {}, lambda x: x.flatten(1).T),
        ("a b c ... -> a () b 1 c ...", {"b": 3}, lambda x: x[:, None, :, None]),
    ],
)
def test_a_pattern_equals_the_ops_by_hand(pattern, lengths, by_hand):
    xs = torch.randn(5, 2, 3, 4)
    assert_close(rearrange(xs[0], pattern, **lengths), by_hand(xs[0]))
    assert_close(vmap(lambda x: rearrange(x, pattern, **lengths))(xs)[3], by_hand(xs[3]))


def test_a_list_is_stacked_and_unit_dims_are_dropped():
    x, y = torch.randn(1, 3), torch.randn(1, 3)
    assert_close(rearrange([x, y], "n 1 c -> (n c)"), torch.cat([x[0], y[0]]))


@pytest.mark.parametrize(
    ("pattern", "lengths"),
    [
        ("a b", {}),
        ("a b c -> a b c", {}),
        ("a b -> a", {}),
        ("a a -> a a", {}),
        ("a (b -> a b", {}),
        ("a ((b)) -> a b", {}),
        ("a (b c) -> a b c", {}),
        ("a (b c) -> a b c", {"b": 2}),
        ("a b -> b a", {"a": 5}),
        ("a b -> b a", {"z": 2}),
        ("1 b -> b", {}),
        ("a 3 -> a 3", {}),
        ("(...) a -> a ...", {}),
    ],
)
def test_a_pattern_that_does_not_fit_is_refused(pattern, lengths):
    with pytest.raises(ValueError, match="rearrange cannot apply"):
        rearrange(torch.ones(2, 3), pattern, **lengths)
