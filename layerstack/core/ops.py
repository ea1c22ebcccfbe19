"""Facts about ops, read once from their schemas, and the argument walkers that rely on them."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import cached_property
from typing import Any

import torch
from torch import Tag, Tensor

from layerstack import private
from layerstack.core.shape_dtype import ShapeDtype
from layerstack.private import OpOverload

Args = Sequence[Any]
Kwargs = dict[str, Any]

# An index of one of these dtypes is a mask.
MASK_DTYPES = (torch.bool, torch.uint8)
_TYPED = (Tensor, ShapeDtype)
_BACKEND_KEYS = ("CPU", "CUDA", "CompositeExplicitAutograd", "Autograd")
# Torch 2.11 does not tag these as pointwise.
_TAGGED_LATER = {
    f"aten.{name}.default"
    for name in ("leaky_relu", "leaky_relu_", "celu_", "elu_", "selu_", "hardsigmoid_", "hardtanh_")
}
_VALUE_TYPES = ("number", "Optional[number]", "Tensor")
_SEQUENCES = (list, tuple)
_CONTAINERS = (*_SEQUENCES, dict)
_FACTORY_OPTIONS = ("dtype", "layout", "device", "pin_memory")
# These update running statistics exactly when training, whatever their schemas say.
_BATCH_NORMS = (
    "native_batch_norm",
    "_native_batch_norm_legit",
    "cudnn_batch_norm",
    "miopen_batch_norm",
    "batch_norm_update_stats",
    "_batch_norm_with_update",
)


class Op:
    """An overload and what the interpreters need to know of it. Get one from `op_of`."""

    def __init__(self, overload: OpOverload) -> None:
        schema, tags = private.schema_of(overload), overload.tags
        arguments = schema.arguments
        self.overload = overload
        self.namespace, self.name = schema.name.split("::")
        self.parameters: tuple[str, ...] = tuple(a.name for a in arguments)
        self.positional = sum(not a.kwarg_only for a in arguments)
        self.defaults = {a.name: a.default_value for a in arguments if a.has_default_value()}
        self.tensor_parameters = tuple(a.name for a in arguments if "Tensor" in str(a.type))
        # Those that take a value to compute with, which an int among the others is not.
        self.value_parameters = tuple(a.name for a in arguments if str(a.type) in _VALUE_TYPES)
        self.out_parameters = tuple(a.name for a in arguments if a.is_out)
        self.returns = len(schema.returns)

        # Whether all tensors are positional arguments, outside any list.
        self.flat = not any(
            a.kwarg_only or "List" in str(a.type) for a in arguments if "Tensor" in str(a.type)
        )
        self.is_builtin = self.namespace == "aten"
        self.is_random = Tag.nondeterministic_seeded in tags or "generator" in self.parameters
        self.reads_number = self.is_builtin and self.name in ("item", "_local_scalar_dense")
        self.reads_values = Tag.data_dependent_output in tags
        # `equal` has the tag too, though it compares whole tensors.
        is_tagged = Tag.pointwise in tags or str(overload) in _TAGGED_LATER
        self.is_pointwise = is_tagged and overload is not torch.ops.aten.equal.default
        self._has_dynamic_shape = Tag.dynamic_output_shape in tags
        # Such as `zeros_like` and `new_empty`.
        is_factory = self.name.startswith("new_") or self.name.endswith("_like")
        self.takes_only_shape = self.is_builtin and is_factory
        # `lift_fresh` marks a new constant, such as the result of `torch.tensor`.
        self.is_view = overload.is_view and self.name != "lift_fresh"
        # Changes the shape or strides of its first argument, not its values.
        self.is_inplace_view = Tag.inplace_view in tags
        # The kernel factorises the transpose of a contiguous matrix, and its derivative looks at
        # the strides again to learn whether it did. Both must see the same ones.
        self.reads_strides = self.is_builtin and self.name in ("_linalg_det", "_linalg_slogdet")
        self.has_composite_kernel = private.has_kernel(overload, "CompositeImplicitAutograd")
        # Has no kernel and no derivative of its own. The schema of such an op may not tell
        # whether it aliases, writes or draws random numbers; the ops that it calls do.
        self.is_composite = self.has_composite_kernel and not any(
            private.has_kernel(overload, key) for key in _BACKEND_KEYS
        )

        written = [a for a in arguments if a.alias_info and a.alias_info.is_write]
        self.writes: tuple[str, ...] = tuple(a.name for a in written)
        self.updates_statistics = self.is_builtin and self.name in _BATCH_NORMS
        if self.updates_statistics and "running_mean" in self.parameters:
            self.writes = ("running_mean", "running_var", *self.out_parameters)
        # For each result, the parameter that it hands back after writing it, if any.
        self.returned_parameters: tuple[str | None, ...] = tuple(
            next((a.name for a in written if _same_alias(a, result)), None)
            for result in schema.returns
        )
        # For any other op, autograd counts a write before the kernel runs.
        self.counts_own_writes = bool(self.writes) and self.name.startswith(
            ("_foreach_", "_fused_")
        )
        self.is_pure = not (self.writes or self.is_view or self.is_composite)

        self.call: Callable[..., Any] = private.boxed_call(overload)
        plain = self.is_pointwise or (self.flat and self.tensor_parameters == self.parameters)
        if plain and self.is_builtin and schema.overload_name in ("", "Tensor") and self.is_pure:
            self.call = private.python_binding(self.name) or self.call
        self.run_composite = private.composite_kernel(overload)

    def __repr__(self) -> str:
        return str(self.overload).removesuffix(".default")

    def bind(self, args: Args, kwargs: Kwargs) -> Kwargs:
        """Name every argument. The dispatcher leaves out those that have their default."""
        return {**self.defaults, **dict(zip(self.parameters, args, strict=False)), **kwargs}

    def unbind(self, named: Kwargs) -> tuple[list[Any], Kwargs]:
        """Split named arguments into positional and keyword ones, dropping unknown names."""
        keywords = self.parameters[self.positional :]
        return (
            [
                named[p] if p in named else self.defaults[p]
                for p in self.parameters[: self.positional]
            ],
            {p: named[p] for p in keywords if p in named},
        )

    def written(self, args: Args, kwargs: Kwargs, kind: Any = Tensor) -> list[Any]:
        """List the tensors that this call writes. In a graph they are of another `kind`."""
        named = self.bind(args, kwargs)
        if self.updates_statistics:
            momentum = named.get("momentum", named.get("exponential_average_factor"))
            if not named.get("training", True) or momentum == 0:
                return []
        return list(leaves_in(kind, [named[name] for name in self.writes]))

    def draws(self, args: Args, kwargs: Kwargs) -> bool:
        """Whether this call uses a generator. Fused kernels are tagged so even with no dropout."""
        return self.is_random and not self.has_zero_dropout(args, kwargs)

    def has_zero_dropout(self, args: Args, kwargs: Kwargs) -> bool:
        named = self.bind(args, kwargs)
        return bool(named.get("dropout_p", named.get("dropout")) == 0)

    def shape_depends_on_values(self, args: Args) -> bool:
        if self.name == "index":  # Torch tags it dynamic, but only a mask makes it so.
            return any(x.dtype in MASK_DTYPES for x in tensors_in(args[1]))
        return self._has_dynamic_shape

    def hand_back(self, args: Args, kwargs: Kwargs, result: Any) -> Any:
        """Put the written arguments themselves in the places where the op returns them."""
        if not any(self.returned_parameters):
            return result if self.returns else None
        named = self.bind(args, kwargs)
        results = tuple(
            named[name] if name else result[i] for i, name in enumerate(self.returned_parameters)
        )
        return results if self.returns > 1 else results[0]

    @cached_property
    def functional(self) -> Op | None:
        """The overload that returns what this in-place or `out=` one writes."""
        if self.out_parameters:
            name = self.name
        elif self.name.startswith("__i"):
            name = "__" + self.name[3:]
        elif self.name.endswith("_") and self.writes:
            name = self.name[:-1]
        else:
            return None
        wanted = _signature(self.overload, by_name=bool(self.out_parameters))
        for overload in overloads_of(getattr(getattr(torch.ops, self.namespace), name, None)):
            candidate = op_of(overload)
            if _signature(overload, bool(self.out_parameters)) == wanted and not candidate.writes:
                return candidate
        return None


def _same_alias(argument: Any, result: Any) -> bool:
    return bool(
        result.alias_info and result.alias_info.before_set == argument.alias_info.before_set
    )


def _signature(overload: OpOverload, by_name: bool) -> list[tuple[str, str]]:
    """Describe the inputs, less those that an `out=` tensor stands in for."""
    return [
        (a.name if by_name else "", str(a.type))
        for a in private.schema_of(overload).arguments
        if not a.is_out and not (a.kwarg_only and a.name in _FACTORY_OPTIONS)
    ]


def overloads_of(packet: Any) -> list[OpOverload]:
    """List the overloads of `aten.<name>` that take or return tensors."""
    overloads = [getattr(packet, name) for name in packet.overloads()] if packet else []
    return [overload for overload in overloads if "Tensor" in str(private.schema_of(overload))]


# Keyed by identity, because an overload's hash is computed in Python.
KNOWN_OPS: dict[int, Op] = {}


def op_of(overload: OpOverload) -> Op:
    return KNOWN_OPS.get(id(overload)) or KNOWN_OPS.setdefault(id(overload), Op(overload))


def map_leaves(kind: Any, fn: Callable[[Any], Any], value: Any) -> Any:
    """Apply `fn` to each instance of `kind`, no plain int, in an op's arguments or results."""
    if isinstance(value, kind):
        return fn(value)
    if isinstance(value, _SEQUENCES):
        # Most items are sizes, which are not worth a call.
        items = [x if type(x) is int else map_leaves(kind, fn, x) for x in value] if value else []
        return items if isinstance(value, list) else tuple(items)
    if isinstance(value, dict):
        return {name: map_leaves(kind, fn, item) for name, item in value.items()} if value else {}
    return value


def map_tensors(fn: Callable[[Any], Any], value: Any) -> Any:
    return map_leaves(Tensor, fn, value)


def leaves_in(kind: Any, value: Any) -> Iterator[Any]:
    """Iterate over each instance of `kind` in an op's arguments, keywords or results."""
    found: list[Any] = []
    _gather(kind, (value,), found)
    return iter(found)


def _gather(kind: Any, values: Iterable[Any], found: list[Any]) -> None:
    for value in values:
        if isinstance(value, kind):
            found.append(value)
        elif isinstance(value, _CONTAINERS) and value:
            _gather(kind, value.values() if isinstance(value, dict) else value, found)


def tensors_in(value: Any) -> Iterator[Tensor]:
    return leaves_in(Tensor, value)


def operands_of(op: Op, args: Args, kwargs: Kwargs) -> list[Tensor]:
    """List the tensors of a call. For most ops no container need be opened."""
    if op.flat and not kwargs:
        return [x for x in args if isinstance(x, Tensor)]
    return [*tensors_in((args, kwargs))]


def is_differentiable(leaf: Any) -> bool:
    return isinstance(leaf, _TYPED) and (leaf.dtype.is_floating_point or leaf.dtype.is_complex)


def each_tensor(fn: Callable[[Any], Any], values: Args) -> list[Any]:
    """Apply `fn` to the tensors of a flat list. Unlike `map_tensors`, it opens no container."""
    return [fn(x) if isinstance(x, Tensor) else x for x in values]


def picked(values: Args, positions: Iterable[int]) -> list[Any]:
    return [values[i] for i in positions]


def replaced(values: Args, positions: Iterable[int], new: Iterable[Any]) -> list[Any]:
    changes = dict(zip(positions, new, strict=True))
    return [changes.get(i, value) for i, value in enumerate(values)]
