"""The forward Laplacian: each value travels with its Jacobian and its Laplacian."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

import layerstack
from layerstack.extend import Paired, map_leaves, replayable


@replayable
def laplacian(fn: Callable[..., Any], argnums: int | tuple[int, ...] = 0) -> Callable[..., Any]:
    """Return a function that gives the Laplacian of each element of `fn`'s output.

    That is the sum of its second derivatives by every element of the arguments that `argnums`
    names. The result mirrors the output. It takes one forward pass, and no Hessian is formed.
    """
    # Registering the rules is too slow for `import layerstack`.
    from layerstack.extras.laplacian_rules import FORWARD_LAPLACIAN, Jet

    def laplacian_of(*args: Any, **kwargs: Any) -> Any:
        positions = _positions(argnums, len(args))
        sizes: list[int] = []
        map_leaves(lambda x: sizes.append(_checked(x).numel()), [args[i] for i in positions])
        directions, start = sum(sizes), 0

        def seeded(x: Tensor) -> Paired | Tensor:
            nonlocal start
            identity = torch.eye(x.numel(), dtype=x.dtype, device=x.device)
            before, start = start, start + x.numel()
            if x.numel() < directions:
                identity = torch.nn.functional.pad(identity, (0, 0, before, directions - start))
            return Paired(x, Jet(identity.view(directions, *x.shape), None)) if directions else x

        inputs = [map_leaves(seeded, a) if i in positions else a for i, a in enumerate(args)]
        return map_leaves(_laplacian_part, FORWARD_LAPLACIAN(fn)(*inputs, **kwargs))

    return laplacian_of


def _positions(argnums: Any, count: int) -> set[int]:
    wanted = argnums if isinstance(argnums, tuple) else (argnums,)
    positions = {i % count for i in wanted if isinstance(i, int) and -count <= i < count}
    if not wanted or len(positions) < len(wanted):
        raise layerstack.TransformError(
            f"laplacian got argnums={argnums!r}.",
            f"It must be an int or a tuple of different ints, for a call with {count} positional "
            "arguments.",
            "Name each argument to differentiate once, by its position.",
        )
    return positions


def _checked(x: Any) -> Tensor:
    if not isinstance(x, Tensor) or not x.is_floating_point():
        kind = f"a {x.dtype} tensor" if isinstance(x, Tensor) else f"a Python {type(x).__name__}"
        raise layerstack.TransformError(
            "laplacian cannot differentiate with respect to its input.",
            f"The input holds {kind}, and a Laplacian needs real floating-point tensors.",
            "Make it such a tensor, or pass it in an argument that is not differentiated.",
        )
    return x


def _laplacian_part(output: Any) -> Tensor | None:
    if isinstance(output, Paired):
        if output.payload.laplacian is not None:
            part: Tensor = output.payload.laplacian
            return part
        output = output.value
    return torch.zeros_like(output) if isinstance(output, Tensor) else None
