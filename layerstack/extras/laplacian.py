"""The forward Laplacian: each value travels with its Jacobian and its Laplacian."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from layerstack.extend import Paired, Primals, replayable
from layerstack.extras.jet import derivative


@replayable
def laplacian(fn: Callable[..., Any], argnums: int | tuple[int, ...] = 0) -> Callable[..., Any]:
    """Return a function that gives the Laplacian of each element of `fn`'s output.

    That is the sum of its second derivatives by every element of the arguments that `argnums`
    names. The result mirrors the output. It takes one forward pass, and no Hessian is formed.
    """
    # Registering the rules is too slow for `import layerstack`.
    from layerstack.extras.laplacian_rules import FORWARD_LAPLACIAN, LAPLACIAN, Curvature

    def laplacian_of(*args: Any, **kwargs: Any) -> Any:
        restricted, point = Primals.chosen("laplacian", fn, argnums, args, kwargs)
        directions, start = sum(x.numel() for x in point.tensors), 0

        def seeded(x: Tensor) -> Paired | Tensor:
            nonlocal start
            identity = torch.eye(x.numel(), dtype=x.dtype, device=x.device)
            before, start = start, start + x.numel()
            if x.numel() < directions:
                identity = torch.nn.functional.pad(identity, (0, 0, before, directions - start))
            jacobian = identity.view(directions, *x.shape)
            return Paired(x, Curvature((jacobian, None))) if directions else x

        output = FORWARD_LAPLACIAN(restricted)(*point.rebuild(map(seeded, point.tensors)))
        return derivative(output, LAPLACIAN)

    return laplacian_of
