"""Reading the entries of a `.pt2` file, which may be damaged or hostile, within fixed limits."""

from __future__ import annotations

import json
import os
import re
import stat
import struct
import zipfile
import zlib
from typing import IO, Any, BinaryIO

from typing_extensions import Self

from layerstack.errors import ArgumentError

MAX_ENTRIES = 100_000
MAX_DIRECTORY_BYTES = 32 << 20
# All entries together, once unpacked.
MAX_BYTES = 1 << 40
# Any one entry that is parsed, such as the graph, and the values in it. Parsing takes time and
# memory for each of those, and a graph has about one for every 16 bytes.
MAX_TEXT_BYTES, MAX_VALUES = 64 << 20, 6_000_000
# Torch compresses nothing, but a file may have been zipped again.
MAX_EXPANSION, FREE_BYTES = 100, 16 << 20
# What reading a damaged archive, or following the fields of a damaged graph, can raise.
_DAMAGE = (
    *(zipfile.BadZipFile, zlib.error, struct.error, EOFError, RuntimeError),
    *(LookupError, TypeError, ValueError, AttributeError, ArithmeticError, StopIteration),
)


def printable(text: object) -> str:
    """Escape whatever a terminal would act on, or would not show."""
    return "".join(c if c.isprintable() else ascii(c)[1:-1] for c in str(text))


class Archive:
    """An open file. Inside its `with` block, any sign of damage becomes an `ArgumentError`."""

    def __init__(self, path: str | os.PathLike[str]) -> None:
        self.path, self.label = os.path.abspath(path), printable(os.fspath(path))
        if not stat.S_ISREG(os.stat(path).st_mode):
            raise self.refusal("is not a regular file")
        self._file = open(path, "rb")  # noqa: SIM115
        try:
            self._open()
        except BaseException as error:
            self.__exit__(type(error), error, None)
            raise

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: Any, error: BaseException | None, traceback: Any) -> None:
        self._file.close()
        if isinstance(error, (*_DAMAGE, OSError)) and not isinstance(error, ArgumentError):
            detail = printable(f"{type(error).__name__}: {error}"[:200])
            raise self.refusal(
                f"is damaged, or of a layout that is not known ({detail})"
            ) from error

    def refusal(self, predicate: str) -> ArgumentError:
        return ArgumentError(f"{self.label} {predicate}.", "", "")

    def _open(self) -> None:
        size = os.fstat(self._file.fileno()).st_size
        if self._file.read(4) != b"PK\x03\x04":
            raise self.refusal("is not a .pt2 file: it is no zip archive")
        directory = _directory_of(self._file, size)
        if directory is None:
            raise self.refusal("is truncated: the end of the archive is missing")
        self._limit(directory[0], MAX_ENTRIES, "entries")
        self._limit(directory[1], MAX_DIRECTORY_BYTES, "bytes of entry names")
        self._zip = zipfile.ZipFile(self._file)
        infos = self._zip.infolist()
        self._limit(len(infos), MAX_ENTRIES, "entries")
        room = min(MAX_BYTES, FREE_BYTES + MAX_EXPANSION * size)
        self._limit(sum(info.file_size for info in infos), room, "bytes when unpacked")
        self.root = infos[0].filename.partition("/")[0] + "/"
        inside = (info for info in infos if info.filename.startswith(self.root))
        self.entries = {info.filename.removeprefix(self.root): info for info in inside}
        if "archive_format" not in self.entries or self.text("archive_format") != "pt2":
            raise self.refusal(f"is not a .pt2 file: it is {self._other_kind()}")

    def _other_kind(self) -> str:
        if "constants.pkl" in self.entries:
            return "a TorchScript archive"
        if "serialized_exported_program.json" in self._zip.namelist():
            return "an exported program in the layout of torch 2.7 or older"
        return "a torch.save archive" if "data.pkl" in self.entries else "some other zip archive"

    def _limit(self, found: int, limit: int, unit: str) -> None:
        if found > limit:
            raise self.refusal(f"is too large: it has {found:,} {unit}, and the limit is {limit:,}")

    def _entry(self, info: zipfile.ZipInfo) -> IO[bytes]:
        if info.compress_type not in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED):
            raise self.refusal("is compressed in a way that torch cannot read")
        return self._zip.open(info)

    def read(self, name: str) -> bytes:
        info = self.entries[name]
        with self._entry(info) as entry:
            return entry.read(info.file_size)  # Unbounded, it would trust the compressed stream.

    def verify(self) -> None:
        """Check every entry against its size and checksum, which torch's readers do not."""
        for info in self._zip.infolist():
            with self._entry(info) as entry:
                size = sum(map(len, iter(lambda: entry.read(1 << 20), b"")))
            if size != info.file_size:
                raise self.refusal(f"is damaged: {printable(info.filename)} is cut short")

    def text(self, name: str) -> str:
        self._limit(self.entries[name].file_size, MAX_TEXT_BYTES, f"bytes in {printable(name)}")
        return self.read(name).decode()

    def json(self, name: str) -> Any:
        text = self.text(name)
        self._limit(sum(map(text.count, ",[{")), MAX_VALUES, f"values in {printable(name)}")
        return json.loads(text)

    def graph_models(self) -> list[str]:
        return self._matching(r"models/([^/]+)\.json")

    def compiled_models(self) -> list[str]:
        return self._matching(r"data/aotinductor/([^/]+)/.+")

    def _matching(self, pattern: str) -> list[str]:
        matches = (re.fullmatch(pattern, name) for name in self.entries)
        return list(dict.fromkeys(match[1] for match in matches if match))


def _directory_of(file: BinaryIO, size: int) -> tuple[int, int] | None:
    """Return the count of entries and the size of their list, before `zipfile` reads it all."""
    file.seek(max(0, size - (1 << 16) - 128))
    tail = file.read()
    end = tail.rfind(b"PK\x05\x06")
    # An entry may itself be an archive, so only a record that ends the file counts.
    if end < 0 or len(tail) != end + 22 + int.from_bytes(tail[end + 20 : end + 22], "little"):
        return None
    count, length = struct.unpack_from("<HI", tail, end + 10)
    if end >= 76 and tail[end - 20 : end - 16] == b"PK\x06\x07":
        count, length = struct.unpack_from("<QQ", tail, end - 76 + 32)
    return count, length
