"""Laws that the transforms obey, on random shapes. Small sizes often coincide, or are 0 or 1."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.testing import assert_close

from layerstack import (
    current_stack,
    functionalize,
    grad,
    hessian,
    jacfwd,
    jacrev,
    jvp,
    linearize,
    vjp,
    vmap,
)
from tests.oracles import rand, thread_state

sizes = st.integers(0, 3)
matrices = st.tuples(st.integers(1, 3), st.integers(1, 3))
batch_dims = st.sampled_from([None, 0, 1, -1])


def scale_first_row(x):
    y = x.clone()
    y[0].mul_(x[-1].cos())
    return y


# Each takes a matrix to a matrix.
steps = st.sampled_from(
    [
        torch.sin,
        torch.t,
        scale_first_row,
        lambda x: x @ x.T / 3,
        lambda x: x.softmax(-1),
        lambda x: x.cumsum(0) - x.mean(),
        lambda x: torch.cat([x, x[:1].exp()]),
        lambda x: x[:, ::2] * x.amax(),
        lambda x: x[torch.tensor([0, -1])],
    ]
)


@st.composite
def functions(draw):
    chosen = draw(st.lists(steps, min_size=1, max_size=4))

    def f(x):
        for step in chosen:
            x = step(x)
        return x

    return f


@given(
    shape=st.tuples(sizes, sizes, sizes),
    batch=st.integers(1, 3),
    in_dims=st.tuples(batch_dims, batch_dims).filter(lambda dims: dims != (None, None)),
    out_dim=st.integers(-3, 2),
)
def test_vmap_of_mm_equals_the_stacked_loop(shape, batch, in_dims, out_dim):
    n, k, m = shape
    lanes = [rand(batch, n, k), rand(batch, k, m)]
    lanes = [x[:1].expand_as(x) if d is None else x for x, d in zip(lanes, in_dims, strict=True)]
    args = [x[0] if d is None else x.movedim(0, d) for x, d in zip(lanes, in_dims, strict=True)]
    looped = torch.stack([a @ b for a, b in zip(*lanes, strict=True)], out_dim)
    assert_close(vmap(torch.mm, in_dims, out_dim)(*args), looped)


@given(f=functions(), shape=matrices, batch=st.integers(1, 3), dim=st.integers(-3, 2))
def test_vmap_equals_the_stacked_loop(f, shape, batch, dim):
    xs = rand(batch, *shape)
    assert_close(vmap(f, dim)(xs.movedim(0, dim).contiguous()), torch.stack([f(x) for x in xs]))


@given(f=functions(), shape=matrices)
def test_vjp_is_the_transpose_of_jvp(f, shape):
    x, v = rand(*shape), rand(*shape)
    y, pull = vjp(f, x)
    u = rand(*y.shape)
    assert_close((pull(u)[0] * v).sum(), (u * jvp(f, (x,), (v,))[1]).sum())


@given(f=functions(), shape=matrices)
def test_jacrev_equals_jacfwd_equals_plain_autograd(f, shape):
    x = rand(*shape)
    plain = torch.autograd.functional.jacobian(f, x)
    assert_close(jacrev(f)(x), plain)
    assert_close(jacfwd(f)(x), plain)


@given(f=functions(), shape=matrices)
def test_linearize_equals_jvp(f, shape):
    x, v = rand(*shape), rand(*shape)
    y, push = linearize(f, x)
    assert_close((y, push(v)), jvp(f, (x,), (v,)))


@given(f=functions(), shape=matrices, outer=sizes, inner=sizes)
def test_nested_vmaps_equal_one_over_the_flattened_batch(f, shape, outer, inner):
    xs = rand(outer, inner, *shape)
    assert_close(vmap(vmap(f))(xs).flatten(0, 1), vmap(f)(xs.flatten(0, 1)))


@given(f=functions(), shape=matrices, batch=st.integers(0, 5), chunk_size=st.integers(1, 6))
def test_chunk_size_changes_no_result(f, shape, batch, chunk_size):
    xs, x = rand(batch, *shape), rand(*shape)
    assert_close(vmap(f, chunk_size=chunk_size)(xs), vmap(f)(xs))
    for jacobian in (jacrev, jacfwd, hessian):
        assert_close(jacobian(f, chunk_size=chunk_size)(x), jacobian(f)(x))


writes = st.sampled_from(
    [
        lambda x: x.add_(1),
        lambda x: x[0].sin_(),
        lambda x: x.t()[-1].mul_(3),
        lambda x: x.diagonal().zero_(),
        lambda x: x.view(-1)[::2].neg_(),
        lambda x: x[-1].copy_(x[0] * 2),
        lambda x: x.unbind(1)[0].exp_(),
    ]
)


@given(
    chosen=st.lists(writes, max_size=4),
    shape=matrices,
    remove=st.sampled_from(["mutations", "mutations_and_views"]),
)
def test_functionalize_agrees_on_outputs_and_on_mutated_inputs(chosen, shape, remove):
    def f(x):
        row, y = x[0], x * 2
        return [write(x) + write(y).sum() for write in chosen], row, y

    ours = rand(*shape)
    plain = ours.clone()
    assert_close(functionalize(f, remove=remove)(ours), f(plain))
    assert_close(ours, plain)


towers = st.lists(
    st.sampled_from([vmap, functionalize, jacfwd, jacrev, lambda f: grad(lambda x: f(x).sum())]),
    min_size=1,
    max_size=3,
)


@given(tower=towers, error=st.sampled_from([ValueError, KeyboardInterrupt, SystemExit]))
def test_the_stack_is_empty_after_any_exception(tower, error):
    def f(x):
        x.sin()
        raise error

    for transform in tower:
        f = transform(f)
    before = thread_state()
    with pytest.raises(error):
        f(rand(2, 1, 2))
    assert current_stack() == ()
    assert thread_state() == before
