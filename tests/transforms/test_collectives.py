"""The oracle is the same computation written on the whole batch, under plain autograd."""

import pytest
import torch
from torch.autograd import functional
from torch.testing import assert_close

import layerstack
from layerstack import all_gather, axis_index, cond, grad, jacrev, jvp, pmean, psum, vmap
from tests.oracles import loop, plain_grad, rand


def normalised(x):
    centred = x - pmean(x, "i")
    return centred / (psum(centred.square(), "i") + 1).sqrt()


def normalised_batch(xs):
    centred = xs - xs.mean(0)
    return centred / (centred.square().sum(0) + 1).sqrt()


def attention(x):
    everyone = all_gather(x.sin(), "i")
    return (everyone @ x).softmax(0) @ everyone * (axis_index("i") + 1)


def attention_batch(xs):
    return (xs @ xs.sin().T).softmax(1) @ xs.sin() * torch.arange(1, len(xs) + 1)[:, None]


def named(f, **options):
    return vmap(f, axis_name="i", **options)


def total(f):
    return lambda x: f(x).cos().sum()


pairs = pytest.mark.parametrize(
    ("f", "whole"), [(normalised, normalised_batch), (attention, attention_batch)]
)


@pairs
def test_values_and_first_derivatives(f, whole):
    xs, vs = rand(4, 3), rand(4, 3)
    assert_close(named(f)(xs), whole(xs))
    assert_close(named(f, in_dims=1)(xs.T), whole(xs))
    assert_close(named(layerstack.functionalize(f))(xs), whole(xs))
    gradient = plain_grad(total(whole), xs)
    assert_close(plain_grad(total(named(f)), xs), gradient)
    assert_close(grad(total(named(f)))(xs), gradient)
    assert_close(named(grad(total(f)))(xs), gradient)
    slope = functional.jvp(whole, xs, vs)
    assert_close(jvp(named(f), (xs,), (vs,)), slope)
    assert_close(named(lambda x, v: jvp(f, (x,), (v,)))(xs, vs), slope)


@pairs
def test_second_derivatives_on_either_side_of_the_vmap(f, whole):
    xs, vs = rand(4, 3), rand(4, 3)
    product = functional.hvp(total(whole), xs, vs)[1]
    g = grad(total(f))
    slope = lambda x, v: jvp(total(f), (x,), (v,))[1]  # noqa: E731
    assert_close(named(lambda x, v: jvp(g, (x,), (v,))[1])(xs, vs), product)
    assert_close(named(grad(lambda x, v: g(x) @ v))(xs, vs), product)
    assert_close(named(grad(slope))(xs, vs), product)
    assert_close(jvp(named(g), (xs,), (vs,))[1], product)
    assert_close(grad(lambda xs: (named(g)(xs) * vs).sum())(xs), product)
    twice = named(lambda x, v: jvp(lambda x: slope(x, v), (x,), (v,))[1])(xs, vs)
    assert_close(twice.sum(), (product * vs).sum())


@pairs
def test_other_vmaps_on_either_side(f, whole):
    xs = rand(4, 2, 3)
    wanted = loop(whole, xs.transpose(0, 1)).transpose(0, 1)
    assert_close(named(vmap(f))(xs), wanted)
    assert_close(named(vmap(f, in_dims=1, axis_name="j"))(xs.mT), wanted)
    assert_close(vmap(named(f), 1, 1)(xs), wanted)
    summed = functional.jacobian(lambda xs: whole(xs).sum(0), xs[:, 0]).transpose(0, 1)
    assert_close(named(jacrev(f))(xs[:, 0]), summed)


def test_two_names_reach_two_axes():
    def f(x):
        return psum(x, "i"), psum(x, "j"), all_gather(all_gather(x, "j"), "i"), axis_index("i")

    xs = rand(2, 3)
    down, across, everything, row = named(vmap(f, axis_name="j"))(xs)
    assert_close(down, xs.sum(0).expand(2, 3))
    assert_close(across, xs.sum(1, keepdim=True).expand(2, 3))
    assert_close(everything, xs.expand(2, 3, 2, 3))
    assert row.tolist() == [[0] * 3, [1] * 3]


def test_shared_values_numbers_and_containers():
    w, xs = rand(2), rand(3, 2)
    out = named(lambda x: psum({"w": w, "n": 1, "up": [x > 0]}, "i"), out_dims=None)(xs)
    assert_close(out, {"w": 3 * w, "n": torch.tensor(3), "up": [(xs > 0).sum(0)]})
    assert_close(named(lambda x: all_gather(w, "i"), out_dims=None)(xs), w.expand(3, 2))
    assert named(lambda x: psum(x, "i"), out_dims=None)(xs[:0]).tolist() == [0, 0]


def test_the_gradients_of_a_shared_parameter_add_up_to_that_of_the_total():
    w, xs = rand(3), rand(4, 3)
    each = named(grad(lambda w, x: total(normalised)(w * x)), in_dims=(None, 0))(w, xs)
    assert_close(each.sum(0), plain_grad(lambda w: total(normalised_batch)(w * xs), w))


def test_results_are_each_examples_own_to_write():
    xs = rand(3, 2)
    before = xs.clone()
    assert_close(named(lambda x: psum(x, "i").sub_(x))(xs), xs.sum(0) - xs)
    assert_close(named(lambda x: all_gather(x, "i").mul_(x))(xs), xs * xs[:, None])
    assert_close(xs, before)


def test_a_half_precision_mean_does_not_overflow():
    xs = torch.full((100,), 1000.0, dtype=torch.float16)
    assert_close(named(lambda x: pmean(x, "i"))(xs), xs)


@pytest.mark.parametrize("chunk_size", [None, 2])
def test_axis_index_counts_through_chunks_and_groups(chunk_size):
    def f(x):
        return axis_index("i") * (1 if x > 0 else -1)

    xs = torch.tensor([1.0, -1, -1, 1, 1])
    assert named(f, chunk_size=chunk_size, divergence="split")(xs).tolist() == [0, -1, -2, 3, 4]


def test_axis_index_in_a_branch_is_that_of_an_example_that_takes_it():
    table = torch.tensor([5.0, 6.0])
    f = lambda x: cond(axis_index("i") < 2, lambda: table[axis_index("i")], lambda: x)  # noqa: E731
    assert named(f)(torch.zeros(4)).tolist() == [5, 6, 0, 0]


def test_collectives_work_in_control_flow_on_which_the_examples_agree():
    def f(x):
        return layerstack.while_loop(
            lambda x: psum(x, "i") > 1, lambda x: ((x + pmean(x, "i")) / 4,), (x,)
        )[0]

    xs = wanted = torch.tensor([1.0, 2.0, 6.0])
    while wanted.sum() > 1:
        wanted = (wanted + wanted.mean()) / 4
    assert_close(named(f)(xs), wanted)


@pytest.mark.parametrize(
    ("mapped", "message"),
    [
        (named(lambda x: psum(x, "i"), chunk_size=2), "With chunk_size"),
        (named(lambda x: all_gather(x, "i") * int(x > 0), divergence="split"), "With divergence"),
        (named(lambda x: cond(x > 0, lambda: psum(x, "i"), lambda: x)), "inside a cond"),
        (named(lambda x: psum(x, "j")), "No vmap around this call"),
        (vmap(grad(lambda x: x * axis_index("i"))), "No vmap around this call"),
        (named(lambda x: named(abs)(x[None])), "same name"),
        (named(lambda x: psum("x", "i")), "Python str"),
        (named(lambda x: pmean(x, 0)), "is a string"),
        (lambda xs: vmap(abs, mesh="cpu"), "not a DeviceMesh"),
    ],
)
def test_what_cannot_be_right_is_refused(mapped, message):
    with pytest.raises(layerstack.LayerstackError, match=message):
        mapped(torch.tensor([1.0, -1.0, 2.0]))
