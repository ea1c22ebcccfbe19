"""A large embedding gradient is right each time that its memory is used again."""

import pytest
import torch
from torch.nn import functional as nnf
from torch.testing import assert_close

from layerstack import grad, vmap
from tests.tracing.counting import ops_of, pure_jit


@pytest.mark.parametrize(
    ("dtype", "options"),
    [
        (torch.int64, {}),
        (torch.int32, {"padding_idx": 2}),
        (torch.int64, {"scale_grad_by_freq": True}),
    ],
)
def test_per_sample_gradients_of_a_large_table(dtype, options):
    def loss(table, tokens):
        return nnf.embedding(tokens, table, **options).sin().sum()

    fn = vmap(grad(loss), (None, 0))
    jitted, table = pure_jit(fn), torch.randn(4096, 64, device="cpu")
    leaf = table.clone().requires_grad_()
    for first in (0, 3, 6):
        tokens = torch.randint(first, first + 5, (4, 2, 3), dtype=dtype, device="cpu")
        want = [torch.autograd.grad(loss(leaf, lane), leaf)[0] for lane in tokens]
        assert_close(jitted(table, tokens), torch.stack(want))
    assert ("index_add" in ops_of(fn, table, tokens)) == ("scale_grad_by_freq" not in options)
