"""The backward pass of a `while_loop`, as a construct of its own.

NOTE [Rewinding]
No shape may depend on a loop's trip count, so the states that its turns began from cannot be a
result. A `Rewind` holds them inside itself: it takes the turns again, keeps each state in a list,
and then undoes the turns from the last to the first. Where there can be no such list, as in an
exported file or under another derivative, `by_checkpoints` does the same in constant memory.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence

from torch import Tensor

from layerstack.control.signatures import Flat, Leaves

Loop = Callable[[Callable[..., Tensor], Flat, Leaves], Leaves]


def by_checkpoints(
    loop: Loop, advance: Flat, undo: Flat, turns: Tensor, state: Leaves, grads: Sequence[Tensor]
) -> Leaves:
    """Work each state out again, from checkpoints about the square root of `turns` apart."""

    def repeat(count: Tensor, turn: Flat, carry: Sequence[Tensor]) -> Leaves:
        return loop(lambda left, *_: left > 0, turn, [count, *carry])[1:]

    def after(count: Tensor, start: Leaves) -> Leaves:
        return repeat(count, lambda left, *state: [left - 1, *advance(*state)], start)

    def undo_last_stretch(left: Tensor, *grads: Tensor) -> Leaves:
        earlier = left - left.float().sqrt().long()
        start = after(earlier, state)

        def undo_turn(left: Tensor, *grads: Tensor) -> Leaves:
            return [left - 1, *undo(*grads, *after(left - 1, start))]

        return [earlier, *repeat(left - earlier, undo_turn, grads)]

    return repeat(turns, undo_last_stretch, grads)
