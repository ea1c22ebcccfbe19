"""An exported DP-SGD step forms no per-sample gradient. The oracle is a loop of plain autograd."""

import math

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.export import Dim
from torch.testing import assert_close

import layerstack
from layerstack import functional_call, grad, vmap

F64 = torch.float64
BATCH = 12


def mlp():
    model = nn.Sequential(nn.Linear(96, 128), nn.Tanh(), nn.Linear(128, 80))
    return model, lambda n: torch.randn(n, 96, dtype=F64)


def tokens():
    layers = nn.Embedding(500, 96), nn.Linear(96, 128), nn.GELU(), nn.Flatten(), nn.Linear(384, 80)
    return nn.Sequential(*layers), lambda n: torch.randint(500, (n, 3))


def cnn():
    layers = nn.Conv2d(64, 96, 3, stride=2, padding=1), nn.ReLU(), nn.Flatten(), nn.Linear(384, 80)
    return nn.Sequential(*layers), lambda n: torch.randn(n, 64, 4, 4, dtype=F64)


def scales(grads):
    norms = torch.stack([g.flatten(1).norm(dim=1) for g in grads.values()]).norm(dim=0)
    return (1 / norms).clamp(max=1)


def by_einsum(grads):
    scale = scales(grads)
    return {name: torch.einsum("b,b...->...", scale, g) for name, g in grads.items()}


def by_mean(grads):
    scale = scales(grads)
    return {name: (g * scale.view(-1, *[1] * (g.ndim - 1))).mean(0) for name, g in grads.items()}


def by_one_matrix(grads):
    rows = torch.cat([g.flatten(1) for g in grads.values()], 1)
    scale = (1 / rows.square().sum(1).sqrt()).clamp(max=1)
    return (rows * scale[:, None] / rows.shape[0]).sum(0)


def largest_tensor(path):
    """Count the elements of the largest tensor in a saved graph, at the example's batch size."""
    values = [node.meta.get("val") for node in torch.export.load(path).graph.nodes]
    shapes = [x.shape for x in values if isinstance(x, torch.Tensor)]

    def at_example(n):
        if isinstance(n, int):
            return n
        return int(n.node.expr.subs(dict.fromkeys(n.node.expr.free_symbols, BATCH)))

    return max(math.prod(map(at_example, shape)) for shape in shapes)


@pytest.mark.parametrize("is_dynamic", [False, True], ids=["static", "dynamic"])
@pytest.mark.parametrize(
    ("build", "clipped_sum"),
    [(mlp, by_einsum), (mlp, by_mean), (mlp, by_one_matrix), (tokens, by_einsum), (cnn, by_mean)],
)
def test_a_dp_sgd_step_is_factored(build, clipped_sum, is_dynamic, tmp_path):
    model, inputs = build()
    params = dict(model.double().named_parameters())

    def loss(params, x, y):
        return F.cross_entropy(functional_call(model, params, (x[None],)), y[None])

    def step(xs, ys):
        return clipped_sum(vmap(grad(loss), (None, 0, 0))(params, xs, ys))

    def by_loop(xs, ys):
        losses = (F.cross_entropy(model(x[None]), y[None]) for x, y in zip(xs, ys, strict=True))
        rows = [torch.autograd.grad(each, params.values()) for each in losses]
        return clipped_sum(
            dict(zip(params, map(torch.stack, zip(*rows, strict=True)), strict=True))
        )

    def batch(n):
        return inputs(n), torch.randint(80, (n,))

    path, shapes = tmp_path / "step.pt2", [{0: Dim("batch")}] * 2 if is_dynamic else None
    layerstack.export(step, batch(BATCH), path, dynamic_shapes=shapes)
    assert largest_tensor(path) < BATCH * min(p.numel() for p in params.values() if p.ndim > 1)
    loaded = layerstack.load(path)
    # The pass must not confuse the batch with another dim, nor rely on the example's size.
    for n in (1, 2, 3, BATCH, 96, 601) if is_dynamic else (BATCH,):
        args = batch(n)
        assert_close(loaded(*args), by_loop(*args))
