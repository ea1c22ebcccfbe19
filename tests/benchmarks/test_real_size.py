"""The sides of the real-size benchmark compute one step, here on a small tied model."""

import pytest
import torch

from tests.benchmarks import real_size


@pytest.mark.parametrize("side", ["by-hand", "eager", "jit"])
def test_a_side_agrees_with_the_loop(side, monkeypatch):
    monkeypatch.setattr(real_size, "VOCABULARY", 300)
    model = real_size.GPT(width=96, depth=1)
    step, loop = (real_size.build(name, model, "layerstack") for name in (side, "loop"))
    for shape in [(4, 6), (4, 6), (3, 7)]:
        batch = real_size.text(*shape)
        torch.testing.assert_close(step(*batch), loop(*batch), rtol=1e-3, atol=1e-5)
