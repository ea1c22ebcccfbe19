"""`load`."""

from __future__ import annotations

import inspect
import itertools
import os
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from layerstack import private
from layerstack.core.spelling import spell_dtype
from layerstack.core.stack import on_floor, top, with_grad_modes
from layerstack.errors import ArgumentError, UnsupportedError
from layerstack.tracing.exporting import forms, metadata, sizes
from layerstack.tracing.exporting.archive import Archive
from layerstack.tracing.exporting.inspection import read_interface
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
            self._is_native = bool(archive.compiled_models())
        self._path, self._saved = path, saved
        kind = inspect.Parameter.POSITIONAL_OR_KEYWORD
        self.__signature__ = inspect.Signature([inspect.Parameter(n, kind) for n in saved.inputs])
        if self._is_native:
            self._run = _compiled(private.load_compiled(path), saved)
        else:
            with open(path, "rb") as file:
                self._run = _flat(torch.export.load(file).module(), saved)

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        self._check_transforms()
        given = self.__signature__.bind(*args, **kwargs).arguments
        inputs = self._saved.inputs.items()
        tensors = [x for name, form in inputs for x in forms.tensors_of(form, given[name], name)]
        self._check(tensors)
        outputs = with_grad_modes(False, False, lambda: self._run_contiguous(tensors))
        return forms.original(self._saved.output, iter(outputs))

    def __repr__(self) -> str:
        return f"<exported function{self.__signature__} from {self._path!r}>"

    def _run_contiguous(self, tensors: list[Tensor]) -> list[Tensor]:
        inputs = [x.resolve_conj().resolve_neg().contiguous() for x in tensors]
        outputs = self._run(inputs)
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
                raise forms.mismatch(port.name, f"It is {found}, not dense {wanted}.")
            problem = sizes.misfit(port.shape, x.shape, self._ranges, known)
            if problem is not None:
                raise forms.mismatch(port.name, f"Its shape is {list(x.shape)}, but {problem}.")


def _compiled(run: Flat, saved: metadata.Metadata) -> Flat:
    """Compiled code returns something for each constant too."""
    are_tensors = [leaf["kind"] == "tensor" for _, leaf in forms.leaves(saved.output, "")]
    return lambda tensors: list(itertools.compress(run(tensors), are_tensors))


def _flat(module: Any, saved: metadata.Metadata) -> Flat:
    def run(tensors: list[Tensor]) -> list[Tensor]:
        each = iter(tensors)
        result = module(*[forms.plain(form, each) for form in saved.inputs.values()])
        return [y for y in trees.flatten(result)[0] if isinstance(y, Tensor)]

    return run
