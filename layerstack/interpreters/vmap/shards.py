"""One process's part of an axis that spans a mesh, and the random numbers that go with it.

NOTE [Randomness across ranks]
Ranks may be seeded alike or not, and neither may decide whether their lanes share random numbers.
So rank 0 draws one seed from each generator that the function uses, and for the length of the call
every rank reseeds its own: with that seed under "same", and with one derived from its rank under
"different". Afterwards each generator is where it was, but for the draw of a seed.
"""

from __future__ import annotations

import hashlib
from collections.abc import Callable, Iterable
from typing import NamedTuple, TypeVar

import torch

from layerstack import private
from layerstack.core.generators import default_generator, saved_state
from layerstack.core.interpreter import RandomnessType
from layerstack.core.requests import note_unrepeatable
from layerstack.core.stack import unheard
from layerstack.errors import UnsupportedError
from layerstack.interpreters.vmap.ranks import BY_KEY, Ranks

T = TypeVar("T")


class Shard(NamedTuple):
    """What the layer knows of its part. It holds nothing that `jit` could not replay."""

    key: str
    # How many examples the ranks before this one have. As a number, each would be a new graph.
    start: torch.Tensor
    randomness: RandomnessType

    @property
    def ranks(self) -> Ranks:
        return BY_KEY[self.key]

    def adopt(self, generator: torch.Generator) -> None:
        note_unrepeatable("a vmap over a mesh draws from a generator of the user's")
        if self.ranks.visits:
            self.ranks.visits[-1].adopt(generator)


class Visit:
    """One call of a vmap over a mesh. Making one tells the ranks each other's sizes."""

    def __init__(self, ranks: Ranks, size: int, randomness: RandomnessType) -> None:
        self.ranks, self.randomness = ranks, randomness
        self._saved: dict[int, Callable[[], object]] = {}
        seed = 0 if randomness is RandomnessType.ERROR else _draw_seed(torch.default_generator)
        table = ranks.exchange(f'a vmap with randomness="{randomness.value}"', (size, seed))
        sizes = [size for size, _ in table]
        start = unheard(lambda: torch.tensor(sum(sizes[: ranks.rank]), device="cpu"))
        self.shard = Shard(ranks.key, start, randomness)
        self.total, self._seed = sum(sizes), table[0][1]

    def seeded(self, devices: Iterable[torch.device], fn: Callable[[], T]) -> T:
        """Run `fn` with these devices' generators reseeded. See NOTE [Randomness across ranks]."""
        used = {torch.device("cpu"), torch.device(self.ranks.device_type), *devices}
        depth = len(self.ranks.visits)
        try:
            self.ranks.visits.append(self)
            for device in () if self.randomness is RandomnessType.ERROR else used:
                generator = default_generator(device)
                if generator is None:
                    raise UnsupportedError(
                        f"A vmap over a mesh cannot draw random numbers on {device.type}.",
                        "That back end does not show its generator, so the ranks cannot seed it.",
                        'Pass randomness="error", and draw the numbers outside the vmap.',
                    )
                self._reseed(generator, self._seed, device.type)
            return fn()
        finally:
            del self.ranks.visits[depth:]
            for rewind in self._saved.values():
                unheard(rewind)

    def adopt(self, generator: torch.Generator) -> None:
        """Reseed a generator of the user's when it is first used, which is a collective call."""
        is_new = private.generator_id(generator) not in self._saved
        if is_new and self.randomness is not RandomnessType.ERROR:
            table = self.ranks.exchange("a draw from a generator", (0, _draw_seed(generator)))
            self._reseed(generator, table[0][1], str(len(self._saved)))

    def _reseed(self, generator: torch.Generator, seed: int, stream: str) -> None:
        if private.generator_id(generator) not in self._saved:
            self._saved[private.generator_id(generator)] = unheard(lambda: saved_state(generator))
            rank = self.ranks.rank if self.randomness is RandomnessType.DIFFERENT else 0
            base = hashlib.blake2b(f"{seed} {stream}".encode(), digest_size=7).digest()
            # Adding the rank keeps the seeds apart in the 32 bits that the CPU's generator reads.
            generator.manual_seed(int.from_bytes(base, "little") + rank)


def _draw_seed(generator: torch.Generator) -> int:
    return unheard(
        lambda: int(torch.randint(2**62, (), generator=generator, device=generator.device))
    )
