"""Taylor mode: each value travels with its derivatives along one curve."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

import layerstack
from layerstack.extend import Paired, Primals, map_leaves, replayable
from layerstack.extras.leaves import values_of


def jet(
    fn: Callable[..., Any], primals: Sequence[Any], series: Sequence[Sequence[Any]]
) -> tuple[Any, list[Any]]:
    """Return `(output, terms)`: `fn` and its derivatives along a curve through `primals`.

    `primals` is the tuple of arguments. `series[i][k - 1]` is the k-th derivative of argument i
    along the curve, and `terms[k - 1]` that of the output. Neither is divided by k!.
    """
    if not (isinstance(primals, tuple | list) and primals):
        raise _misuse("primals", "They are not a tuple of the function's arguments.")
    if not isinstance(series, tuple | list) or len(series) != len(primals):
        raise _misuse("series", f"There must be one for each of the {len(primals)} primals.")
    if not all(isinstance(terms, tuple | list) and terms for terms in series):
        raise _misuse("series", "Each must be a list of derivatives, with at least one.")
    if len(orders := set(map(len, series))) > 1:
        raise _misuse("series", f"Their lengths are {sorted(orders)}, and must be equal.")
    result: tuple[Any, list[Any]] = _jet(fn)(tuple(primals), list(zip(*series, strict=True)))
    return result


@replayable
def _jet(fn: Callable[..., Any]) -> Callable[..., Any]:
    # Registering the rules is too slow for `import layerstack`.
    from layerstack.extras.jet_rules import TAYLOR, Terms

    def expand(primals: tuple[Any, ...], by_order: list[tuple[Any, ...]]) -> Any:
        point = Primals("jet", primals, may_be_complex=True)
        names = (f"derivatives of order {k + 1}" for k in range(len(by_order)))
        columns = zip(*map(point.flatten_like, names, by_order), strict=True)
        output = TAYLOR(fn)(*point.rebuild(map(Terms.paired, point.tensors, columns)))
        return values_of(output), [derivative(output, k) for k in range(len(by_order))]

    return expand


def derivative(output: Any, i: int) -> Any:
    """Return part `i` of the derivatives of each tensor in `output`, with zeros written out."""

    def part(y: Any) -> Tensor | None:
        if not isinstance(y, Paired):
            return torch.zeros_like(y) if isinstance(y, Tensor) else None
        found = y.payload.parts[i]
        # It may be an expanded tensor, or the caller's own, and the caller may write it.
        return torch.zeros_like(y.value) if found is None else found.clone()

    return map_leaves(part, output)


def _misuse(name: str, cause: str) -> Exception:
    return layerstack.TransformError(
        f"jet cannot use its {name}.", cause, "Write jet(f, (x,), ([v1, v2, v3],)) for order 3."
    )
