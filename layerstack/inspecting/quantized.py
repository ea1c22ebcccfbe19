"""Quantized weights: taking one apart to save it, and finding one's scales in a saved graph."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator, Mapping

import torch
from torch import Tensor

from layerstack.inspecting.contents import Quantization, Weight
from layerstack.inspecting.graphs import Json, SavedGraph, arguments_of

# Ops whose result holds the numbers of their first operand.
_CARRY = {
    *("to", "_to_copy", "type_as", "alias", "detach", "clone", "contiguous", "lift_fresh_copy"),
    *("view", "_unsafe_view", "reshape", "unsqueeze", "squeeze", "expand", "flatten", "unflatten"),
    *("t", "transpose", "permute", "numpy_T", "mT"),
}
# A scale for each row may come after one of these.
_PRODUCTS = {"linear", "mm", "matmul", "_int_mm", "embedding"}
MAX_STEPS = 64


def unpacked(weight: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Return the integers of a quantized tensor, and scales and zero points that broadcast."""
    integers = weight.int_repr()
    if weight.qscheme() in (torch.per_tensor_affine, torch.per_tensor_symmetric):
        scale = integers.new_tensor(weight.q_scale(), dtype=torch.float32)
        return integers, scale, integers.new_tensor(weight.q_zero_point(), dtype=torch.int64)
    shape = [-1 if dim == weight.q_per_channel_axis() else 1 for dim in range(weight.ndim)]
    scales, zero_points = weight.q_per_channel_scales(), weight.q_per_channel_zero_points()
    return integers, scales.float().reshape(shape), zero_points.reshape(shape)


def _is_narrow(weight: Weight) -> bool:
    return weight.dtype in ("int8", "uint8") or weight.dtype.startswith("float8")


def quantizations(
    graph: SavedGraph | None, weights: Mapping[str, Weight]
) -> dict[str, Quantization]:
    """Find the scales by what the graph does with each weight, or else by their names."""
    flow = _Flow(graph, weights) if graph else None
    found = {}
    for name, weight in weights.items():
        each = flow.follow(name) if flow else None
        each = each or (_by_name(name, weights) if _is_narrow(weight) else None)
        if each is not None:
            scale = weights.get(each.scale) if isinstance(each.scale, str) else None
            axis = _axis(weight, scale) if each.axis is None and scale else each.axis
            found[name] = Quantization(each.scale, each.zero_point, axis)
    return found


def _axis(weight: Weight, scale: Weight) -> int | None:
    varying = [dim for dim, size in enumerate(scale.shape) if size != 1]
    if len(varying) != 1:
        return None
    fits = [dim for dim, size in enumerate(weight.shape) if size == scale.shape[varying[0]]]
    if len(scale.shape) == len(weight.shape):
        return varying[0] if varying[0] in fits else None
    return fits[0] if len(fits) == 1 else None


def _by_name(name: str, weights: Mapping[str, Weight]) -> Quantization | None:
    owner = name[: name.rfind(".") + 1]

    def sibling(word: str) -> str | None:
        options = (f"{start}{word}{end}" for start in (f"{name}_", owner) for end in ("", "s"))
        return next((option for option in options if option in weights), None)

    scale, zero_point = sibling("scale"), sibling("zero_point")
    return Quantization(scale, zero_point or 0) if scale and zero_point != name else None


def _tensor(argument: Json | None) -> str | None:
    name: str | None = (argument or {}).get("as_tensor", {}).get("name")
    return name


class _Flow:
    """Which nodes use each value, and which weight each value is just another shape of."""

    def __init__(self, graph: SavedGraph, weights: Mapping[str, Weight]) -> None:
        self._weights, self._origins = weights, graph.weight_names()
        self._starts = {weight: value for value, weight in self._origins.items()}
        self._users: defaultdict[str | None, list[Json]] = defaultdict(list)
        for node in graph.graph["nodes"]:
            operands = [_tensor(each["arg"]) for each in node["inputs"]]
            for operand in dict.fromkeys(operands):
                self._users[operand].append(node)
            if _op(node) in _CARRY and (source := self._origins.get(operands[0] or "")):
                self._origins[_result(node)] = source

    def _constant(self, argument: Json | None) -> str | float | None:
        argument = argument or {}
        number: float | None = argument.get("as_float", argument.get("as_int"))
        return self._origins.get(_tensor(argument) or "") if number is None else number

    def follow(self, name: str) -> Quantization | None:
        pending: list[tuple[str, str | float, bool]] = [(self._starts.get(name, ""), 0, False)]
        for _, (value, zero_point, is_product) in zip(range(MAX_STEPS), pending, strict=False):
            for node, others in self._uses(value):
                op, named = _op(node), arguments_of(node)
                is_first = _tensor(node["inputs"][0]["arg"]) == value
                if is_first and op.startswith("dequantize"):
                    return self._declared(named, None)
                if op == "_weight_int8pack_mm" and _tensor(named["mat2"]) == value:
                    return self._declared(named, 0)
                if not _is_narrow(self._weights[name]):
                    continue
                other = self._constant(others[0]) if others else None
                if op == "mul" and other is not None:
                    return Quantization(other, zero_point)
                if op == "sub" and is_first and other is not None and not is_product:
                    pending.append((_result(node), other, False))
                elif (op in _CARRY and is_first) or (op in _PRODUCTS and not is_product):
                    pending.append((_result(node), zero_point, is_product or op in _PRODUCTS))
        return None

    def _uses(self, value: str) -> Iterator[tuple[Json, list[Json]]]:
        for node in self._users.get(value, [])[:MAX_STEPS]:
            yield node, [each["arg"] for each in node["inputs"] if _tensor(each["arg"]) != value]

    def _declared(self, named: Json, axis: int | None) -> Quantization | None:
        scale = self._constant(named.get("scales", named.get("scale")))
        zero_point = self._constant(named.get("zero_points", named.get("zero_point")))
        axis = named.get("axis", {}).get("as_int", axis)
        return None if scale is None else Quantization(scale, zero_point or 0, axis)


def _op(node: Json) -> str:
    return str(node["target"]).removeprefix("torch.ops.").partition(".")[2].partition(".")[0]


def _result(node: Json) -> str:
    return _tensor(node["outputs"][0]) or "" if node["outputs"] else ""
