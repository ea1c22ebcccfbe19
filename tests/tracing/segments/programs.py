"""Comparing a program with and without `jit`, call after call."""

import random
import warnings

import numpy as np
import torch
from torch.testing import assert_close

from layerstack import RetraceWarning, grad, jit, jvp, vmap
from tests.oracles import thread_state
from tests.tracing.counting import in_segment, misses_of

CALLS = 7
# The calls before this one have made a graph and replayed it.
LATE = 4


def same_with_jit(make, replays=None, dtype=torch.float64):
    """`make(wrap)` returns `step(i, x)`. With `replays`, say whether the last call must replay."""

    def results(wrap):
        for seed in (torch.manual_seed, random.seed, np.random.seed):
            seed(0)
        step, before, found = make(wrap), thread_state(), []
        for i, x in enumerate(torch.randn(CALLS, 3, 4).to(dtype)):
            found.append(misses_of(lambda i=i, x=x: step(i, x.clone())))
            assert thread_state() == before
        return [result for result, _ in found], torch.rand(1), found[-1][1]

    with warnings.catch_warnings():
        warnings.simplefilter("ignore", RetraceWarning)
        *got, misses = results(jit)
    assert_close(got, results(lambda f: f)[:2], equal_nan=True)
    assert replays is None or replays == (misses == 0)


def _scalar(f):
    return lambda x: f(x).sin().sum()


# Where a piece of code may stand. Each takes `f(row)`, and returns a function of three rows.
PLACES = {
    "after a transform": lambda f: in_segment(lambda x: f(x[0] * 1) + 1),
    "in vmap": lambda f: vmap(lambda x: f(x * 1) + 1, randomness="different"),
    "in grad": lambda f: lambda x: grad(_scalar(lambda x: f(x * 1)))(x[0]),
    "in jvp": lambda f: lambda x: jvp(lambda x: f(x * 1), (x[0],), (x[1],)),
    "in chunks of grad": lambda f: vmap(
        grad(_scalar(lambda x: f(x * 1))), randomness="different", chunk_size=2
    ),
}


def from_call(first, place, f):
    """Make a program that runs `f` in some place, but only from the call numbered `first` on."""

    def make(wrap):
        chosen = []
        fast = wrap(PLACES[place](lambda x: chosen[-1](x)))
        return lambda i, x: (chosen.append(f if i >= first else torch.cos), fast(x))[1]

    return make
