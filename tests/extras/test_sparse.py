import itertools

import pytest
import torch
from torch import nn
from torch.nn import functional as F
from torch.testing import assert_close

import layerstack as ls
from layerstack.extras.colouring import count_of, plan, symmetric_plan
from tests.extras.test_laplacian import MODULES, PROGRAMS
from tests.oracles import loop, peak_bytes, plain_grad, rand


def dense(tree):
    return ls.extend.map_leaves(lambda x: x.to_dense(), tree)


def checked(f, x):
    """Return the sparse Jacobian and Hessian, which must be right, and valid sparse tensors."""

    def energy(x):
        return f(x).sin().sum()

    results = ls.sparse_jacobian(f)(x), ls.sparse_hessian(energy)(x)
    assert_close(dense(results), (ls.jacrev(f)(x), ls.hessian(energy)(x)))
    for y in results:
        torch.sparse_coo_tensor(
            y.indices(), y.values(), y.shape, is_coalesced=True, check_invariants=True
        )
    return results


@pytest.mark.parametrize("name", PROGRAMS)
def test_a_program(name):
    checked(PROGRAMS[name], rand(2, 3))


@pytest.mark.parametrize("name", MODULES)
def test_a_module(name):
    build, shape = MODULES[name]
    checked(nn.Sequential(nn.Linear(2, 2), build()).double(), rand(*shape))


INDEX, MASK, W = torch.tensor([4, 0, 4, 2]), torch.arange(36).view(6, 6) % 5 > 2, rand(6, 6)
BAND = W.tril(1).triu(-1)


def with_borders(x):
    y = torch.zeros_like(x)
    y[1:-1] = x[2:] * x[:-2]
    y[0], y[:, INDEX[:2]] = x[0] - 1, 0
    y[INDEX[2:], 1] += x[0, :2]
    return y


TIGHT = {
    "stencil": lambda x: x.roll(1, 0) * x - x.roll(-1, 1),
    "borders": with_borders,
    "gather": lambda x: x[INDEX] * x[:, INDEX].t(),
    "scatter": lambda x: torch.zeros_like(x).index_add(0, INDEX, x[:4] ** 2, alpha=2),
    "broadcast put": lambda x: x.index_put((INDEX[1:],), x[0] * 2).index_put((MASK,), x[1, 1]),
    "fill": lambda x: x.index_fill(0, INDEX, x[3, 3]) * x.trace(),
    "mask": lambda x: torch.cat([x[MASK], torch.where(MASK, x, x.t()).flatten()]),
    "masked sum": lambda x: x.masked_fill(MASK, 2).sum(0),
    "rows": lambda x: (x @ W).softmax(1) * x.norm(dim=1, keepdim=True),
    "layer norm": lambda x: F.layer_norm(x, (6,)),
    "matrices": lambda x: torch.linalg.inv(x.view(9, 2, 2)) + x.view(9, 2, 2).det()[:, None, None],
    "vmap": ls.vmap(lambda row: row.dot(row.flip(0))),
    "padding": lambda x: F.pad(x, (1, 2), "reflect") * F.pad(x, (2, 1), value=2.0),
    "convolution": lambda x: F.conv1d(x[None], W[:, :4].view(6, 2, 2), None, 2, 1, 3, groups=3),
    "transposed": lambda x: F.conv_transpose2d(x[None], W[None, None, :3, :2], None, 2, 1, 1),
    "pool": lambda x: F.avg_pool2d(x[None], 3, 2, 1),
    "sparse factor": lambda x: BAND.to_sparse() @ x + torch.sparse.mm(BAND.to_sparse(), x),
    "arrow": lambda x: torch.cat([x.flatten() * x[0, 0], x.sum()[None]]),
    "steps": lambda x: x * x.sum().floor().exp().clamp(1, 2) + x.detach().sum(),
}


@pytest.mark.parametrize("name", TIGHT)
def test_no_more_is_stored_than_can_be_nonzero(name):
    jacobian, _ = checked(TIGHT[name], rand(6, 6))
    assert jacobian.values().all()


SELECTING = {
    "masked_scatter": lambda x: torch.zeros_like(x).masked_scatter(x > 0, x),
    "masked_scatter into": lambda x: x.masked_scatter(x > 0, x.flip(0) ** 2),
    "masked_fill": lambda x: x.masked_fill(x > 0, x[0]),
    "masked_select": lambda x: x.masked_select(x > 0),
    "where": lambda x: torch.where(x > 0, x[0], x.roll(1)),
    "index": lambda x: x[x > 0].sum() * x[x.argsort()],
    "gathers": lambda x: x.gather(0, i := x.argsort()) * x.take(i.flip(0)) * x.index_select(0, i),
    "embedding": lambda x: F.embedding(x.argsort(), x[:, None]),
    "index_fill": lambda x: x.index_fill(0, x.argsort()[:2], x[3]),
    "index_put": lambda x: x.index_put((x > 0,), x[0]).index_put((x.argsort(),), x, True),
    "index_add": lambda x: x.index_add(0, x.argsort(), x).index_copy(0, x.argsort()[:2], x[:2]),
    "scatter": lambda x: x.scatter(0, x.argsort()[:2], x[:2]).scatter_add(0, x.argsort(), x),
    "scatter_reduce": lambda x: x.scatter_reduce(0, (x > 0).long(), x.flip(0), "amax"),
    "put": lambda x: x.put(x.argsort()[:2], x[:2]),
}


@pytest.mark.parametrize("name", SELECTING)
def test_a_mask_or_index_that_is_computed_from_the_input(name):
    checked(SELECTING[name], torch.tensor([2.0, -1.0, 3.0, -4.0, 0.5], dtype=torch.float64))


def test_a_value_that_is_zero_proves_nothing():
    jacobian = ls.sparse_jacobian(lambda x: (x * x.roll(1)).relu() * torch.zeros(4))(torch.zeros(4))
    assert len(jacobian.values()) == 8


def test_a_function_counts_as_dense_and_need_not_be_symmetric():
    class Skewed(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            return x.clone()

        @staticmethod
        def backward(ctx, g):
            return g.roll(1) * torch.arange(4)

    checked(lambda x: Skewed.apply(x * x) + x.flip(0), rand(4))


def with_module_hook(y, hook):
    module = nn.Identity()
    module.register_full_backward_hook(lambda _, grads, __: (hook(grads[0]),))
    return module(y)


HOOKS = {
    "tensor": lambda y, hook: (y.register_hook(hook), y)[1],
    "node": lambda y, hook: (y.grad_fn.register_prehook(lambda grads: (hook(grads[0]),)), y)[1],
    "module": with_module_hook,
}


@pytest.mark.parametrize("hook", [lambda g: g.roll(1), lambda g: g.clamp(-0.1, 0.1)])
@pytest.mark.parametrize("kind", HOOKS)
def test_a_backward_hook(kind, hook):
    def f(x):
        return HOOKS[kind](x * x, hook).exp()

    def energy(x):
        return f(x).sum()

    x = rand(4)
    assert_close(ls.sparse_jacobian(f)(x).to_dense(), torch.autograd.functional.jacobian(f, x))
    assert_close(ls.sparse_hessian(energy)(x).to_dense(), ls.jacrev(ls.grad(energy))(x))


def test_printing_and_checkpoints_are_not_taken_for_hooks():
    def f(x):
        str(y := torch.utils.checkpoint.checkpoint(torch.sin, x, use_reentrant=False))
        return y

    assert len(ls.sparse_jacobian(f)(rand(4)).values()) == 4


def test_derivatives_of_a_subclass_are_plain():
    class Doubles(torch.Tensor):
        def __add__(self, other):
            return super().__add__(other) * 2

    x = rand(3).as_subclass(Doubles)
    jacobian = ls.sparse_jacobian(lambda x: x + x)(x)
    hessian = ls.sparse_hessian(lambda x: (x * x + 1).sum())(x)
    for y in (jacobian, hessian):
        assert type(y) is torch.Tensor
        assert_close(y.to_dense(), 4 * torch.eye(3).double())


@pytest.mark.parametrize(
    ("f", "has_aux"), [(torch.sin, False), (lambda x: [x.sum()], False), (torch.sum, True)]
)
def test_a_hessian_names_itself_in_errors(f, has_aux):
    with pytest.raises(ls.LayerstackError, match=r"^sparse_hessian"):
        ls.sparse_hessian(f, has_aux=has_aux)(rand(3))


def test_the_function_runs_once_and_draws_once():
    outputs = []

    def f(x):
        y = F.dropout(x[torch.randperm(9)], 0.5)
        outputs.append(y)
        return y, y

    x = rand(9)
    jacobian, y = ls.sparse_jacobian(f, has_aux=True)(x)
    assert_close(jacobian @ x, y)
    assert len(outputs) == 1


def shifting(x, index, mask):
    y = torch.where(mask, x[index], x.roll(1)) * x[x.argsort()]
    return y.flip(0) if x[0] > 0 else y


@pytest.mark.filterwarnings("ignore::layerstack.RetraceWarning")
@pytest.mark.parametrize("jit", [lambda f: f, ls.jit, lambda f: ls.jit(f, pure=True)])
def test_a_changed_branch_index_or_mask_finds_the_pattern_again(jit):
    f, x, index, mask = (
        jit(ls.sparse_jacobian(shifting)),
        rand(80),
        torch.randperm(80),
        rand(80) > 0,
    )
    changes = (lambda: None, lambda: index.copy_(index.roll(1)), mask.logical_not_, x.neg_)
    for change, _ in itertools.product(changes, range(2)):
        change()
        assert_close(f(x, index, mask).to_dense(), ls.jacrev(shifting)(x, index, mask))


def test_containers_and_several_arguments():
    def f(first, scale, second):
        return {"y": first["a"] * second.sum(0) * scale, "z": (first["b"] ** 3, torch.ones(2))}

    def energy(*args):
        return f(*args)["y"].square().sum() * args[0]["b"], "aux"

    args = {"a": rand(3), "b": rand()}, 2, rand(2, 3)
    expected = ls.jacrev(f, (2, 0))(*args)
    assert_close(dense(ls.sparse_jacobian(f, (2, 0))(*args)), expected, check_dtype=False)
    hessian, aux = ls.sparse_hessian(energy, (2, 0), has_aux=True)(*args)
    assert_close(dense(hessian), ls.hessian(energy, (2, 0), has_aux=True)(*args)[0])
    assert aux == "aux"


@pytest.mark.parametrize("x", [rand(0), rand(), rand(3).float(), rand(3).bfloat16()])
def test_odd_inputs(x):
    checked(lambda x: 2 * x, x)


def springs(x, index):
    return (x[index] - x.roll(1)).cos().sum()


@pytest.mark.filterwarnings("ignore::layerstack.LoopWarning")
@pytest.mark.parametrize(
    ("ours", "plain"), [(ls.sparse_jacobian, ls.jacrev), (ls.sparse_hessian, ls.hessian)]
)
def test_under_other_transforms(ours, plain):
    xs, indices = rand(3, 5), torch.randint(5, (3, 5))
    assert_close(ls.vmap(ours(springs))(xs, indices).to_dense(), loop(plain(springs), xs, indices))

    def loss(transform):
        return lambda x: transform(springs)(x, indices[0]).to_dense().sin().sum()

    expected = loop(ls.grad(loss(plain)), xs)
    assert_close(ls.vmap(ls.grad(loss(ours)))(xs), expected)
    assert_close(plain_grad(loss(ours), xs[0]), expected[0])
    with torch.inference_mode():
        assert_close(loss(ours)(xs[0]), loss(plain)(xs[0]))


@pytest.mark.parametrize(
    "inner",
    [
        ls.grad,
        ls.laplacian,
        lambda f: lambda x: ls.jvp(f, (x,), (x.flip(0),))[1],
        lambda f: lambda x: ls.jet(f, (x,), ([x, x],))[1][-1],
        lambda f: lambda x: ls.custom_root(lambda z: z - f(x), x[0], lambda _, z: f(x)),
        lambda f: lambda x: ls.scan(lambda c, t: (t, f(x * c)), x[0], x[:2])[1],
    ],
)
def test_of_other_transforms(inner):
    checked(inner(lambda x: springs(x, torch.tensor([2, 0, 1, 1]))), rand(4))


@pytest.mark.parametrize("seed", range(8))
def test_each_nonzero_is_alone_in_its_product(seed):
    torch.manual_seed(seed)
    matrix = rand(30, 30) * (torch.rand(30, 30) < 0.02 * seed)
    matrix[0, : 30 * (seed % 2)], matrix[: 30 * (seed // 2 % 2), 1] = 1, 2
    for a, make in (
        (matrix[:20], plan),
        (matrix + matrix.t(), lambda *args: symmetric_plan(*args[:3])),
    ):
        *colours, places = make(*a.nonzero().t(), *a.shape)
        by_column, by_row = ((c == torch.arange(count_of(c))[:, None]).double() for c in colours)
        products = torch.cat([(by_column @ a.t()).flatten(), (by_row @ a).flatten()])
        assert_close(products[places], a[a != 0])


def test_many_inputs_need_no_dense_matrix():
    def f(x):  # An arrow, with a dense value on the way.
        return torch.cat([x[1:] * x[:-1] * x[0], (x / x.sum()).square().sum()[None]])

    x, v, found = rand(100_000).abs(), rand(100_000), []
    assert peak_bytes(lambda: found.append(ls.sparse_jacobian(f)(x))) < 2**28
    assert_close(found[0] @ v, ls.jvp(f, (x,), (v,))[1])
    energy = lambda x: (x[1:] * x[:-1] * x[0]).square().sum()  # noqa: E731
    assert_close(ls.sparse_hessian(energy)(x) @ v, ls.jvp(ls.grad(energy), (x,), (v,))[1])


@pytest.mark.parametrize(
    ("f", "argnums", "x"),
    [
        (torch.sum, 1, 1.0),
        (torch.sum, 0, 1),
        (torch.sum, 0, 1j),
        (lambda x: [x.long()], 0, 1.0),
        (lambda x: x * 1j, 0, 1.0),
        (lambda x: None, 0, 1.0),
    ],
)
@pytest.mark.parametrize("transform", [ls.sparse_jacobian, ls.sparse_hessian])
def test_bad_arguments(transform, f, argnums, x):
    with pytest.raises(ls.TransformError):
        transform(f, argnums)(torch.tensor(x))


@pytest.mark.parametrize(
    "outer",
    [
        ls.hessian,
        ls.laplacian,
        lambda f: ls.jit(ls.jacfwd(f)),
        lambda f: lambda x: ls.vmap(ls.grad(f))(torch.stack([x, -x])),
        lambda f: lambda x: ls.jet(f, (x,), ([x, x],)),
        lambda f: lambda x: ls.sparse_hessian(f)(x).to_dense(),
    ],
)
def test_the_usual_uses_of_a_result_nest_in_any_way(outer):
    def loss(transform, x):
        jacobian = transform(lambda x: x[1:].sin() * x[:-1])(x)
        stored = jacobian.coalesce().values() if jacobian.is_sparse else jacobian
        normal = jacobian.T @ jacobian.to_dense()
        return (normal @ x).sin().sum() + (jacobian @ x).prod() + stored.square().sum()

    x = rand(4)
    ours, plain = (outer(lambda x, t=t: loss(t, x)) for t in (ls.sparse_jacobian, ls.jacrev))
    for _ in range(3):
        assert_close(ours(x), plain(x))


def test_other_uses_of_a_result_under_grad():
    def loss(transform):
        return lambda x: (2 * transform(torch.sin)(x)).to_dense().sum()

    x = rand(3)
    assert_close(ls.grad(loss(ls.sparse_jacobian))(x), ls.grad(loss(ls.jacrev))(x))
    with pytest.raises(ls.UnsupportedError, match="sparse"):
        ls.jvp(ls.sparse_jacobian(torch.sin), (x,), (x,))


def test_kinks_add_nothing_to_a_hessian():
    def f(x):
        return x.sum().relu() + x.sum().abs() + x.amax() + x.square().mean()

    assert_close(ls.sparse_hessian(f)(rand(4)).values(), torch.full((4,), 0.5).double())


def test_a_result_can_be_printed_inside_a_transform():
    texts = []
    ls.grad(lambda x: texts.append(str(ls.sparse_jacobian(torch.sin)(x))) or x.sum())(rand(2))
    assert "sparse" in texts[0]
