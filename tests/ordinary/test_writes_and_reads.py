"""Programs that write into tensors they made, read values in Python, or pass odd containers."""

import collections
import copy
import dataclasses
import gc
import io
import math
import pickle
import types
import weakref

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn import functional as nnf
from torch.testing import assert_close

import layerstack as ls
from tests.nestings import (
    ALL,
    FORWARD,
    FUNCTIONAL,
    MAPPED,
    REVERSE,
    backward_vmap,
    grad_vmap,
    jvp_vmap,
    mlp,
    plain_grad,
    program,
    under,
)
from tests.oracles import central_difference, loop, rand

F64 = torch.float64


@program(ALL)
def test_tridiagonal_system_filled_through_views(x):
    m = torch.zeros(4, 4, dtype=F64).t()
    upper, flat = m.diagonal(1), m.t().view(-1)
    top = m[:2]
    upper += x[1:]
    m.diagonal().copy_(x.exp() + 3)
    m[1, 0] = flat[0] / 8 + x[0]
    return torch.linalg.solve(m, top[0] + 1)


@program(ALL)
def test_dynamic_programme_in_a_table(x):
    table = torch.full((3, 3), 9.0, dtype=F64)
    table[0] = torch.arange(3)
    for i in range(1, 3):
        for j in range(1, 3):
            best = torch.stack([table[i - 1, j], table[i, j - 1], table[i - 1, j - 1]])
            table[i, j] = (x[i] - x[j + 1]).square() - (-best).logsumexp(0)
    return table


@program(ALL)
def test_scatter_and_index_ops_into_fresh_tensors(x):
    order = x.argsort()
    a = torch.zeros(4, dtype=F64).scatter_(0, order, x.exp())
    b = torch.ones(2, dtype=F64).index_add_(0, order % 2, x)
    c = torch.ones(4, dtype=F64).masked_fill_(x > 0, 2.0)
    d = torch.zeros(4, dtype=F64)
    d[order] = x.sin()
    e = torch.tensor([1.0, 2.0], dtype=F64)
    e[0] *= x[0]
    return torch.cat([a, b, c, d, e])


@program([*MAPPED, *FUNCTIONAL, grad_vmap, backward_vmap, jvp_vmap])
def test_fresh_tensors_reshaped_in_place(x):
    a = torch.zeros(2, 2, dtype=F64)
    row = a[0]
    a.t_()
    a += x.view(2, 2)
    a.unsqueeze_(0)
    a[0, 0] *= 2
    return a + row


@under(MAPPED + REVERSE + FORWARD)
def test_writes_into_a_detached_value_are_differentiated():
    w = rand(4).requires_grad_()

    def f(x):
        state = (w * 2).detach()
        head = state[:2]
        state += x.sin()
        return state * head.sum()

    return f


@program(MAPPED + FUNCTIONAL + REVERSE)
def test_complex_parts_written_separately(x):
    z = torch.zeros(2, dtype=torch.complex128)
    z.real, z.imag = x[:2], x[2:]
    return (z * z.conj().exp()).real


@under(ALL)
def test_a_clone_of_a_captured_state_is_stepped():
    start = rand(4).requires_grad_()

    def f(x):
        state, history = start * 2, []
        for _ in range(2):
            state += 0.1 * x.sin()
            history.append(state.clone())
        return torch.stack(history)

    return f


@program(MAPPED + FUNCTIONAL)
def test_out_arguments(x):
    values, indices = torch.empty(0, dtype=F64), torch.empty(0, dtype=torch.long)
    torch.sort(x, out=(values, indices))
    both = torch.empty(2, 4, dtype=F64)
    torch.add(values, indices, out=both[0])
    torch.cat([x[2:], x[:2]], out=both[1])
    total = torch.empty((), dtype=F64)
    torch.sum(both, (0, 1), out=total)
    grown = torch.empty(0, dtype=F64)
    torch.matmul(both, x, out=grown)
    torch.stack([x, x], out=both)
    return both * total + grown[:, None]


@program(MAPPED + REVERSE)
def test_numpy_constants_made_inside(x):
    m = torch.from_numpy(np.eye(2)).to(x.device).clone()
    n = torch.as_tensor(np.zeros(2), device=x.device) + 0
    m[0] += x[:2]
    n += x[2:]
    return m * n


@pytest.mark.parametrize(
    "make", [torch.Tensor, torch.FloatTensor, lambda n: torch.tensor([0.0] * n)]
)
def test_tensors_from_older_constructors_can_be_written(make):
    def f(x):
        out = make(2).zero_()
        out += x
        return out

    xs = torch.randn(3, 2, device=make(1).device)
    assert_close(ls.vmap(f)(xs), xs)


@pytest.mark.parametrize(
    "transform",
    [ls.vmap, lambda f: ls.vmap(ls.grad(f)), lambda f: ls.grad(lambda x: ls.vmap(f)(x).sum())],
)
def test_legacy_constructors_read_their_elements(transform):
    def f(x):
        return x.sum() * torch.Tensor([x[0].detach(), 2.0]).sum().item()

    xs = rand(3, 2)
    xs[:, 0] = 1
    assert_close(transform(f)(xs), loop(f, xs) if transform is ls.vmap else torch.full_like(xs, 3))


@pytest.mark.parametrize("outer", [lambda f: f, ls.functionalize, lambda f: lambda x: ls.vjp(f, x)])
def test_a_written_tensor_that_is_kept_cannot_be_read_afterwards(outer):
    kept = []

    def f(x):
        kept.append(torch.zeros(2, dtype=F64))
        kept[0] += x
        return x

    with pytest.raises(ls.EscapedTensorError):
        outer(lambda xs: ls.vmap(f)(xs) + kept[0])(rand(3, 2))


def test_a_cache_filled_inside_is_an_ordinary_tensor_afterwards():
    cache = {}
    ls.vmap(lambda x: x * cache.setdefault("ramp", torch.arange(2.0)))(rand(3, 2))
    assert type(cache["ramp"]) is torch.Tensor
    assert pickle.loads(pickle.dumps(cache["ramp"])).tolist() == [0, 1]


def test_nothing_waits_for_the_garbage_collector():
    net, refs = mlp(2, 2), []

    def f(x):
        y = torch.zeros(2, 2, dtype=F64)
        y[x.argmax()][0] = x[0]
        leaf = x.detach().requires_grad_()
        h = net(leaf)
        h.register_hook(lambda g: g * 2)
        h.sum().backward()
        refs.extend(map(weakref.ref, (y, leaf, h)))
        return (y * leaf.grad * x).sum()

    for transform in (ls.vmap, lambda f: ls.vmap(ls.grad(f))):
        gc.disable()
        try:
            transform(f)(rand(3, 2))
            assert [ref() for ref in refs] == [None] * len(refs)
        finally:
            gc.enable()


@program(ALL)
def test_reads_on_which_the_examples_agree(x):
    p = x.softmax(0)
    assert torch.isfinite(x).all() and not torch.equal(x, p)
    assert p[0] and int(p[0] + 2) == 2
    count = int((p > 0).sum())
    assert (p >= 0).tolist() == [True] * count and x.argsort().sort()[0].cpu().numpy()[1] == 1
    top = x.masked_select(x > x.median()) + x[torch.where(x <= x.median())]
    hot = nnf.one_hot(x.argsort())[torch.nonzero(x == x.max())[0, 0]]
    return top.sum() * hot * math.sqrt(count) * len(x.argsort().unique())


@program(ALL)
def test_printing_and_copying(x):
    y = torch.zeros(4, dtype=F64)
    y += x
    same = y[0].abs() * 0
    print(x, y, [x.sum()], f"{x} {y} {x.sum()!r} {same:.1e} {x.argmax()!r}", file=io.StringIO())
    twin = copy.deepcopy({"a": x.detach(), "b": y.detach()})
    twin["a"] += 1
    return x * twin["a"] * twin["b"] * 0 + copy.copy(y.detach()) * 0 + y


@pytest.mark.parametrize("transform", [ls.grad, ls.jacfwd, ls.functionalize])
def test_saving_a_value_inside(transform):
    x, file = rand(3), io.BytesIO()

    def f(x):
        torch.save({"x": x.detach() * 2}, file)
        return x.sum() * pickle.loads(pickle.dumps(x.detach()))[0] * np.asarray(x.data.cpu())[1]

    transform(f)(x)
    file.seek(0)
    assert_close(torch.load(file)["x"], x * 2)


def newton(x):
    """Takes a different number of steps, and one of two exits, for each example."""
    target, root, steps = x.square().sum() + 1, torch.ones((), dtype=F64), 0
    while (root * root - target).abs() > 1e-3 * target:
        root, steps = (root + target / root) / 2, steps + 1
    if x[0] < 0:
        return root * x[x > 0].sum()
    return root * steps + x[: int(x.argmax())].sum()


def split(f, **options):
    return ls.vmap(f, divergence="split", **options)


@pytest.mark.parametrize("chunk_size", [None, 4])
def test_splitting_follows_each_examples_path(chunk_size):
    xs, vs = rand(6, 3) * 3, rand(6, 3)
    mapped, grads = split(newton, chunk_size=chunk_size), loop(lambda x: plain_grad(newton, x), xs)
    assert_close(mapped(xs), loop(newton, xs))
    assert_close(split(ls.grad(newton), chunk_size=chunk_size)(xs), grads)
    assert_close(ls.grad(lambda xs: mapped(xs).sum())(xs), grads)
    assert_close(plain_grad(lambda xs: mapped(xs).sum(), xs), grads)
    assert_close(ls.jvp(mapped, (xs,), (vs,))[1], central_difference(mapped, xs, vs))
    assert_close(ls.functionalize(mapped)(xs), loop(newton, xs))
    assert_close(split(mapped)(xs.view(2, 3, 3)), loop(newton, xs).view(2, 3))


def test_splitting_with_fresh_writes_and_plain_autograd():
    net = mlp(3, 4, 1).requires_grad_(False)

    def descend(x):
        z = nn.Parameter(torch.zeros(3, dtype=F64))
        for _ in range(4):
            loss = (net(z) - x[0]).square().sum()
            if loss < 0.3:
                break
            z.grad = None
            loss.backward()
            with torch.no_grad():
                z -= z.grad
        return z.detach()

    xs = rand(6, 3)
    assert_close(split(descend)(xs), loop(descend, xs))


@pytest.mark.parametrize("run", [lambda f, xs: f(xs), ls.vjp])
def test_a_dropped_run_leaves_no_gradient_in_parameters(run):
    net, xs = mlp(2, 1), rand(5, 2)

    def f(x):
        net(x).sum().backward()
        (net(x).sin() if x[0] > 0 else net(x).square()).sum().backward()
        return x

    loop(f, xs)
    want = 2 * net[0].weight.grad
    run(split(f), xs)
    assert_close(net[0].weight.grad, want)


def test_splitting_refuses_to_repeat_a_write_to_an_argument():
    with pytest.raises(ls.DivergenceError, match="writes an argument"):
        split(lambda x: x if x.add_(1) > 0 else -x)(torch.tensor([1.0, -2.0]))


def test_a_divergence_shows_the_line_and_the_values():
    with pytest.raises(ls.DivergenceError, match=r"(?s)if x > 0.*True, False"):
        ls.vmap(lambda x: x if x > 0 else -x)(torch.tensor([1.0, -1.0]))


@dataclasses.dataclass(frozen=True, slots=True)
class Body:
    position: torch.Tensor
    spin: torch.Tensor | None = None
    name: str = "moon"
    masses: tuple = (1.0, 2.0)


@dataclasses.dataclass
class Output(collections.OrderedDict):
    """Built as the output classes of Hugging Face are, but unknown to torch's registry."""

    logits: torch.Tensor = None
    cache: object = None

    def __post_init__(self):
        self.update({k: v for k, v in vars(self).items() if v is not None})


class Config(dict):
    __getattr__ = dict.__getitem__


def test_dataclasses_in_and_out():
    xs = rand(3, 2)

    def energy(body):
        return body.position.square().sum() * body.masses[1], Body(body.position * 2, name="sun")

    grads, aux = ls.vmap(ls.grad(energy, has_aux=True))(Body(xs))
    assert_close((grads.position, aux.position), (4 * xs, 2 * xs))
    assert (grads.spin, grads.name, aux.name) == (None, "moon", "sun")
    assert_close(ls.jvp(energy, (Body(xs),), (Body(xs),))[1][1].position, 2 * xs)


def test_a_dataclass_that_is_also_a_dict():
    xs = rand(3, 2)
    out = ls.vmap(lambda x: Output(logits=x * 2))(xs)
    assert_close((out.logits, out["logits"]), (xs * 2, xs * 2))
    assert out.cache is None and list(out) == ["logits"]


@pytest.mark.parametrize(
    ("make", "get"),
    [
        (lambda x: Config(x=x), lambda c: c.x),
        (lambda x: collections.UserDict(x=x), lambda c: c["x"]),
        (lambda x: types.SimpleNamespace(x=x, n=3), lambda c: c.x),
        (lambda x: collections.deque([x]), lambda c: c[0]),
        (lambda x: type("Items", (list,), {})([x]), lambda c: c[0]),
    ],
)
def test_other_containers_keep_their_class(make, get):
    xs = rand(3, 2)
    batch = make(xs)
    out = ls.vmap(ls.grad(lambda c: get(c).square().sum()))(batch)
    assert type(out) is type(batch)
    assert_close(get(out), 2 * xs)


def test_results_that_are_not_tensors_pass_through():
    xs = rand(3, 2)

    def f(x):
        return x.sum(), {"steps": 3, "mode": "fast", "mask": None, "best": x.max(0)}

    _, aux = ls.vmap(ls.grad(f, has_aux=True))(xs)
    assert (aux["steps"], aux["mode"], aux["mask"]) == (3, "fast", None)
    assert_close(aux["best"].indices, xs.argmax(1))


def test_catching_an_error_of_some_examples_is_a_branch():
    def factor(a):
        try:
            return torch.linalg.cholesky(a)
        except torch.linalg.LinAlgError:
            return torch.linalg.cholesky(a + 5 * torch.eye(2))

    matrices = torch.tensor([1.0, -2.0, 3.0, -4.0]).view(4, 1, 1) * torch.eye(2)
    want = loop(factor, matrices)
    with pytest.raises(ls.DivergenceError, match="False, True, False, True"):
        ls.vmap(factor)(matrices)
    with pytest.raises(torch.linalg.LinAlgError):
        ls.vmap(torch.linalg.cholesky, divergence="split")(matrices)
    assert_close(ls.vmap(factor)(matrices[1::2]), want[1::2])
    split = ls.vmap(factor, divergence="split")
    assert_close(split(matrices), want)
    grid = torch.stack([matrices, matrices.flip(0), matrices.abs()])
    assert_close(ls.vmap(split, divergence="split")(grid), loop(lambda m: loop(factor, m), grid))
