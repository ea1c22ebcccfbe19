"""Writing a file beside its target, which it replaces only once it is whole."""

from __future__ import annotations

import contextlib
import errno
import io
import os
import secrets
import stat
from collections.abc import Callable, Iterator
from typing import Any, BinaryIO

from layerstack.errors import ArgumentError


@contextlib.contextmanager
def drafted(path: str | os.PathLike[str]) -> Iterator[str]:
    """Yield the path of an empty draft, and move it to `path` unless the block raises."""
    target = os.path.realpath(path)
    folder, name = os.path.split(target)
    draft = os.path.join(folder, f".{name[:100]}.{secrets.token_hex(4)}.pt2")
    # The target may be private, so its draft is the owner's alone until it takes the target's mode.
    mode = 0o666 if _replaceable(target) is None else 0o600
    os.close(os.open(draft, os.O_WRONLY | os.O_CREAT | os.O_EXCL, mode))
    try:
        yield draft
        with open(draft, "rb+") as file:
            os.fsync(file.fileno())
        if (old := _replaceable(target)) is not None:
            _copy_access(old, draft)
        os.replace(draft, target)
    finally:
        with contextlib.suppress(FileNotFoundError):
            os.remove(draft)


def _replaceable(target: str) -> os.stat_result | None:
    """Describe the file at `target`. A rename would ignore that it is read-only, so raise here."""
    if not os.path.exists(target):
        return None
    found = os.stat(target)
    if not stat.S_ISREG(found.st_mode) and not stat.S_ISDIR(found.st_mode):
        raise ArgumentError(
            f"export cannot replace {target}.", "It is not a regular file.", "Give another path."
        )
    if not found.st_mode & 0o222:  # Root can open even a read-only file.
        raise PermissionError(errno.EACCES, os.strerror(errno.EACCES), target)
    os.close(os.open(target, os.O_WRONLY))
    return found


def _copy_access(old: os.stat_result, draft: str) -> None:
    mode, new = stat.S_IMODE(old.st_mode), os.stat(draft)
    if new.st_gid != old.st_gid:
        try:
            os.chown(draft, -1, old.st_gid)
        except OSError:  # Another group must not inherit what the target's was allowed.
            mode &= ~stat.S_IRWXG
    if new.st_uid != old.st_uid:
        with contextlib.suppress(OSError):
            os.chown(draft, old.st_uid, -1)
    os.chmod(draft, mode)


class _Sink(io.RawIOBase):
    """A file that keeps its first error for later. Torch's writer aborts the process after one."""

    def __init__(self, file: BinaryIO) -> None:
        self._file = file
        self.error: BaseException | None = None

    def write(self, data: Any) -> int:
        self._attempt(self._file.write, data)
        return len(data)

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        self._attempt(self._file.seek, offset, whence)
        return offset

    def writable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def _attempt(self, step: Callable[..., Any], *args: Any) -> None:
        try:
            if self.error is None:
                step(*args)
        except BaseException as error:
            self.error = error


def fill(path: str, write: Callable[[Any], None]) -> None:
    """Have one of torch's writers fill a file."""
    with open(path, "wb") as file:
        sink = _Sink(file)
        write(sink)
        if sink.error is not None:
            raise sink.error
