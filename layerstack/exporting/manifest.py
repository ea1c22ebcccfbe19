"""The table from which C++ learns a package's names. libtorch has no public JSON parser."""

from __future__ import annotations

import zipfile
from collections.abc import Iterable, Iterator

from layerstack.inspecting import metadata, sizes
from layerstack.inspecting.api import Inspection, read_inspection
from layerstack.inspecting.archive import Archive, printable
from layerstack.inspecting.metadata import Metadata
from layerstack.inspecting.weights import Stored, stored_weights


def annotate(path: str, saved: Metadata, least: dict[str, int]) -> None:
    """Add the metadata and the table to a file that torch has written."""
    with Archive(path) as archive:
        found = read_inspection(archive, "model", saved)
        rows = _rows(found, stored_weights(archive, "model"), saved, least)
        table = "".join("\t".join(map(printable, row)) + "\n" for row in rows)
    with zipfile.ZipFile(path, "a") as file:
        file.writestr(zipfile.ZipInfo(archive.root + metadata.ENTRY), saved.to_json())
        file.writestr(zipfile.ZipInfo(archive.root + metadata.TABLE), table)


def _rows(
    found: Inspection, stored: dict[str, Stored], saved: Metadata, least: dict[str, int]
) -> Iterator[list[object]]:
    yield ["format", saved.format_version]
    for symbol, (low, high) in found.ranges.items():
        yield ["size", symbol, least.get(symbol, sizes.least(low)), "" if high is None else high]
    for role, ports in (("input", found.inputs), ("output", found.outputs)):
        for port in ports:
            if port.index is not None:
                yield [role, port.name, port.dtype, _listed(port.shape), port.device]
            elif role == "output":  # Compiled code returns something in its place.
                yield ["constant", port.name]
    for name in saved.written:
        yield ["written", name]
    for weight in found.weights:
        place = stored[weight.name]
        layout = [place.entry or "", _listed(place.strides), place.offset]
        yield ["weight", weight.name, weight.dtype, _listed(weight.shape), *layout]
        if (how := weight.quantization) is not None:
            axis = "" if how.axis is None else how.axis
            yield ["quantized", weight.name, how.scale, how.zero_point, axis]


def _listed(items: Iterable[object]) -> str:
    return ";".join(map(str, items))
