"""Programs that reach the recorder in unusual ways. The oracle is the function itself."""

import pytest
import torch
from torch import nn
from torch.autograd import forward_ad
from torch.export import Dim
from torch.testing import assert_close

import layerstack
from layerstack import cond, scan, while_loop

LAYER = nn.Linear(3, 3)


def by_autograd(fn):
    def slope(x):
        x = x.detach().requires_grad_()
        return torch.autograd.grad(fn(x).sum(), x)[0]

    return slope


def loop(x):
    return while_loop(lambda y: y.norm() > 1, lambda y: (LAYER(y).tanh() * y / 2,), (x,))[0]


def recurrence(x):
    return scan(lambda h, u: (LAYER(h + u).tanh(), 2 * h), torch.zeros(3), x)[1]


def branch_on_a_product_of_sizes(x):
    y = x.flatten()
    return cond(y[0] > 0, lambda: y.view(-1, 3).sum(1), lambda: y[::3] * y.shape[0])


def with_duals(x):
    with forward_ad.dual_level():
        return forward_ad.unpack_dual(LAYER(forward_ad.make_dual(x, x)).sin()).tangent


def write_after_set(x):
    y = 2 * x
    z = torch.empty(0).set_(y)
    y.add_(1)
    return z + 0


def reshaped_in_place(x):
    y = (2 * x).t_().unsqueeze_(0)
    y[0, 0] += 1
    return y


def written_literal(x):
    return torch.tensor([1.0, 2, 3]).add_(x[0])


PROGRAMS = {
    "autograd through a loop": by_autograd(loop),
    "autograd through a scan": by_autograd(recurrence),
    "nested constructs": lambda x: cond(x[0, 0] > 0, recurrence, loop, (x,)),
    "torch.func": torch.func.vmap(torch.func.grad(lambda x: LAYER(x).sin().sum())),
    "only the size of a mask": lambda x: torch.ones((x > 0).nonzero().shape[0] + 1),
    "arithmetic on a size": lambda x: x * x.shape[0] ** 0.5 / (x.shape[0] + 1) + x.shape[0] // 2,
    **{f.__name__: f for f in (branch_on_a_product_of_sizes, with_duals, write_after_set)},
    **{f.__name__: f for f in (reshaped_in_place, written_literal)},
}


@pytest.mark.parametrize("name", PROGRAMS)
def test_the_file_gives_what_the_function_gives(name, tmp_path):
    if torch.__version__ < "2.12" and name.startswith("autograd through a"):
        pytest.skip("its loops cannot be exported with their backward")
    fn, path = PROGRAMS[name], tmp_path / "f.pt2"
    layerstack.export(fn, (torch.randn(4, 3),), path, dynamic_shapes=[{0: Dim("n")}])
    loaded = layerstack.load(path)
    for x in (torch.rand(7, 3), -torch.rand(2, 3)):
        assert_close(loaded(x), fn(x))


def test_a_construct_whose_result_is_unused_is_left_out(tmp_path):
    layerstack.export(lambda x: (loop(x), x + 1)[1], (torch.ones(4, 3),), tmp_path / "f.pt2")
    assert "while_loop" not in str(torch.export.load(tmp_path / "f.pt2").graph)


def test_a_captured_sparse_tensor_is_refused(tmp_path):
    matrix = torch.eye(3).to_sparse()
    with pytest.raises(layerstack.UnsupportedError, match=r"(?s)matrix @ x.*only dense weights"):
        layerstack.export(lambda x: matrix @ x, (torch.ones(3, 2),), tmp_path / "f.pt2")
