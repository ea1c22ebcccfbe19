"""Each ragged rule, and the loop, against a Python loop and plain autograd."""

import pytest
import torch
from torch.testing import assert_close

import layerstack as ls
from tests.nestings import plain_grad, scalar
from tests.oracles import loop, rand
from tests.ordinary.ragged import programs
from tests.ordinary.ragged.programs import LOOPED, WITH_RULES
from tests.tracing.counting import misses_of


def batch():
    """Its examples have no, one, six and some positive numbers."""
    xs = rand(5, 6)
    xs[:2], xs[2] = -xs[:2].abs(), xs[2].abs()
    xs[1, 3] *= -1
    return xs


def gradients(f, xs):
    return loop(lambda x: plain_grad(scalar(f), x), xs)


def check(f):
    xs = batch()
    want = gradients(f, xs)
    assert_close(ls.vmap(f)(xs), loop(f, xs))
    assert_close(ls.vmap(ls.grad(scalar(f)))(xs), want)
    assert_close(plain_grad(lambda xs: ls.vmap(scalar(f))(xs).sum(), xs), want)


@pytest.mark.parametrize("name", WITH_RULES)
def test_a_program_needs_no_loop(name):
    check(WITH_RULES[name])


@pytest.mark.parametrize("name", LOOPED)
def test_any_other_op_runs_once_for_each_size(name):
    with pytest.warns(ls.LoopWarning, match="once for each size"):
        check(LOOPED[name])


@pytest.mark.parametrize("name", ["mean", "logsumexp", "norms", "softmax", "prod", "layer_norm"])
def test_an_empty_example_has_the_second_derivative_of_a_loop(name):
    f, xs = scalar(WITH_RULES[name]), batch()
    want = loop(lambda x: torch.autograd.functional.hessian(f, x), xs)
    assert_close(ls.vmap(ls.jacrev(ls.grad(f)))(xs), want)
    assert_close(ls.vmap(ls.hessian(f))(xs), want)


@pytest.mark.parametrize("pure", [False, True])
@pytest.mark.parametrize("f", [programs.routed, programs.neighbours, programs.ctc])
def test_jit_replays_other_counts(f, pure):
    jitted, xs = ls.jit(ls.vmap(ls.grad(scalar(f))), pure=pure), batch()
    jitted(batch())
    got, misses = misses_of(lambda: jitted(xs))
    assert_close(got, gradients(f, xs))
    assert misses == 0


@pytest.mark.parametrize("pure", [False, True])
def test_jit_follows_counts_that_outgrow_the_padding_or_come_to_agree(pure):
    def f(x, n):
        return x.sin()[torch.arange(100) < n].cumsum(0).mean()

    jitted = ls.jit(ls.vmap(ls.grad(f)), pure=pure)
    for counts in [3, 9], [20, 1], [70, 2], [5, 5], [6, 6], [33, 100], [4, 8]:
        xs, ns = rand(2, 100), torch.tensor(counts)
        want = loop(lambda x, n: plain_grad(lambda x: f(x, n), x), xs, ns)
        assert_close(jitted(xs, ns), want)


def test_an_exported_program_serves_other_counts(tmp_path):
    ls.export(ls.vmap(ls.grad(scalar(programs.neighbours))), (batch(),), tmp_path / "f.pt2")
    xs = batch() / 2
    assert_close(ls.load(tmp_path / "f.pt2")(xs), gradients(programs.neighbours, xs))


def test_a_shared_weight_gets_no_nan_from_rows_that_are_left_out():
    def loss(w, x):
        return (x[x.isfinite().all(1)] @ w).square().log().sum()

    w, xs = rand(3, 2), rand(3, 4, 3)
    xs[0], xs[1, 0] = torch.nan, torch.inf
    want = loop(lambda x: plain_grad(lambda w: loss(w, x), w), xs)
    assert_close(ls.vmap(ls.grad(loss), (None, 0))(w, xs), want)
    assert_close(ls.grad(lambda w: ls.vmap(loss, (None, 0))(w, xs).sum())(w), want.sum(0))


def test_a_number_of_another_dtype_does_not_promote():
    xs = batch().bfloat16()
    got = ls.vmap(lambda x: (x[x > 0] * x[0].double()).sum())(xs)
    assert_close(got, loop(lambda x: (x[x > 0] * x[0].double()).sum(), xs))


def test_a_loss_scale_does_not_overflow():
    def f(x, scale):
        return (x[x > 0] * scale).sum()

    xs, scale = (batch() / 100).half(), torch.tensor(2.0**16)
    assert_close(ls.vmap(f, (0, None))(xs, scale), loop(lambda x: f(x, scale), xs))


@pytest.mark.parametrize("in_dim", [0, None])
@pytest.mark.parametrize(
    ("op", "number"),
    [(torch.floor_divide, 0.1), (lambda x, scale: scale * (x / 100), 70000.0), (torch.div, 0.1)],
)
def test_a_scalar_is_read_in_float32_only_where_a_loop_reads_it_so(op, number, in_dim):
    def f(x, scale):
        return op(x[x > 0], scale).sum()

    xs = torch.tensor([[1, -2, 3, 4], [-1, 2, -3, 5]], dtype=torch.half)
    scales = torch.full((2,), number)
    got = ls.vmap(f, (0, in_dim))(xs, scales if in_dim == 0 else scales[0])
    assert_close(got, loop(lambda x: f(x, scales[0]), xs), rtol=0, atol=0)


@pytest.mark.filterwarnings("ignore::layerstack.LoopWarning")
def test_equal_compares_no_padding():
    def f(x):
        return x * torch.equal(x[x > 0] / x[x > 0], torch.ones_like(x[x > 0]))

    xs = batch()
    assert_close(ls.vmap(f)(xs), xs)


def test_autocast_sees_the_padded_ops():
    w = torch.randn(3, 3)

    def f(x):
        with torch.autocast(w.device.type, torch.bfloat16):
            return (programs.kept(x) @ w).sum(0)

    xs = batch().float()
    assert_close(ls.vmap(f)(xs), loop(f, xs))


def test_an_empty_batch_gives_an_empty_result():
    assert ls.vmap(programs.routed)(rand(0, 6)).shape == (0, 6, 3)


def test_inner_transforms_may_capture_and_leave_a_selection():
    def f(x):
        kept, stored = x[x > 0], []

        def inner(y):
            stored.append(y[y < 0] * 2)
            return (kept * y[0]).sum()

        slopes = ls.grad(inner)(x)
        return ls.vmap(lambda y: (kept * y).sum())(x) + slopes[0] + stored[0][1:].sum()

    xs = batch()
    want = loop(lambda x: x[x > 0].sum() * (x + 1) + 2 * x[x < 0][1:].sum(), xs)
    assert_close(ls.vmap(f)(xs), want)


def test_a_branch_may_select():
    def f(x):
        kept = programs.kept(x)
        return ls.cond(x[0] > 0, lambda: (kept * 2)[0], lambda: kept.sum(0) * x[x < 0].max(), ())

    xs = batch()
    assert_close(ls.vmap(f)(xs), loop(f, xs))


def test_dropout_draws_for_each_element():
    def f(x):
        dropped = torch.nn.functional.dropout(x[x > 0], 0.5)
        return ((dropped == 0) | (dropped == 2 * x[x > 0])).all(), (dropped == 0).sum()

    is_valid, count = ls.vmap(f, randomness="different")(rand(8, 40))
    assert is_valid.all() and count.all()
