"""Arithmetic that Inductor gets wrong by default."""

import torch

EDGES = [1e5, 2049.0, torch.inf, 1e-3, -0.0, 1.0, 0.1, 3.0]


def at_the_edges(x):
    rows = x.clamp(max=1).view(1, 1, 4, 2)
    scores = (rows @ rows.transpose(-2, -1)).div(2.0) + x[0] * torch.full((4, 4), -torch.inf)
    return [
        *(x.half().float() - x, (x.bfloat16() + 1 - 1).float()),
        torch.full((70000,), 0.1, dtype=torch.half).float()[:8] + x,
        torch.arange(70000).to(torch.uint8).long()[-8:] + (x > 0),
        *(x * 0, 1 / (x + 0), scores.softmax(-1) @ rows),
        *(x // 0.1, 1 // x, x % 0.1),
    ]
