import pytest
import torch
from torch.testing import assert_close

import layerstack as ls
from tests.oracles import plain_grad, rand

NORMS = {
    "norm": torch.norm,
    "rows": lambda x: x.view(2, 2).norm(dim=1).sum(),
    "dist": lambda x: torch.dist(x, x * x),
    "renorm": lambda x: x.view(2, 2).renorm(2, 0, 0.01).sum(),
    "the old op": lambda x: torch.ops.aten.norm(x, 2),
}


@pytest.mark.parametrize("name", NORMS)
def test_reverse_mode_over_two_forward_modes(name):
    f, x = NORMS[name], rand(4)
    hessian = torch.autograd.functional.hessian
    expected = plain_grad(lambda x: hessian(f, x, create_graph=True).trace(), x)
    assert_close(ls.grad(ls.laplacian(f))(x), expected)
    assert_close(plain_grad(ls.laplacian(f), x), expected)
    assert_close(ls.grad(lambda x: ls.jacfwd(ls.jacfwd(f))(x).trace())(x), expected)
