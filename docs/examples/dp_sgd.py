"""DP-SGD with the batch spread over several processes.

    torchrun --nproc-per-node 2 docs/examples/dp_sgd.py

Each rank keeps its own share of the data, and draws a Poisson sample from it at every step, so the
shards differ in size and may be empty. No example leaves its rank, only sums of clipped gradients.
This shows the mechanism. Real use also needs a privacy accountant and a secure source of noise.
"""

import argparse
import datetime

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.distributed.device_mesh import init_device_mesh

from layerstack import functional_call, grad, pmean, psum, vmap

EXAMPLES, BATCH, CLIP, NOISE, RATE = 2000, 100, 1.0, 1.0, 0.5


def make_data(rank, ranks):
    """Return this rank's share of a two-class problem."""
    xs = torch.randn(EXAMPLES, 10, generator=torch.Generator().manual_seed(1))
    ys = (xs[:, 0] + xs[:, 1] > 0).long()
    return xs[rank::ranks], ys[rank::ranks]


def train(mesh, steps):
    torch.manual_seed(0)  # Every rank starts from the same weights.
    model = nn.Sequential(nn.Linear(10, 16), nn.Tanh(), nn.Linear(16, 2))
    params = {name: p.detach() for name, p in model.named_parameters()}
    xs, ys = make_data(dist.get_rank(), dist.get_world_size())
    torch.seed()  # From here on, nobody should be able to predict the samples or the noise.

    def loss(params, x, y):
        return F.cross_entropy(functional_call(model, params, x), y)

    def noisy_sum(params, x, y):
        grads = grad(loss)(params, x, y)
        norm = torch.stack([g.norm() for g in grads.values()]).norm()
        scale = (CLIP / norm).clamp(max=1)
        total = psum({name: g * scale for name, g in grads.items()}, "batch")
        # With randomness="same" all ranks add the very same noise, so their weights stay equal.
        return {name: g + NOISE * CLIP * torch.randn(g.shape) for name, g in total.items()}

    def accuracy(params, x, y):
        return pmean((functional_call(model, params, x).argmax() == y).float(), "batch")

    def over_batch(fn):
        return vmap(fn, (None, 0, 0), None, "same", axis_name="batch", mesh=mesh)

    for _ in range(steps):
        chosen = torch.rand(len(xs)) < BATCH / EXAMPLES
        total = over_batch(noisy_sum)(params, xs[chosen], ys[chosen])
        params = {name: p - RATE * total[name] / BATCH for name, p in params.items()}
    return params, over_batch(accuracy)(params, xs, ys)


def main():
    parser = argparse.ArgumentParser(description="DP-SGD across the processes of torchrun.")
    parser.add_argument("--steps", type=int, default=60)
    steps = parser.parse_args().steps
    dist.init_process_group("gloo", timeout=datetime.timedelta(seconds=60))
    try:
        params, accuracy = train(init_device_mesh("cpu", (dist.get_world_size(),)), steps)
        checksum = sum(p.abs().sum() for p in params.values())
        print(f"rank {dist.get_rank()}: accuracy {accuracy:.3f}, weights {checksum:.6f}\n", end="")
    finally:
        dist.destroy_process_group()


if __name__ == "__main__":
    main()
