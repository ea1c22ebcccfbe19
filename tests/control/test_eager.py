import pytest
import torch
from torch.testing import assert_close

import layerstack
from layerstack import cond, grad, scan, vmap, while_loop
from tests.control.programs import COMPOSITIONS, PROGRAMS, Python, expected, inputs, ours
from tests.oracles import loop, rand


@pytest.mark.parametrize("program", PROGRAMS)
@pytest.mark.parametrize("composition", COMPOSITIONS)
def test_each_example_gets_what_python_gives_it(composition, program):
    w, xs = inputs()
    assert_close(ours(composition, program)(w, xs), expected(composition, program, w, xs))


@pytest.mark.parametrize("program", PROGRAMS)
def test_plain_autograd_goes_through_a_vmap(program):
    w, xs = inputs()
    w.requires_grad_()
    ours("vmap", program)(w, xs).square().sum().backward()
    assert_close(w.grad, expected("grad_vmap", program, w.detach(), xs))


@pytest.mark.parametrize("options", [{"chunk_size": 3}, {"divergence": "split"}, {"in_dims": 1}])
@pytest.mark.parametrize("program", PROGRAMS)
def test_the_options_of_vmap_change_nothing(program, options):
    w, xs = inputs()
    mapped = vmap(lambda x: program(layerstack, w, x), **options)
    assert_close(mapped(xs.T if "in_dims" in options else xs), expected("vmap", program, w, xs))


@pytest.mark.parametrize("program", PROGRAMS)
def test_an_empty_batch_gives_an_empty_result(program):
    w, xs = inputs()
    assert ours("vmap", program)(w, xs[:0]).shape == (0, 3)


def test_an_infinite_gradient_stays_with_its_own_example():
    def f(w, x):
        return cond(x >= 0, lambda: (w * x).sqrt(), lambda: w * x)

    w, xs = torch.tensor(2.0), torch.tensor([0.0, -3.0, 2.0])
    by_w, by_x = vmap(grad(f, (0, 1)), (None, 0))(w, xs)
    assert_close(by_w[1:], torch.tensor([-3.0, 0.5]))
    assert_close(by_x, torch.tensor([torch.inf, 2.0, 0.5]))


def test_a_branch_that_no_example_takes_is_not_called():
    xs = rand(4).abs()
    assert_close(vmap(lambda x: cond(x > 0, torch.sqrt, pytest.fail, (x,)))(xs), xs.sqrt())
    assert_close(vmap(lambda x: cond(x < 0, pytest.fail, torch.sqrt, (x,)))(xs), xs.sqrt())


def test_only_the_examples_in_a_branch_must_agree_on_a_value():
    def f(n):
        return cond(n > 0, lambda: torch.ones(int(n)).sum() + len(n[None].tolist()), n.float)

    assert vmap(f)(torch.tensor([3, -1, 3, -2])).tolist() == [4, -1, 4, -2]


def test_a_branch_may_write_its_own_tensors_and_read_promoted_ones():
    def f(c, x):
        held = torch.zeros(3, dtype=x.dtype)
        held += x

        def fill():
            out = torch.zeros(3, dtype=x.dtype)
            out[1:] = torch.linalg.cholesky(held[0].view(1, 1)).sum()
            return out.mul_(2)

        return c.cond(x[0] > 0, fill, lambda: held)

    xs = inputs()[1]
    assert_close(vmap(lambda x: f(layerstack, x))(xs), loop(lambda x: f(Python, x), xs))


@pytest.mark.parametrize("threshold", [0, -9])
def test_reshaping_an_outside_tensor_in_place_is_refused(threshold):
    xs = inputs()[1]
    with pytest.raises(layerstack.UnsupportedError, match="Return the new value"):
        vmap(lambda x: cond(x[0] > threshold, lambda: x.unsqueeze_(0).sum(), x.sum))(xs)
    assert_close(xs, inputs()[1])


def test_a_first_use_under_no_grad_cuts_nothing_off():
    def f(x):
        def branch():
            with torch.no_grad():
                scale = x.abs()
            return scale * x

        return cond(x > 0, branch, lambda: x)

    assert vmap(grad(f))(torch.tensor([2.0, -3.0])).tolist() == [2, 1]


def test_python_numbers_stay_so_in_the_body_and_come_out_as_tensors():
    def collatz(n):
        def body(steps, n):
            assert type(steps) is int
            return steps + 1, cond(n % 2 == 0, lambda: n // 2, lambda: 3 * n + 1)

        return while_loop(lambda steps, n: n != 1, body, (0, n))[0]

    assert collatz(torch.tensor(6)) == 8
    assert vmap(collatz)(torch.tensor([1, 2, 3, 6, 7])).tolist() == [0, 1, 7, 8, 16]


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_a_carried_float_comes_out_as_precise_as_the_tensors_beside_it(dtype):
    def scaled(x):
        x, scale = while_loop(lambda x, _: x < 5, lambda x, k: (x * 2, k * 0.1), (x, 1.0))
        return x * scale

    xs = torch.tensor([1.0, 3.0, 6.0], dtype=dtype)
    wanted = torch.stack([scaled(x) for x in xs])
    torch.testing.assert_close(vmap(scaled)(xs), wanted, rtol=torch.finfo(dtype).eps, atol=0)


def test_rejection_sampling_draws_until_each_example_accepts():
    def sample(bound):
        draw = lambda u: (torch.rand(()),)  # noqa: E731
        return while_loop(lambda u: u > bound, draw, (torch.ones(()),))[0]

    bounds = torch.tensor([0.2, 0.9]).repeat(300)
    draws = vmap(sample, randomness="different")(bounds)
    assert (draws <= bounds).all() and len(draws.unique()) == len(draws)
    assert_close((draws / bounds).mean(), torch.tensor(0.5), atol=0.05, rtol=0)


@pytest.mark.parametrize("reverse", [False, True])
@pytest.mark.parametrize("dim", [0, 1, -1])
def test_scan_of_a_sum_is_cumsum(dim, reverse):
    xs = rand(2, 3, 4)
    init = torch.zeros_like(xs.select(dim, 0))
    last, ys = scan(lambda c, x: (c + x, c + x), init, xs, dim=dim, reverse=reverse)
    assert_close(last, xs.sum(dim))
    assert_close(ys, xs.flip(dim).cumsum(dim).flip(dim) if reverse else xs.cumsum(dim))


def test_scan_takes_a_length_in_place_of_xs_and_may_have_no_step():
    double = lambda c, _: (2 * c, c)  # noqa: E731
    assert scan(double, torch.tensor(1), None, length=3)[1].tolist() == [1, 2, 4]
    last, ys = scan(double, torch.ones(2), torch.ones(0, 5))
    assert last.tolist() == [1, 1] and ys.shape == (0, 2)
    assert scan(lambda c, x: (c + x, None), 0, torch.arange(4)) == (6, None)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda x: cond(x > 0, abs, abs, (x,)), "one element"),
        (lambda x: cond(x[0] > 0, abs, abs, x), "not a tuple"),
        (lambda x: cond(x[0] > 0, abs, x, (x,)), "cannot call false_fn"),
        (lambda x: cond(x[0] > 0, abs, torch.sum, (x,)), r"shape \(3,\) at one time"),
        (lambda x: cond(x[0] > 0, abs, torch.Tensor.long, (x,)), "int64 tensor"),
        (lambda x: cond(x[0] > 0, lambda: {"a": x}, lambda: {"b": x}), "the keys"),
        (lambda x: while_loop(lambda x: x.sum() < 9, lambda x: (x, x), (x,)), "length 2"),
        (lambda x: while_loop(lambda x: x.sum() < 9, lambda x: (x[1:],), (x,)), r"carry\[0\]"),
        (lambda x: scan(lambda c, u: c, x, x), "not a pair"),
        (lambda x: scan(lambda c, u: (c, c), x, (x, x[1:])), "2 steps, not 3"),
        (lambda x: scan(lambda c, u: (c, c), x, x, dim=1), "no dim 1"),
        (lambda x: scan(lambda c, u: (c, c), x, None), "no tensor"),
    ],
)
def test_misuse_is_explained(call, message):
    with pytest.raises(layerstack.LayerstackError, match=message):
        vmap(call)(inputs()[1])
