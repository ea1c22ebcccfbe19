"""One graph with symbolic sizes goes through every pass, and then serves all sizes."""

import pytest
import torch
from torch import nn
from torch._dispatch.python import enable_python_dispatcher
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.fx.experimental.symbolic_shapes import DimDynamic, ShapeEnv, StatelessSymbolicContext
from torch.testing import assert_close

import layerstack as ls
from layerstack import passes, private
from layerstack.core.ops import op_of, tensors_in
from layerstack.graphs.evaluate import evaluate
from layerstack.graphs.graph import is_tensor, meta_of
from layerstack.graphs.recorder import Recorder
from layerstack.passes.recycling import recycle_results


class Recording(private.GraphMode):
    def __init__(self, recorder):
        super().__init__()
        self.recorder, self.symbols = recorder, set()

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        if not all(map(private.is_fake_class, types)):
            return NotImplemented
        if func.namespace == "prim":
            return func(*args, **kwargs)
        if op_of(func).is_composite:
            with self:
                return func.decompose(*args, **kwargs)
        result = func(*args, **kwargs)
        self.recorder.record(func, args, kwargs, result)
        for tensor in tensors_in(result):
            for dim, size in enumerate(tensor.shape):
                if new := private.data_dependent_symbols(size) - self.symbols:
                    self.symbols |= new
                    self.recorder.record(torch.Tensor.size, (tensor, dim), {}, size)
        return result


def optimised(fn, *args, dynamic):
    """`dynamic` has, for each argument, how many of its first dims are symbolic."""
    shapes, recorder = ShapeEnv(), Recorder()
    mode = FakeTensorMode(shape_env=shapes)

    def fake(x, count):
        kinds = [DimDynamic.DUCK if dim < count else DimDynamic.STATIC for dim in range(x.ndim)]
        return mode.from_tensor(x, symbolic_context=StatelessSymbolicContext(kinds))

    fakes = [fake(x, count) for x, count in zip(args, dynamic, strict=True)]
    for x in fakes:
        recorder.tensors.add_input(x, "argument")
    with enable_python_dispatcher(), mode, Recording(recorder):
        graph = recorder.finish(fn(*fakes))
    assumed = len(shapes.guards), dict(shapes.var_to_range), dict(shapes.replacements)
    passes.simplify(graph, False)
    recycle_results(graph)
    passes.tune_for_replay(graph, False)
    assert (len(shapes.guards), shapes.var_to_range, shapes.replacements) == assumed
    return graph


def largest(graph):
    """The most elements that any call allocates, in the example."""
    fresh = [n for n in graph.nodes if is_tensor(n) and "aliases" not in n.meta]
    counts = [meta_of(node).numel for node in fresh if node.op == "call_function"]
    return max(n if isinstance(n, int) else private.example_of(n, 32) for n in counts)


def rand(*shape):
    return torch.randn(shape, dtype=torch.float64)


def written_zeros(x):
    first, second = x.new_zeros(x.shape[0]), x.new_zeros(x.shape[0])
    first[1:] += x[1:, 0]
    return first + 1, second + 1


def masked(x):
    rows = x[x[:, 0] > 0]
    first, second = torch.zeros_like(rows), torch.zeros_like(rows)
    first[:, 0].fill_(2)
    return first + rows * 1, second - (-rows).t().t(), rows.sum(0) / (rows.shape[0] + 1)


def counted(x):
    count = (x > 0).sum().item()
    return torch.arange(count) * 2, torch.ones(count, 3).sum(0), x * count + x


PROGRAMS = {
    "constants": lambda x: (torch.ones_like(x) * x + torch.arange(x.shape[1]), x.new_ones(3) * 2),
    "sizes_as_numbers": lambda x: (x / x.shape[0] + x * x.shape[1] ** -0.5, x.shape[0] - x),
    "filled_with_a_size": lambda x: (torch.full((3,), x.shape[0]) * x.new_ones(3),),
    "views": lambda x: (x.t().t().flatten(), x[1:].t()[:, None].squeeze(1).t(), x[:, ::2] * 1),
    "repeated_results": lambda x: (x[:, 1:] * 1, x[:, 1:].clone(), x.sin(), x.sin()),
    "joins": lambda x: (torch.cat([x, x[1:]]).reshape(-1, x.shape[1]).t() @ torch.cat([x[1:], x]),),
    "parts": lambda x: (ls.grad(lambda x: x.sin().sum() + x[-1].prod() + x[:, 1::2].norm())(x),),
    "tangents": lambda x: ls.jvp(lambda x: (x * x).softmax(1) @ x.t(), (x,), (torch.ones_like(x),)),
    "written_zeros": written_zeros,
    "masked": masked,
    "counted": counted,
}


@pytest.mark.parametrize("name", PROGRAMS)
def test_one_graph_serves_other_sizes(name):
    graph = optimised(PROGRAMS[name], rand(6, 8), dynamic=[2])
    for x in (rand(6, 8), rand(9, 5), rand(7, 7), -rand(4, 6).abs()):
        assert_close(evaluate(graph, [x]), list(PROGRAMS[name](x)))


def test_a_dropped_lookup_checks_its_indices_at_each_size():
    def fn(x, index):
        x.index_select(0, index)
        return (x + 1,)

    graph = optimised(fn, rand(6, 3), torch.tensor([0, 1, 2, 3]), dynamic=[1, 1])
    evaluate(graph, [rand(9, 3), torch.tensor([8, 8])])
    with pytest.raises((IndexError, RuntimeError), match="out of"):
        evaluate(graph, [rand(4, 3), torch.tensor([5, 0])])


def norms_and_sum(a, b):
    grads = a.mT @ b
    norms = grads.flatten(1).norm(dim=1)
    return norms, torch.einsum("b,bij->ij", 1 / (1 + norms), grads)


def picked(a, b):
    rows = (a[:, 0, 0] > 0).nonzero()[:, 0]
    return norms_and_sum(a[rows], b[rows])


@pytest.mark.parametrize(
    "fn", [norms_and_sum, lambda a, b: norms_and_sum(a[1:, 1:], b[1:, :-1]), picked]
)
def test_any_kind_of_size_is_factored(fn):
    graph = optimised(fn, rand(16, 5, 192), rand(16, 5, 160), dynamic=[2, 2])
    assert largest(graph) <= 192 * 160
    for lanes, positions, kept in [(16, 5, 9), (3, 7, 1), (4, 3, 0)]:
        a, b = rand(lanes, positions, 192), rand(lanes, positions, 160)
        a[:, 0, 0] = kept - 0.5 - torch.arange(lanes)
        assert_close(evaluate(graph, [a, b]), list(fn(a, b)))


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_a_fallback_serves_other_sizes(dtype):
    a, b = rand(16, 5, 192).to(dtype), rand(16, 5, 160).to(dtype)
    graph, apart = optimised(picked, a, b, dynamic=[2, 2]), torch.finfo(dtype).max ** 0.6
    for lanes, positions in [(16, 5), (3, 2)]:
        x, y = a[:lanes, :positions].abs(), b[:lanes, :positions].clone()
        assert_close(evaluate(graph, [x * apart, y / apart])[0], picked(x, y)[0])


class Text(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed, self.norm = nn.Embedding(500, 128), nn.LayerNorm(128)
        self.mix, self.head = nn.Linear(128, 128), nn.Linear(128, 500, bias=False)
        self.head.weight = self.embed.weight

    def forward(self, tokens):
        x = self.embed(tokens[:-1])
        return self.head(self.norm(x + self.mix(x).tanh())), tokens[1:]


class Image(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv = nn.Conv2d(64, 96, 3, stride=2, padding=1)

    def forward(self, image):
        return self.conv(image[None]).tanh().mean((2, 3)), image.new_zeros(1, dtype=torch.int64)


@pytest.mark.parametrize(
    ("make", "data", "dynamic"),
    [
        (Text, lambda lanes, n: torch.randint(500, (lanes, n)), 2),
        (Image, lambda lanes, n: rand(lanes, 64, 4, 4), 1),
    ],
)
def test_a_private_step_is_factored_for_every_batch_and_length(make, data, dynamic):
    model = make().double()
    params = {name: p.detach() for name, p in model.named_parameters()}

    def loss(values, x):
        named = dict(zip(params, values, strict=True))
        return nn.functional.cross_entropy(*ls.functional_call(model, named, (x,)))

    def step(x, *values):
        grads = ls.vmap(ls.grad(loss), in_dims=(None, 0))(values, x)
        norms = torch.stack([g.flatten(1).norm(dim=1) for g in grads]).norm(dim=0)
        return [torch.einsum("b,b...->...", (1 / norms).clamp(max=1), g) for g in grads]

    values = list(params.values())
    graph = optimised(step, data(12, 6), *values, dynamic=[dynamic] + [0] * len(values))
    assert largest(graph) <= max(value.numel() for value in values)
    for x in (data(12, 6), data(5, 9), data(4, 4)):
        assert_close(evaluate(graph, [x, *values]), step(x, *values))
