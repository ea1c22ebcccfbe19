"""The tensor that user code gets under `vmap` for a value whose size differs between examples.

It belongs to no layer, and no layer ever sees one. See NOTE [Ragged tensors].
"""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from typing import Any, NoReturn

import torch
from torch import Tensor

from layerstack import private
from layerstack.core.ops import Args, Kwargs, map_leaves
from layerstack.errors import DivergenceError, UnsupportedError

# A size that all lanes share, or else a mapped vector that is true from each lane's own size on.
Dim = int | Tensor


def count_of(dim: Dim) -> Dim:
    """From user code, give each lane's size as a mapped number, if the lanes do not share it."""
    return dim.logical_not().sum() if isinstance(dim, Tensor) else dim


def read_size(dim: Dim) -> int:
    """From user code, give Python a size. The lanes diverge unless they agree on it."""
    try:
        return len(torch.ops.aten.nonzero.default(~dim)) if isinstance(dim, Tensor) else dim
    except DivergenceError as error:
        error.args = (
            f"{error} A selection's size may differ until Python reads it, or until the tensor "
            "goes into or out of a transform or an autograd.Function.",
        )
        raise


class Shape(tuple[Any, ...]):
    """A ragged tensor's `shape`, which reads only the sizes that are taken from it."""

    dims: tuple[Dim, ...]

    def __new__(cls, dims: Sequence[Dim]) -> Shape:
        # Native code and `==` go to the items themselves, and read them as mapped numbers.
        shape = super().__new__(cls, map(count_of, dims))
        shape.dims = tuple(dims)
        return shape

    def __getitem__(self, place: Any) -> Any:
        return shape_of(self.dims[place]) if type(place) is slice else read_size(self.dims[place])

    def __iter__(self) -> Iterator[int]:
        return map(read_size, self.dims)

    def __add__(self, other: Any) -> Any:
        return shape_of((*self.dims, *(other.dims if isinstance(other, Shape) else other)))

    def __radd__(self, other: Any) -> Any:
        return shape_of((*other, *self.dims))

    def __hash__(self) -> int:
        return hash(tuple(self))

    def __repr__(self) -> str:
        return repr(torch.Size(list(self)))

    def numel(self) -> int:
        return math.prod(self)


def shape_of(dims: Sequence[Any]) -> Any:
    return Shape(dims) if any(isinstance(dim, Tensor) for dim in dims) else torch.Size(dims)


def refusal_of_change(change: object) -> UnsupportedError:
    return UnsupportedError(
        f"vmap cannot run {change} here.",
        "It changes the shape or autograd state of a selection whose size may differ by example.",
        "Reshape out of place, and put hooks and flags on the tensor that is selected from.",
    )


class Ragged(Tensor):
    """Each lane's elements come first along each dim of `padded`, and the rest is padding."""

    padded: Tensor
    dims: tuple[Dim, ...]
    # If the padding is known to be zero: the count of writes to ragged tensors at that time.
    zeroed_at = -1
    __torch_function__ = private.DISABLED_TORCH_FUNCTION

    @staticmethod
    def __new__(cls: Any, padded: Tensor, dims: Sequence[Dim]) -> Ragged:
        with private.no_torch_function():
            options = {"dtype": padded.dtype, "device": padded.device}
        # With no sizes of its own, it makes native code ask for each, as an op.
        made: Ragged = private.make_wrapper(
            cls, (0,), dispatch_sizes_strides_policy="sizes", **options
        )
        made.padded, made.dims = padded, tuple(dims)
        return made

    @property
    def parts(self) -> tuple[Tensor, tuple[Dim, ...]]:
        return self.padded, self.dims

    def dense(self) -> Tensor:
        """From user code, give the ordinary tensor that it is if the lanes agree on its shape."""
        return self.padded[tuple(slice(read_size(dim)) for dim in self.dims)]

    @classmethod
    def __torch_dispatch__(  # type: ignore[override]
        cls, func: Any, types: Any, args: Args = (), kwargs: Kwargs | None = None
    ) -> Any:
        """Reached only outside its vmap, where its parts say that they have escaped."""
        args, options = map_leaves(Ragged, Ragged.dense, (args, kwargs or {}))
        return func(*args, **options)

    @property
    def shape(self) -> Any:  # type: ignore[override]
        return Shape(self.dims)

    def size(self, dim: int | None = None) -> Any:
        return self.shape if dim is None else read_size(self.dims[dim])

    @property
    def ndim(self) -> int:  # type: ignore[override]
        return len(self.dims)

    def dim(self) -> int:
        return len(self.dims)

    @property
    def requires_grad(self) -> bool:
        return self.padded.requires_grad

    @requires_grad.setter
    def requires_grad(self, flag: bool) -> None:
        self._refuse("requires_grad")

    @property
    def data(self) -> Tensor:
        return Ragged(self.padded.data, self.dims)

    @data.setter
    def data(self, other: Tensor) -> None:
        self._refuse("an assignment to .data")

    def as_subclass(self, cls: Any) -> Any:
        return self[...] if cls is Tensor else self.dense().as_subclass(cls)

    def requires_grad_(self, requires_grad: bool = True) -> NoReturn:
        self._refuse("requires_grad_")

    def register_hook(self, hook: Any) -> NoReturn:
        self._refuse("register_hook")

    def retain_grad(self) -> NoReturn:
        self._refuse("retain_grad")

    def _refuse(self, change: str) -> NoReturn:
        self.dense()  # The lanes diverge first, so that they can be split.
        raise refusal_of_change(change)

    def __repr__(self, *, tensor_contents: Any = None) -> str:  # type: ignore[override]
        return f"ragged(sizes={[*map(count_of, self.dims)]}, padded={self.padded!r})"

    def __format__(self, spec: str) -> str:
        return format(repr(self), spec)
