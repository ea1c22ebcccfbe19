"""The call that is being exported: the function, its example, and the dims that may vary."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from layerstack.errors import ArgumentError, UnsupportedError
from layerstack.graphs.tensors import is_plain
from layerstack.inspecting import tree_specs
from layerstack.inspecting.tree_specs import Form
from layerstack.transforms import trees

_BY_POSITION = (inspect.Parameter.POSITIONAL_ONLY, inspect.Parameter.POSITIONAL_OR_KEYWORD)


class ExportedCall:
    """`fn(*args)` as a function of the tensors in `args`."""

    def __init__(self, fn: Callable[..., Any], args: Sequence[Any]) -> None:
        self.fn, self.args = fn, tuple(args)
        self.name: str = getattr(fn, "__name__", type(fn).__name__)
        names = _argument_names(fn, len(args))
        self.forms = {n: tree_specs.form_of(arg, n) for n, arg in zip(names, args, strict=True)}
        self.paths = [p for n, form in self.forms.items() for p in tree_specs.tensor_paths(form, n)]
        self.tensors = self.flatten(args)
        for path, tensor in zip(self.paths, self.tensors, strict=True):
            if not is_plain(tensor):
                raise UnsupportedError(
                    f"export cannot take {path}.",
                    "It is a sparse, nested or quantized tensor, or a tensor subclass.",
                    "Pass the dense tensors that it is made of.",
                )

    def flatten(self, args: Sequence[Any]) -> list[Tensor]:
        pairs = zip(self.forms.items(), args, strict=True)
        return [x for (name, form), arg in pairs for x in tree_specs.tensors_of(form, arg, name)]

    def copies(self) -> list[Tensor]:
        """Copy the example, so that no two inputs, and no input and weight, are one tensor."""
        return [x.detach().clone(memory_format=torch.contiguous_format) for x in self.tensors]

    def plain(self, leaves: Sequence[Any], constants: bool = True) -> tuple[Any, ...]:
        each = iter(leaves)
        return tuple(tree_specs.plain(form, each, constants) for form in self.forms.values())

    def __call__(self, tensors: Sequence[Tensor]) -> Any:
        """Call the function with these in place of the example's tensors."""
        pairs = zip(tensors, self.tensors, strict=True)
        given = (x.requires_grad_() if example.requires_grad else x for x, example in pairs)
        examples = zip(self.forms.values(), self.args, strict=True)
        args = [_with_tensors(form, arg, given) for form, arg in examples]
        result = self.fn(*args)
        known = {id(leaf) for leaf in (*tensors, *trees.flatten(result)[0])}
        for name, arg in zip(self.forms, args, strict=True):
            if any(isinstance(x, Tensor) and id(x) not in known for x in trees.flatten(arg)[0]):
                raise UnsupportedError(
                    f"export cannot save {self.name}.",
                    f"It assigns a tensor in its argument `{name}`, and a program cannot change "
                    "its caller's containers.",
                    f"Return that tensor, write in place with copy_, or copy `{name}` first.",
                )
        return result

    def module(self, body: Callable[[nn.Module, list[Tensor]], Any]) -> nn.Module:
        """Make a module with the function's argument names, as `torch.export` wants one."""

        def forward(module: nn.Module, *args: Any) -> Any:
            return body(module, self.flatten(args))

        kind, names = inspect.Parameter.POSITIONAL_OR_KEYWORD, ("_module", *self.forms)
        signature = inspect.Signature([inspect.Parameter(name, kind) for name in names])
        setattr(forward, "__signature__", signature)  # noqa: B010
        module: nn.Module = type("Exported", (nn.Module,), {"forward": forward})()
        return module

    def dynamic_shapes(self, given: Any) -> tuple[Any, ...] | None:
        """Spell `dynamic_shapes` for the plain arguments. What it leaves out is static."""
        if given is None:
            return None
        if hasattr(given, "dynamic_shapes"):  # A `ShapesCollection` or `AdditionalInputs`.
            given = given.dynamic_shapes(self.module(lambda *_: None), self.plain(self.tensors))
        whole = {"kind": "object", "keys": list(self.forms), "items": list(self.forms.values())}
        return self.plain(list(_specs(whole, given, "dynamic_shapes")), constants=False)


def _specs(form: Form, spec: Any, path: str) -> Iterator[Any]:
    if form["kind"] == "tensor":
        yield spec
    elif spec is None:
        yield from (None for _ in tree_specs.tensor_paths(form, path))
    elif form["kind"] == "constant":
        raise ArgumentError(
            f"export cannot use {path}.",
            "That argument is no tensor, so the program holds only for its value.",
            "Put None there, or pass the number as a tensor.",
        )
    else:
        if isinstance(spec, dict):
            spec = {**dict.fromkeys(form["keys"]), **spec}
        for name, item, part in tree_specs.parts(form, spec, path):
            yield from _specs(item, part, name)


def _with_tensors(form: Form, example: Any, tensors: Iterator[Tensor]) -> Any:
    """Rebuild an argument with its own classes, which need not be importable."""
    leaves, structure = trees.flatten(example)
    if sum(isinstance(leaf, Tensor) for leaf in leaves) != len(tree_specs.tensor_paths(form, "")):
        return tree_specs.original(form, tensors)
    return trees.unflatten(
        structure, [next(tensors) if isinstance(x, Tensor) else x for x in leaves]
    )


def _argument_names(fn: Callable[..., Any], count: int) -> list[str]:
    while True:
        inner = inspect.unwrap(fn)
        if not isinstance(inner, nn.Module):
            break
        fn = inner.forward
    try:
        parameters = list(inspect.signature(inner).parameters.values())
    except (TypeError, ValueError):
        parameters = []
    names = [p.name for p in parameters if p.kind in _BY_POSITION][:count]
    for position in range(len(names), count):
        name = f"arg{position}"
        while name in names:
            name += "_"
        names.append(name)
    return names
