"""The exception classes, and how a message is put together.

Each class also derives from the built-in one that `torch.func` raises in the same situation, so
existing `except` clauses still match.
"""

from __future__ import annotations

import copy
import linecache
import os
import sys
import threading
import warnings
from collections.abc import Iterator
from types import FrameType
from typing import Any, NamedTuple

import torch

LIBRARY_FOLDERS = tuple(os.path.dirname(path) + os.sep for path in (__file__, torch.__file__))
_PASSING_ON = ("contextlib.py", threading.__file__, copy.__file__)
# The functions through which torch hands a formatting call to a function mode.
_FORWARDING = ("__format__", "handle_torch_function")


class SourceLine(NamedTuple):
    """A line of the user's program. It prints as a traceback entry does."""

    file: str
    line: int
    function: str

    def __str__(self) -> str:
        place = f'  File "{self.file}", line {self.line}, in {self.function}'
        return f"{place}\n    {self.text}" if self.text else place

    @property
    def text(self) -> str:
        return linecache.getline(self.file, self.line).strip()


def is_users(file: str) -> bool:
    """Whether a source file belongs neither to layerstack nor to torch."""
    return not file.startswith(LIBRARY_FOLDERS) and not file.endswith(_PASSING_ON)


def user_line() -> SourceLine | None:
    """Return the innermost running line of the user's."""
    frame: FrameType | None = sys._getframe(1)
    while frame is not None:
        file = frame.f_code.co_filename
        # Code that torch makes with `eval` belongs to no module.
        if is_users(file) and (file != "<string>" or "__name__" in frame.f_globals):
            return SourceLine(file, frame.f_lineno, frame.f_code.co_name)
        frame = frame.f_back
    return NOTED.line


def is_called_by_user() -> bool:
    """Whether the innermost running code outside layerstack is the user's, and not torch's."""
    frame: FrameType | None = sys._getframe(1)
    while frame is not None and (_is_ours(frame) or frame.f_code.co_name in _FORWARDING):
        frame = frame.f_back
    return frame is None or is_users(frame.f_code.co_filename)


def _is_ours(frame: FrameType) -> bool:
    return frame.f_code.co_filename.startswith(LIBRARY_FOLDERS[0])


class LayerstackError(Exception):
    """Base class. The message says what failed, at which line, why, and what to do instead."""

    def __init__(self, what: str, cause: str, remedy: str, line: SourceLine | None = None) -> None:
        self.what, self.cause, self.remedy = what, cause, remedy
        self.line = line or user_line()
        parts = (what, self.line, cause, remedy)
        super().__init__("\n\n".join(str(part) for part in parts if part))

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self.what, self.cause, self.remedy, self.line)


class ArgumentError(LayerstackError, ValueError):
    """An argument of a transform does not fit the function or its inputs."""


class ArgumentTypeError(LayerstackError, TypeError):
    """An argument of a transform has the wrong type."""


class DimensionError(LayerstackError, IndexError):
    """A dim or an index is out of range for one example."""


class MissingModuleError(LayerstackError, AttributeError):
    """A name given to `functional_call` leads through a submodule that does not exist."""


class TransformError(LayerstackError, RuntimeError):
    """The function does something that has no meaning under the transform."""


class Refusal(TransformError):
    """An error that the plain program would not raise, so no `except` of its own is meant for it.

    NOTE [Caught refusals]
    Such a handler would turn it into a wrong result. So each refusal is noted as it is made, and a
    layer whose function returns raises again any that code outside layerstack has caught.
    """

    # The token of the vmap that refused, if one did. Around that vmap, it is an ordinary error.
    refused_by: object = None

    def __init__(self, what: str, cause: str, remedy: str, line: SourceLine | None = None) -> None:
        super().__init__(what, cause, remedy, line)
        if (noted := NOTED.refusals) is not None:
            handled = list(_being_handled())
            noted[:] = [e for e in noted if e in handled or was_caught_outside(e)]
            noted.append(self)


class _Noted(threading.local):
    # None while no layer is seated in this thread.
    refusals: list[Refusal] | None = None
    # In a helper thread, which has no frames of the user's: the line that it works for.
    line: SourceLine | None = None


NOTED = _Noted()


def _being_handled() -> Iterator[BaseException]:
    error = sys.exc_info()[1]
    while error is not None:
        yield error
        error = error.__context__


def was_caught_outside(error: BaseException) -> bool:
    """Whether the last frame that an error reached is not one of layerstack's."""
    return error.__traceback__ is not None and not _is_ours(error.__traceback__.tb_frame)


class UnsupportedError(Refusal, NotImplementedError):
    """The program has a meaning, but layerstack cannot compute it."""


class SharedWriteError(Refusal):
    """Values that differ between examples were written into a tensor that they share."""


class CapturedWriteError(Refusal):
    """A differentiated value was written into a tensor from outside the function."""


class RandomnessError(Refusal):
    """A random op does not fit the `randomness` of an enclosing vmap."""


class EscapedTensorError(Refusal):
    """A transform's tensor was used where that transform is not running."""


class DivergenceError(Refusal):
    """Python needs one value or one shape, and the examples of a vmap disagree on it."""

    # What each lane got, along dim 0. The vmap that owns those lanes takes it.
    outcomes: torch.Tensor | None = None


class NonFiniteError(LayerstackError, FloatingPointError):
    """`find_nonfinite` met an op that made a NaN or an infinity."""

    op: object = None
    # The index in each enclosing vmap, outermost first.
    lane: tuple[int, ...] = ()


class RuleMismatchError(LayerstackError, AssertionError):
    """`check` met a batching or derivative rule that gives a wrong result."""

    op: object = None
    lane: tuple[int, ...] = ()


class LoopWarning(UserWarning):
    """An op has no batching rule, so vmap ran it once for each example."""


class RetraceWarning(UserWarning):
    """The calls of a jitted function keep missing, or one of its graphs has failed."""


def summary_of(error: BaseException) -> str:
    """Give an error's class and the first line of its message, to quote in one of ours."""
    first_line = str(error).strip().partition("\n")[0]
    return f"{type(error).__name__}: {first_line}"


def warn(message: str, category: type[Warning] = UserWarning) -> None:
    """Warn at the user's line, however deep in the stack the caller is."""
    frame: FrameType | None = sys._getframe(0)
    level = 1
    while frame is not None and not is_users(frame.f_code.co_filename):
        frame, level = frame.f_back, level + 1
    warnings.warn(message, category, stacklevel=level)
