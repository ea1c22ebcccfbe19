"""Under "same", examples with their own parameters get what each gets alone from one seed."""

import pytest
import torch
from torch.distributions import Bernoulli, Categorical, Normal
from torch.testing import assert_close

from layerstack import functionalize, grad, jacfwd, vmap
from tests.tracing.counting import pure_jit

DRAWS = {
    "bernoulli": torch.bernoulli,
    "bernoulli_": lambda p: torch.zeros(2, *p.shape, dtype=torch.int32).bernoulli_(p),
    "normal": lambda p: torch.normal(p[0], p),
    "normal_of_one": lambda p: torch.normal(p[0, 0]),
    "one_category": lambda p: torch.multinomial(p, 1),
    "permutation": lambda p: torch.multinomial(p, 5),
    "with_replacement": lambda p: torch.multinomial(p * (p > p.mean(1, keepdim=True)), 9, True),
    "Bernoulli": lambda p: Bernoulli(p).sample((3,)),
    "Categorical": lambda p: Categorical(logits=p).sample((3,)),
    "Normal": lambda p: Normal(p, 2.0).sample(),
}


def same(f, **options):
    return vmap(f, randomness="same", **options)


def seeded(f, x):
    torch.manual_seed(0)
    return f(x)


def replayed(f):
    jitted = pure_jit(f)
    return lambda x: (jitted(x / 2), seeded(jitted, x))[1]


def inside_grad(f):
    return lambda p: grad(lambda p: (p.sum(), f(p)), has_aux=True)(p)[1]


NESTINGS = {
    "vmap": same,
    "chunks": lambda f: same(f, chunk_size=4),
    "lanes_last": lambda f: lambda p: same(f, in_dims=-1)(p.movedim(0, -1).contiguous()),
    "vmap_vmap": lambda f: lambda p: same(same(f))(p.unflatten(0, (2, 3))).flatten(0, 1),
    "functionalize": lambda f: same(functionalize(f)),
    "vmap_grad": lambda f: same(inside_grad(f)),
    "grad_vmap": lambda f: inside_grad(same(f)),
    "jit": lambda f: replayed(same(f)),
}


@pytest.mark.parametrize("nesting", NESTINGS)
@pytest.mark.parametrize("name", DRAWS)
def test_each_example_gets_its_own_draw_from_the_seed(name, nesting):
    for dtype in (torch.float32, torch.float64):
        ps = torch.rand(6, 4, 5, dtype=dtype)
        expected = torch.stack([seeded(DRAWS[name], p) for p in ps])
        assert_close(seeded(NESTINGS[nesting](DRAWS[name]), ps), expected)


def test_a_different_level_outside_adds_its_own_noise():
    ps = torch.rand(2, 3, 50)
    drawn = seeded(vmap(same(torch.bernoulli), randomness="different"), ps)
    assert_close(drawn, (seeded(torch.rand, (2, 1, 50)) < ps).float())


def test_small_probabilities_in_bfloat16_keep_their_frequency():
    ps = torch.tensor([2**-11, 0.25], dtype=torch.bfloat16)
    drawn = seeded(same(lambda p: torch.bernoulli(p.expand(400_000))), ps)
    assert drawn.dtype is torch.bfloat16
    assert_close(drawn.float().mean(1), ps.float(), rtol=0.3, atol=0)


def test_samples_are_constants_as_in_plain_autograd():
    def loss(p):
        return (p * torch.normal(p, 1.0)).sum()

    ps = torch.rand(3, 4)
    leaf = ps.clone().requires_grad_()
    sum(seeded(loss, p) for p in leaf).backward()
    assert_close(seeded(grad(lambda ps: same(loss)(ps).sum()), ps), leaf.grad)
    assert_close(seeded(same(jacfwd(loss, randomness="same")), ps), leaf.grad)


@pytest.mark.parametrize(
    ("draw", "bad"),
    [
        (torch.bernoulli, [0.5, 1.5]),
        (torch.bernoulli, [0.5, torch.nan]),
        (lambda p: torch.normal(0.0, p), [1.0, -1.0]),
        (lambda p: torch.multinomial(p, 1), [0.0, 0.0]),
        (lambda p: torch.multinomial(p, 3, True), [2.0, -1.0]),
        (lambda p: torch.multinomial(p, 3, True), [2.0, torch.inf]),
    ],
)
def test_one_example_with_bad_parameters_raises(draw, bad):
    good, jitted = torch.full((2, 2), 0.5), pure_jit(same(draw))
    jitted(good)
    for function in (same(draw), jitted):
        with pytest.raises(RuntimeError, match="expects"):
            function(torch.tensor([[0.5, 0.5], bad]))
