"""Private training with DP-SGD, in one process or several.

    python docs/examples/dp_sgd.py
    torchrun --nproc-per-node 2 docs/examples/dp_sgd.py

Each step draws a Poisson sample, so the batch has another size each time and may be empty. `jit`
serves all sizes with one graph, which never forms the per-sample gradients. With several processes
each keeps its own share of the data, and only sums of clipped gradients leave it.

Real use also needs a privacy accountant and a secure source of noise.
"""

import argparse
import datetime

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.distributed.device_mesh import init_device_mesh

from layerstack import functional_call, grad, jit, pmean, psum, replay_stats, vmap

EXAMPLES, BATCH, CLIP, NOISE, RATE = 2000, 100, 1.0, 1.0, 0.3


def make_data(rank, ranks):
    """Return this rank's share of a two-class problem."""
    xs = torch.randn(EXAMPLES, 10, generator=torch.Generator().manual_seed(1))
    ys = (xs[:, 0] + xs[:, 1] > 0).long()
    return xs[rank::ranks], ys[rank::ranks]


def train(xs, ys, steps, mesh):
    torch.manual_seed(0)  # Every rank starts from the same weights.
    model = nn.Sequential(nn.Linear(10, 64), nn.Tanh(), nn.Linear(64, 2))
    optimizer = torch.optim.SGD(model.parameters(), lr=RATE, momentum=0.5)
    scheduler = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, steps)
    params = {name: p.detach() for name, p in model.named_parameters()}
    torch.seed()  # From here on, nobody should be able to predict the samples or the noise.

    def over_batch(fn):
        return vmap(fn, out_dims=None, randomness="same", axis_name="batch", mesh=mesh)

    def loss(params, x, y):
        return F.cross_entropy(functional_call(model, params, x), y)

    def noisy_sum(x, y):
        grads = grad(loss)(params, x, y)
        norm = torch.stack([g.norm() for g in grads.values()]).norm()
        scale = (CLIP / norm).clamp(max=1)
        total = psum([g * scale for g in grads.values()], "batch")
        # With randomness="same" all ranks add the very same noise, so their weights stay equal.
        return [g + NOISE * CLIP * torch.randn(g.shape) for g in total]

    @jit
    def step(xs, ys):
        for p, total in zip(model.parameters(), over_batch(noisy_sum)(xs, ys), strict=True):
            p.grad = total / BATCH  # The expected size, since the real one is private too.
        optimizer.step()
        scheduler.step()

    for _ in range(steps):
        chosen = torch.rand(len(xs)) < BATCH / EXAMPLES
        step(xs[chosen], ys[chosen])
    with torch.no_grad():
        accuracy = over_batch(lambda x, y: pmean((model(x).argmax() == y).float(), "batch"))(xs, ys)
    checksum = sum(p.abs().sum() for p in params.values())
    print(
        f"accuracy {accuracy:.3f}, weights {checksum:.6f}, {replay_stats().replays} replays\n",
        end="",
    )


def main():
    parser = argparse.ArgumentParser(description="DP-SGD, alone or under torchrun.")
    parser.add_argument("--steps", type=int, default=60)
    steps = parser.parse_args().steps
    if not dist.is_torchelastic_launched():
        train(*make_data(0, 1), steps, mesh=None)
        return
    dist.init_process_group("gloo", timeout=datetime.timedelta(seconds=60))
    try:
        mesh = init_device_mesh("cpu", (dist.get_world_size(),))
        train(*make_data(dist.get_rank(), dist.get_world_size()), steps, mesh)
    finally:
        dist.destroy_process_group()


if __name__ == "__main__":
    main()
