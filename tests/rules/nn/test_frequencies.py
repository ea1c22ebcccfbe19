import pytest
import torch
from torch.testing import assert_close

from layerstack import LoopWarning, grad, vmap
from tests.oracles import loop, plain_grad, rand


def test_a_bag_scaled_by_frequency_counts_within_each_lane():
    table, ids = rand(4, 2), torch.tensor([[[0, 0, 1]], [[1, 2, 2]], [[3, 3, 3]]])

    def total(mapping, table):
        def bag(ids):
            return torch.nn.functional.embedding_bag(ids, table, scale_grad_by_freq=True).sin()

        return mapping(bag, ids).sum()

    with pytest.warns(LoopWarning):
        got = grad(lambda table: total(lambda f, xs: vmap(f)(xs), table))(table)
    assert_close(got, plain_grad(lambda table: total(loop, table), table))
