"""What `inspect` finds in a file."""

from __future__ import annotations

from dataclasses import dataclass

from layerstack.inspecting.sizes import Size


@dataclass(frozen=True)
class Port:
    """An input or an output. Constants have no `index` among the tensors."""

    name: str
    index: int | None
    dtype: str = "unknown"
    shape: tuple[Size, ...] = ()
    device: str = ""
    value: object = None


@dataclass(frozen=True)
class Quantization:
    """The weight stands for `(weight - zero_point) * scale`. Each is a name or a number."""

    scale: str | float
    zero_point: str | float = 0
    # The dim along which the scales differ, if there is just one.
    axis: int | None = None


@dataclass(frozen=True)
class Weight:
    name: str
    dtype: str
    shape: tuple[int, ...]
    nbytes: int
    kind: str
    quantization: Quantization | None = None


@dataclass(frozen=True)
class Operation:
    name: str
    module: str = ""
    file: str | None = None
    line: int | None = None
    source: str | None = None


@dataclass(frozen=True)
class Guard:
    """Something that the program checks when it runs."""

    text: str
    file: str | None = None
    line: int | None = None


@dataclass(frozen=True)
class Contents:
    path: str
    # The program that is described, and all those in the file.
    model: str
    models: tuple[str, ...]
    native: bool
    torch_version: str | None
    # That of layerstack's metadata, if the file has any.
    format_version: int | None
    inputs: tuple[Port, ...]
    outputs: tuple[Port, ...]
    ranges: dict[str, tuple[int | None, int | None]]
    weights: tuple[Weight, ...]
    ops: tuple[Operation, ...]
    guards: tuple[Guard, ...]
