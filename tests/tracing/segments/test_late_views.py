"""A rehearsal that gives views their nodes late computes what the views do."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.testing import assert_close

from layerstack import jit, replay_stats, vmap
from layerstack.tracing.segments import course
from tests.tracing.counting import rehearsing, segment_jit

STEPS = {
    "unsqueeze": lambda x, n: x.unsqueeze(n % (x.ndim + 1)),
    "squeeze": lambda x, n: x.squeeze(n % x.ndim) if x.ndim > 1 else x,
    "transpose": lambda x, n: x.transpose(0, n % x.ndim),
    "permute": lambda x, n: x.permute([(dim + n) % x.ndim for dim in range(x.ndim)]),
    "reshape": lambda x, n: x.reshape([(-1,), (1, -1, 1), (-1, 1, 1, 1), (1, 1, -1)][n % 4]),
    "narrow": lambda x, n: x.narrow(0, 0, max(1, len(x) - 1)),
    "write": lambda x, n: x.mul_(n + 2),
    "compute": lambda x, n: x + n,
}
PROGRAMS = st.lists(
    st.tuples(st.sampled_from(sorted(STEPS)), st.integers(0, 2), st.integers(0, 5)), max_size=12
)


def rehearsed(fn, *args):
    """Return what the first call gives, which must come from a graph."""
    before = replay_stats().compiles
    with rehearsing():
        result = segment_jit(fn)(*args)
    assert replay_stats().compiles == before + 1
    return result


@given(PROGRAMS, st.sampled_from([(2, 3, 4), (3, 1, 2), (2, 1, 1, 1), (1,)]))
def test_any_chain_has_the_values_strides_and_memory_of_the_plain_one(program, shape):
    def f(x):
        made = [x * 2]
        for name, back, n in program:
            made.append(STEPS[name](made[max(-len(made), -1 - back)], n))
        return made[0], *made[-2:]

    def described(results):
        steps = [[s for n, s in zip(y.shape, y.stride(), strict=True) if n > 1] for y in results]
        return steps, [y.untyped_storage() is results[0].untyped_storage() for y in results]

    x = torch.randn(shape)
    got, want = rehearsed(f, x), f(x)
    assert_close(got, want)
    assert described(got) == described(want)


@pytest.mark.parametrize("written", [0, 1])
def test_a_view_and_its_base_share_the_history_that_one_gets_later(written):
    def f(x, w):
        base = x * 2
        pair = base, base.t().unsqueeze(0)
        pair[written].mul_(w)
        return pair[1 - written].square().sum()

    x, w = torch.randn(2, 3), torch.randn((), requires_grad=True)
    with rehearsing():
        y = segment_jit(f)(x, w)
    assert_close(torch.autograd.grad(y, w)[0], 8 * w * x.square().sum())


def test_a_long_chain_does_not_exhaust_the_stack():
    def f(x):
        for _ in range(1501):
            x = x.t()
        return x + 1

    x = torch.randn(2, 3)
    assert_close(rehearsed(f, x), x.t() + 1)


def test_a_view_that_torch_refuses_raises_where_it_can_be_caught():
    def f(x):
        try:
            return (x + 1).t().view(-1)
        except RuntimeError:
            return x - 1

    x = torch.randn(2, 3)
    with rehearsing():
        assert_close(segment_jit(f)(x), x - 1)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_an_einsum_leaves_only_the_views_that_its_product_takes(dtype):
    def f(scale, xs):
        return torch.einsum("b,bij->ij", scale, vmap(torch.sin)(xs))

    scale, xs = torch.rand(4, dtype=dtype), torch.rand(4, 3, 2, dtype=dtype)
    with rehearsing():
        assert_close(jit(f)(scale, xs), f(scale, xs))
    ((tree,),) = course._idle.values()
    calls = [n for each in tree.endings for n in each._recording.graph.nodes if n.args]
    assert [n.name.partition("_")[0] for n in calls] == ["sin", "view", "view", "bmm", "view"]
