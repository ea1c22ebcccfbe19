"""Programs with ragged intermediates and dense results. Each takes a vector of six numbers."""

import torch
from torch.nn import functional as nnf

_seeded = torch.Generator().manual_seed(0)
_W = torch.randn(3, 3, generator=_seeded, dtype=torch.float64, device="cpu")


def weight(x):
    """A matrix that depends on the example, so that its gradient is checked too."""
    return _W.to(x) * x[:3].cos()


def rows(x):
    return torch.stack([x, x.sin(), x.flip(0) * x], 1)


def kept(x):
    return rows(x)[x > 0]


def labels(x):
    return (x.detach().abs() * 7).long() % 3


def some(x):
    """At least two elements."""
    return x[(x > 0) | (torch.arange(6) < 2)]


def written(x, write):
    y = rows(x) * 1
    write(y)
    return y


def routed(x):
    tokens = rows(x)
    share, choice = (tokens @ weight(x)).softmax(-1).max(-1)
    mixed = torch.zeros_like(tokens)
    for expert in range(3):
        (chosen,) = torch.where(choice == expert)
        hidden = nnf.linear(tokens[chosen], weight(x) + expert, x[3:]).tanh()
        mixed.index_add_(0, chosen, hidden * share[chosen, None])
    return mixed


def neighbours(x):
    r = rows(x)
    i, j = ((r[:, None] - r).detach().norm(dim=-1) < 1.5).triu(1).nonzero(as_tuple=True)
    d = (r[i] - r[j]).norm(dim=-1)
    return x.new_zeros(6).index_add(0, i, (x[0] / d).square() - d.log())


def attention(x):
    h = kept(x)
    return ((h @ h.T).softmax(-1) @ h).sum(0)


def through_views(x):
    h = kept(x)
    first, rest, flat = h[:, 0], h[:-1], h.t()[1:].clone().flatten()
    rest *= 2
    first += 1
    h[-2:] -= x[0]
    return h.sum(0) + rest.sum(0) + flat.cumsum(0).sum()


def through_a_flat_view(x):
    h = rows(x).t()[:, x > 0].contiguous()
    flat = h.view(-1)
    flat[1:] *= 2
    before = h.sum(1)
    h += 1
    return before + flat.cumsum(0).sum()


def through_a_prefix(x):
    y = x * 1
    prefix = y[: (x > 0).sum()]
    prefix.mul_(3)
    y += 1
    return y + prefix.square().sum()


def to_copies(x):
    y, n = torch.cat([rows(x), rows(x)]), (x > 0).sum() + 3
    for copy in y[:n:2].contiguous(), y[:, :2][:n].reshape(-1), y.T[:, :n][1:].contiguous():
        copy *= 2
    y[:n].reshape(-1).add_(x[0])
    y.T.contiguous()[:, :n].T[-1].contiguous().zero_()
    return y


def through_a_diagonal(x):
    pairs = x[x > 0][:, None] - x[x > 0]
    pairs.diagonal().fill_(1)
    return pairs.reciprocal().square().tanh().sum()


def in_place(x):
    h = kept(x)
    h.mul_(x[:3]).add_(x[x > 0, None]).neg_()
    h[h > 1] = 0.5
    h[:, 1] = x[x > 0].log()
    return h.sum(0)


def after_a_write(x):
    h = kept(x)
    h[:, 0].data.add_(1)
    return h.sum(0)


def ctc(x):
    scores = torch.cat([rows(x), rows(x).cos()]).log_softmax(-1)[:, None]
    targets = (labels(x) % 2 + 1).masked_select(x > 0)
    return nnf.ctc_loss(scores, targets, torch.tensor([12]), (x > 0).sum()[None])


SELECTIONS = {
    "a mask": lambda x: x[x > 0].log().sum(),
    "masked_select": lambda x: torch.masked_select(rows(x), x[:, None] > 0).exp().sum(),
    "nonzero": lambda x: (rows(x) > 0).nonzero().sum(0) * x[0],
    "where": lambda x: rows(x)[torch.where(rows(x) > 0)].sqrt().sum(),
    "argwhere": lambda x: x[torch.argwhere(x > 0).squeeze(1)].reciprocal().sum(),
    "a mask of columns": lambda x: rows(x).t()[:, x > 0].sum(1),
    "a mask and a number": lambda x: rows(x)[x > 0, 1].sum() + rows(x)[None, x > 0, ..., :2].sum(),
    "a mask and a position": lambda x: rows(x)[x > 0, x[:3].argmax()].sum(),
    "a mask of a selection": lambda x: kept(x)[kept(x) > 0.3].log().sum(),
    "one mask twice": lambda x: (x[x > 0] / rows(x)[x > 0, 1]).sum(),
    "equal counts": lambda x: (
        x[x > 0] * torch.cat([x, -x.abs()]).flip(0)[torch.cat([x > 0, x > 9])]
    ).sum(),
    "a truth": lambda x: x[x[0] > 0].sum() + rows(x)[:, x[1] > 0].sum(),
    "a prefix": lambda x: x[: (x > 0).sum()].square().sum(),
    "a window": lambda x: rows(x)[x.argmin() : x.argmax() : 2, 1:].cumsum(0).sum(0),
    "a routed layer": routed,
    "a neighbour list": neighbours,
}
ARITHMETIC = {
    "a broadcast weight": lambda x: (x[x > 0].log()[:, None] / x[:3] * x[4]).sum(0),
    "a pole in the padding": lambda x: (x[5] / (x[x > 0] - 1)).sum(),
    "integer division": lambda x: (
        (12 // (x > 0).nonzero().add(1).mul(x[x > 0, None] != 1)).sum() * x
    ),
    "a choice": lambda x: torch.where(kept(x) > 0.5, kept(x), x[0]).sum(0),
    "masked_fill": lambda x: kept(x).masked_fill(kept(x) < 0, x[0]).clamp(max=x[1].abs()).sum(0),
    "activations": lambda x: (nnf.gelu(kept(x)) + nnf.logsigmoid(kept(x)) * nnf.silu(kept(x))).sum(
        0
    ),
    "likes": lambda x: (torch.ones_like(kept(x)) + kept(x).new_ones(3) * x[0]).sum(0),
    "casts": lambda x: kept(x).double().type_as(x).to(x).contiguous().clone().sum(0),
    "all pairs": lambda x: (x[x > 0][:, None] - x[x < 0]).reciprocal().tanh().sum(),
    "cross": lambda x: torch.linalg.cross(kept(x), x[None, :3]).sum(0),
    "in place": in_place,
}
PRODUCTS = {
    "linear": lambda x: nnf.linear(kept(x) / (x[x > 0, None] - 1), weight(x), x[3:]).sum(0),
    "addmm": lambda x: torch.addmm(x[3:], kept(x), weight(x)).sum(0),
    "gram": lambda x: kept(x).T @ (kept(x) / x[x > 0, None]),
    "dot": lambda x: torch.dot(x[x > 0], x[x > 0].log()) + (kept(x) @ x[:3]).sum(),
    "batched": lambda x: (kept(x)[:, None] @ weight(x) @ kept(x)[:, :, None]).sum(),
    "einsum": lambda x: torch.einsum("ni,ij,n...->j...", kept(x), weight(x), kept(x)),
    "outer": lambda x: (
        torch.outer(x[x > 0], x[:2]).sum(0) + torch.einsum("i,j", x[x > 0], x[x < 0]).sum()
    ),
    "attention": attention,
    "layer_norm": lambda x: nnf.layer_norm(kept(x), (3,), x[:3], x[3:]).square().sum(0),
    "rms_norm": lambda x: nnf.rms_norm(kept(x), (3,), x[:3], 1e-3).sum(0),
    "normalize": lambda x: (
        nnf.normalize(kept(x), dim=-1).sum(0) + nnf.normalize(kept(x), dim=0).sum(0)
    ),
    "embedding": lambda x: nnf.embedding(labels(x)[x > 0], weight(x)).sum(0),
    "one_hot": lambda x: nnf.one_hot(labels(x)[x > 0], 3).sum(0) * x[0],
}
REDUCTIONS = {
    "mean": lambda x: kept(x).mean(0).nan_to_num() + kept(x).mean().nan_to_num(),
    "along rows": lambda x: (kept(x).mean(1) * kept(x).max(1).values * kept(x).var(1)).sum(),
    "sorted rows": lambda x: kept(x).sort().values.cumsum(1).topk(2).values.flip(1).sum(0),
    "var": lambda x: some(x).var() + some(x).std(unbiased=False),
    "extremes": lambda x: (
        some(x).max() * some(x).amin(0) + some(x).argmin() + some(x).max(0).values
    ),
    "prod": lambda x: kept(x).prod(0) + x[x < 0].prod(),
    "truths": lambda x: (
        x * (x[x > 0] > 1).any() + (x[x > 0] > 0.5).all() + x[x > 0].count_nonzero()
    ),
    "logsumexp": lambda x: kept(x).logsumexp(0).exp(),
    "norms": lambda x: kept(x).norm() + torch.linalg.norm(x[x > 0], 1),
    "softmax": lambda x: (kept(x).softmax(0) * kept(x).log_softmax(0)).sum(0),
    "a write after a zeroed result": after_a_write,
    "cumsum": lambda x: x[x > 0].cumsum(0).log().sum(),
}
LOSSES = {
    "ctc": ctc,
    "cross_entropy": lambda x: nnf.cross_entropy(kept(x), labels(x)[x > 0], reduction="sum"),
    "smoothed": lambda x: nnf.cross_entropy(
        rows(x)[x > x.min() / 2], labels(x)[x > x.min() / 2], label_smoothing=0.1
    ),
    "nll": lambda x: nnf.nll_loss(kept(x), labels(x)[x > 0], reduction="none").exp().sum(),
    "mse": lambda x: nnf.mse_loss(some(x), some(x).sin()) + nnf.l1_loss(some(x), some(x).cos()),
    "huber": lambda x: nnf.smooth_l1_loss(kept(x), kept(x).cos(), reduction="sum"),
    "bce": lambda x: nnf.binary_cross_entropy(
        (-x[x > 0]).exp(), (x > 1)[x > 0].to(x), reduction="sum"
    ),
    "logits": lambda x: nnf.binary_cross_entropy_with_logits(some(x), some(x).sigmoid().detach()),
}
SHAPES = {
    "reshape": lambda x: kept(x).reshape(-1).view(-1, 1, 3)[None].reshape(-1, 3).sum(0),
    "flatten": lambda x: kept(x).T.flatten().cumsum(0).sum(),
    "view_as": lambda x: (kept(x).flatten().exp().view_as(kept(x)) * kept(x)).sum(0),
    "ends": lambda x: some(x)[0] * some(x)[-1] + some(x)[:2] + some(x)[x[:2].argmax()],
    "differences": lambda x: (x[x > 0][1:] - x[x > 0][:-1]).reciprocal().tanh().sum(),
    "unbind": lambda x: torch.stack(kept(x).unbind(1)[::-1] + kept(x).chunk(3, 1)[0].unbind(1)).sum(
        1
    ),
    "cat": lambda x: torch.cat([x[x > 0], x[:2], x[x < -1]]).cumsum(0).sum(),
    "cat to a whole": lambda x: torch.cat([x[x > 0], x[x <= 0]]),
    "cat of columns": lambda x: torch.cat([kept(x), x[x > 0, None].log()], -1).sum(0),
    "expand_as": lambda x: (x[:3].expand_as(kept(x)) / x[x > 0, None].log()).tanh().sum(0),
    "even sizes": lambda x: kept(x).sum() * kept(x).shape[-1] * kept(x).size(1) * kept(x).dim(),
    "writes to copies": to_copies,
    "writes through views": through_views,
    "writes through a flat view": through_a_flat_view,
    "writes through a prefix": through_a_prefix,
}
SCATTERS = {
    "assignment": lambda x: written(x, lambda y: y.__setitem__(x > 0, kept(x).exp())),
    "augmented": lambda x: written(
        x, lambda y: y.__setitem__((x > 0, 1), y[x > 0, 1] + x[x > 0].log())
    ),
    "by positions": lambda x: written(x, lambda y: y.__setitem__(torch.where(x > 0), x[:3])),
    "a number": lambda x: written(x, lambda y: y.__setitem__(torch.where(rows(x) > 0), 2.0)),
    "to a prefix": lambda x: written(x, lambda y: y.__setitem__(slice((x > 0).sum()), kept(x))),
    "accumulate": lambda x: x.index_put((labels(x)[x > 0] - 2,), x[x > 0].log(), accumulate=True),
    "scatter_add": lambda x: x.scatter_add(0, labels(x)[x > 0], x[x > 0].log()),
    "scatter": lambda x: rows(x).scatter(0, (x > 0).nonzero().expand(-1, 3), kept(x).exp()),
    "scatter_reduce": lambda x: x.scatter_reduce(
        0, labels(x)[x > 0], x[x > 0].log(), "mean", include_self=False
    ),
    "index_copy": lambda x: rows(x).index_copy(0, (x > 0).nonzero()[:, 0], kept(x).cos()),
    "index_fill": lambda x: x.index_fill(0, (x > 0).nonzero().flatten(), 3.0),
    "masked_scatter": lambda x: x.masked_scatter(x > 0, x[x > 0].log()),
    "gather": lambda x: (
        kept(x).gather(1, labels(x)[x > 0, None]).sum() + x.gather(0, labels(x)[x > 0]).sum()
    ),
    "index_select": lambda x: rows(x).index_select(0, labels(x)[x > 0]).sum(0),
    "into a selection": lambda x: (
        some(x)[labels(x) - 2].sum() + some(x).index_add(0, labels(x) % 2, x).square().sum()
    ),
}
_KINDS = SELECTIONS, ARITHMETIC, PRODUCTS, REDUCTIONS, LOSSES, SHAPES, SCATTERS
WITH_RULES = {name: f for kind in _KINDS for name, f in kind.items()}
assert len(WITH_RULES) == sum(map(len, _KINDS))
LOOPED = {
    "diagonal": lambda x: (x[x > 0][:, None] * x[x > 0].cos()).diagonal().cumsum(0).sum(),
    "a write through a diagonal": through_a_diagonal,
    "windows": lambda x: some(x).unfold(0, 2, 1).prod(1).sum(),
    "median": lambda x: some(x).median(),
    "sort": lambda x: x[x > 0].sort().values.cumsum(0).sum(),
    "flip": lambda x: (kept(x).flip(0) * kept(x)).sum(0),
    "cholesky": lambda x: torch.linalg.cholesky(kept(x) @ kept(x).T + torch.diag(x[x > 0])).sum(),
    "cumprod in place": lambda x: x[x > 0].cumprod_(0).sum(),
    "a count of 1 broadcasts": lambda x: (
        x[x > 0] * x[(x > 0) & ((x[0] < 0) | (x == x.max()))]
    ).sum(),
    "bincount": lambda x: labels(x)[x > 0].bincount(minlength=3) * x[0],
    "ties with the padding": lambda x: (some(x) - torch.inf).amax().exp() + x,
}
