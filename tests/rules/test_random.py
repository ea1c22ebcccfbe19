"""Under one seed, "same" is one call on an example and "different" one call on the whole batch."""

import itertools

import pytest
import torch
import torch.nn.functional as F
from torch.testing import assert_close

from layerstack import functionalize, grad, vmap
from layerstack.errors import RandomnessError, SharedWriteError
from tests.rules.looping import ops_sent

B, SHAPE = 3, (4, 5)

# Each takes an example, or the whole batch, of numbers in (0, 1).
FACTORIES = {
    "rand": lambda x, **kw: torch.rand(x.shape, **kw),
    "randn": lambda x, **kw: torch.randn(x.shape, **kw),
    "randint": lambda x, **kw: torch.randint(100, x.shape, **kw),
    "randint_low": lambda x, **kw: torch.randint(5, 100, x.shape, **kw),
    "normal_of_size": lambda x, **kw: torch.normal(1.0, 2.0, x.shape, device=x.device, **kw),
}
LIKE = {
    "rand_like": torch.rand_like,
    "randn_like": torch.randn_like,
    "randint_like": lambda x, **kw: torch.randint_like(x, 5, 100, **kw),
}
FROM_PARAMETERS = {
    "bernoulli": torch.bernoulli,
    "poisson": lambda x, **kw: torch.poisson(9 * x, **kw),
    "binomial": lambda x, **kw: torch.binomial(torch.full_like(x, 9.0), x, **kw),
    "normal_mean": lambda x, **kw: torch.normal(x, 2.0, **kw),
    "normal_std": lambda x, **kw: torch.normal(1.0, x, **kw),
    "normal_both": lambda x, **kw: torch.normal(x[..., :1], x, **kw),
    "gamma": torch._standard_gamma,
    "dirichlet": torch._sample_dirichlet,
    "multinomial": lambda x, **kw: torch.multinomial(x.flatten(0, -2), 2, **kw).view(
        x[..., :2].shape
    ),
    "multinomial_vector": lambda x, **kw: torch.multinomial(x.flatten(-2), 7, True, **kw),
}
REJECTION_SAMPLERS = {"poisson", "binomial", "gamma", "dirichlet"}
IN_PLACE = {
    "normal_": torch.Tensor.normal_,
    "uniform_": torch.Tensor.uniform_,
    "exponential_": torch.Tensor.exponential_,
    "cauchy_": torch.Tensor.cauchy_,
    "log_normal_": torch.Tensor.log_normal_,
    "geometric_": lambda x, **kw: x.geometric_(0.3, **kw),
    "random_": lambda x, **kw: x.random_(5, 100, **kw),
    "bernoulli_": lambda x, **kw: x.bernoulli_(0.3, **kw),
    "bernoulli_shared_p": lambda x, **kw: x.bernoulli_(torch.linspace(0.2, 0.8, 5), **kw),
}
DROPOUTS = {
    "dropout": lambda x: F.dropout(x, 0.4),
    "alpha_dropout": lambda x: F.alpha_dropout(x, 0.4, training=True),
    "dropout1d": lambda x: F.dropout1d(x, 0.4),
    "native_dropout": lambda x: torch.native_dropout(x, 0.4, True)[0],
}
DROPOUT_IN_PLACE = {"dropout_": lambda x: F.dropout(x, 0.4, inplace=True)}
WITH_GENERATOR = FACTORIES | LIKE | FROM_PARAMETERS | IN_PLACE
DRAWS = WITH_GENERATOR | DROPOUTS | DROPOUT_IN_PLACE

either_input = pytest.mark.parametrize("batched", [False, True], ids=["shared", "batched"])
either_mode = pytest.mark.parametrize("randomness", ["same", "different"])


def inputs(*batch):
    torch.manual_seed(1)
    return torch.rand(*batch, *SHAPE) * 0.8 + 0.1


def seeded(fn, *args):
    """Return the result, and a further draw that shows where the generator stopped."""
    torch.manual_seed(0)
    return fn(*args), torch.rand(2)


def mapped(draw, randomness, batched, **options):
    xs = inputs(B)
    shared = xs[0].clone()
    fn = vmap(lambda x: draw(x if batched else shared), randomness=randomness, **options)
    return seeded(fn, xs)


def lanes(batched):
    return inputs(B) if batched else inputs(B)[0].repeat(B, 1, 1)


def one(draw, batched):
    """Every lane starts from the same seed."""
    results, following = zip(*(seeded(draw, x) for x in lanes(batched)), strict=True)
    return torch.stack(results), following[0]


def whole(draw, batched):
    return seeded(draw, lanes(batched))


@either_input
@pytest.mark.parametrize("name", DRAWS)
def test_error_refuses_every_draw(name, batched):
    with pytest.raises(RandomnessError, match='randomness="error"'):
        mapped(DRAWS[name], "error", batched)


@either_input
@pytest.mark.parametrize("name", DRAWS)
def test_same_is_one_draw(name, batched):
    if batched and name in REJECTION_SAMPLERS:
        with pytest.raises(RandomnessError, match="its own distribution"):
            mapped(DRAWS[name], "same", batched)
    else:
        assert_close(mapped(DRAWS[name], "same", batched), one(DRAWS[name], batched))


@either_input
@pytest.mark.parametrize("name", DRAWS)
def test_different_is_a_draw_for_the_whole_batch(name, batched):
    if not batched and name in IN_PLACE | DROPOUT_IN_PLACE:
        with pytest.raises(RuntimeError, match="shared"):
            mapped(DRAWS[name], "different", batched)
    else:
        assert_close(mapped(DRAWS[name], "different", batched), whole(DRAWS[name], batched))


@pytest.mark.parametrize("name", WITH_GENERATOR)
@either_mode
def test_an_explicit_generator_follows_the_same_rules(name, randomness):
    def draw(x):
        return DRAWS[name](x, generator=torch.Generator(x.device).manual_seed(7))

    batched = name not in REJECTION_SAMPLERS
    expected = (one if randomness == "same" else whole)(draw, batched)
    assert_close(mapped(draw, randomness, batched), expected)


@either_mode
@pytest.mark.parametrize("name", DRAWS)
@pytest.mark.parametrize("in_dim", [0, 1, 2])
def test_draws_equal_those_of_torch_func(name, randomness, in_dim):
    if randomness == "same" and name in ("dropout", "native_dropout") and inputs().is_cuda:
        pytest.skip("torch.func does not draw this mask as the fused kernel does")
    if randomness == "same" and name in FROM_PARAMETERS:
        in_dim = None

    def run(transform):
        xs = inputs() if in_dim is None else inputs(B).movedim(0, in_dim).contiguous()
        fn = transform(lambda x, _: DRAWS[name](x), (in_dim, 0), randomness=randomness)
        return seeded(fn, xs, torch.ones(B))

    assert_close(run(vmap), run(torch.func.vmap))


@pytest.mark.parametrize("name", DRAWS)
def test_an_empty_batch_and_the_number_of_ops(name):
    def draw(x):
        return DRAWS[name](x.sigmoid())

    for randomness in ["different"] if name in REJECTION_SAMPLERS else ["same", "different"]:
        result = vmap(draw, randomness=randomness)(inputs(0))
        assert result.shape == (0, *draw(inputs()).shape)
    sent = [ops_sent(draw, [SHAPE], size, randomness="different") for size in (2, 5)]
    assert sent[0] == sent[1]


def test_randperm_is_drawn_lane_by_lane():
    def draw(x):
        return torch.randperm(9)

    looped = seeded(lambda: torch.stack([torch.randperm(9) for _ in range(B)]))
    assert_close(mapped(draw, "different", False), looped)
    assert_close(mapped(draw, "same", False), one(draw, False))
    assert vmap(draw, randomness="different")(inputs(0)).shape == (0, 9)
    with pytest.raises(RandomnessError):
        mapped(draw, "error", False)


def test_bernoulli_with_a_mapped_probability_needs_a_mapped_target():
    def draw(x):
        return torch.empty_like(x).bernoulli_(x)

    assert_close(mapped(draw, "different", True), whole(draw, True))
    assert_close(mapped(draw, "same", True), one(draw, True))
    for randomness in ("same", "different"):
        with pytest.raises(SharedWriteError):
            mapped(inputs().bernoulli_, randomness, True)


@pytest.mark.parametrize("randomness", ["error", "same", "different"])
@pytest.mark.parametrize(
    "layer",
    [
        lambda x: F.dropout(x, 0.5, training=False),
        lambda x: F.dropout(x, 0.0),
        lambda x: F.dropout(x, 1.0),
        lambda x: F.alpha_dropout(x, 0.5),
        lambda x: torch.native_dropout(x, 0.5, False)[0],
        lambda x: F.rrelu(x - 0.5),
        lambda x: F.rrelu(x - 0.5, inplace=True),
    ],
)
@either_input
def test_a_layer_that_draws_nothing_is_legal_in_every_mode(layer, randomness, batched):
    assert_close(mapped(layer, randomness, batched), whole(layer, batched))


@pytest.mark.parametrize("inplace", [False, True])
def test_rrelu_in_training(inplace):
    def draw(x):
        return F.rrelu(-x, training=True, inplace=inplace)

    for batched in (False, True):
        assert_close(mapped(draw, "different", batched), whole(draw, batched))
    slopes = mapped(draw, "same", True)[0] / -inputs(B)
    assert_close(slopes, slopes[0].expand(B, *SHAPE))
    assert slopes.min() >= 1 / 8 and slopes.max() <= 1 / 3 and slopes[0].std() > 0.01
    with pytest.raises(RandomnessError):
        mapped(draw, "error", True)


@either_mode
@pytest.mark.parametrize(
    "layer", [DROPOUTS["dropout"], DROPOUTS["native_dropout"], lambda x: F.rrelu(x, training=True)]
)
def test_the_gradient_uses_the_draw_of_the_forward_pass(layer, randomness):
    def total(x):
        y = layer(x)
        return y.sum(), y

    def batch_total(xs):
        totals, ys = vmap(total, randomness=randomness)(xs)
        return totals.sum(), ys

    xs = inputs(B) - 0.5
    for fn in (
        vmap(grad(total, has_aux=True), randomness=randomness),
        grad(batch_total, has_aux=True),
    ):
        gradients, ys = fn(xs)
        assert_close(gradients * xs, ys)


@pytest.mark.parametrize("name", ["randn", "rand_like", "normal_", "dropout", "native_dropout"])
@pytest.mark.parametrize(
    "modes", list(itertools.product(["same", "different"], repeat=2)), ids="-".join
)
def test_each_different_level_adds_a_dim(name, modes):
    outer, inner = modes
    sizes = [size if mode == "different" else 1 for size, mode in zip((2, B), modes, strict=True)]
    fn = vmap(vmap(DRAWS[name], randomness=inner), randomness=outer)
    expected, following = seeded(DRAWS[name], torch.ones(*sizes, *SHAPE))
    assert_close(seeded(fn, torch.ones(2, B, *SHAPE)), (expected.expand(2, B, *SHAPE), following))


@pytest.mark.parametrize("modes", [("error", "same"), ("error", "different"), ("same", "error")])
def test_error_at_any_level_refuses(modes):
    with pytest.raises(RandomnessError):
        vmap(vmap(torch.rand_like, randomness=modes[1]), randomness=modes[0])(inputs(2, B))


@pytest.mark.parametrize("explicit", [False, True])
def test_chunks_share_the_draw_under_same(explicit):
    def run(**options):
        generator = torch.Generator(inputs().device).manual_seed(7) if explicit else None
        result = mapped(lambda x: torch.randn(SHAPE, generator=generator), "same", True, **options)
        return result, torch.rand(2, generator=generator)

    assert_close(run(chunk_size=2), run())


def test_each_chunk_is_one_draw_under_different():
    expected = seeded(lambda: torch.cat([torch.randn(2, *SHAPE), torch.randn(1, *SHAPE)]))
    assert_close(mapped(FACTORIES["randn"], "different", True, chunk_size=2), expected)


@either_mode
def test_a_draw_like_a_mapped_tensor_can_be_written(randomness):
    def draw(x):
        return torch.randn_like(x).mul_(x)

    assert_close(
        mapped(draw, randomness, True), (one if randomness == "same" else whole)(draw, True)
    )


@either_mode
@pytest.mark.parametrize("name", [*IN_PLACE, "dropout"])
def test_functionalize_changes_no_draw(name, randomness):
    draw = DRAWS[name]
    assert_close(mapped(functionalize(draw), randomness, True), mapped(draw, randomness, True))


def test_rsample_draws_for_each_lane():
    def draw(x):
        return torch.distributions.Normal(x, 1.0).rsample()

    assert_close(mapped(draw, "different", True), whole(draw, True))
