import pytest
import torch
from torch import nn
from torch.fx.experimental.proxy_tensor import make_fx
from torch.testing import assert_close

import layerstack
from layerstack import functional_call, functionalize, grad, jvp, vmap
from tests.oracles import central_difference, loop, plain_grad, rand

both_modes = pytest.mark.parametrize("remove", ["mutations", "mutations_and_views"])


def edits_views(x):
    y = x.sin()
    row = y[0]
    y.t()[1:].mul_(3)
    y.diagonal().add_(x[1])
    z = torch.zeros(3, 3, dtype=x.dtype).t()
    z.copy_(y)
    z[2] = row
    return (z * row).sum()


def ops_of(f, *args):
    return [n.target for n in make_fx(f)(*args).graph.nodes if n.op == "call_function"]


@both_modes
def test_only_pure_ops_go_below(remove):
    ops = ops_of(functionalize(edits_views, remove=remove), rand(3, 3))
    assert not any(op._schema.is_mutable for op in ops)
    assert any(op.is_view for op in ops) == (remove == "mutations")


def test_an_argument_is_written_back_once_and_not_at_all_after_an_error():
    x = rand(3)
    ops = ops_of(functionalize(lambda x: x.add_(1).mul_(2)), x.clone())
    assert [op for op in ops if op._schema.is_mutable] == [torch.ops.aten.copy_.default]
    before = x.clone()
    with pytest.raises(ZeroDivisionError):
        functionalize(lambda x: (x.add_(1), 1 / 0))(x)
    assert_close(x, before)


def test_aliasing_of_results():
    x = rand(2, 2)
    assert functionalize(torch.t)(x).data_ptr() == x.data_ptr()
    assert functionalize(torch.t, remove="mutations_and_views")(x).data_ptr() != x.data_ptr()
    assert functionalize(torch.relu_)(x).data_ptr() != x.data_ptr()
    assert functionalize(lambda x: "label")(x) == "label"


def test_a_reshape_in_place_reaches_the_caller():
    x = rand(2, 3)
    want = x.T + 1
    functionalize(lambda x: x.t_().add_(1))(x)
    assert_close(x, want)


@both_modes
@pytest.mark.parametrize("second", [lambda x: x, lambda x: x[1:], lambda x: x[:1].expand(2)])
def test_arguments_that_share_memory_still_do(remove, second):
    def f(a, b):
        tail = a[-2:]
        a.add_(1)
        seen = b * 1
        b[0] *= 2
        return seen, tail * 1

    ours = rand(3)
    plain = ours.clone()
    assert_close(functionalize(f, remove=remove)(ours, second(ours)), f(plain, second(plain)))
    assert_close(ours, plain)


def test_a_captured_tensor_is_written():
    total, x = torch.zeros(3, dtype=torch.float64), rand(3)
    assert_close(functionalize(lambda x: total.add_(x * 2) + 1)(x), 2 * x + 1)
    assert_close(total, 2 * x)


@both_modes
def test_it_nests_both_ways(remove):
    def pure(f):
        return functionalize(f, remove=remove)

    xs, f = rand(4, 3, 3), edits_views
    x, gradient = xs[0], plain_grad(f, xs[0])
    assert_close(pure(pure(f))(x), f(x))
    assert_close((vmap(pure(f))(xs), pure(vmap(f))(xs)), (loop(f, xs),) * 2)
    assert_close((grad(pure(f))(x), pure(grad(f))(x), plain_grad(pure(f), x)), (gradient,) * 3)
    assert_close(jvp(pure(f), (x,), (xs[1],))[1], central_difference(f, x, xs[1]))


def test_a_written_argument_can_be_differentiated():
    x = rand(3)
    assert_close(grad(lambda x: functionalize(torch.sin_)(x.clone()).sum())(x), x.cos())


@both_modes
def test_detach_stops_both_kinds_of_derivative(remove):
    x, f = rand(), functionalize(lambda x: x * x.detach(), remove=remove)
    assert_close((grad(f)(x), jvp(f, (x,), (x,))[1]), (x, x * x))


def test_a_stale_view_read_under_no_grad_keeps_its_history():
    def f(x):
        y = x.sin()
        row = y[0]
        y.mul_(2)
        with torch.no_grad():
            row + 1
        return row.sum()

    x = rand(2, 2)
    assert_close(grad(functionalize(f))(x), plain_grad(f, x))


def test_a_write_hidden_from_autograd_reaches_an_argument():
    def step(w):
        with torch.no_grad():
            w -= 1
        return (w * w).sum()

    w = rand(3).requires_grad_()
    want = 2 * (w.detach() - 1)
    functionalize(step)(w).backward()
    assert_close(w.grad, want)


def clamps_unseen(x):
    y = x * 2
    with torch.no_grad():
        y[0].clamp_(max=0.1)
    return y


def shifts_through_detach(x):
    y = x * 2
    y.detach()[1:].add_(x[0])
    return y


def fills_then_clamps_unseen(x):
    y = torch.zeros_like(x)
    y[:2] = x[1:] * 2
    with torch.no_grad():
        y[1].clamp_(max=0.1)
    return y


def random_slopes(x):
    torch.manual_seed(0)
    return nn.functional.rrelu(x, training=True) + nn.functional.rrelu(x)


def moving_average(x):
    return x.sin().lerp_(x, 0.25).lerp_(x, x.sigmoid())


def complex_views(x):
    z = torch.view_as_complex(x[:, :2].contiguous()) * torch.fft.ifft(x)
    z[0] = z.conj().T[1]
    z.diagonal().add_(1j)
    z[1:, 0].zero_()
    return z.real * z.imag


@both_modes
@pytest.mark.parametrize(
    "f",
    [
        clamps_unseen,
        shifts_through_detach,
        fills_then_clamps_unseen,
        random_slopes,
        moving_average,
        complex_views,
    ],
)
def test_derivatives_that_the_pure_ops_alone_would_lose(f, remove):
    def energy(x):
        return f(x).sin().sum()

    x, pure = rand(3, 3), functionalize(energy, remove=remove)
    assert_close(pure(x), energy(x))
    assert_close(grad(pure)(x), plain_grad(energy, x))
    assert_close(plain_grad(pure, x), plain_grad(energy, x))
    assert_close(jvp(pure, (x,), (x,)), jvp(energy, (x,), (x,)))


@both_modes
def test_an_argument_takes_a_recorded_write_and_then_a_hidden_one(remove):
    def f(x):
        x.mul_(3)
        with torch.no_grad():
            x.add_(1)
        return x.sin().sum()

    x = rand(3).requires_grad_()
    y = x.clone()
    loss = functionalize(f, remove=remove)(y) + y.sum()
    assert_close(y, 3 * x + 1)
    assert_close(torch.autograd.grad(loss, x)[0], 3 * (3 * x + 1).cos() + 3)


def test_running_statistics_are_updated():
    norm, x = nn.BatchNorm1d(2).double(), rand(4, 2)
    buffers = {name: b.clone() for name, b in norm.named_buffers()}
    assert_close(functionalize(lambda b: functional_call(norm, b, x))(buffers), norm(x))
    assert_close(buffers, dict(norm.named_buffers()))


def test_an_op_that_torch_cannot_functionalize():
    x = rand(3).abs()
    pure = functionalize(lambda x: x.clone().polygamma_(1))
    assert_close(pure(x), x.polygamma(1))
    assert not any(op._schema.is_mutable for op in ops_of(pure, x))


def test_an_escaped_view_shows_later_writes():
    kept, x = [], rand(2, 2)
    functionalize(lambda x: (kept.append((y := x * 1)[0]), y.add_(1)))(x)
    assert_close(kept[0] * 1, x[0] + 1)


def test_a_bad_mode_is_refused_at_once():
    with pytest.raises(RuntimeError, match="mutations_and_views"):
        functionalize(torch.sin, remove="views")


# Each takes a fresh (2, 3) tensor. What it reads, or whether its write lands, depends on strides.
BY_STRIDES = {
    "reshape copies": lambda x: (x.t().reshape(-1).add_(1), x),
    "contiguous copies": lambda x: (x[:, 1:].contiguous().add_(1), x),
    "contiguous aliases": lambda x: (x.t().t().contiguous().add_(1), x),
    "a result keeps the order of its operand": lambda x: ((y := x.t() * 2).contiguous().add_(1), y),
    "a view of such a result": lambda x: ((y := x.t().sin()).t().view(-1).mul_(2), y),
    "a window outside the view": lambda x: (x[1:].as_strided((2,), (2,), 1),),
    "a window of a transpose": lambda x: (x.t().as_strided((3,), (1,)),),
    "a window of a transposed result": lambda x: (x.t().sin().as_strided((3,), (1,), 1),),
    "a write through a window": lambda x: (x[1].as_strided((2,), (1,)).mul_(5), x),
    "a window after a write": lambda x: (x[1:].mul_(2).as_strided((2,), (1,)), x),
}


@both_modes
@pytest.mark.parametrize("name", BY_STRIDES)
def test_the_program_sees_the_strides_that_it_would_have_had(name, remove):
    def f(x):
        return torch.cat([y.flatten() for y in BY_STRIDES[name](x.exp())])

    pure, xs = functionalize(f, remove=remove), rand(4, 2, 3)
    assert_close(pure(xs[0]), f(xs[0]))
    assert_close(vmap(pure)(xs), loop(f, xs))
    assert_close(functionalize(vmap(f), remove=remove)(xs), loop(f, xs))
    assert_close(jvp(pure, (xs[0],), (xs[1],))[1], central_difference(f, xs[0], xs[1]))


@both_modes
@pytest.mark.parametrize("captured", ["primal", "tangent"])
def test_views_of_a_dual_of_which_one_half_is_captured(captured, remove):
    def f(inside):
        pair = (outside, inside.flip(0)) if captured == "primal" else (inside.flip(0), outside)
        return jvp(lambda x: x.t()[-1, 1].sin(), pair[:1], pair[1:])

    inside, outside = rand(2, 2), rand(2, 2)
    assert_close(functionalize(f, remove=remove)(inside), f(inside))


@pytest.mark.parametrize("derivative", [layerstack.jacrev, layerstack.jacfwd])
def test_the_gradient_of_a_determinant_whose_matrix_became_a_copy(derivative):
    x, slope = rand(3, 3), derivative(lambda x: x.T.slogdet().logabsdet)
    assert_close(functionalize(slope, remove="mutations_and_views")(x), x.inverse().T)


def sums_into_a_literal(x):
    total = torch.tensor(0.0, dtype=x.dtype)
    for each in x:
        total += each * each
    return total


def goes_on_after_detach_(x):
    state = x.sin()
    state.detach_()
    state += x
    return (state * x).sum()


def keeps_statistics(x):
    mean = torch.ones_like(x)
    mean.data.mul_(x).add_(x)
    return (mean * x).sum()


@both_modes
@pytest.mark.parametrize("f", [sums_into_a_literal, goes_on_after_detach_, keeps_statistics])
def test_a_write_passes_on_the_derivatives_that_autograd_does(f, remove):
    x, pure = rand(3), functionalize(f, remove=remove)
    want = plain_grad(f, x)
    assert_close((grad(pure)(x), plain_grad(pure, x)), (want, want))
    assert_close(jvp(pure, (x,), (x,))[1], want @ x)


def test_a_detached_alias_that_has_gained_a_derivative_is_refused():
    def f(x):
        alias = torch.zeros_like(x).detach()
        alias[1:] += x[1:]
        return alias.sum()

    with pytest.raises(layerstack.UnsupportedError, match="Clone it"):
        grad(functionalize(f))(rand(3))


def test_composite_ops_that_look_at_autograd_state_or_read_a_truth():
    def attend(bias):
        return nn.functional.scaled_dot_product_attention(q, q, q, bias).sin().sum()

    q, x = rand(1, 2, 3, 4), rand(3, 3)
    assert_close(grad(functionalize(attend))(x), plain_grad(attend, x))
    assert_close(plain_grad(functionalize(attend), x), plain_grad(attend, x))
    assert_close(vmap(functionalize(lambda x: x * torch.is_nonzero(x[0])))(x), x)
