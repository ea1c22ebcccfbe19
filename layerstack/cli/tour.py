"""A short tour, in which each result is checked against plain autograd or a loop."""

from __future__ import annotations

import argparse
from collections.abc import Iterator

import torch
from torch import Tensor, nn
from torch.nn import functional as nnf

from layerstack import RandomnessError, functional_call, grad, hessian, vmap

Step = Iterator[tuple[str, bool]]


def per_sample_gradients() -> Step:
    """Per-sample gradients: vmap(grad(loss), in_dims=(None, 0, 0))"""
    net = nn.Sequential(nn.Conv2d(1, 4, 3), nn.GELU(), nn.Flatten(), nn.Linear(144, 3)).double()
    images, labels = torch.randn(8, 1, 8, 8, dtype=torch.float64), torch.randint(3, (8,))
    params = dict(net.named_parameters())

    def loss(params: dict[str, Tensor], image: Tensor, label: Tensor) -> Tensor:
        return nnf.cross_entropy(functional_call(net, params, image[None]), label[None])

    grads = vmap(grad(loss), in_dims=(None, 0, 0))(params, images, labels)
    losses = [nnf.cross_entropy(net(images[i, None]), labels[i, None]) for i in range(8)]
    for name, param in params.items():
        looped = torch.stack([torch.autograd.grad(y, param, retain_graph=True)[0] for y in losses])
        claim = f"{name} {tuple(grads[name].shape)} equals 8 backward passes"
        yield claim, torch.allclose(grads[name], looped)


def a_hessian() -> Step:
    """A Hessian: hessian(rosenbrock)"""

    def rosenbrock(x: Tensor) -> Tensor:
        return (100 * (x[1:] - x[:-1] ** 2) ** 2 + (1 - x[:-1]) ** 2).sum()

    x = torch.randn(5, dtype=torch.float64)
    plain = torch.autograd.functional.hessian(rosenbrock, x)
    yield "(5, 5) equals double backward", torch.allclose(hessian(rosenbrock)(x), plain)


def randomness() -> Step:
    """Randomness: vmap(add_noise, randomness=...)"""

    def add_noise(x: Tensor) -> Tensor:
        return x + torch.rand(3)

    xs = torch.randn(4, 3)
    try:
        vmap(add_noise)(xs)
        refused = False
    except RandomnessError:
        refused = True
    yield '"error" refuses to guess', refused

    torch.manual_seed(1)
    same = vmap(add_noise, randomness="same")(xs)
    torch.manual_seed(1)
    yield '"same" equals one shared draw', torch.allclose(same, xs + torch.rand(3))

    torch.manual_seed(1)
    different = vmap(add_noise, randomness="different")(xs)
    torch.manual_seed(1)
    yield '"different" equals one draw for all', torch.allclose(different, xs + torch.rand(4, 3))


def run(options: argparse.Namespace) -> int:
    torch.manual_seed(0)
    failures = 0
    for step in (per_sample_gradients, a_hessian, randomness):
        print(step.__doc__)
        for claim, holds in step():
            print(f"  {'ok' if holds else 'FAILED':<6} {claim}")
            failures += not holds
    return int(failures > 0)
