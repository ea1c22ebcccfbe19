"""The inductor back end. Each compilation takes seconds, so the programs are few and dense."""

import pytest
import torch
from torch.testing import assert_close

from layerstack import UnsupportedError, grad, jit, vmap
from tests.oracles import loop, plain_grad, rand
from tests.tracing.counting import Counted, replayed


def energy(x):
    return (x.sin() * x.roll(1)).sum()


def test_without_a_compiler_it_says_so_and_names_replay():
    from torch._inductor import config

    calls = []
    missing = config.patch({"cpp.cxx": ("/no/such/compiler",)})
    with missing, pytest.raises(UnsupportedError, match=r'C\+\+ compiler(.|\n)*backend="replay"'):
        jit(calls.append, backend="inductor")(torch.ones(2, device="cpu"))
    assert not calls


@pytest.mark.slow
def test_a_transformed_function_is_compiled_with_no_dynamo():
    from torch._dynamo.utils import counters

    def f(batch):
        return {"force": vmap(grad(energy))(batch["x"]), "same": batch["x"], "unit": torch.ones(2)}

    before, x = dict(counters["frames"]), rand(4, 3)
    counted = Counted(f, "inductor")
    counted({"x": rand(4, 3)})
    counted({"x": x})["unit"].zero_()
    got = counted({"x": x})
    assert_close(got["force"], loop(lambda x: plain_grad(energy, x), x))
    assert got["same"] is x and got["unit"].all()
    assert counted.runs == 1 and dict(counters["frames"]) == before
    with torch.profiler.profile() as profile:
        counted({"x": x})
    assert not any(event.name == "aten::cos" for event in profile.events())


@pytest.mark.slow
def test_guards_writes_and_draws_behave_as_in_the_function():
    def run(wrap):
        torch.manual_seed(0)
        total = torch.zeros(3)

        @wrap
        def f(x):
            total.add_(torch.rand(3))
            return (x * total).sin() if x[0] > 0 else x * total

        return [f(torch.full((3,), value)) for value in (1.0, -1.0, 2.0, -2.0)], total

    assert_close(run(jit(backend="inductor")), run(lambda f: f))


@pytest.mark.slow
def test_ordinary_autograd_works_and_an_error_names_the_line():
    def f(x, index):
        return (x[index] * 2).sin()

    x, index = rand(3).requires_grad_(), torch.tensor([2, 0])
    got = plain_grad(lambda x: replayed(f, x, index, backend="inductor").sum(), x)
    assert_close(got, plain_grad(lambda x: f(x, index).sum(), x))
    if x.device.type == "cpu":  # On a GPU a bad index ends the process.
        fast = jit(f, backend="inductor")
        fast(x, index)
        with pytest.raises(IndexError, match=r"return \(x\[index\] \* 2\)"):
            fast(x, index + 5)


@pytest.mark.slow
def test_determinants_of_matrices_that_inductor_may_lay_out_otherwise():
    def logdet(x):
        return x.T.contiguous().slogdet().logabsdet + x.T.sin().slogdet().logabsdet

    def both(x):
        return logdet(x) + x.T.contiguous().det()

    x = rand(3, 3)
    assert_close(replayed(grad(logdet), x, backend="inductor"), plain_grad(logdet, x))
    compiled = jit(both, backend="inductor")
    for _ in range(2):
        assert_close(plain_grad(compiled, x), plain_grad(both, x))
