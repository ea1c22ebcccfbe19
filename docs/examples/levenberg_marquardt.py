"""Levenberg-Marquardt on a sparse problem: placing the points of a net from their distances.

Each residual involves two points, so a few products give the Jacobian, however large the net is.
"""

import scipy.sparse
import scipy.sparse.linalg
import torch

from layerstack import jit, sparse_jacobian


def main(side=20, steps=15):
    """Return the largest error of a distance."""
    torch.manual_seed(0)
    grid = torch.arange(side * side).view(side, side)
    pairs = (grid[1:], grid[:-1]), (grid[:, 1:], grid[:, :-1]), (grid[1:, 1:], grid[:-1, :-1])
    first, second = (
        torch.cat([part.flatten() for part in ends]) for ends in zip(*pairs, strict=True)
    )
    truth = torch.cartesian_prod(*[torch.arange(side, dtype=torch.float64)] * 2).flatten()

    def distances(x):
        points = x.view(-1, 2)
        return (points[first] - points[second]).norm(dim=1)

    def residuals(x):
        return distances(x) - measured

    measured, x, damping = distances(truth), truth + 0.2 * torch.randn_like(truth), 1.0
    linearized = jit(sparse_jacobian(lambda x: (r := residuals(x), r), has_aux=True))
    for _ in range(steps):
        jacobian, r = linearized(x)
        j = scipy.sparse.csr_array((jacobian.values(), jacobian.indices().numpy()), jacobian.shape)
        normal = j.T @ j + damping * scipy.sparse.identity(len(x))
        tried = x - torch.from_numpy(scipy.sparse.linalg.spsolve(normal, j.T @ r.numpy()))
        is_better = residuals(tried).norm() < r.norm()
        x, damping = (tried, damping / 5) if is_better else (x, damping * 5)
    return residuals(x).abs().max().item()


if __name__ == "__main__":
    print(f"largest error: {main():.1e}")
