"""A physics-informed network for a beam, u'''' = load, whose ends rest on supports.

One `jet` gives all four derivatives of the network at every point.
"""

import math

import torch
from torch import nn

from layerstack import jet


def main(steps=80):
    """Return the largest error of the deflection, which is sin(pi x)."""
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(1, 16), nn.Tanh(), nn.Linear(16, 1)).double()
    x = torch.linspace(0, 1, 32, dtype=torch.float64)[:, None]
    line = [torch.ones_like(x)] + [torch.zeros_like(x)] * 3
    exact = torch.sin(math.pi * x)
    optimizer = torch.optim.LBFGS(model.parameters(), 1, steps, line_search_fn="strong_wolfe")

    def loss():
        u, (_, moment, _, fourth) = jet(model, (x,), (line,))
        inside = (fourth / math.pi**4 - exact).square().mean()
        ends = u[[0, -1]].square().sum() + (moment[[0, -1]] / math.pi**2).square().sum()
        optimizer.zero_grad()
        (total := inside + ends).backward()
        return total

    optimizer.step(loss)
    return (model(x) - exact).abs().max().item()


if __name__ == "__main__":
    print(f"largest error: {main():.4f}")
