"""Ctrl-C, threads and fork leave nothing behind, the helper thread included."""

import itertools
import os
import random
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch.testing import assert_close

import layerstack as ls
from layerstack import grad, jit, vmap
from layerstack.core.placeholder import SETTLERS
from layerstack.core.requests import THREAD
from layerstack.errors import NOTED
from layerstack.tracing.segments import course
from tests.oracles import rand, thread_state
from tests.reliability.test_interruptions import interrupted_at

pytestmark = pytest.mark.filterwarnings("ignore::layerstack.RetraceWarning")


def program(xs, last, kept):
    kept.append(vmap(torch.exp)(xs))
    slopes = vmap(lambda x: ls.jvp(grad(lambda x: last(x.sin()).sum()), (x,), (x,))[1])(xs)
    return slopes + kept[-1]


def state():
    return thread_state(), threading.active_count(), THREAD.listener, NOTED.refusals, len(SETTLERS)


@pytest.mark.filterwarnings("ignore::pytest.PytestUnraisableExceptionWarning")
@pytest.mark.parametrize("stage", ["recording", "compiling", "replaying", "taking over"])
def test_an_interrupt_anywhere_leaves_no_state_and_no_wrong_step(stage):
    xs, last = rand(3, 2), torch.tanh if stage == "taking over" else torch.cos
    wanted = {f: program(xs, f, []) for f in (torch.cos, torch.tanh)}

    def interrupted(n):
        course._idle.clear()
        fast, kept = jit(program), []
        for _ in range({"recording": 0, "compiling": 1}.get(stage, 2)):
            fast(xs, torch.cos, [])
        count = interrupted_at(n, lambda: fast(xs, last, kept))
        assert state() == before, f"interrupted in call {n}"
        assert_close(kept, [xs.exp()] * len(kept), msg=f"interrupted in call {n}")
        for _ in range(2):
            assert_close(fast(xs, last, []), wanted[last], msg=f"interrupted in call {n}")
        return count

    before = state()
    calls = interrupted(-1)
    chosen = random.Random(0).sample(range(calls), 40)
    for n in [*chosen, *range(calls - 20, calls)]:
        interrupted(n)


def test_an_exception_leaves_two_transforms_and_is_caught_between_them():
    def f(xs, divisor):
        def inner(x):
            try:
                return grad(lambda x: (x.sin() * (1 / divisor)).sum())(x)
            except ZeroDivisionError:
                return x * 3

        return vmap(inner)(xs)

    fast, xs, before = jit(f), rand(3, 2), state()
    for divisor in (1, 1, 1, 0, 1):
        assert_close(fast(xs, divisor), f(xs, divisor))
        assert state() == before


def test_threads_share_a_jitted_function():
    fast = jit(program)

    def work(seed):
        xs = torch.full((3, 2), seed / 50, dtype=torch.float32)
        last = torch.tanh if seed % 7 == 0 else torch.cos
        assert_close(fast(xs, last, []), program(xs, last, []))

    before, interval = state(), sys.getswitchinterval()
    sys.setswitchinterval(1e-5)
    try:
        with ThreadPoolExecutor(4) as pool:
            list(pool.map(work, range(80)))
    finally:
        sys.setswitchinterval(interval)
    assert state() == before


def test_a_thread_that_logs_results_may_read_them_at_any_moment():
    def train(x, pool):
        reads = []
        for _ in range(6):
            x = vmap(grad(lambda x: x.sin().sum()))(x)
            reads.append(pool.submit(x.tolist))
        return x, [each.result() for each in reads]

    fast, interval = jit(train), sys.getswitchinterval()
    sys.setswitchinterval(1e-5)
    try:
        with ThreadPoolExecutor(1) as pool:
            for x in rand(15, 2, 2):
                assert_close(fast(x, pool), train(x, pool))
    finally:
        sys.setswitchinterval(interval)


@pytest.mark.slow
@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
@pytest.mark.filterwarnings("ignore:.*fork")
def test_a_forked_child_replays_and_takes_over():
    fast, xs = jit(program), rand(3, 2).cpu()
    for last in (torch.cos, torch.cos, torch.tanh):
        fast(xs, last, [])
    if (child := os.fork()) == 0:
        pairs = ((fast(xs, f, []), program(xs, f, [])) for f in (torch.cos, torch.sigmoid))
        os._exit(int(not all(itertools.starmap(torch.allclose, pairs))))
    assert os.waitpid(child, 0)[1] == 0
