"""What travels between the processes of a mesh. All of it goes through `torch.distributed`.

NOTE [Keeping the ranks in step]
A back end pairs collectives only by their order. Given two that do not belong together, it adds
them up, hangs or aborts. So each step begins with an exchange of one fixed size, in which the ranks
compare descriptions of what they are about to do. The start of a vmap is a step, and so is its end,
by a return or an exception: a rank that leaves early meets those that still wait for it. All see a
difference in the same exchange, and say nothing more until they have left their vmaps.
"""

from __future__ import annotations

import functools
import hashlib
import itertools
import sys
import weakref
from collections.abc import Callable, Sequence
from types import CodeType, FrameType
from typing import Any, TypeVar

import torch
from torch import Tensor, distributed

from layerstack.core.stack import unheard
from layerstack.errors import LayerstackError, TransformError, is_users

T = TypeVar("T")
_DESCRIPTION_BYTES = 1024


class Ranks:
    """The processes along one dim of a mesh. There is one for each process group."""

    def __init__(self, group: Any, device_type: str) -> None:
        self.key: str = group.group_name
        self.rank: int = distributed.get_rank(group)
        self.device_type = device_type
        self._group = weakref.ref(group)
        self._steps = 0
        # The `Visit` of each running vmap, outermost first.
        self.visits: list[Any] = []
        # The frame of the outermost running vmap, and what has gone wrong since it began.
        self._frame: FrameType | None = None
        self._failure: TransformError | None = None

    def together(self, fn: Callable[[], T]) -> T:
        """Run a vmap's function, and tell the other ranks how it ended."""
        outer = self._frame
        try:
            self._frame = outer or sys._getframe()
            try:
                result = fn()
            except (KeyboardInterrupt, SystemExit):  # These must not wait for another process.
                raise
            except BaseException as error:
                self._report(error)
                raise
            self.exchange("the end of the vmap")
            return result
        finally:
            self._frame = outer
            if outer is None:
                self._failure = None

    def _report(self, error: BaseException) -> None:
        try:
            self.exchange(f"an exception ({type(error).__name__}), which ends its vmap")
        except LayerstackError:
            return  # This rank has the better error already.

    def place(self) -> str:
        """Describe where this rank is, by the user's calls since the vmap began.

        File names are left out, since they may differ between machines.
        """
        calls, frame = [], sys._getframe().f_back
        while frame is not None and frame is not self._frame:
            code = frame.f_code
            if is_users(code.co_filename):
                calls.append(f"{code.co_name}:{frame.f_lineno}{_column(code, frame.f_lasti)}")
            frame = frame.f_back
        lines = f" at {' in '.join(calls)}" if frame is not None and calls else ""
        # The number tells the turns of a loop apart, for a backward pass.
        return f"{lines} (step {self._steps})"

    def exchange(self, what: str, numbers: Sequence[int] = (0, 0)) -> list[list[int]]:
        """Return every rank's two numbers. All must be doing the same thing, which `what` names."""
        return unheard(lambda: self._exchange(what, numbers))

    def _exchange(self, what: str, numbers: Sequence[int] = (0, 0)) -> list[list[int]]:
        if self._failure is not None:
            raise self._failure
        digest = int.from_bytes(hashlib.blake2b(what.encode(), digest_size=7).digest(), "little")
        mine = torch.tensor([digest, *numbers], device=self.device_type)
        table = torch.stack(self._gather(what, mine)).tolist()
        self._steps += 1
        if any(row[0] != digest for row in table):
            raise self._out_of_step(what, [i for i, row in enumerate(table) if row[0] != digest])
        return [row[1:] for row in table]

    def _out_of_step(self, what: str, others: list[int]) -> TransformError:
        text = what.encode()[:_DESCRIPTION_BYTES].ljust(_DESCRIPTION_BYTES)
        rows = self._gather(what, torch.tensor([*text], dtype=torch.uint8, device=self.device_type))
        theirs = bytes(rows[others[0]].tolist()).decode(errors="ignore").rstrip()
        rest = f" Ranks {others[1:]} differ too." if others[1:] else ""
        return self._fail(
            "The ranks of the mesh are out of step.",
            f"Rank {self.rank} has reached {what}. Rank {others[0]} has reached {theirs}.{rest}",
            "Have every rank reach the same collectives through the same lines, on examples of the "
            "same shape and dtype. Branch only on values that the ranks share, such as the result "
            "of a psum, or choose with torch.where before the collective.",
        )

    def _gather(self, what: str, mine: Tensor) -> list[Tensor]:
        group = self._live_group()
        rows = [torch.empty_like(mine) for _ in range(group.size())]
        if mine.numel():
            self._communicate(what, lambda: distributed.all_gather(rows, mine, group=group))
        return rows

    def _live_group(self) -> Any:
        group = self._group()
        if group is None:
            raise self._fail(
                "A collective cannot reach the other ranks.",
                "The process group of its mesh has been destroyed.",
                "Finish the backward pass before calling destroy_process_group.",
            )
        return group

    def _communicate(self, what: str, call: Callable[[], Any]) -> None:
        try:
            call()
        except RuntimeError as error:
            raise self._fail(
                f"The ranks of the mesh could not complete {what}.",
                f"torch.distributed reports: {str(error).splitlines()[0]}",
                "Look in the other ranks' logs for one that has died or is stuck. If one is only "
                "slow, raise the timeout of init_process_group.",
            ) from error

    def _fail(self, what: str, cause: str, remedy: str) -> TransformError:
        error = TransformError(what, cause, remedy)
        if self._frame is not None:
            self._failure = error
        return error

    def add_up(self, x: Tensor, what: str) -> Tensor:
        """Return the sum of every rank's `x`."""
        self._exchange(f"{what}, sending {x.dtype} of shape {tuple(x.shape)}")
        total = x.new_empty(x.shape, dtype=summing_dtype(x), device=self.device_type).copy_(x)
        if total.numel():
            group = self._live_group()
            self._communicate(what, lambda: distributed.all_reduce(total, group=group))
        return total.to(x.device, x.dtype)

    def join(self, x: Tensor, what: str) -> Tensor:
        """Concatenate every rank's `x`. Bytes travel, so each value of any dtype stays as it is."""
        described = f"{what}, sending {x.dtype} rows of shape {tuple(x.shape[1:])}"
        counts = [count for count, _ in self._exchange(described, (len(x), 0))]
        mine = x.new_zeros((max(counts), *x.shape[1:]), device=self.device_type)
        mine[: len(x)] = x
        if not mine.numel():
            return x.new_empty((sum(counts), *x.shape[1:]))
        shards = self._gather(what, mine.view(-1).view(torch.uint8).view(len(mine), -1))
        joined = torch.cat([shard[:count] for shard, count in zip(shards, counts, strict=True)])
        return joined.view(-1).view(x.dtype).view(-1, *x.shape[1:]).to(x.device, copy=True)


# An op can take only a string, and a backward pass may use it long after the vmap has ended.
BY_KEY: dict[str, Ranks] = {}


def ranks_of(group: Any, device_type: str) -> Ranks:
    known = BY_KEY.get(group.group_name)
    if known is None or known._group() is not group:
        known = BY_KEY[group.group_name] = Ranks(group, device_type)
    known.device_type = device_type
    return known


def summing_dtype(x: Any) -> torch.dtype:
    """As in `Tensor.sum`, a partial sum of narrow floats must not be rounded or overflow."""
    is_narrow = x.dtype.is_floating_point and x.dtype.itemsize < 4
    return torch.float32 if is_narrow else x.dtype


@functools.lru_cache(maxsize=1024)
def _column(code: CodeType, instruction: int) -> str:
    """Tell two calls on one line apart, where Python knows their columns."""
    positions: Any = getattr(code, "co_positions", tuple)()
    column = next(itertools.islice(positions, instruction // 2, None), (None,) * 4)[2]
    return "" if column is None else f":{column}"
