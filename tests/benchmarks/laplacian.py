"""`pinn_poisson` with the forward Laplacian, for `compare.py --file`.

The peer has no such transform, so it takes the trace of the Hessian as before.
"""

from pathlib import Path
from runpy import run_path

import torch

_shared = run_path(str(Path(__file__).with_name("workloads.py")))


@_shared["heavy"]
def pinn_poisson_laplacian(F):
    if not hasattr(F, "laplacian"):
        return _shared["pinn_poisson"](F)
    model = _shared["mlp"](16, 64, 64, 64, 1)

    def u(params, x):
        return F.functional_call(model, params, (x,)).squeeze(0)

    def residual(params, x):
        return F.laplacian(u, argnums=1)(params, x) + torch.sin(x).mean()

    def loss(params, xs):
        return F.vmap(residual, in_dims=(None, 0))(params, xs).square().mean()

    return F.grad(loss), (_shared["params_of"](model), torch.rand(1024, 16) * 2 - 1)
