"""Modules, ambient modes and distributions, as they are."""

import copy
import sys
from contextlib import nullcontext
from types import ModuleType

import pytest
import torch
from torch import distributions as dist
from torch import nn
from torch.nn import functional as nnf
from torch.nn.utils import parametrizations, prune, rnn
from torch.testing import assert_close

import layerstack as ls
from layerstack.ordinary import patches
from tests.nestings import (
    ALL,
    FUNCTIONAL,
    MAPPED,
    REVERSE,
    grad,
    grad_vmap,
    mlp,
    program,
    under,
    vmap,
    vmap_grad,
    vmap_jvp,
    vmap_vmap,
)
from tests.oracles import loop, needs_torchscript, rand

FEW = [vmap, vmap_vmap, vmap_grad, grad_vmap, vmap_jvp]


def rows(x):
    return torch.stack([x, x.sin(), x.flip(0).cos()])


@under(ALL)
def test_reparametrised_layers():
    net = nn.Sequential(
        parametrizations.weight_norm(nn.Linear(4, 4)),
        parametrizations.spectral_norm(nn.Linear(4, 4)).eval(),
        parametrizations.orthogonal(nn.Linear(4, 4)),
    ).double()
    pruned = prune.l1_unstructured(nn.Linear(4, 2).double(), "weight", 0.5)
    return lambda x: pruned(net(x).tanh())


@under(ALL)
def test_a_copy_of_a_module_with_batch_norm_trains_inside():
    net = nn.Sequential(nn.Linear(4, 2), nn.BatchNorm1d(2, momentum=None)).double()

    def f(x):
        local = copy.deepcopy(net)
        out = local(rows(x))
        return out + 0 * local.eval()(rows(x).detach())

    return f


@program(MAPPED + FUNCTIONAL)
def test_statistics_of_a_module_built_inside(x):
    norm = nn.BatchNorm1d(4).double()
    norm(rows(x))
    norm(rows(x * 2))
    return norm.eval()(rows(x)) + norm.running_var


@under(MAPPED + REVERSE)
def test_fine_tuning_a_copy_for_each_example():
    net = mlp(4, 3, 1)

    def tune(x):
        local = copy.deepcopy(net)
        steps = torch.optim.SGD(local.parameters(), lr=0.1, momentum=0.5)
        for _ in range(2):
            steps.zero_grad()
            local(x.detach()).square().sum().backward()
            nn.utils.clip_grad_norm_(local.parameters(), 0.3)
            steps.step()
        return local(x)

    return tune


def blank_linear(inputs, outputs):
    layer = type("Blank", (nn.Linear,), {"reset_parameters": lambda self: None})
    return layer(inputs, outputs, dtype=torch.float64)


@program(MAPPED + FUNCTIONAL)
def test_a_hypernetwork_loads_weights_into_a_module_built_inside(x):
    layer = blank_linear(2, 2)
    layer.load_state_dict({"weight": x.view(2, 2), "bias": x[:2]})
    return layer(x[2:]).detach()


@program(MAPPED)
def test_vector_to_parameters(x):
    layer = blank_linear(3, 1)
    nn.utils.vector_to_parameters(x, layer.parameters())
    return layer(x[1:].sin()).detach()


@pytest.mark.parametrize("randomness", ["same", "different"])
def test_a_module_initialised_inside(randomness):
    def f(x):
        net = mlp(4, 3, 2)
        nn.init.orthogonal_(net[0].weight)
        return net(x), {name: p.detach() for name, p in net.named_parameters()}

    xs, shell = rand(3, 4), mlp(4, 3, 2)
    ys, params = ls.vmap(f, randomness=randomness)(xs)
    want = [
        ls.functional_call(shell, {k: p[i] for k, p in params.items()}, xs[i]) for i in range(3)
    ]
    assert_close(ys, torch.stack(want))
    assert len(params["2.weight"].unique(dim=0)) == (1 if randomness == "same" else 3)


@pytest.mark.parametrize(
    "run",
    [
        lambda net, xs: ls.vmap(net, randomness="same")(xs),
        lambda net, xs: ls.vjp(net, xs)[0],
        lambda net, xs: ls.jvp(net, (xs,), (xs,))[0],
        lambda net, xs: ls.functionalize(net)(xs),
    ],
)
def test_a_lazy_module_is_first_called_inside(run):
    net, xs = nn.LazyLinear(2, dtype=torch.float64), rand(3, 4)
    got = run(net, xs)
    assert type(net.weight) is nn.Parameter and net.weight.requires_grad
    assert_close(got, net(xs))


@pytest.mark.parametrize("nesting", FEW)
@pytest.mark.parametrize("kind", [nn.RNN, nn.GRU, nn.LSTM])
def test_recurrent_layers_on_packed_sequences(kind, nesting):
    net = kind(4, 2, bidirectional=True).double()

    def f(x):
        with torch.device("cpu"):  # Where the lengths must be.
            packed = rnn.pack_sequence([rows(x)[:2], rows(x * 2)], enforce_sorted=False)
        return rnn.pad_packed_sequence(net(packed)[0])[0]

    assert_close(*nesting(f), rtol=1e-5, atol=1e-6)


@under(FEW)
def test_a_decoder_with_a_cache_and_greedy_choices():
    embed, attention = nn.Embedding(5, 4).double(), nn.MultiheadAttention(4, 2).double()

    def generate(x):
        cache, tokens, h = torch.zeros(3, 4, dtype=x.dtype), torch.zeros(3, dtype=torch.long), x
        for t in range(3):
            cache[t] = h
            seen = cache[: t + 1].clone()
            h = attention(h[None], seen, seen, need_weights=t == 1)[0][0]
            tokens[t] = (embed.weight @ h).argmax()
            h = h + embed.weight[tokens[t].clone()]
        return h + tokens.sum()

    return generate


@under(FEW)
def test_a_transformer_with_a_mapped_padding_mask():
    net = nn.Transformer(4, 2, 1, 1, 6, dropout=0.0, activation="gelu", batch_first=True).double()
    causal = nn.Transformer.generate_square_subsequent_mask(3, dtype=torch.float64)

    def f(x):
        padding = torch.arange(3) > x[:3].argmax()
        tokens = rows(x)[None]
        return net(tokens, tokens, tgt_mask=causal, src_key_padding_mask=padding[None])

    return f


@pytest.mark.parametrize("nesting", [vmap, vmap_vmap, grad, vmap_grad, grad_vmap])
@pytest.mark.parametrize("outside", [False, True])
def test_autocast(nesting, outside):
    net, dtypes = nn.Sequential(nn.Linear(4, 4), nn.LayerNorm(4), nn.Linear(4, 2)), set()
    device = rand(1).device.type

    def f(x):
        with nullcontext() if outside else torch.autocast(device, torch.bfloat16):
            low = net(x.float())
            with torch.autocast(device, enabled=False):
                high = net(x.float())
            mixed = torch.einsum("ij,j->i", net[0].weight, x.float())[x.argmax()]
        dtypes.add((low.dtype, high.dtype, mixed.dtype))
        return low + high + mixed

    with torch.autocast(device, torch.bfloat16, enabled=outside):
        assert_close(*nesting(f), rtol=0.05, atol=0.05)
    assert dtypes == {(torch.bfloat16, torch.float32, torch.bfloat16)}


@under(MAPPED + FUNCTIONAL + REVERSE)
def test_a_teacher_in_inference_mode():
    teacher = mlp(4, 3, 4)

    def distil(x):
        with torch.inference_mode():
            target = torch.zeros(4, dtype=x.dtype)
            target[1:] += teacher(x)[1:]
            target[x.argmax()] = 1
        return (x - target.clone()).square()

    return distil


@pytest.mark.parametrize(
    "transform",
    [
        ls.vmap,
        lambda f: ls.functionalize(ls.vmap(f)),
        lambda f: ls.vmap(ls.jacrev(f)),
        lambda f: ls.jacfwd(ls.vmap(f)),
    ],
)
def test_inference_mode_outside_changes_no_result(transform):
    net, xs = mlp(4, 3, 4), rand(3, 4)

    def f(x):
        out = torch.zeros(2, 4, dtype=x.dtype)
        out[0] = net(x)
        out[x[:2].argmax()] += x.sin()
        return out

    with torch.inference_mode():
        got = transform(f)(xs * 1)
    assert_close(got, transform(f)(xs))


@pytest.fixture
def imported(monkeypatch):
    """Give a way to make up a module of `transformers`, which no transform has seen yet."""
    waiting = {patch: patch.owner for patch in patches.HUGGING_FACE_PATCHES}
    monkeypatch.setattr(patches, "_waiting", waiting)

    def make(name, **functions):
        module = ModuleType(f"transformers.{name}")
        vars(module).update(functions)
        monkeypatch.setitem(sys.modules, module.__name__, module)
        return module

    return make


@pytest.mark.parametrize("has_test", [False, True], ids=["version 4", "version 5"])
def test_only_hugging_face_4_is_told_that_a_vmap_is_compiling(imported, has_test):
    imported("utils.import_utils", **({"is_fake_tensor": lambda x: False} if has_test else {}))
    masking = imported("masking_utils", is_torchdynamo_compiling=lambda: False)

    def f(x):
        return x * masking.is_torchdynamo_compiling()

    xs = rand(2)
    assert_close(ls.vmap(f)(xs), xs * (not has_test))
    assert ls.grad(f)(xs[0]) == 0


def test_hugging_face_models_are_told_not_to_look_at_a_mapped_mask(imported):
    utils = imported("utils.import_utils", is_fake_tensor=lambda x: False)

    def masked_sum(x, mask):
        return x.sum() if not utils.is_fake_tensor(mask) and mask.all() else (x * mask).sum()

    xs, masks = rand(2, 3), torch.tensor([[1, 1, 1], [1, 1, 0]])
    assert_close(ls.vmap(ls.grad(masked_sum))(xs, masks), masks.double())
    assert not utils.is_fake_tensor(masks)


DISTRIBUTIONS = {
    "normal": lambda x: dist.Normal(x, x.exp()).log_prob(x.sin()),
    "beta": lambda x: dist.Beta(x.exp(), 2.0).log_prob(x.sigmoid()),
    "dirichlet": lambda x: dist.Dirichlet(x.exp()).log_prob(x.flip(0).softmax(0)),
    "categorical": lambda x: dist.Categorical(x.softmax(0)).log_prob(x.argmax()),
    "one hot": lambda x: dist.OneHotCategorical(logits=x).log_prob(nnf.one_hot(x.argmin(), 4)),
    "bernoulli": lambda x: dist.Bernoulli(logits=x).log_prob((x > 0).double()),
    "multinomial": lambda x: dist.Multinomial(4, logits=x).log_prob(torch.ones_like(x)),
    "uniform": lambda x: dist.Uniform(x - 1, x.exp()).log_prob(x),
    "student": lambda x: dist.StudentT(x.exp(), x).entropy(),
    "multivariate": lambda x: dist.MultivariateNormal(x, x.outer(x) + x.exp().diag()).log_prob(-x),
    "low rank": lambda x: dist.LowRankMultivariateNormal(x, rows(x).T, x.exp()).log_prob(-x),
    "mixture": lambda x: dist.MixtureSameFamily(
        dist.Categorical(logits=x), dist.Normal(x, 1.0)
    ).log_prob(x[0]),
    "squashed": lambda x: dist.TransformedDistribution(
        dist.Normal(x, 1.0), [dist.TanhTransform(cache_size=1)]
    ).log_prob(x.sigmoid()),
    "kl bernoulli": lambda x: dist.kl_divergence(dist.Bernoulli(logits=x), dist.Bernoulli(0.3)),
    "kl categorical": lambda x: dist.kl_divergence(
        dist.Categorical(logits=x), dist.Categorical(logits=-x)
    ),
    "kl gamma": lambda x: dist.kl_divergence(dist.Gamma(x.exp(), 1.0), dist.Exponential(x.exp())),
    "by autograd": lambda x: dist.ExponentialFamily.entropy(dist.Normal(x.detach(), 2.0)) * x,
    "von mises": lambda x: dist.VonMises(x, x.exp()).log_prob(x.sin()),
    "geometric": lambda x: dist.Geometric(x.sigmoid()).log_prob((x > 0).double()),
    "wishart": lambda x: dist.Wishart(x[0].exp() + 4, x.exp().diag()).log_prob(x.cosh().diag()),
}


@pytest.mark.parametrize("nesting", [vmap_vmap, vmap_grad, vmap_jvp])
@pytest.mark.parametrize("name", DISTRIBUTIONS)
def test_distributions(name, nesting):
    assert_close(*nesting(DISTRIBUTIONS[name]), rtol=1e-5, atol=1e-6)


def test_one_invalid_example_fails_validation_as_in_a_loop():
    with pytest.raises(ValueError, match="Expected parameter scale"):
        ls.vmap(lambda s: dist.Normal(0.0, s, True).entropy())(torch.tensor([1.0, -1.0]))


@pytest.mark.parametrize(
    "make",
    [
        lambda m: dist.Normal(m, 1.0),
        lambda m: dist.Gamma(m, 1.0),
        lambda m: dist.Beta(m, 1.0),
        lambda m: dist.Laplace(m, 1.0),
        lambda m: dist.Poisson(m),
        lambda m: dist.Binomial(5, m / 4),
        lambda m: dist.Multinomial(3, torch.stack([m, 1 / m])),
        lambda m: dist.MultivariateNormal(m.expand(2), torch.eye(2)),
        lambda m: dist.StudentT(9.0, m),
    ],
)
def test_each_example_samples_its_own_distribution(make):
    means = torch.tensor([1.0, 3.0])
    got = ls.vmap(lambda m: make(m).sample((3000,)).mean(0), randomness="different")(means)
    assert_close(got, loop(lambda m: make(m).mean, means), rtol=0, atol=0.15)


class Layers(nn.Module):
    def __init__(self):
        super().__init__()
        self.weights = nn.ParameterList(rand(3, 4, 4).unbind())
        self.gains = nn.ParameterDict({"out": rand(4)})

    def forward(self, x):
        for weight in self.weights[:-1]:
            x = (x @ weight).tanh()
        return x @ self.weights[-1] * self.gains.copy()["out"]


def test_a_slice_of_a_parameter_list_keeps_its_derivatives():
    model, xs = Layers(), rand(2, 4)
    params = {name: p.detach() for name, p in model.named_parameters()}
    want = loop(lambda x: torch.autograd.grad(model(x).sum(), [*model.parameters()]), xs)

    def loss(params, x):
        return ls.functional_call(model, params, x).sum()

    for derivative in (ls.grad(loss), ls.jacfwd(loss), ls.jit(ls.grad(loss))):
        assert_close(tuple(ls.vmap(derivative, (None, 0))(params, xs).values()), want)
    leaves = [p.requires_grad_() for p in params.values()]
    assert_close(torch.autograd.grad(loss(params, xs[0]), leaves), [g[0] for g in want])
    assert not any(isinstance(p, nn.Parameter) or vars(p) for p in leaves)


@program(FEW)
def test_a_module_built_on_the_meta_device_draws_nothing(x):
    layer = nn.Linear(4, 3, device="meta")
    return ls.functional_call(layer, {"weight": rows(x), "bias": x[:3]}, x)


def small_encoder():
    layer = nn.TransformerEncoderLayer(4, 2, 8, batch_first=True)
    return nn.TransformerEncoder(layer, 2, norm=nn.LayerNorm(4)).eval()


@pytest.mark.filterwarnings("ignore:.*nested tensors")
@pytest.mark.parametrize("mode", [torch.no_grad, torch.enable_grad])
def test_padded_positions_of_an_encoder_hold_what_a_plain_call_gives(mode):
    encoder, xs = small_encoder(), torch.randn(3, 2, 4, 4)
    nn.init.normal_(encoder.norm.bias)
    # The last example has padding in the middle, for which torch leaves no zeros.
    second_rows = torch.tensor([[0, 0, 1, 1], [0, 0, 0, 1], [0, 1, 0, 0]], dtype=torch.bool)
    masks = torch.stack([torch.zeros_like(second_rows), second_rows], 1)

    def encode(x, mask):
        return encoder(x, src_key_padding_mask=mask)

    with mode():
        want = torch.stack([encode(x, mask) for x, mask in zip(xs, masks, strict=True)])
        assert_close(ls.vmap(encode)(xs, masks), want)


@needs_torchscript
def test_a_patched_module_can_still_be_scripted():
    encoder, x = small_encoder(), torch.randn(2, 3, 4)
    assert_close(ls.vmap(encoder)(x), torch.jit.script(encoder)(x))
