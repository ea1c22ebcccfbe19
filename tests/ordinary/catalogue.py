"""Programs that people write with function transforms, each with an independent answer.

`case_*(F)` returns `(got, want)`: `got` uses the transforms of the library `F`, and `want` uses
none. `refusal_*(F)` has no right answer, and must raise.
"""

import collections
import contextlib
import copy
import dataclasses
import io
import pickle
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import torch
from torch import nn
from torch.autograd.functional import hessian as eager_hessian
from torch.autograd.functional import jacobian as eager_jacobian
from torch.nn import functional as nnf
from torch.utils._pytree import tree_map
from torch.utils.checkpoint import checkpoint

from tests.nestings import mlp
from tests.oracles import central_difference, loop, peak_bytes, plain_grad, rand


def weights(model):
    return {name: p.detach() for name, p in model.named_parameters()}


def stack(trees):
    return tree_map(lambda *leaves: torch.stack(leaves), *trees)


def module_grads(model, loss):
    names, params = zip(*model.named_parameters(), strict=False)
    return dict(zip(names, torch.autograd.grad(loss, params), strict=False))


def per_sample_grads(F, model, loss, *batches):
    """Return (vmap of grad, one backward pass per sample) for `loss(model, *sample)`."""

    def of_params(params, *sample):
        return loss(lambda *a, **k: F.functional_call(model, params, a, k), *sample)

    want = loop(lambda *sample: module_grads(model, loss(model, *sample)), *batches)
    in_dims = (None,) + (0,) * len(batches)
    return F.vmap(F.grad(of_params), in_dims)(weights(model), *batches), want


# Everyday programs


def case_per_sample_grads_of_cnn(F):
    """Get one gradient per image from a small convolutional classifier."""
    net = nn.Sequential(
        nn.Conv2d(2, 4, 3, padding=1),
        nn.GroupNorm(2, 4),
        nn.ReLU(inplace=True),
        nn.MaxPool2d(2),
        nn.Flatten(),
        nn.Linear(36, 3),
    ).double()

    def loss(net, image, label):
        return nnf.cross_entropy(net(image[None]), label[None])

    return per_sample_grads(F, net, loss, rand(4, 2, 6, 6), torch.tensor([0, 2, 1, 2]))


def case_ensemble_with_batch_norm_trains(F):
    """Train three stacked models at once, each keeping its own running statistics."""
    nets = [nn.Sequential(nn.Linear(3, 4), nn.BatchNorm1d(4), mlp(4, 2)).double() for _ in "abc"]
    params, buffers = F.stack_module_state(nets)
    shell, x = copy.deepcopy(nets[0]).to("meta"), rand(5, 3)
    out = F.vmap(lambda p, b: F.functional_call(shell, (p, b), x))(params, buffers)
    out.square().sum().backward()
    want = stack([module_grads(net, net(x).square().sum()) for net in nets])
    want_buffers = stack([dict(net.named_buffers()) for net in nets])
    return ({name: p.grad for name, p in params.items()}, buffers), (want, want_buffers)


def case_maml_meta_gradient(F):
    """Differentiate through two inner gradient steps on each of several tasks."""
    w, xs, ys = rand(3, 2), rand(4, 6, 3), rand(4, 6, 2)

    def loss(w, x, y):
        return nnf.mse_loss(torch.tanh(x @ w), y)

    def adapted_loss(grad, w, x, y):
        for _ in range(2):
            w = w - 0.3 * grad(w, x[:3], y[:3])
        return loss(w, x[3:], y[3:])

    def eager(w, x, y):
        return torch.autograd.grad(loss(w, x, y), w, create_graph=True)[0]

    tasks = F.vmap(adapted_loss, (None, None, 0, 0))
    got = F.grad(lambda w: tasks(F.grad(loss), w, xs, ys).mean())(w)
    want = plain_grad(lambda w: loop(lambda x, y: adapted_loss(eager, w, x, y), xs, ys).mean(), w)
    return got, want


def case_neural_tangent_kernel(F):
    """Contract per-input parameter Jacobians into an empirical tangent kernel."""
    net, xs = mlp(3, 4, 2), rand(3, 3)

    def kernel(jacobians):
        j = torch.cat([part.flatten(2) for part in jacobians.values()], 2)
        return torch.einsum("aip,bjp->abij", j, j)

    jac = F.jacrev(lambda p, x: F.functional_call(net, p, x))
    want = loop(lambda x: stack([module_grads(net, net(x)[i]) for i in range(2)]), xs)
    return kernel(F.vmap(jac, (None, 0))(weights(net), xs)), kernel(want)


def case_pinn_laplacian_backward(F):
    """Train a network on a Poisson residual built from per-point Hessians."""
    net, points = mlp(2, 5, 1), rand(4, 2)

    def u(p):
        return (net(p)[0] + 1) ** 2

    got = F.vmap(lambda p: F.hessian(u)(p).trace())(points)
    want = loop(lambda p: eager_hessian(u, p, create_graph=True).trace(), points)
    return [(lap, module_grads(net, (lap + 1).square().mean())) for lap in (got, want)]


def case_hvp_three_ways(F):
    """Get the same Hessian-vector product from each order of forward and reverse mode."""
    a, x, v = rand(5, 4), rand(4), rand(4)

    def f(x):
        return torch.logsumexp(a @ x, 0) * x.norm()

    got = [
        F.jvp(F.grad(f), (x,), (v,))[1],
        F.vjp(F.grad(f), x)[1](v)[0],
        F.grad(lambda x: F.jvp(f, (x,), (v,))[1])(x),
    ]
    return got, [eager_hessian(f, x) @ v] * 3


def case_jacrev_with_pytrees_and_aux(F):
    """Take Jacobians of a dict of outputs with respect to nested inputs, with extra output."""
    m, b, x = rand(2, 3), rand(2), rand(3)

    def f(layer, x):
        h = layer["m"] @ x + layer["b"]
        return {"sine": h.sin(), "size": h.norm()}, {"h": h}

    def blocks(key):
        dm, db, dx = eager_jacobian(lambda m, b, x: f({"m": m, "b": b}, x)[0][key], (m, b, x))
        return {"m": dm, "b": db}, dx

    got = F.jacrev(f, argnums=(0, 1), has_aux=True)({"m": m, "b": b}, x)
    return got, ({key: blocks(key) for key in ("sine", "size")}, {"h": m @ x + b})


def case_no_perturbation_confusion(F):
    """Nest derivatives whose inner function closes over the outer variable."""
    x = torch.tensor(1.5, dtype=torch.float64)

    def forward(f):
        return lambda x: F.jvp(f, (x,), (torch.ones_like(x),))[1]

    def nested(outer, inner):
        return outer(lambda x: x * inner(lambda y: x * y * y + x)(x))(x)

    modes = (F.grad, forward)
    return [nested(outer, inner) for outer in modes for inner in modes], [6 * x**2] * 4


def case_functionalize_writes_through_views(F):
    """Remove mutation from a function that edits overlapping views and its own input."""

    def f(x):
        y = x * 2
        row, diagonal = y[0], y.diagonal()
        y.t()[1:].mul_(3)
        diagonal.add_(1)
        x[-1] = row
        return y, row + diagonal

    x = rand(3, 3)
    a, b, c = x.clone(), x.clone(), x.clone()
    got = (F.functionalize(f)(a), a), (F.functionalize(f, remove="mutations_and_views")(b), b)
    return got, ((f(c), c),) * 2


def case_linearize_reused_for_many_directions(F):
    """Linearize a network once and push several directions through it."""
    net, x, directions = mlp(3, 4, 2), rand(3), rand(3, 3)
    y, push = F.linearize(net, x)
    return (y, loop(push, directions)), (net(x), directions @ eager_jacobian(net, x).T)


# Custom autograd functions and operators


class _SpikeWithSurrogate(torch.autograd.Function):
    @staticmethod
    def forward(ctx, voltage, sharpness):
        ctx.save_for_backward(voltage)
        ctx.sharpness = sharpness
        return (voltage > 0).to(voltage.dtype)

    @staticmethod
    def backward(ctx, g):
        (voltage,) = ctx.saved_tensors
        return g / (1 + ctx.sharpness * voltage.abs()) ** 2, None


def case_old_style_function_grad(F):
    """Differentiate through a surrogate gradient whose forward takes ctx."""
    x, c = rand(5), rand(5)
    got = F.grad(lambda x: _SpikeWithSurrogate.apply(x, 2.0) @ c)(x)
    return got, c / (1 + 2 * x.abs()) ** 2


def case_old_style_function_per_sample_grads(F):
    """Get per-sample gradients from a model that contains a third-party ctx-style function."""

    def loss(net, x):
        return (_SpikeWithSurrogate.apply(net(x), 3.0) - 0.3).square().sum()

    return per_sample_grads(F, mlp(3, 4, 3), loss, rand(4, 3))


def case_new_style_function_without_vmap_rule(F):
    """Map a setup_context function that has no vmap rule, then call backward outside."""

    class CentreAndClipGrad(torch.autograd.Function):
        @staticmethod
        def forward(x):
            return x - x.mean()

        @staticmethod
        def setup_context(ctx, inputs, output):
            pass

        @staticmethod
        def backward(ctx, g):
            return g / g.norm()

    xs, c, f = rand(3, 4), rand(3, 4), CentreAndClipGrad.apply
    got = F.vmap(f)(xs), plain_grad(lambda xs: (F.vmap(f)(xs) * c).sum(), xs)
    return got, (loop(f, xs), c / c.norm(dim=1, keepdim=True))


def case_jvp_of_function_with_only_backward(F):
    """Use forward mode on a custom function whose author wrote only the backward."""

    class Swish(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            ctx.save_for_backward(x)
            return x * x.sigmoid()

        @staticmethod
        def backward(ctx, g):
            (x,) = ctx.saved_tensors
            return g * x.sigmoid() * (1 + x * (1 - x.sigmoid()))

    x, v = rand(4), rand(4)
    return F.jvp(Swish.apply, (x,), (v,)), (nnf.silu(x), central_difference(nnf.silu, x, v))


def case_jacrev_of_function_backed_by_numpy(F):
    """Take the Jacobian of a function whose forward and backward both leave PyTorch."""

    class RunningSum(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            return torch.from_numpy(np.cumsum(x.detach().cpu().numpy())).to(x.device)

        @staticmethod
        @torch.autograd.function.once_differentiable
        def backward(ctx, g):
            return torch.from_numpy(np.cumsum(g.cpu().numpy()[::-1])[::-1].copy()).to(g.device)

    x = rand(4)
    return F.jacrev(lambda x: RunningSum.apply(x.exp()))(x), x.exp().expand(4, 4).tril()


def case_second_forward_derivative_through_function(F):
    """Nest forward mode over a custom function that defines its own jvp."""

    class Sinh(torch.autograd.Function):
        generate_vmap_rule = True

        @staticmethod
        def forward(x):
            return x.sinh()

        @staticmethod
        def setup_context(ctx, inputs, output):
            ctx.save_for_backward(inputs[0])
            ctx.save_for_forward(inputs[0])

        @staticmethod
        def backward(ctx, g):
            return g * ctx.saved_tensors[0].cosh()

        jvp = backward

    x = rand(3)
    return F.jacfwd(F.jacfwd(lambda x: Sinh.apply(x).sum()))(x), x.sinh().diag()


def case_custom_op_with_registered_autograd(F):
    """Differentiate an operator made with torch.library.custom_op."""

    @torch.library.custom_op("user_programs::arctan", mutates_args=())
    def arctan(x: torch.Tensor) -> torch.Tensor:
        return torch.from_numpy(np.arctan(x.detach().cpu().numpy())).to(x.device)

    arctan.register_fake(lambda x: torch.empty_like(x))
    arctan.register_autograd(
        lambda ctx, g: g / (1 + ctx.saved_tensors[0] ** 2),
        setup_context=lambda ctx, inputs, output: ctx.save_for_backward(*inputs),
    )
    x = rand(4)
    return F.grad(lambda x: arctan(x).sum())(x), 1 / (1 + x**2)


# Checkpointing and memory


def case_per_sample_grads_with_checkpoint(F):
    """Get per-sample gradients from a model that checkpoints its own blocks."""

    class Net(nn.Module):
        def __init__(self):
            super().__init__()
            self.blocks = nn.ModuleList([mlp(3, 4, 3), mlp(3, 4, 3)])

        def forward(self, x):
            for block in self.blocks:
                x = x + checkpoint(block, x, use_reentrant=False)
            return x

    return per_sample_grads(F, Net(), lambda net, x: net(x).square().sum(), rand(4, 3))


def case_grad_through_reentrant_checkpoint(F):
    """Differentiate code that uses the older, reentrant kind of checkpoint."""
    w, x = rand(3, 3), rand(2, 3)

    def block(w, h):
        return torch.tanh(h @ w)

    got = F.grad(lambda w: checkpoint(block, w, block(w, x), use_reentrant=True).sum())(w)
    return got, plain_grad(lambda w: block(w, block(w, x)).sum(), w)


def case_grad_under_saved_tensor_hooks(F):
    """Call grad from a training loop that offloads saved activations."""
    x = rand(5)
    with torch.autograd.graph.save_on_cpu():
        got = F.grad(lambda x: x.sin().exp().sum())(x)
    return got, x.cos() * x.sin().exp()


def case_grad_memory_close_to_autograd(F):
    """Take a first derivative of a deep chain in about the memory plain autograd needs."""
    x = rand(2048).cpu()

    def f(x):
        for _ in range(30):
            x = torch.sin(x)
        return x.sum()

    got = F.grad(f)(x)
    ratio = peak_bytes(lambda: F.grad(f)(x)) / peak_bytes(lambda: plain_grad(f, x))
    return {"grad": got, "lean": ratio < 1.5}, {"grad": plain_grad(f, x), "lean": True}


# Recurrent layers, attention and embeddings


def case_per_sample_grads_of_lstm(F):
    """Get per-sequence gradients from a single-precision two-layer LSTM."""
    lstm = nn.LSTM(3, 4, num_layers=2, batch_first=True)
    return per_sample_grads(
        F, lstm, lambda net, x: net(x[None])[0].square().sum(), torch.randn(3, 5, 3)
    )


def case_vmap_over_gru(F):
    """Run a bidirectional GRU on many sequences, leaving the first state to its default."""
    gru, xs = nn.GRU(3, 2, bidirectional=True).double(), rand(4, 5, 3)
    return F.vmap(gru)(xs), loop(gru, xs)


def case_jvp_through_attention(F):
    """Push a tangent through causal fused attention, as consistency-model training does."""
    x, v = rand(2, 2, 4, 8), rand(2, 2, 4, 8)

    def attend(x):
        return nnf.scaled_dot_product_attention(x, x.sin(), x.cos(), is_causal=True)

    return F.jvp(attend, (x,), (v,)), (attend(x), central_difference(attend, x, v))


def case_gradient_penalty_through_attention(F):
    """Differentiate the norm of a gradient that passed through fused attention."""
    q, k, v = rand(1, 2, 3, 4), rand(1, 2, 3, 4), rand(1, 2, 3, 4)

    def fused(q):
        return nnf.scaled_dot_product_attention(q, k, v).square().sum()

    def plain(q):
        return ((q @ k.mT / 2).softmax(-1) @ v).square().sum()

    def penalty(q):
        return torch.autograd.grad(plain(q), q, create_graph=True)[0].norm()

    return F.grad(lambda q: F.grad(fused)(q).norm())(q), plain_grad(penalty, q)


def case_jvp_of_frozen_encoder_layer(F):
    """Measure input sensitivity of an eval-mode encoder layer, which has a fused fast path."""
    layer = nn.TransformerEncoderLayer(8, 2, 16, activation="gelu", batch_first=True)
    layer.double().eval().requires_grad_(False)
    x, v = rand(2, 3, 8), rand(2, 3, 8)
    return F.jvp(layer, (x,), (v,))[1], central_difference(layer, x, v)


def case_per_sample_grads_of_embedding_bag(F):
    """Get per-user gradients from a recommender's bag of embeddings."""
    bag, offsets = nn.EmbeddingBag(7, 3, mode="mean").double(), torch.tensor([0, 2])
    ids = torch.randint(7, (4, 5))
    return per_sample_grads(F, bag, lambda net, ids: net(ids, offsets).square().sum(), ids)


# Modules with state, hooks and reparametrizations


def case_jacrev_of_batch_norm_in_training(F):
    """Take a Jacobian through BatchNorm in training mode, which updates its statistics once."""
    norm, x = nn.BatchNorm1d(2).double(), rand(4, 2)
    twin = copy.deepcopy(norm)
    got, want = F.jacrev(norm)(x), eager_jacobian(twin, x)
    return (got, dict(norm.named_buffers())), (want, dict(twin.named_buffers()))


def case_vmap_after_replacing_batch_norm(F):
    """Drop running statistics so that one model can be mapped over many tasks."""
    net, tasks = nn.Sequential(nn.Linear(3, 4), nn.BatchNorm1d(4)).double(), rand(3, 5, 3)
    want = loop(copy.deepcopy(net), tasks)
    F.replace_all_batch_norm_modules_(net)
    return F.vmap(net)(tasks), want


def case_full_backward_hook_rescales_gradient(F):
    """Keep a module's backward hook in force when taking per-sample gradients."""
    net = mlp(3, 4, 2)
    net[1].register_full_backward_hook(lambda module, grad_in, grad_out: (-0.5 * grad_in[0],))
    return per_sample_grads(F, net, lambda net, x: net(x).square().sum(), rand(3, 3))


def case_tied_embedding_and_head(F):
    """Get per-sample gradients from a language model whose head shares the embedding."""
    net = nn.Sequential(nn.Embedding(6, 3), nn.Tanh(), nn.Linear(3, 6, bias=False)).double()
    net[2].weight = net[0].weight
    return per_sample_grads(
        F, net, lambda net, t: nnf.cross_entropy(net(t[:-1]), t[1:]), torch.randint(6, (3, 5))
    )


def case_grad_of_spectral_norm_in_training(F):
    """Differentiate a critic whose spectral norm does a power iteration on every call."""
    critic = nn.utils.parametrizations.spectral_norm(nn.Linear(4, 3).double())
    twin, x = copy.deepcopy(critic), rand(2, 4)
    got = F.grad(lambda p: F.functional_call(critic, p, x).square().sum())(weights(critic))
    want = module_grads(twin, twin(x).square().sum())
    return (got, dict(critic.named_buffers())), (want, dict(twin.named_buffers()))


# Writing into a tensor made inside the function


def case_fill_fresh_matrix_entry_by_entry(F):
    """Build a planar pose matrix by assigning into torch.eye."""

    def pose(p):
        m = torch.eye(3, dtype=p.dtype)
        m[0, 0] = m[1, 1] = p[2].cos()
        m[0, 1], m[1, 0] = -p[2].sin(), p[2].sin()
        m[:2, 2] = p[:2]
        return m

    poses = rand(4, 3)
    return F.vmap(pose)(poses), loop(pose, poses)


def case_accumulate_into_zeros_under_per_sample_grad(F):
    """Sum a series with += into torch.zeros and differentiate it for each sample."""

    def series(x):
        total = torch.zeros(3, dtype=x.dtype)
        for k in range(1, 4):
            total += torch.sin(k * x) / k
        return total.prod()

    xs = rand(4, 3)
    return F.vmap(F.grad(series))(xs), loop(lambda x: plain_grad(series, x), xs)


def case_earlier_view_sees_later_write(F):
    """Pad a field with ghost cells through views that were taken before it was filled."""

    def diffuse(u):
        padded = torch.zeros(6, dtype=u.dtype)
        left, middle, right = padded[:-2], padded[1:-1], padded[2:]
        middle.copy_(u)
        padded[0] = u[-1]
        return left - 2 * middle + right

    fields = rand(3, 4)
    return F.vmap(diffuse)(fields), loop(diffuse, fields)


def case_out_argument(F):
    """Map code that writes its results through out= into scratch tensors."""
    m, xs = rand(2, 3), rand(4, 3)

    def f(x):
        scratch = torch.empty(2, dtype=x.dtype)
        torch.mv(m, x, out=scratch)
        torch.tanh(scratch, out=scratch)
        return scratch

    return F.vmap(f)(xs), torch.tanh(xs @ m.T)


def case_tensor_constructor_from_mapped_scalars(F):
    """Build a small matrix with torch.tensor from numbers that differ in each lane."""

    def lens(focal, gap):
        return torch.tensor([[1 - gap / focal, gap], [-1 / focal, 1.0]], dtype=torch.float64)

    focals, gaps = rand(3).exp(), rand(3)
    return F.vmap(lens)(focals, gaps), loop(lens, focals, gaps)


# Values that reach Python, masks and indices


def case_guards_on_which_all_lanes_agree(F):
    """Map a function whose sanity checks read tensor values but pass in every lane."""

    def entropy(p):
        if torch.isnan(p).any() or not torch.allclose(p.sum(), p.new_ones(())):
            raise ValueError("not a distribution")
        support = (p > 0).sum().item()
        return -(p * p.log()).sum() / support

    ps = rand(4, 5).softmax(1)
    return F.vmap(entropy)(ps), loop(entropy, ps)


def case_diverging_branch_is_right_or_raises(F):
    """Branch on a value that differs between lanes; never be handed one branch for all."""

    def f(x):
        return x.exp() if x.sum() > 0 else -x

    xs = torch.tensor([[1.0, 2.0], [-3.0, 1.0], [0.5, 0.5]])
    mapped, want = F.vmap(f), loop(f, xs)
    try:
        return mapped(xs), want
    except (RuntimeError, ValueError):
        return want, want


def case_score_function_of_validated_distributions(F):
    """Get per-sample policy gradients through distributions that validate their arguments."""

    def log_prob(net, state, action, choice):
        out = net(state)
        move = torch.distributions.Normal(out[0], out[1].exp())
        pick = torch.distributions.Categorical(logits=out[2:])
        return move.log_prob(action) + pick.log_prob(choice)

    return per_sample_grads(F, mlp(3, 5), log_prob, rand(4, 3), rand(4), torch.tensor([0, 2, 1, 1]))


def case_lookup_by_mapped_scalar_index(F):
    """Read a shared table at a position that differs in each lane."""
    table, rows = rand(5, 3), torch.tensor([4, 0, 2, 2])
    return F.vmap(lambda i: table[i] * table[i - 1, 0])(rows), table[rows] * table[rows - 1, :1]


def case_fixed_length_window_at_mapped_start(F):
    """Cut a window of fixed length from each signal, starting at a different place."""

    def window(signal, start):
        return torch.narrow(signal, 0, start, 3)

    signals, starts = rand(3, 8), torch.tensor([5, 0, 2])
    return F.vmap(window)(signals, starts), loop(window, signals, starts)


def case_boolean_mask_with_equal_counts(F):
    """Select with a boolean mask that keeps the same number of entries in every lane."""

    def upper_half(x):
        return x[x > x.median()]

    xs = rand(4, 6)
    return F.vmap(upper_half)(xs), loop(upper_half, xs)


def case_masked_assignment_under_per_sample_jacobian(F):
    """Overwrite the negative entries by boolean indexing and take per-sample Jacobians."""

    def f(x):
        y = x.sin()
        y[x < 0] = 0.25
        return y.cumsum(0)

    xs = rand(3, 4)
    return F.vmap(F.jacrev(f))(xs), loop(lambda x: eager_jacobian(f, x), xs)


def case_one_hot_under_per_sample_grad(F):
    """Get per-sample gradients of a loss written with one_hot labels."""

    def brier(net, x, label):
        return (net(x).softmax(0) - nnf.one_hot(label, 4)).square().sum()

    return per_sample_grads(F, mlp(3, 4), brier, rand(5, 3), torch.tensor([3, 0, 1, 1, 2]))


def case_numpy_and_print_inside_grad(F):
    """Log values and compute a constant with NumPy in the middle of a loss."""
    x, seen = rand(5), []

    def loss(x):
        with contextlib.redirect_stdout(io.StringIO()):
            print(x, f"{x.sum():.3f}")
        seen.append(x.tolist())
        return (x**2).sum() / float(np.abs(x.detach().cpu().numpy()).max())

    return (F.grad(loss)(x), seen), (2 * x / x.abs().max(), [x.tolist()])


def case_data_attribute_as_stop_gradient(F):
    """Run old code that reads .data to stop gradients, for each sample."""
    xs = rand(3, 4)
    got = F.vmap(F.grad(lambda x: (x / x.data.norm()).sum()))(xs)
    return got, 1 / xs.norm(dim=1, keepdim=True).expand(3, 4)


def case_save_activation_captured_during_grad(F):
    """Copy and pickle an activation that a forward hook stored while grad was running."""
    net, x, kept = mlp(3, 4, 1), rand(3), []
    want = net[0](x).detach()
    net[0].register_forward_hook(lambda module, args, out: kept.append(out.detach()))
    g = F.grad(lambda x: net(x).sum())(x).detach()
    got = copy.deepcopy(kept[0]), pickle.loads(pickle.dumps(kept[0])), pickle.loads(pickle.dumps(g))
    return got, (want, want, plain_grad(lambda x: net(x).sum(), x))


# Plain autograd inside a transform


def case_autograd_grad_inside_vmap(F):
    """Map a force field that gets its forces from requires_grad_ and autograd.grad."""
    energy, positions = mlp(3, 4, 1), rand(4, 3)

    def force(r):
        r = r.detach().requires_grad_()
        return -torch.autograd.grad(energy(r).sum(), r)[0]

    return F.vmap(force)(positions), loop(force, positions)


def case_backward_on_local_leaf_inside_vmap(F):
    """Map a saliency routine that calls backward and reads .grad of its own leaf."""
    net, xs = mlp(3, 4, 2).requires_grad_(False), rand(4, 3)

    def saliency(x):
        leaf = x.clone().requires_grad_()
        net(leaf).max().backward()
        return leaf.grad.abs()

    return F.vmap(saliency)(xs), loop(saliency, xs)


def case_pinn_residual_with_autograd_inside_grad(F):
    """Differentiate a physics loss whose time derivative comes from autograd.grad."""
    net, times = mlp(1, 4, 1), rand(5, 1)

    def residual(net):
        t = times.clone().requires_grad_()
        u = net(t)
        (du,) = torch.autograd.grad(u.sum(), t, create_graph=True)
        return (du + u).square().mean()

    got = F.grad(lambda p: residual(lambda t: F.functional_call(net, p, t)))(weights(net))
    return got, module_grads(net, residual(net))


def case_vmap_over_backward_of_existing_graph(F):
    """Pull many cotangents back through a graph that was built before vmap was called."""
    net, x, rows = mlp(3, 4, 2), rand(3).requires_grad_(), rand(5, 2)
    y = net(x)
    got = F.vmap(lambda v: torch.autograd.grad(y, x, v, retain_graph=True)[0])(rows)
    return got, rows @ eager_jacobian(net, x)


# Arguments and results


def case_none_in_inputs_and_outputs(F):
    """Map over a batch with an absent field and return a result with an absent field."""
    xs = rand(3, 2)

    def f(batch):
        assert batch["mask"] is None
        return {"hidden": batch["x"].tanh(), "cache": None}

    return F.vmap(f)({"x": xs, "mask": None}), {"hidden": xs.tanh(), "cache": None}


def case_dataclass_of_parameters(F):
    """Keep parameters in a plain dataclass and get their gradients back in the same class."""

    @dataclasses.dataclass
    class Spring:
        stiffness: torch.Tensor
        rest: torch.Tensor

    k, r = rand(3), rand(3)
    g = F.grad(lambda s: (s.stiffness * s.rest**2).sum())(Spring(k, r))
    return (type(g) is Spring, g.stiffness, g.rest), (True, r**2, 2 * k * r)


def case_namedtuple_dims_and_keyword_arguments(F):
    """Map different axes of a namedtuple, in uneven chunks, with unmapped keyword arguments."""
    State = collections.namedtuple("State", "position velocity")
    p, v, wind = rand(5, 2), rand(2, 5), rand(2)

    def step(s, *, dt, wind):
        return State(s.position + dt * s.velocity, s.velocity + wind)

    mapped = F.vmap(step, in_dims=(State(0, 1),), out_dims=State(-1, 0), chunk_size=2)
    return mapped(State(p, v), dt=0.1, wind=wind), State(p.T + 0.1 * v, v.T + wind)


def case_per_sample_grads_of_empty_batch(F):
    """Survive the empty batch that Poisson sampling sometimes draws."""
    net = nn.Sequential(nn.Conv1d(2, 3, 2), nn.Flatten(), nn.Linear(9, 1)).double()
    params = weights(net)
    grad = F.grad(lambda p, x: F.functional_call(net, p, x[None]).sum())
    got = F.vmap(grad, (None, 0))(params, rand(0, 2, 4))
    return got, {name: p.new_zeros(0, *p.shape) for name, p in params.items()}


def case_jacfwd_of_complex_valued_function(F):
    """Differentiate a complex amplitude with respect to real phases."""
    phases = rand(3)
    return F.jacfwd(lambda t: torch.exp(1j * t))(phases), (1j * torch.exp(1j * phases)).diag()


def case_channels_last_inside_vmap(F):
    """Map a layer that checks for and converts to the channels-last layout."""
    kernel, clips = rand(2, 3, 2, 2), rand(3, 2, 3, 4, 4)

    def conv(x):
        if not x.is_contiguous(memory_format=torch.channels_last):
            x = x.contiguous(memory_format=torch.channels_last)
        return nnf.conv2d(x, kernel)

    return F.vmap(conv)(clips), loop(conv, clips)


def case_grad_through_constant_sparse_matrix(F):
    """Differentiate a graph energy whose adjacency matrix is stored in CSR form."""
    dense, x = rand(4, 4).relu(), rand(4, 2)
    adjacency = dense.to_sparse_csr()
    return F.grad(lambda x: (adjacency @ x).square().sum())(x), 2 * dense.T @ dense @ x


# Randomness


def case_dropout_differs_between_lanes(F):
    """Give each sample its own dropout mask, and use that same mask in its gradient."""
    xs = rand(4, 64)

    def f(x):
        y = nnf.dropout(x, 0.5)
        return y.sum(), y

    g, y = F.vmap(F.grad(f, has_aux=True), randomness="different")(xs)
    kept = y != 0
    return (g, y, len(kept.unique(dim=0))), (2.0 * kept.double(), 2 * xs * kept, 4)


def case_rsample_differs_between_lanes(F):
    """Draw independent reparameterized samples around a different mean in each lane."""
    means = 10 * rand(3, 1)

    def draw(mean):
        return torch.distributions.Normal(mean, 1.0, validate_args=False).rsample((2000,))[:, 0]

    noise = F.vmap(draw, randomness="different")(means) - means
    standard = (noise @ noise.T / 2000 - torch.eye(3)).abs().max() < 0.2
    return standard, torch.tensor(True)


def case_same_noise_from_explicit_generator(F):
    """Share one draw from a seeded generator between all lanes, across chunks."""
    xs, generator = rand(5, 3), torch.Generator(rand(1).device).manual_seed(7)

    def jitter(x):
        return x + torch.randn(3, generator=generator, dtype=x.dtype)

    got = F.vmap(jitter, randomness="same", chunk_size=2)(xs)
    generator.manual_seed(7)
    return got, jitter(xs)


# Ambient modes, failures and threads


def case_derivatives_under_inference_mode(F):
    """Compute forces from a frozen potential inside an inference-mode simulation loop."""
    net, x, v = mlp(3, 4, 1).requires_grad_(False), rand(3), rand(3)
    want = plain_grad(lambda x: net(x).sum(), x)
    with torch.inference_mode():
        y = x * 1
        got = F.grad(lambda x: net(x).sum())(y), F.jvp(net, (y,), (v,))[1], F.jacrev(net)(y)
    return got, (want, (want @ v)[None], want[None])


def case_vmap_of_linear_under_autocast(F):
    """Get the same reduced precision from a mapped layer as from calling it in a loop."""
    layer, xs = nn.Linear(4, 3), torch.randn(5, 2, 4)
    with torch.autocast(xs.device.type, dtype=torch.bfloat16):
        return F.vmap(layer)(xs), loop(layer, xs)


def case_interrupt_leaves_no_state_behind(F):
    """Interrupt nested transforms, as in a notebook, and carry on with the same model."""
    net, xs = mlp(3, 2), rand(4, 3)
    before = list(net.parameters())

    def interrupt(module, args, out):
        raise KeyboardInterrupt

    hook = net.register_forward_hook(interrupt)
    with torch.no_grad(), contextlib.suppress(KeyboardInterrupt):
        F.vmap(F.hessian(lambda p, x: F.functional_call(net, p, x).sum()), (None, 0))(
            weights(net), xs
        )
    hook.remove()
    restored = all(a is b for a, b in zip(before, net.parameters(), strict=False))
    clean = type(torch.rand(2)) is torch.Tensor and torch.is_grad_enabled()
    got, want = per_sample_grads(F, net, lambda net, x: net(x).square().sum(), xs)
    return (restored, clean, got), (True, True, want)


def case_jvp_in_two_threads_at_once(F):
    """Serve two overlapping forward-mode requests, the first of which finishes first."""
    x, v = rand(3), rand(3)
    first_in, second_in, first_out = threading.Event(), threading.Event(), threading.Event()

    def request(entered, resume):
        def f(x):
            y = x.sin()
            entered.set()
            resume.wait(5)
            return y * x

        return F.jvp(f, (x,), (v,))[1]

    with ThreadPoolExecutor(2) as pool:
        first = pool.submit(request, first_in, second_in)
        first.add_done_callback(lambda _: first_out.set())
        first_in.wait(5)
        second = pool.submit(request, second_in, first_out)
        second.add_done_callback(lambda _: second_in.set())
    return [first.result(), second.result()], [(x.cos() * x + x.sin()) * v] * 2


# Derivative formulas


def case_jacfwd_through_image_warp(F):
    """Get the Jacobian of a warped image with respect to its six affine parameters."""
    image, theta = rand(1, 1, 5, 5), (0.7 * torch.eye(2, 3) + 0.1 * rand(2, 3))[None]

    def warp(theta):
        grid = nnf.affine_grid(theta, (1, 1, 3, 3), align_corners=False)
        return nnf.grid_sample(image, grid, align_corners=False)

    return F.jacfwd(warp)(theta), eager_jacobian(warp, theta)


def case_forward_over_forward_layer_norm(F):
    """Get a Hessian through layer normalization using forward mode twice."""
    x, c = rand(4), rand(4)

    def by_hand(x):
        return (x - x.mean()) / (x.var(correction=0) + 1e-5).sqrt() @ c

    return F.jacfwd(F.jacfwd(lambda x: nnf.layer_norm(x, (4,)) @ c))(x), eager_hessian(by_hand, x)


def case_forward_over_forward_log_determinant(F):
    """Get the curvature of a log-determinant along a line, as wavefunction codes do."""
    a, v = rand(3, 3) + 3 * torch.eye(3), rand(3, 3)

    def slope(a):
        return F.jvp(lambda a: torch.linalg.slogdet(a)[1], (a,), (v,))[1]

    step = a.inverse() @ v
    return F.jvp(slope, (a,), (v,)), (step.trace(), -(step @ step).trace())


def case_hessian_of_determinant_at_identity(F):
    """Get the stiffness of a volume term at the undeformed state."""
    eye = torch.eye(3, dtype=torch.float64)
    want = torch.einsum("ij,kl->ijkl", eye, eye) - torch.einsum("il,kj->ijkl", eye, eye)
    return F.hessian(torch.linalg.det)(eye), want


# Programs with no right answer


def refusal_ragged_result(F):
    """Return a different number of entries from each lane."""
    F.vmap(lambda x: x[x > 0])(torch.tensor([[1.0, -1.0, 2.0], [-1.0, -2.0, 3.0]]))


def refusal_write_lanes_into_captured_tensor(F):
    """Store a different value from each lane in one tensor made outside the function."""
    latest = torch.zeros(3, dtype=torch.float64)
    F.vmap(lambda x: latest.copy_(x) * 2)(rand(3, 3))


def refusal_batch_norm_statistics_shared_by_lanes(F):
    """Update one set of running statistics from every lane at once."""
    F.vmap(nn.BatchNorm1d(2).double())(rand(3, 4, 2))


def refusal_random_draw_without_randomness_flag(F):
    """Draw random numbers without saying whether the lanes share them."""
    F.vmap(lambda x: nnf.dropout(x, 0.5))(rand(3, 4))
