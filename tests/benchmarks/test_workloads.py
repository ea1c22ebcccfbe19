"""The benchmark's programs are right, and none of them reaches the loop."""

import pytest
import torch

import layerstack
from tests.benchmarks import ragged, workloads
from tests.benchmarks.compare import check, other_inputs
from tests.tracing.counting import misses_of

NAMES = [name for name, value in vars(workloads).items() if hasattr(value, "tag")]


@pytest.mark.filterwarnings("ignore:There is a performance drop")
@pytest.mark.parametrize("name", NAMES)
def test_a_workload_agrees_with_the_peer_eagerly_and_replayed(name):
    (ours, args), (theirs, _) = (getattr(workloads, name)(lib) for lib in (layerstack, torch.func))
    jitted, others = layerstack.jit(ours), other_inputs(args)
    want = theirs(*args)  # First, since its imports add a filter of warnings, which costs a miss.
    jitted(*others), jitted(*others)
    check(ours(*args), want)
    got, misses = misses_of(lambda: jitted(*args))
    check(got, want)
    assert misses == 0


@pytest.mark.parametrize("program", ragged.PROGRAMS)
def test_a_ragged_workload_agrees_with_the_loop(program):
    looped, mapped, batch = program()
    xs = batch()[:8]
    torch.testing.assert_close(mapped(xs), looped(xs), rtol=1e-3, atol=1e-3)
