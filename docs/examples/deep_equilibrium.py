"""A deep equilibrium layer, whose output is the fixed point of one layer applied again and again.

The backward pass goes through none of the turns, so it keeps none of them in memory.
"""

import torch
import torch.nn.functional as F
from torch import nn

from layerstack import custom_root, vmap


class Equilibrium(nn.Module):
    def __init__(self, inputs, width):
        super().__init__()
        self.inject, self.mix = nn.Linear(inputs, width), nn.Linear(width, width, bias=False)

    def forward(self, x):
        injected = self.inject(x)
        weight = 0.7 * self.mix.weight / self.mix.weight.norm()  # So the layer is a contraction.

        def residual(z):
            return torch.tanh(weight @ z + injected) - z

        return custom_root(residual, torch.zeros_like(injected), iterate)


def iterate(residual, z):
    for _ in range(20):
        z = z + residual(z)
    return z


def main(steps=25):
    """Return the accuracy on points whose class is whether they lie in a disc."""
    torch.manual_seed(0)
    xs = torch.randn(128, 2)
    labels = (xs.norm(dim=1) < 1.2).long()
    model = nn.Sequential(Equilibrium(2, 16), nn.Linear(16, 2))
    optimizer = torch.optim.Adam(model.parameters(), 0.1)
    for _ in range(steps):
        optimizer.zero_grad()
        logits = vmap(model)(xs)  # Each example has its own small system.
        F.cross_entropy(logits, labels).backward()
        optimizer.step()
    return (logits.argmax(1) == labels).float().mean().item()


if __name__ == "__main__":
    print(f"accuracy: {main():.2f}")
