"""Where each weight's bytes lie in an archive, and reading them as they are, with no pickle."""

from __future__ import annotations

import math
import struct
import sys
from typing import Any, NamedTuple

import torch
from torch import Tensor

from layerstack.inspecting.archive import FREE_BYTES, MAX_EXPANSION, Archive, printable
from layerstack.inspecting.contents import Weight

# The numbers of `torch.export`'s schema.
_COMMON = "uint8 int8 int16 int32 int64 float16 float32 float64 complex32 complex64 complex128 bool"
_RARE = (
    "uint16 float8_e4m3fn float8_e5m2 float8_e4m3fnuz float8_e5m2fnuz float8_e8m0fnu uint32 uint64"
)
_DTYPES = {
    **dict(enumerate(_COMMON.split(), 1)),
    13: "bfloat16",
    **dict(enumerate(_RARE.split(), 28)),
}
_DYNAMIC_SYMBOLS = 11  # The type of ELF section that lists what a library exports.
_BLOB_SYMBOL = b"_binary_constants_bin_start\0"


class Stored(NamedTuple):
    weight: Weight
    # `None` if the values are pickled, or are not in the file.
    entry: str | None
    strides: tuple[int, ...] = ()
    offset: int = 0
    # If the entry is a compiled library, where the weight starts among its constants.
    start: int | None = None


def dtype_name(number: int) -> str:
    return _DTYPES.get(number, "unknown")


def described(name: str, dtype: str, shape: tuple[int, ...], kind: str) -> Weight:
    itemsize = getattr(getattr(torch, dtype, None), "itemsize", 0)
    if len(shape) > 64 or not all(0 <= size < 1 << 63 for size in shape) or math.prod(shape) >> 63:
        raise ValueError("a weight has a shape that no tensor can have")
    return Weight(name, dtype, shape, math.prod(shape) * itemsize, kind)


def stored_weights(archive: Archive, model: str) -> dict[str, Stored]:
    found = {}
    for folder, other in (("weights", "buffer"), ("constants", "constant")):
        table = f"data/{folder}/{model}_{folder}_config.json"
        payloads = archive.json(table)["config"] if table in archive.entries else {}
        for name, payload in payloads.items():
            kind = "parameter" if payload["is_param"] else other
            found[name] = _stored(name, payload, kind, f"data/{folder}/")
    return found


def _stored(name: str, payload: Any, kind: str, folder: str) -> Stored:
    meta = payload["tensor_meta"]
    if meta is None:
        return Stored(Weight(name, "unknown", (), 0, "pickled object"), None)
    shape, strides = (tuple(int(n["as_int"]) for n in meta[key]) for key in ("sizes", "strides"))
    dtype = dtype_name(meta["dtype"])
    if payload["use_pickle"]:
        return Stored(described(name, dtype, shape, f"pickled {kind}"), None)
    offset = int(meta["storage_offset"]["as_int"])
    return Stored(
        described(name, dtype, shape, kind), folder + payload["path_name"], strides, offset
    )


def _bytes_spanned(stored: Stored) -> int:
    weight = stored.weight
    reach = sum((n - 1) * step for n, step in zip(weight.shape, stored.strides, strict=True))
    return weight.nbytes and (stored.offset + reach + 1) * weight.nbytes // math.prod(weight.shape)


def check_sizes(archive: Archive, model: str) -> None:
    """Refuse a weight whose entry is too short. Torch would fill an empty one with zeros."""
    for name, stored in stored_weights(archive, model).items():
        if stored.entry and archive.entries[stored.entry].file_size < _bytes_spanned(stored):
            raise archive.refusal(f"is damaged: it has too few bytes for {printable(name)}")


def values_of(archive: Archive, stored: Stored) -> Tensor:
    weight = stored.weight
    if stored.entry is None or weight.dtype == "unknown":
        how = "as a pickle, which could run code" if "pickled" in weight.kind else "out of reach"
        raise archive.refusal(f"keeps the values of {printable(weight.name)} {how}")
    dtype: torch.dtype = getattr(torch, weight.dtype)
    if weight.nbytes > FREE_BYTES + MAX_EXPANSION * archive.entries[stored.entry].file_size:
        raise archive.refusal(f"has too few bytes for the shape of {printable(weight.name)}")
    if not weight.nbytes:
        return torch.empty(weight.shape, dtype=dtype, device="cpu")
    data = archive.read(stored.entry)
    if stored.start is not None:
        length = _bytes_spanned(stored)
        data = bytes((_constants_in(data) or b"")[stored.start : stored.start + length])
        if len(data) < length:
            raise archive.refusal(f"keeps the values of {printable(weight.name)} out of reach")
    flat = torch.frombuffer(bytearray(data), dtype=dtype)
    if "byteorder" in archive.entries and archive.text("byteorder") != sys.byteorder:
        flat.untyped_storage().byteswap(dtype)
    return flat.as_strided(weight.shape, stored.strides, stored.offset)


def _constants_in(library: bytes) -> memoryview | None:
    """Return the bytes from where the weights start in a 64-bit ELF library."""
    if library[:6] != b"\x7fELF\x02\x01":
        return None
    (table,), (count,) = (
        struct.unpack_from("<Q", library, 40),
        struct.unpack_from("<H", library, 60),
    )
    sections = [struct.unpack_from("<IIQQQQI", library, table + 64 * i) for i in range(count)]
    exported = next((section for section in sections if section[1] == _DYNAMIC_SYMBOLS), None)
    if exported is None:
        return None
    *_, offset, size, link = exported
    for name, section, address, _ in struct.iter_unpack("<I2xHQQ", library[offset : offset + size]):
        if library.startswith(_BLOB_SYMBOL, sections[link][4] + name):
            base, position, length = sections[section][3:6]
            return memoryview(library)[position + address - base : position + length]
    return None
