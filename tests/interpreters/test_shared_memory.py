"""Aliases that no view op makes: `.data`, `set_`, Parameters, copies, NumPy and resizing."""

import copy

import numpy as np
import pytest
import torch
from torch import nn
from torch.testing import assert_close

import layerstack as ls
from layerstack import functionalize, grad, jacfwd, jacrev, vmap
from tests.oracles import loop, plain_grad

NESTINGS = {
    "vmap": lambda f, xs: vmap(f)(xs),
    "in_dims": lambda f, xs: vmap(f, 1)(xs.t().contiguous()),
    "nested_chunks": lambda f, xs: vmap(vmap(f, chunk_size=1))(xs.view(2, 2, -1)).flatten(0, 1),
    "vmap_vmap": lambda f, xs: vmap(vmap(f))(xs.view(2, 2, -1)).flatten(0, 1),
    "functionalize": lambda f, xs: loop(functionalize(f), xs),
    "vmap_functionalize": lambda f, xs: vmap(functionalize(f))(xs),
    "functionalize_vmap": lambda f, xs: functionalize(vmap(f))(xs),
    "grad_vmap": lambda f, xs: grad(lambda w: (w * 1, vmap(f)(xs)), has_aux=True)(xs[0, 0])[1],
    "jit_vmap": lambda f, xs: [g(xs.clone()) for g in [ls.jit(vmap(f))] * 2][1],
}
nestings = pytest.mark.parametrize("run", NESTINGS.values(), ids=NESTINGS)
pytestmark = pytest.mark.filterwarnings("ignore::layerstack.RetraceWarning")


def by_data(a):
    b = torch.ones(1)
    b.data = a
    return b


ALIASES = {
    "data": by_data,
    "set_": lambda a: torch.empty(0).set_(a),
    "set_window": lambda a: torch.empty(0).set_(a, 1, (2,), (1,)),
    "parameter": lambda a: nn.Parameter(a, requires_grad=False),
    "parameter_of_a_view": lambda a: nn.Parameter(a[1:], requires_grad=False),
    "as_subclass": lambda a: a.as_subclass(torch.Tensor),
    "copy": copy.copy,
}


@nestings
@pytest.mark.parametrize("alias", ALIASES.values(), ids=ALIASES)
@pytest.mark.parametrize("start", ["shared", "mapped"])
def test_writes_pass_both_ways_through_an_alias(run, alias, start):
    def f(x):
        a = torch.arange(3.0) if start == "shared" else x * 2
        b = alias(a)
        a += x
        seen = b * 1
        b.mul_(x[0])
        return torch.cat([a, b, seen])

    xs = torch.randn(4, 3)
    assert_close(run(f, xs.clone()), loop(f, xs))


def old_views_keep_the_old_data(x):
    a = torch.zeros(3)
    head = a[:2]
    a.data = torch.ones(3)
    a += x
    head += x[1:]
    return torch.cat([a, head])


def mapped_data_in_another_shape(x):
    a, y = torch.zeros(1), x * 2
    head = a[:1]
    a.data = y
    y += 1
    return torch.cat([a.view(a.shape[0]), head])


def mapped_tensor_takes_shared_data(x):
    y, a = x * 1, torch.ones(3)
    y.data = a
    y += x
    return a


def overlapping_foreach(x):
    y, z = x * 1, torch.zeros(3)
    torch._foreach_add_([y[:2], y[1:]], 10.0)
    torch._foreach_add_([z[:2], z[1:], y], [x[1:], x[:2], z])
    return torch.cat([y, z])


def deep_copied_views(x):
    y, z = x * 1, torch.arange(3.0)
    head, whole, tail, part, other = copy.deepcopy((y[:1], y, y[1:], z[::2], z))
    head.zero_()
    whole.mul_(2)
    part += x[:2]
    return torch.cat([head, whole, tail, other, y])


def shrunk_and_restored(x):
    y, z = x + 1, torch.arange(3.0)
    head = y.resize_(2).sum()
    z.resize_(1).add_(x[0])
    return torch.cat([y.resize_(3) * head, z.resize_(3), (x * 2)[:1].resize_(3)])


def outgrown(x):
    y, z = x + 1, torch.ones(3)
    head, tail = y[:2], z[1:]
    y.resize_(8)[3:] = 1
    z.resize_(2, 3)[1] = x
    y += 1
    z *= x[0]
    head *= 3
    return torch.cat([y, head, z.flatten(), tail])


@nestings
@pytest.mark.parametrize(
    "f",
    [
        old_views_keep_the_old_data,
        mapped_data_in_another_shape,
        mapped_tensor_takes_shared_data,
        overlapping_foreach,
        deep_copied_views,
        shrunk_and_restored,
        outgrown,
    ],
)
def test_shared_memory_behaves_as_in_a_loop(run, f):
    xs = torch.randn(4, 3)
    assert_close(run(f, xs.clone()), loop(f, xs))


@nestings
@pytest.mark.parametrize("lend", [torch.Tensor.numpy, np.asarray, np.from_dlpack])
def test_an_array_shows_its_tensor_and_writes_to_it(run, lend):
    def f(x):
        y, z = x * 1, torch.zeros(3)
        array = lend(y[1:])
        y += 1
        seen = float(array[0])
        y.numpy()[0] = 9.0
        z.numpy()[1] = seen
        z += x
        x.numpy()[2] = 5.0
        return torch.cat([y, z, x])

    xs = torch.arange(3.0).repeat(4, 1)
    assert_close(run(f, xs.clone()), loop(f, xs))


@pytest.mark.parametrize("transform", [vmap, functionalize])
def test_a_last_write_through_an_array_reaches_the_argument(transform):
    def f(x):
        x.numpy()[..., 0] = 7.0
        return ()

    transform(f)(xs := torch.zeros(2, 2))
    assert xs.tolist() == [[7.0, 0.0], [7.0, 0.0]]


def test_an_array_cannot_show_values_that_differ_between_examples():
    def f(x):
        y = torch.zeros(3)
        array = y.numpy()
        y += x
        return x * float(array.sum())

    xs = torch.randn(2, 3)
    with pytest.raises(ls.DivergenceError):
        vmap(f)(xs)
    assert_close(vmap(f, divergence="split")(xs), loop(f, xs))


def test_mapped_values_are_not_written_into_memory_from_outside():
    array, outside = np.zeros(3, np.float32), torch.zeros(3)

    def given_away(x):
        outside.data = inside = torch.zeros(3)
        return inside.add_(x)

    def borrowed(x):
        y = x * 1
        y.data = outside
        return y.add_(x)

    for f in (lambda x: torch.from_numpy(array).add_(x), given_away, borrowed):
        with pytest.raises(ls.SharedWriteError):
            vmap(f)(torch.ones(2, 3))


def test_a_parameter_made_from_a_written_tensor_is_each_example_s_own_leaf():
    def f(x):
        a = torch.zeros(3)
        p = nn.Parameter(a)
        a += x
        return torch.autograd.grad(p.sin().sum(), p)[0]

    xs = torch.randn(2, 3)
    assert_close(vmap(f)(xs), xs.cos())


def test_functionalize_fills_an_argument_that_grows_or_gets_other_data():
    def f(x, out, other):
        torch.mul(x, 2, out=out)
        out.unsqueeze_(0).add_(1)
        other.data = x * 3
        other.add_(1)

    x, out, other = torch.arange(3.0), torch.empty(0), torch.zeros(2)
    functionalize(f)(x, out, other)
    assert_close((out, other), (x[None] * 2 + 1, x * 3 + 1))


@pytest.mark.parametrize("run", [lambda f, xs: vmap(grad(f))(xs), lambda f, xs: loop(grad(f), xs)])
def test_a_write_through_data_is_not_counted_by_autograd(run):
    def f(x):
        y = x * 1
        z = y.sin()
        y.data[0] = 0.0
        return z.sum()

    xs = torch.randn(2, 3)
    want = loop(lambda x: plain_grad(f, x), xs)
    assert_close(run(f, xs), want)
    assert_close(plain_grad(lambda xs: vmap(f)(xs).sum(), xs), want)


@pytest.mark.parametrize(
    "compute",
    [
        lambda xs: vmap(lambda x: torch.zeros(3))(xs),
        lambda xs: vmap(grad(torch.sum))(xs),
        lambda xs: vmap(lambda x, w: w, (0, None))(xs, xs[0]),
        lambda xs: jacrev(lambda x: torch.ones(3))(xs[0]),
        lambda xs: jacfwd(lambda x: torch.ones(3))(xs[0]),
    ],
)
def test_each_element_of_a_result_has_its_own_memory(compute):
    result = compute(torch.randn(3, 3))
    before = result.clone()
    result[0, 0] += 1
    assert (result != before).sum() == 1


@pytest.mark.parametrize("transform", [grad, jacrev, lambda f: vmap(grad(f))])
@pytest.mark.parametrize("read", [torch.Tensor.numpy, np.asarray, np.from_dlpack])
def test_numpy_cannot_read_a_differentiated_tensor(transform, read):
    with pytest.raises(ls.TransformError, match="requires grad"):
        transform(lambda x: x.sum() * float(read(x).sum()))(torch.ones(2, 3))


def total_squared(a, b):
    return (a + b).square().sum()


@pytest.mark.parametrize("size", [1, 3])
@pytest.mark.parametrize(
    "compute",
    [
        lambda xs, w: vmap(grad(total_squared, (0, 1)))(xs, xs + 1),
        lambda xs, w: vmap(lambda x: (y := x * 2, y[1:], y), out_dims=(0, 0, 1))(xs),
        lambda xs, w: vmap(lambda x: (x, x[1:], w))(xs),
        lambda xs, w: vmap(lambda x: [(x * 2).unfold(0, 2, 1)])(xs),
        lambda xs, w: functionalize(vmap(lambda x: (x, y := x * 2, y)))(xs),
        lambda xs, w: vmap(vmap(lambda x: (x, y := x * 2, y)))(xs),
        lambda xs, w: jacrev(torch.add, (0, 1))(w, w + 1),
        lambda xs, w: jacfwd(lambda x: (y := x * 2, y))(w),
    ],
)
def test_a_write_to_one_result_reaches_no_other_and_no_argument(compute, size):
    xs, w = torch.randn(size, 3), torch.randn(3)
    results = compute(xs, w)
    want = [xs.clone(), w.clone(), *(result + 1 for result in results)]
    for result in results:
        for part in result.unbind(-1):
            part.add_(1)
    assert_close([xs, w, *results], want)


@nestings
@pytest.mark.parametrize("where", [(), (1, (2,)), (0, (2,), (2,))])
@pytest.mark.parametrize("take", [lambda a: a, lambda a: a[1:]], ids=["base", "view"])
def test_writes_pass_both_ways_through_a_storage(run, take, where):
    def f(x):
        torch.zeros(3).add_(x)  # From here on, a vmap looks for stand-ins.
        a = torch.arange(3.0)
        b = torch.empty(0).set_(take(a).untyped_storage(), *where)
        a += x
        seen = b * 1
        b.mul_(x[0])
        return torch.cat([a, b, seen])

    xs = torch.randn(4, 3)
    assert_close(run(f, xs.clone()), loop(f, xs))


def test_the_storage_of_a_transform_s_tensor_keeps_its_dtype():
    with pytest.raises(ls.UnsupportedError, match=r"view\(dtype\)"):
        functionalize(lambda x: torch.empty(0).int().set_(x.untyped_storage()))(torch.ones(2))


def test_a_storage_from_outside_takes_no_mapped_values():
    outside = torch.zeros(3)
    storage = torch.zeros(3).untyped_storage()
    for alias in (lambda: copy.copy(outside), lambda: torch.empty(0).set_(storage)):
        with pytest.raises(ls.SharedWriteError):
            vmap(lambda x: alias().add_(x))(torch.ones(2, 3))  # noqa: B023


@pytest.mark.parametrize("chunk_size", [None, 1, 3])
def test_chunks_write_once_through_the_array_of_an_outside_tensor(chunk_size):
    count, read = torch.zeros(1), [torch.ones(1)]

    def f(x):
        if read:  # Only the first chunk reads this one, which is no disagreement.
            read.pop().numpy()
        count.numpy()[:] += 1
        return x * count.mul_(2)[0]

    assert vmap(f, chunk_size=chunk_size)(torch.ones(4)).tolist() == [2.0] * 4
    assert count.item() == 2


@pytest.mark.parametrize("is_before", [False, True])
def test_groups_do_not_repeat_a_write_through_an_array(is_before):
    count = torch.zeros(1)

    def f(x, step):
        count.numpy()[:] += step * is_before
        y = x if x > 0 else -x
        count.numpy()[:] += step * (not is_before)
        return y

    mapped, xs = vmap(f, (0, None), divergence="split"), torch.tensor([1.0, -2.0])
    assert_close(mapped(xs, 0), xs.abs())
    with pytest.raises(ls.DivergenceError, match="numpy writes"):
        mapped(xs, 1)


def test_a_tensor_is_known_again_after_an_outer_vmap_has_promoted_it():
    def through_argument_and_capture(x):
        total = torch.zeros(3)
        return functionalize(lambda a: (total.add_(x), a.mul_(2), total[1:] * 1)[2])(total)

    def in_chunks(x):
        total = torch.zeros(3)
        vmap(lambda y: y * total.add_(x), chunk_size=1)(torch.ones(2))
        return total

    xs = torch.randn(2, 3)
    assert_close(vmap(through_argument_and_capture)(xs), 2 * xs[:, 1:])
    assert_close(vmap(in_chunks)(xs), xs)


@pytest.mark.parametrize("transform", [vmap, grad, functionalize])
def test_swapping_two_tensors_is_refused_only_inside(transform):
    with pytest.raises(ls.UnsupportedError, match="Swap the names"):
        transform(lambda x: torch.utils.swap_tensors(torch.zeros(2), x * 2))(torch.ones(2))
    torch.utils.swap_tensors(a := torch.zeros(2), torch.ones(2))
    assert a.tolist() == [1, 1]
