"""The forward Laplacian: each value travels with its Jacobian and its Laplacian."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from layerstack.extend import Paired, Primals, replayable
from layerstack.extras.jet import derivative
from layerstack.extras.leaves import starts_of


@replayable
def laplacian(fn: Callable[..., Any], argnums: int | tuple[int, ...] = 0) -> Callable[..., Any]:
    """Return a function that gives the Laplacian of each element of `fn`'s output.

    That is the sum of its second derivatives by every element of the arguments that `argnums`
    names. The result mirrors the output. It takes one forward pass, and no Hessian is formed.
    """
    # Registering the rules is too slow for `import layerstack`.
    from layerstack.extras.laplacian_rules import FORWARD_LAPLACIAN, LAPLACIAN, Curvature
    from layerstack.extras.slots import MIN_INPUTS, first_slots

    def laplacian_of(*args: Any, **kwargs: Any) -> Any:
        restricted, point = Primals.chosen("laplacian", fn, argnums, args, kwargs)
        *starts, count = starts_of(point.tensors)

        def seeded(x: Tensor, start: int) -> Paired | Tensor:
            if type(count) is int and count >= MIN_INPUTS:
                derivatives = Curvature(
                    (torch.ones(1, *x.shape, dtype=x.dtype, device=x.device), None)
                )
                derivatives.slots = first_slots(x, start, count)
                return Paired(x, derivatives)
            identity = torch.eye(x.numel(), dtype=x.dtype, device=x.device)
            if x.numel() < count:
                identity = torch.nn.functional.pad(
                    identity, (0, 0, start, count - start - x.numel())
                )
            return Paired(x, Curvature((identity.view(count, *x.shape), None))) if count else x

        output = FORWARD_LAPLACIAN(restricted)(*point.rebuild(map(seeded, point.tensors, starts)))
        return derivative(output, LAPLACIAN)

    return laplacian_of
