import functools
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch.autograd import forward_ad
from torch.autograd.functional import hessian as plain_hessian
from torch.autograd.functional import jacobian as plain_jacobian
from torch.testing import assert_close

import layerstack
from layerstack import grad, grad_and_value, hessian, jacfwd, jacrev, jvp, linearize, vjp, vmap
from tests.oracles import peak_bytes, plain_grad, rand


def test_argnums_give_structure_and_order():
    x, y = rand(3), rand(3)

    def f(d, y, scale=1):
        return scale * (d["x"] * y).sum()

    assert_close(grad(f)({"x": x}, y, scale=2), {"x": 2 * y})
    assert_close(grad(f, argnums=(-1, 0))({"x": x}, y), (x, {"x": y}))


def test_one_tensor_passed_twice_is_two_variables():
    x = rand()
    assert_close(grad(lambda a, b: a * b**2, (0, 1))(x, x), (x**2, 2 * x**2))


def test_forms_of_results_with_aux():
    x = rand()

    def f(x):
        return x.sin(), {"twice": 2 * x, "steps": 3, "nothing": None}

    aux = {"twice": 2 * x, "steps": 3, "nothing": None}
    for transform in (grad, jacrev, jacfwd):
        assert_close(transform(f, has_aux=True)(x), (x.cos(), aux))
    assert_close(grad_and_value(f, has_aux=True)(x), (x.cos(), (x.sin(), aux)))
    assert_close(grad_and_value(torch.sin)(x), (x.cos(), x.sin()))
    assert_close(vjp(f, x, has_aux=True)[::2], (x.sin(), aux))
    assert_close(jvp(f, (x,), (x,), has_aux=True), (x.sin(), x * x.cos(), aux))


def test_an_independent_output_has_zero_derivative():
    x, c = rand(3), rand(2)
    assert_close(grad(lambda x: c.sum())(x), 0 * x)
    assert_close(grad(lambda x: x.argmax())(x), 0 * x)
    assert_close(jvp(lambda x: c, (x,), (x,))[1], 0 * c)
    for jacobian in (jacrev, jacfwd):
        assert_close(jacobian(lambda x: c)(x), x.new_zeros(2, 3))
    with pytest.raises(RuntimeError, match="independent"):
        jvp(lambda x: c, (x,), (x,), strict=True)


def test_results_require_grad_only_if_plain_autograd_would_say_so():
    x, w = rand(3), rand(3).requires_grad_()
    gradient = grad(lambda x: (x * w).sin().sum())
    assert not grad(torch.sum)(x).requires_grad
    assert_close(
        torch.autograd.grad(gradient(x).sum(), w)[0], (x * w).cos() - w * x * (x * w).sin()
    )
    with torch.no_grad():
        assert not gradient(x).requires_grad
    assert w.grad is None
    assert not x.requires_grad


def test_no_grad_outside_between_and_inside():
    x = torch.tensor(2.0)
    with torch.no_grad():
        assert_close(grad(grad(torch.sin))(x), -x.sin())
        assert_close(jvp(grad(torch.sin), (x,), (x,))[1], -x * x.sin())
    assert grad(torch.no_grad()(grad(torch.sin)))(x) == 0

    def f(x):
        with torch.no_grad():
            c = x**2
        return x - c

    assert (jacrev(f)(x), jacfwd(f)(x)) == (1, 1)


def test_forward_mode_switched_off_between_two_jvps_hides_the_inner_one():
    x = rand()

    def slope(x):
        with forward_ad._set_fwd_grad_enabled(False):
            return jvp(torch.sin, (x,), (x,))[1]

    assert_close(jvp(slope, (x,), (x,)), (x * x.cos(), 0 * x))


def test_jvp_shares_a_level_that_the_user_opened():
    x, v = rand(3), rand(3)
    with forward_ad.dual_level():
        slope = jvp(torch.sin, (forward_ad.make_dual(x, v),), (v,))[1]
        assert_close(forward_ad.unpack_dual(slope).tangent, -x.sin() * v * v)


def test_the_vjp_closure():
    x, u = torch.randn(3), rand(3)
    _, pull = vjp(torch.sin, x)
    for _ in range(2):
        assert_close(pull(u), ((x.cos() * u).float(),))
    assert_close(grad(lambda u: pull(u)[0].sum())(x), x.cos())
    pull(u, retain_graph=False)
    with pytest.raises(RuntimeError, match="second time"):
        pull(u)


def test_tangents_and_cotangents_match_by_key():
    a, b = rand(), rand()
    _, pull = vjp(lambda x: {"one": x, "two": 2 * x}, a)
    assert_close(pull({"two": b, "one": a}), (a + 2 * b,))
    assert_close(jvp(lambda d: d["a"] * 2, ({"a": a, "b": b},), ({"b": a, "a": b},))[1], 2 * b)


def test_jvp_keeps_the_dtype_of_a_zero_dim_primal():
    x = torch.tensor(1.0)
    assert_close(jvp(lambda x: x * 2.5 + 1, (x,), (x,))[1], torch.tensor(2.5))


def test_jvp_at_an_expanded_primal():
    x, v = rand(1).expand(3), rand(3)
    assert_close(jvp(torch.sin, (x,), (v,))[1], x.cos() * v)


def test_writes_to_arguments():
    x, v, scratch = rand(3), rand(3), rand(3)
    with pytest.raises(RuntimeError, match="leaf Variable"):
        grad(lambda x: x.mul_(2).sum())(x)
    assert_close(grad(lambda x, s: s.copy_(x * x).sum())(x, scratch), 2 * x)
    assert_close(scratch, x * x)
    doubled = 2 * x, v.clone()
    jvp(lambda x: x.mul_(2), (x,), (v,))
    assert_close((x, v), doubled)


def test_an_argument_can_be_reshaped_in_place():
    x, y = rand(3), rand(3)
    assert_close(grad(lambda x, y: (y.unsqueeze_(0) @ x).sum() * y.ndim)(x, y), 2 * y[0])


@pytest.mark.parametrize("jacobian", [jacrev, jacfwd])
@pytest.mark.parametrize("chunk_size", [None, 1, 4])
def test_jacobians_nest_the_inputs_inside_the_outputs(jacobian, chunk_size):
    def f(m, x):
        return (m @ x).sin(), x.prod()

    m, x = rand(2, 3), rand(3)
    assert_close(jacobian(f, (0, 1), chunk_size=chunk_size)(m, x), plain_jacobian(f, (m, x)))


@pytest.mark.parametrize("jacobian", [jacrev, jacfwd])
@pytest.mark.parametrize("chunk_size", [None, 2])
def test_jacobians_of_empty_tensors(jacobian, chunk_size):
    jacobian = functools.partial(jacobian, chunk_size=chunk_size)
    assert jacobian(torch.sin)(rand(0, 2)).shape == (0, 2, 0, 2)
    assert jacobian(torch.sum)(rand(0)).shape == (0,)
    assert jacobian(lambda x: (x.sum(), x), has_aux=True)(rand(0))[1].shape == (0,)


def test_jacrev_has_the_inputs_dtype_and_jacfwd_the_outputs():
    x = torch.randn(2)
    assert jacrev(torch.Tensor.double)(x).dtype == torch.float32
    assert jacfwd(torch.Tensor.double)(x).dtype == torch.float64


def test_hessian_of_two_arguments():
    def f(a, b):
        return (a.outer(b)).sin().sum()

    a, b = rand(2), rand(3)
    assert_close(hessian(f, (0, 1))(a, b), plain_hessian(f, (a, b)))


def test_random_ops_need_a_mode_in_jacfwd_but_not_in_jacrev():
    def f(x):
        noise = torch.rand_like(x)
        return x * noise, noise

    for jacobian in (jacrev(f, has_aux=True), jacfwd(f, has_aux=True, randomness="same")):
        matrix, noise = jacobian(rand(3))
        assert_close(matrix, noise.diag())
    with pytest.raises(layerstack.RandomnessError):
        jacfwd(f)(rand(3))


def test_complex_values():
    z, t = torch.randn(3, dtype=torch.complex128), rand(3)
    assert_close(grad(lambda z: (z.abs() ** 2).sum())(z), 2 * z)
    assert_close(jacfwd(lambda t: (1j * t).exp())(t), (1j * (1j * t).exp()).diag())


def test_linearize_calls_the_function_once_and_can_be_mapped():
    calls, x, vs = [], rand(3), rand(4, 3)

    def f(x):
        calls.append(1)
        return x.sin() if x.sum() > -100 else x

    y, push = linearize(f, x)
    assert_close((y, vmap(push)(vs), push(vs[0])), (x.sin(), x.cos() * vs, x.cos() * vs[0]))
    assert calls == [1]
    assert_close(vmap(lambda x: linearize(torch.sin, x)[1](x))(vs), vs.cos() * vs)


def test_an_escaped_tensor_acts_as_its_value():
    kept, x, w = [], rand(3), rand(3).requires_grad_()
    grad(lambda x: (kept.append(x * w), x.sum())[1])(x)
    assert type(kept[0] + 1) is torch.Tensor
    assert_close(torch.autograd.grad(kept[0].sum(), w)[0], x)
    assert_close(grad(lambda y: (y * kept[0]).sum())(x), x * w)


def test_a_tensor_that_escaped_an_inner_grad_still_belongs_to_the_outer_one():
    def outer(x):
        kept = []
        grad(lambda y: (kept.append(y.sin()), y)[1])(x)
        return kept[0] * 2

    x = rand()
    assert_close(grad(outer)(x), 2 * x.cos())


def test_work_handed_to_another_thread_is_refused():
    with (
        ThreadPoolExecutor(1) as pool,
        pytest.raises(layerstack.EscapedTensorError, match="thread"),
    ):
        grad(lambda x: pool.submit(torch.sin, x).result())(rand())


def test_grad_needs_no_more_memory_than_plain_autograd():
    def chain(x):
        for _ in range(30):
            x = x.sin()
        return x.sum()

    x = rand(2048).cpu()
    assert peak_bytes(lambda: grad(chain)(x)) <= 1.2 * peak_bytes(lambda: plain_grad(chain, x))


X, INTS, Z = torch.ones(2), torch.ones(2, dtype=torch.long), torch.ones(2, dtype=torch.cfloat)


@pytest.mark.parametrize(
    ("call", "error", "cause"),
    [
        (lambda: grad(torch.sum, [0])(X), RuntimeError, "must be an int"),
        (lambda: grad(torch.sum, ())(X), RuntimeError, "non-empty"),
        (lambda: grad(torch.sum, (0, -1))(X), RuntimeError, "twice"),
        (lambda: grad(torch.sum, 1)(X), RuntimeError, "only 1 positional"),
        (lambda: grad(torch.sum)(INTS), RuntimeError, "int64 tensor"),
        (lambda: grad(sum)([X, 1.0]), ValueError, r"input\[0\]\[1\]"),
        (lambda: grad(lambda x: x[:1])(X), RuntimeError, r"shape \(1,\), not a real"),
        (lambda: grad(torch.sum)(Z), RuntimeError, "not a real"),
        (lambda: grad(lambda x: 1.0)(X), RuntimeError, "no tensor"),
        (lambda: grad(lambda x: [x, x], has_aux=True)(X), RuntimeError, "not a tuple"),
        (lambda: vjp(lambda x: (), X), RuntimeError, "no tensor"),
        (lambda: vjp(torch.argmax, X), RuntimeError, "int64 tensor"),
        (lambda: vjp(torch.sin, X)[1]((X,)), RuntimeError, "tuple of length 1"),
        (lambda: vjp(torch.sin, X)[1](X[:1]), RuntimeError, r"shape \(1,\)"),
        (lambda: jvp(torch.sin, X, X), RuntimeError, "not a tuple"),
        (lambda: jvp(torch.sin, (1.0,), (1.0,)), RuntimeError, "Python float"),
        (lambda: jvp(torch.sin, (INTS,), (INTS,)), ValueError, "int64 tensor"),
        (lambda: jvp(torch.sin, (X,), [X]), RuntimeError, "a list of length 1 stands"),
        (lambda: jvp(torch.sin, (X,), (X[:1],)), RuntimeError, r"shape \(1,\)"),
        (lambda: jacrev(torch.sin)(Z), RuntimeError, "complex"),
        (lambda: jacfwd(torch.sin)(Z), RuntimeError, "complex"),
        (lambda: jacrev(torch.sin, chunk_size=0), ValueError, "at least one"),
        (lambda: linearize(torch.sin, X)[1](X.double()), RuntimeError, "float64 tensor"),
    ],
)
def test_bad_input_names_the_cause_and_the_line(call, error, cause):
    with pytest.raises(error, match=cause) as caught:
        call()
    assert caught.value.line[:2] == (__file__, call.__code__.co_firstlineno)
    assert caught.value.remedy


def test_a_view_that_is_returned_after_its_base_was_written():
    def f(x):
        y = x.sin()
        row = y[0]
        y.mul_(x)
        return row

    x = rand(2, 2)
    assert_close(jacrev(f)(x), plain_jacobian(f, x))


def test_a_write_over_a_saved_view_gets_autograds_own_error():
    def f(x):
        y = x.clone()
        y[0].mul_(y[1].cos())
        return y.sum()

    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        grad(f)(rand(2, 2))


@pytest.mark.parametrize("outer", [grad, lambda f: lambda x: plain_grad(f, x)])
def test_a_tangent_is_written_through_a_view_older_than_its_history(outer):
    def f(x):
        y = x.clone()
        whole = y[0:]
        whole.narrow(0, 0, 1).sin_()  # The tangent, a constant so far, now depends on x.
        whole.add_(x * x)
        return y

    x = rand(2)
    expected = torch.stack([2 - x[0].sin(), torch.tensor(2.0, dtype=x.dtype)])
    assert_close(outer(lambda x: jacfwd(f)(x).sum())(x), expected)
    assert_close(outer(lambda x: jvp(f, (x,), (torch.ones_like(x),))[1].sum())(x), expected)


@pytest.mark.parametrize("chunk_size", [None, 2])
def test_hessian_hands_back_aux(chunk_size):
    x = torch.randn(3)
    both = hessian(lambda x: (x.exp().sum(), {"y": x.sin()}), has_aux=True, chunk_size=chunk_size)
    torch.testing.assert_close(both(x), (x.exp().diag(), {"y": x.sin()}))
