"""Programs in which one piece of memory is reached in two ways, and written through one."""

import pytest
import torch
from torch.testing import assert_close

from layerstack import CapturedWriteError, UnsupportedError, functionalize, grad, jacfwd, jvp, vmap
from tests.nestings import FUNCTIONAL, MAPPED, REVERSE, program
from tests.oracles import loop, plain_grad, rand


def test_primals_that_are_given_one_tangent_each_get_their_own():
    v = rand(3)
    _, slope = jvp(lambda a, b: a.mul_(2) + b, (rand(3), rand(3)), (u := v.clone(), u))
    assert_close(slope, 3 * v)


def test_a_primal_may_be_its_own_tangent():
    x = rand(3)
    assert_close(jvp(lambda a: a.mul_(2), (y := x.clone(),), (y,)), (2 * x, 2 * x))


@pytest.mark.parametrize("chunk_size", [None, 1, 2, 3, 4])
def test_each_chunk_of_jacfwd_starts_from_the_same_primal(chunk_size):
    x = rand(3)
    given = x.clone()
    assert_close(jacfwd(lambda a: a.mul_(2) ** 2, chunk_size=chunk_size)(given), torch.diag(8 * x))
    assert_close(given, 2 * x)


def test_grad_notices_a_saved_input_being_written_through_another_argument():
    def f(a, b):
        total = (a * a).sum()
        b[1:].zero_()
        return total

    x = rand(3)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        grad(f)(x, x)


def test_a_raw_read_of_a_captured_tensor_sees_what_functionalize_wrote_to_the_argument():
    x = rand(3)
    expected = (x + 1).tolist()
    assert functionalize(lambda a: (a.add_(1), x.tolist())[1])(x) == expected


class Identity(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x.view_as(x)

    @staticmethod
    def backward(ctx, g):
        return g


@pytest.mark.parametrize("written", [0, 1])
def test_jvp_refuses_to_write_a_view_that_a_function_returned_or_its_source(written):
    def f(x):
        both = (source := x * 1), Identity.apply(source)
        both[written][1:].mul_(2)
        return sum(both)

    with pytest.raises(UnsupportedError, match="view of its input"):
        jvp(f, (rand(3),), (rand(3),))


def test_jvp_writes_such_a_view_once_its_source_is_gone():
    v = rand(3)
    assert_close(jvp(lambda x: Identity.apply(x * 1).mul_(2), (rand(3),), (v,))[1], 2 * v)


@pytest.mark.parametrize(
    "take",
    [
        lambda y, i: y[i].contiguous(),
        lambda y, i: y[:, i].contiguous(),
        lambda y, i: y.select(2, i).flatten(),
        lambda y, i: y.select(2, i).flatten().contiguous(),
        lambda y, i: y[:, i].reshape(-1),
        lambda y, i: y[i : i + 2].ravel(),
        lambda y, i: y[i : i + 3 : 2].flatten(),
        lambda y, i: y.narrow(1, i, 2).reshape(4, -1),
    ],
)
def test_a_write_reaches_the_source_of_a_mapped_index_only_if_it_would_in_a_loop(take):
    def f(x, i):
        y = x.clone()
        return take(y, i).mul_(2).sum() + y

    xs, positions = rand(2, 4, 4, 4), torch.tensor([1, 0])
    assert_close(vmap(f)(xs, positions), loop(f, xs, positions))
    assert_close(vmap(functionalize(f))(xs, positions), loop(f, xs, positions))
    each = loop(lambda x, i: plain_grad(lambda x: f(x, i).square().sum(), x), xs, positions)
    assert_close(vmap(grad(lambda x, i: f(x, i).square().sum()))(xs, positions), each)


def test_a_constant_that_was_reshaped_under_a_live_view_cannot_then_be_written():
    def f(x):
        base = torch.zeros(2, 2, dtype=x.dtype)
        row = base[0]
        base.t_().add_(x)
        return row.sum()

    with pytest.raises(UnsupportedError, match="reshaped in place"):
        grad(f)(rand(2, 2))


@pytest.mark.parametrize("transform", [grad, jacfwd])
@pytest.mark.parametrize("used_before", [False, True])
def test_a_differentiated_write_that_an_outside_alias_would_miss_is_refused(transform, used_before):
    scratch = torch.zeros(3)
    tail = scratch[1:]

    def f(x, scratch):
        total = (tail + x[1:]).sum() if used_before else 0
        scratch.copy_(x)
        return total + tail.sum()

    with pytest.raises(CapturedWriteError, match="shares its memory"):
        transform(f)(torch.ones(3), scratch)


@program(MAPPED + FUNCTIONAL + REVERSE)
def test_data_of_a_tensor_made_inside_sees_writes_and_takes_them(x):
    total, filled = torch.zeros(4).double(), torch.ones(4).double()
    seen = total.data
    total += x
    filled.data[1:].copy_(x[1:])
    return seen * filled * x


@pytest.mark.parametrize("write", [torch.Tensor.add_, torch.Tensor.copy_])
@pytest.mark.parametrize("depth", [1, 2])
def test_an_operand_that_overlaps_the_target_is_refused_as_in_a_loop(write, depth):
    def shifted(x, by):
        x = x.clone()
        write(x[by : by + 2], x[:2])
        return x

    x, mapped = torch.arange(16.0).view(2, 2, 4), shifted
    for _ in range(depth):
        mapped = vmap(mapped, (0, None))
    given = x if depth == 2 else x.flatten(0, 1)
    for f, argument in ((shifted, x[0, 0]), (mapped, given)):
        with pytest.raises(RuntimeError, match="single memory location"):
            f(argument, 1)
    for by in (0, 2):
        wanted = torch.stack([shifted(row, by) for row in x.flatten(0, 1)])
        assert torch.equal(mapped(given, by), wanted.view_as(given))
