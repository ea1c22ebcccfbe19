"""Each way to reduce per-sample gradients gives what a loop gives, and never builds them."""

import pytest
import torch
from torch import nn
from torch.nn import functional as nnf
from torch.testing import assert_close

import layerstack as ls
from layerstack.graphs.graph import is_tensor, meta_of
from tests.tracing.counting import as_graph, replayed

LANES = 12


def largest(fn, *args):
    graph = ls.jit(fn).graph(*args).graph
    made = [n for n in graph.nodes if is_tensor(n) and n.op == "call_function"]
    return max(meta_of(node).numel for node in made)


def randn(*shape):
    return torch.randn(shape, dtype=torch.float64)


def tokens(count, *shape):
    """Few enough kinds that a lane repeats some, and lanes share some."""
    return torch.randint(6, (LANES, *shape)) * (count // 6)


def tied(weight, x):
    return nnf.linear(nnf.embedding(x, weight).tanh(), weight)


def fused_rows(weight, x):
    first, second = weight.split([96, 160])
    return nnf.linear(x, first).sin().sum() + nnf.linear(x.cos(), second)


# Each gives a layer, its weight and a batch of inputs.
LAYERS = {
    "linear": lambda: (lambda w, x: nnf.linear(x, w), randn(256, 192), randn(LANES, 192)),
    "matvec": lambda: (torch.mv, randn(256, 192), randn(LANES, 192)),
    "positions": lambda: (lambda w, x: x @ w, randn(192, 256), randn(LANES, 2, 2, 192)),
    "reused": lambda: (lambda w, x: (x @ w).tanh() @ w.t(), randn(192, 256), randn(LANES, 3, 192)),
    "split": lambda: (fused_rows, randn(256, 192), randn(LANES, 192)),
    "embedding": lambda: (lambda w, x: nnf.embedding(x, w), randn(1200, 48), tokens(1200, 5)),
    "padded embedding": lambda: (
        lambda w, x: nnf.embedding(x, w, padding_idx=200),
        *(randn(1200, 48), tokens(1200, 2, 3).int()),
    ),
    "tied embedding": lambda: (tied, randn(600, 128), tokens(600, 3)),
    "conv1d": lambda: (
        lambda w, x: nnf.conv1d(x, w, stride=3, padding=2, dilation=2),
        *(randn(256, 64, 3), randn(LANES, 64, 8)),
    ),
    "conv2d": lambda: (
        lambda w, x: nnf.conv2d(x, w, stride=(2, 1), padding=(1, 0), groups=2),
        *(randn(256, 32, 3, 2), randn(LANES, 1, 64, 4, 3)),
    ),
    "transposed": lambda: (
        lambda w, x: nnf.conv_transpose2d(x, w, stride=2, padding=1, output_padding=1),
        *(randn(192, 32, 3, 3), randn(LANES, 192, 2, 2)),
    ),
}


def per_lane(v, g):
    return v.view(-1, *[1] * (g.ndim - 1))


def rest(g):
    return tuple(range(1, g.ndim))


def clip(g, v):
    scale = (1 / g.flatten(1).norm(dim=1)).clamp(max=1)
    return torch.einsum("b,b...->...", scale, g)


def clip_joined(g, v):
    flat = torch.cat([g.flatten(1), v.outer(v), 2 * g.flatten(1)], 1)
    return (flat / flat.norm(dim=1, keepdim=True).clamp(min=1)).mean(0)


def clip_in_place(g, v):
    norms = g.flatten(1).norm(dim=1)
    return g.div_(per_lane(norms.clamp(min=1), g)).sum(0)


def write_result(g, v):
    total = (g * per_lane(v, g)).sum(0)
    total[0] += 1
    return total


# Each takes the gradients and a number for each lane.
SPELLINGS = {
    "norm": lambda g, v: g.flatten(1).norm(dim=1),
    "vector_norm": lambda g, v: torch.linalg.vector_norm(g, dim=rest(g), keepdim=True),
    "mapped norm": lambda g, v: ls.vmap(torch.norm)(g),
    "pow": lambda g, v: g.pow(2).sum(rest(g)).sqrt(),
    "square": lambda g, v: g.square().mean(rest(g)),
    "abs": lambda g, v: (g.abs() ** 2).sum(rest(g)),
    "times itself": lambda g, v: (g * g).reshape(LANES, -1).sum(-1),
    "einsum norm": lambda g, v: torch.einsum("bi,bi->b", g.flatten(1), g.flatten(1)),
    "permuted": lambda g, v: g.transpose(0, -1).reshape(-1, LANES).norm(dim=0),
    "einsum": lambda g, v: torch.einsum("b,b...->...", v, g),
    "tensordot": lambda g, v: torch.tensordot(v, g, 1),
    "matmul": lambda g, v: v @ g.flatten(1),
    "broadcast": lambda g, v: (per_lane(v, g) * g).sum(0),
    "division": lambda g, v: (g / per_lane(v, g)).mean(0),
    "gram": lambda g, v: g.flatten(1) @ g.flatten(1).T,
    "linear": lambda g, v: nnf.linear(g.flatten(1), g.flatten(1), v),
    "projection": lambda g, v: g.flatten(1) @ g.sum(0).flatten().sin(),
    "clip": clip,
    "clip joined": clip_joined,
    "clip in place": clip_in_place,
    "written result": write_result,
}


def check(layer, spelling):
    apply, weight, xs = LAYERS[layer]()
    reduce, v = SPELLINGS.get(spelling, spelling), randn(LANES)

    def loss(weight, x):
        return apply(weight, x).sin().sum()

    def fn(weight, xs, v):
        return reduce(ls.vmap(ls.grad(loss), (None, 0))(weight, xs), v)

    leaf = weight.clone().requires_grad_()
    looped = torch.stack([torch.autograd.grad(loss(leaf, x), leaf)[0] for x in xs])
    assert_close(as_graph(fn)(weight, xs, v), reduce(looped, v))
    assert largest(fn, weight, xs, v) < looped.numel() / 4


@pytest.mark.parametrize("spelling", SPELLINGS)
@pytest.mark.parametrize("layer", ["linear", "positions", "embedding"])
def test_spellings(layer, spelling):
    check(layer, spelling)


@pytest.mark.parametrize("spelling", ["clip", "gram"])
@pytest.mark.parametrize("layer", sorted(LAYERS.keys() - {"linear", "positions", "embedding"}))
def test_layers(layer, spelling):
    check(layer, spelling)


@pytest.mark.parametrize("layer", ["linear", "matvec", "split", "embedding", "padded embedding"])
def test_diagonal_fisher(layer):
    check(layer, lambda g, v: g.square().mean(0))


@pytest.mark.parametrize("layer", ["linear", "split", "conv2d"])
def test_some_lanes(layer):
    check(layer, lambda g, v: g[:5].flatten(1) @ g[-1].flatten())


def test_the_patches_of_a_convolution_are_copied_once_for_a_norm():
    def fn(w, xs):
        grads = ls.vmap(ls.grad(lambda w, x: nnf.conv2d(x, w).sin().sum()), (None, 0))(w, xs)
        return grads.flatten(1).norm(dim=1)

    args = randn(256, 32, 3, 3), randn(LANES, 1, 32, 6, 6)
    copies = (
        ls.jit(fn)
        .graph(*args)
        .graph.find_nodes(op="call_function", target=torch.ops.aten.clone.default)
    )
    assert [meta_of(n).shape for n in copies if len(meta_of(n).shape) == 6] == [
        (LANES, 32, 3, 3, 4, 4)
    ]
    assert_close(as_graph(fn)(*args), fn(*args))


def test_chunks_of_joined_gradients():
    def fn(a, b, v):
        outer = ls.vmap(lambda a, b: (a.outer(b), b.outer(b)), chunk_size=5)
        return clip_joined(torch.cat([g.flatten(1) for g in outer(a, b)], 1), v)

    args = randn(LANES, 256), randn(LANES, 192), randn(LANES)
    assert_close(as_graph(fn)(*args), fn(*args))
    assert largest(fn, *args) < LANES * 256 * 192 / 2


@pytest.mark.parametrize("equation", ["Naf,Mbf->NMab", "Naf,Maf->NM", "Naf,Maf->NMa"])
def test_neural_tangent_kernel(equation):
    model = nn.Sequential(nn.Linear(96, 128), nn.Tanh(), nn.Linear(128, 3)).double()
    params = {name: p.detach() for name, p in model.named_parameters()}

    def contract(j1, j2):
        return sum(
            torch.einsum(equation, a.flatten(2), b.flatten(2)) for a, b in zip(j1, j2, strict=True)
        )

    def fn(params, x1, x2):
        jacobian = ls.vmap(ls.jacrev(lambda p, x: ls.functional_call(model, p, x)), (None, 0))
        return contract(jacobian(params, x1).values(), jacobian(params, x2).values())

    def looped(xs):
        rows = [torch.autograd.grad(model(x)[i], model.parameters()) for x in xs for i in range(3)]
        return [torch.stack(parts).unflatten(0, (len(xs), 3)) for parts in zip(*rows, strict=True)]

    x1, x2 = randn(7, 96), randn(5, 96)
    assert_close(as_graph(fn)(params, x1, x2), contract(looped(x1), looped(x2)))
    assert largest(fn, params, x1, x2) <= 128 * 96


@pytest.mark.parametrize("layer", ["linear", "positions", "tied embedding", "conv1d"])
def test_a_factored_result_is_differentiable(layer):
    apply, weight, xs = LAYERS[layer]()
    weight.requires_grad_()

    def fn(weight, xs):
        return clip(
            ls.vmap(ls.grad(lambda w, x: apply(w, x).sin().sum()), (None, 0))(weight, xs), 0
        )

    got, want = (torch.autograd.grad(f(weight, xs).sin().sum(), weight) for f in (as_graph(fn), fn))
    assert_close(got, want)
    assert largest(fn, weight, xs) < LANES * weight.numel() / 4


@pytest.mark.slow
def test_inductor_compiles_the_factored_graph():
    def fn(weight, xs):
        grads = ls.vmap(ls.grad(lambda w, x: tied(w, x).sin().sum()), (None, 0))(weight, xs)
        return clip(grads, None)

    _, weight, xs = LAYERS["tied embedding"]()
    assert_close(replayed(fn, weight, xs, backend="inductor"), fn(weight, xs))
