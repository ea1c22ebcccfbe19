"""`load`."""

from __future__ import annotations

import inspect
import itertools
import os
from collections.abc import Callable, Sequence
from typing import Any, NoReturn

import torch
from torch import Tensor
from torch.autograd import forward_ad

from layerstack import private
from layerstack.core.ops import is_differentiable
from layerstack.core.spelling import spell_dtype
from layerstack.core.stack import on_floor, top, with_grad_modes
from layerstack.errors import ArgumentError, LayerstackError, TransformError, UnsupportedError
from layerstack.inspecting import metadata, sizes, tree_specs
from layerstack.inspecting.api import read_interface
from layerstack.inspecting.archive import Archive
from layerstack.inspecting.weights import check_sizes
from layerstack.transforms import trees

Flat = Callable[[list[Tensor]], list[Tensor]]


def load(path: str | os.PathLike[str]) -> Callable[..., Any]:
    """Return the function that `export` saved. This runs the file's code, so it must be trusted."""
    return on_floor(lambda: Loaded(os.fspath(path)))


class Loaded:
    """A saved function. It checks its arguments, since compiled code does not."""

    def __init__(self, path: str) -> None:
        with Archive(path) as archive:
            saved = metadata.read(archive)
            if saved is None:
                raise ArgumentError(
                    f"{archive.label} was not written by layerstack.export.",
                    "",
                    "Open it with torch.export.load.",
                )
            self._inputs, self._ranges = read_interface(archive, saved)
            check_sizes(archive, "model")
            archive.verify()
            self._is_native = bool(archive.compiled_models())
        self._path, self._saved = path, saved
        kind = inspect.Parameter.POSITIONAL_OR_KEYWORD
        self.__signature__ = inspect.Signature([inspect.Parameter(n, kind) for n in saved.inputs])
        if self._is_native:
            self._run = _compiled(private.load_compiled(path), saved)
        else:
            with open(path, "rb") as file:
                self._run = flat_function(torch.export.load(file).module(), saved)

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        self._check_transforms()
        given = self.__signature__.bind(*args, **kwargs).arguments
        inputs = self._saved.inputs.items()
        tensors = [
            x for name, form in inputs for x in tree_specs.tensors_of(form, given[name], name)
        ]
        self._check(tensors)
        outputs = with_grad_modes(False, False, lambda: self._run_contiguous(tensors))
        if sources := [x for x in tensors if _has_derivative(x)]:
            outputs = [_underived(y, *sources) if is_differentiable(y) else y for y in outputs]
            for port, x in zip(self._inputs, tensors, strict=True):
                # A leaf that requires grad can be written only under no_grad.
                is_parameter = x.is_leaf and x.requires_grad
                if port.name in self._saved.written and is_differentiable(x) and not is_parameter:
                    x.copy_(_underived(x.detach(), *sources))
        return tree_specs.original(self._saved.output, iter(outputs))

    def __repr__(self) -> str:
        return f"<exported function{self.__signature__} from {self._path!r}>"

    def _run_contiguous(self, tensors: list[Tensor]) -> list[Tensor]:
        inputs = [x.resolve_conj().resolve_neg().contiguous() for x in tensors]
        try:
            outputs = self._run(inputs)
        except RuntimeError as error:
            _, start, rest = str(error).partition(metadata.FAILED_CHECK)
            if not start or isinstance(error, LayerstackError):
                raise
            raise TransformError(
                "The exported function does not hold for these values.",
                start + rest.partition("\n")[0],
                "Write that branch with layerstack.cond, and export again.",
            ) from error
        for port, x, copy in zip(self._inputs, tensors, inputs, strict=True):
            if copy is not x and port.name in self._saved.written:
                x.copy_(copy)
        return outputs

    def _check_transforms(self) -> None:
        layer = top()
        if layer is not None and (layer.order or self._is_native):
            raise UnsupportedError(
                "An exported function cannot run under this transform.",
                "It has no derivatives, and compiled code cannot be looked into at all.",
                "Export the transformed function: export(grad(f), ...).",
            )

    def _check(self, tensors: Sequence[Tensor]) -> None:
        known: dict[str, int] = {}
        for port, x in zip(self._inputs, tensors, strict=True):
            found = f"{spell_dtype(x.dtype)} on {x.device.type}"
            wanted = f"{port.dtype} on {port.device.partition(':')[0]}"
            if found != wanted or x.layout is not torch.strided:
                raise tree_specs.mismatch(port.name, f"It is {found}, not dense {wanted}.")
            if self._saved.needs_contiguous and not x.is_contiguous():
                cause = "It is not contiguous, and the function's results depend on its layout."
                raise tree_specs.mismatch(port.name, cause)
            problem = sizes.misfit(port.shape, x.shape, self._ranges, known)
            if problem is not None:
                raise tree_specs.mismatch(
                    port.name, f"Its shape is {list(x.shape)}, but {problem}."
                )


def _has_derivative(x: Tensor) -> bool:
    if x.requires_grad and torch.is_grad_enabled():
        return True
    return is_differentiable(x) and forward_ad.unpack_dual(x).tangent is not None


class _Underived(torch.autograd.Function):
    """Ties a result to the inputs, so that plain autograd raises and does not leave it out.

    The graph's own derivative could be wrong: it has lost each `no_grad`, hook and custom backward.
    """

    generate_vmap_rule = True

    @staticmethod
    def forward(result: Tensor, *sources: Tensor) -> Tensor:
        return result.clone()

    @staticmethod
    def setup_context(ctx: Any, inputs: Any, output: Any) -> None:
        pass

    @staticmethod
    def backward(ctx: Any, *derivatives: Any) -> NoReturn:
        raise UnsupportedError(
            "Autograd cannot go through an exported function.",
            "It has no derivatives: the file holds only the ops that compute its results.",
            "Export the derivative, as in export(grad(f), ...), or detach the inputs to use the "
            "result as a constant.",
        )

    jvp = backward


_underived: Callable[..., Tensor] = _Underived.apply


def _compiled(run: Flat, saved: metadata.Metadata) -> Flat:
    """Compiled code returns something for each constant too."""
    are_tensors = [leaf["kind"] == "tensor" for _, leaf in tree_specs.leaves(saved.output, "")]
    return lambda tensors: list(itertools.compress(run(tensors), are_tensors))


def flat_function(module: Any, saved: metadata.Metadata) -> Flat:
    def run(tensors: list[Tensor]) -> list[Tensor]:
        each = iter(tensors)
        result = module(*[tree_specs.plain(form, each) for form in saved.inputs.values()])
        return [y for y in trees.flatten(result)[0] if isinstance(y, Tensor)]

    return run
