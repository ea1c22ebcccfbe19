"""Results that memory or autograd can tell apart stay apart."""

import itertools

import pytest
import torch
from torch.testing import assert_close

from layerstack import grad, vmap
from tests.oracles import rand
from tests.tracing.counting import ops_of, replayed


def norms_and_gradients(x, w):
    rows = vmap(grad(lambda w, x: (x @ w).sin().sum()), in_dims=(None, 0))
    gradients = rows(w.repeat(16, 16), x.repeat(4, 16))
    return gradients, gradients.square().sum((1, 2))


RELATED = {
    "twin_inside": lambda x, w: (h := w * x, h.sin() + (w * x).cos()),
    "twin_first": lambda x, w: ((w * x).cos() + (h := w * x).sin(), h),
    "twin_results": lambda x, w: (a := (w + x).tanh(), b := (w + x).tanh(), a * b.exp()),
    "view": lambda x, w: (v := (w * x).view(-1), v.view(4, 4).sin()),
    "view_and_base": lambda x, w: (h := w * x, v := h.t().t(), v.sin() * h),
    "view_of_input": lambda x, w: (v := w.view(4, 4), v.sin() * w),
    "expanded": lambda x, w: (v := w[0].expand(4, 4), v * x),
    "copy": lambda x, w: (c := (h := w * x).clone(), c.sin() * h),
    "times_one": lambda x, w: (h := w * 1, h.sin() * w),
    "negated": lambda x, w: (n := -w, x + n, n * 2),
    "fused": lambda x, w: (p := w * x, m := w @ x, x + p, x + m),
    "detached": lambda x, w: (h := w * x, h.detach(), w.detach(), h.sum()),
    "factored": norms_and_gradients,
    "constant_and_row": lambda x, w: (z := torch.zeros(3, 4), z[0]),
    "constant_and_view": lambda x, w: (z := torch.ones_like(x), z.view(-1), z * x),
    "rows_of_a_constant": lambda x, w: (*torch.arange(6.0).view(2, 3).t(),),
    "equal_constants": lambda x, w: (torch.zeros(3), torch.zeros(3)),
    "part_of_a_buffer": lambda x, w: ((h := x.sin())[1].clone(), h[2:] * 1),
    "copy_and_its_view": lambda x, w: (c := x.t() * 1, c[0], c.t().view(-1)),
    "written_twice": lambda x, w: (v := (w + 1).view(16).sub_(1), v[:1] - v.mul_(2)),
    "written": lambda x, w: (h := x.sin(), x.sin() + h[0].zero_()),
}


def relations(results, leaf):
    storages = [y.untyped_storage() for y in results]
    found = [[storages.index(s), s.nbytes()] for s in storages]
    found += [[y is z for z in (*results, leaf)] for y in results]
    tracked = [y for y in (*results, leaf) if y.requires_grad]
    for y, z in itertools.permutations(tracked, 2):
        found.append(torch.autograd.grad(y.sum(), z, retain_graph=True, allow_unused=True))
    return results, found, [y.requires_grad for y in results]


@pytest.mark.parametrize("tracked", [False, True])
@pytest.mark.parametrize("fn", RELATED.values(), ids=RELATED)
def test_results_relate_as_the_functions_do(fn, tracked):
    x, w = rand(4, 4), rand(4, 4).requires_grad_(tracked)
    assert_close(relations(replayed(fn, x, w), w), relations(fn(x, w), w))


def test_a_result_that_is_its_own_is_not_copied():
    def f(x):
        return (x.sin() * 1).t(), x.sin().cos()

    assert ops_of(f, rand(2, 2)) == ["sin", "t", "cos"]


def test_a_copy_of_the_only_part_of_a_tensor_may_be_written():
    x = torch.randn(1, 5, requires_grad=True)
    result = replayed(lambda x: x.sin().unbind(0)[0].clone(), x).mul_(2)
    assert_close(torch.autograd.grad(result.sum(), x)[0], 2 * x.cos())
