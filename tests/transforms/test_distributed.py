"""Models of torch.distributed on two gloo ranks, against one process.

Run as a script, this file is one rank. It runs every check, and notes how each has ended.
"""

import copy
import datetime
import json
import subprocess
import sys
import traceback
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed import _functional_collectives as functional
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.distributed.tensor import DTensor, Replicate, Shard, distribute_tensor
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
from torch.nn.parallel import DistributedDataParallel
from torch.testing import assert_close
from torch.utils._pytree import tree_map_only
from torch.utils.checkpoint import checkpoint

import layerstack as ls
from layerstack import functional_call, grad, jit, jvp, psum, vmap
from tests.nestings import mlp
from tests.oracles import loop, plain_grad, rand
from tests.transforms.test_mesh import ENVIRONMENT

pytestmark = pytest.mark.slow
CHECKS = {}


def check(fn):
    return CHECKS.setdefault(fn.__name__, fn)


def whole(tree):
    return tree_map_only(DTensor, lambda x: x.full_tensor(), tree)


def weights(model):
    return {name: p.detach() for name, p in model.named_parameters()}


def grads_of(model):
    return whole({name: p.grad for name, p in model.named_parameters()})


def loss_of(model):
    return lambda params, x: functional_call(model, params, x).sin().sum()


def gradient(model, loss):
    names, params = zip(*model.named_parameters(), strict=True)
    grads = torch.autograd.grad(loss, params, materialize_grads=True)
    return dict(zip(names, grads, strict=True))


def per_sample(model, xs):
    return loop(lambda x: gradient(model, model(x).sin().sum()), xs)


def sharded(reference, mesh, **options):
    model = copy.deepcopy(reference)
    fully_shard(model[0], mesh=mesh, **options)
    return fully_shard(model, mesh=mesh, **options)


def clipped(grads):
    norm = torch.stack([g.norm() for g in grads.values()]).norm()
    return {name: g * (0.5 / norm).clamp(max=1) for name, g in grads.items()}


@check
def collectives_under_vmap(mesh, rank):
    def in_place(x):
        total, first, part = x.clone(), x.clone() if rank else torch.zeros_like(x), x.new_empty(1)
        dist.all_reduce(total, async_op=True).wait()
        dist.broadcast(first, 1)
        rows, joined = [torch.zeros(2, dtype=x.dtype) for _ in "ab"], x.new_empty(4)
        dist.all_gather(rows, x)
        dist.all_gather_into_tensor(joined, x)
        dist.reduce_scatter_tensor(part, x)
        dist.all_to_all_single(swapped := torch.empty_like(x), x)
        dist.all_reduce(largest := x.max(), dist.ReduceOp.MAX)
        blank = x.clone() if rank else torch.zeros(2, dtype=x.dtype)
        dist.broadcast(blank, 1)
        return total, first, rows, joined, part, swapped, largest, blank

    def pure(x):
        total = functional.all_reduce(x.sum(), "sum", mesh)
        return functional.all_gather_tensor(x, 0, mesh) * total

    xs = rand(2, 3, 4, 2)[rank]
    for f in (in_place, pure):
        want = loop(lambda rows: loop(f, rows), xs)  # noqa: B023
        assert_close(vmap(f)(xs[0]), tree_map_only(torch.Tensor, lambda y: y[0], want))
        assert_close(jit(vmap(vmap(f, 1), 2))(xs.permute(2, 1, 0)), want)
    total = lambda x: functional.all_reduce(x.sin(), "sum", mesh).square().sum()  # noqa: E731
    if torch.__version__ >= "2.12":  # It has no derivative before.
        assert_close(vmap(grad(total))(xs[0]), loop(lambda x: plain_grad(total, x), xs[0]))
    with pytest.raises(ls.UnsupportedError, match=r"\[2, 3\]"):
        vmap(in_place)(xs[0, : 2 + rank])


@check
def replicated_model_on_every_step(mesh, rank):
    for options in ({}, {"find_unused_parameters": True}, {"gradient_as_bucket_view": True}):
        reference = mlp(3, 4, 2)
        reference.register_buffer("scale", torch.ones(()))
        if options.get("find_unused_parameters"):
            reference.unused = nn.Parameter(rand(2))
        model = DistributedDataParallel(copy.deepcopy(reference), **options)
        programs = [
            lambda m, x: sum(jvp(m, (x,), (x,))).square().sum(),
            lambda m, x: vmap(m)(x).square().sum(),
            lambda m, x: sum(y.square().sum() for y in ls.grad_and_value(lambda x: m(x).sum())(x)),
        ]
        for program in programs:
            for run in (program, program, *[jit(program)] * 3):
                xs = rand(2, 5, 3)
                model.zero_grad()
                run(model, xs[rank]).backward()
                want = gradient(reference, sum(program(reference, x) for x in xs) / 2)
                got = {name: g for name, g in grads_of(model.module).items() if name != "unused"}
                assert_close(got, {name: want[name] for name in got})
        got = vmap(grad(loss_of(model)), (None, 0))(weights(model), xs[rank])
        assert_close(list(got.values()), list(per_sample(reference, xs[rank]).values()))


@check
def gradients_of_a_sharded_model(mesh, rank):
    reference, xs = mlp(3, 5, 2), rand(2, 4, 3)
    model = sharded(reference, mesh)
    mean = gradient(reference, reference(xs).sin().sum() / 2)
    for _ in range(2):  # Before and after a step of FSDP's own.
        model.zero_grad()
        got = jit(grad(loss_of(model)))(weights(model), xs[rank])
        assert got["0.weight"].placements == (Shard(0),)
        assert_close(whole(got), mean)
        vmap(model)(xs[rank]).sin().sum().backward()
        assert_close(grads_of(model), mean)
        model.zero_grad()
        model(xs[rank]).sin().sum().backward()
        assert_close(grads_of(model), mean)
    model.zero_grad()
    model(xs[rank])  # The root is left unsharded.
    slope = lambda m, x: jvp(m, (x,), (x,))[1].square().sum() / 2  # noqa: E731
    (2 * slope(model, xs[rank])).backward()
    model.reshard()
    want = gradient(reference, slope(reference, xs))
    assert_close(grads_of(model)["0.weight"], want["0.weight"])
    assert_close(grads_of(model)["2.weight"], want["2.weight"])
    hvp = lambda m: jvp(lambda p: grad(loss_of(m))(p, xs[0]), (weights(m),), (weights(m),))[1]  # noqa: E731
    assert_close(whole(hvp(model)), hvp(reference))
    recomputed = lambda x: checkpoint(model, x, use_reentrant=False).sin().sum()  # noqa: E731
    assert_close(grad(recomputed)(xs[0]), plain_grad(lambda x: reference(x).sin().sum(), xs[0]))


@check
def per_sample_gradients_of_a_sharded_model(mesh, rank):
    reference, xs = mlp(3, 5, 2), rand(2, 4, 3)
    model = sharded(reference, mesh)
    each = [per_sample(reference, x) for x in xs]
    mapped = vmap(grad(loss_of(model)), (None, 0))
    assert_close(whole(mapped(weights(model), xs[0])), each[0])
    mean = {name: (g + each[1][name]) / 2 for name, g in each[0].items()}
    assert_close(whole(mapped(weights(model), xs[rank])), mean)
    assert_close(mapped(whole(weights(model)), xs[rank]), each[rank])
    own = vmap(grad(loss_of(model)), (None, 0), mesh=mesh)(weights(model), xs[rank])
    assert_close(own, each[rank])


@check
def a_private_step_of_a_sharded_model(mesh, rank):
    reference, xs = mlp(3, 5, 2), rand(7, 3)
    model = sharded(reference, mesh)
    want = loop(lambda x: clipped(gradient(reference, reference(x).sin().sum())), xs)
    want = {name: g.sum(0) for name, g in want.items()}

    def step(params, x):
        return psum(clipped(grad(loss_of(model))(params, x)), "batch")

    over = vmap(step, (None, 0), None, axis_name="batch", mesh=mesh)
    assert_close(over(weights(model), xs.tensor_split([3])[rank]), want)
    same = vmap(lambda x: clipped(grad(loss_of(model))(weights(model), x)))(xs)
    assert_close(whole({name: g.sum(0) for name, g in same.items()}), want)


@check
def mixed_precision_and_tied_weights(mesh, rank):
    reference, x = mlp(3, 3, 3).float(), torch.randn(4, 3)
    reference[2].weight = reference[0].weight
    policy = MixedPrecisionPolicy(torch.bfloat16, torch.float32, torch.float32)
    model = fully_shard(copy.deepcopy(reference), mesh=mesh, mp_policy=policy)
    got = grad(loss_of(model))(weights(model), x)
    model(x).sin().sum().backward()
    assert_close(whole(got), grads_of(model), rtol=0.02, atol=0.02)


@check
def tensor_parallelism(mesh, rank):
    reference, xs = mlp(3, 4, 2), rand(5, 2, 3)
    plan = {"0": ColwiseParallel(), "2": RowwiseParallel()}
    grid = init_device_mesh("cpu", (1, 2), mesh_dim_names=("dp", "tp"))
    both = parallelize_module(copy.deepcopy(reference), grid["tp"], plan)
    for model in (
        parallelize_module(copy.deepcopy(reference), mesh, plan),
        fully_shard(both, mesh=grid["dp"]),
    ):
        programs = [
            lambda m: vmap(m, 1)(xs),
            lambda m: ls.functionalize(m)(xs),
            lambda m: grad(loss_of(m))(weights(m), xs),
            lambda m: jit(vmap(grad(loss_of(m)), (None, 0)))(weights(m), xs),
            lambda m: grad(lambda p: vmap(loss_of(m), (None, 0))(p, xs).sum())(weights(m)),
            lambda m: ls.jacrev(m)(xs[0]),
            lambda m: ls.jacfwd(m)(xs[0]),
            lambda m: ls.hessian(lambda x: m(x).sin().sum())(xs[0]),
            lambda m: jvp(lambda p: grad(loss_of(m))(p, xs), (weights(m),), (weights(m),))[1],
        ]
        for program in programs:
            assert_close(whole(program(model)), program(reference))


@check
def a_parallel_embedding(mesh, rank):
    reference = nn.Sequential(nn.Embedding(6, 4), nn.LayerNorm(4)).double()
    plan = {"0": RowwiseParallel(input_layouts=Replicate())}
    model, tokens = (
        parallelize_module(copy.deepcopy(reference), mesh, plan),
        torch.randint(6, (3, 4)),
    )
    got = vmap(grad(loss_of(model)), (None, 0))(weights(model), tokens)
    assert_close(whole(got), per_sample(reference, tokens))


@check
def distributed_tensors(mesh, rank):
    w, xs = rand(4, 3), rand(6, 4)
    columns = distribute_tensor(w, mesh, [Shard(1)])
    rows, shared = (distribute_tensor(xs, mesh, [each]) for each in (Shard(0), Replicate()))
    loss = lambda w, x: (x @ w).sin().sum()  # noqa: E731
    assert_close(whole(grad(loss)(columns, shared)), grad(loss)(w, xs))
    if torch.__version__ < "2.12":  # Its DTensor has no rule for squeezing several dims.
        return
    for batch in (rows, shared):
        got = vmap(grad(loss), (None, 0))(columns, batch)
        assert_close(whole(got), vmap(grad(loss), (None, 0))(w, xs))

    def local(row):
        assert isinstance(row, DTensor) and row.placements == (Shard(0),)
        return row.to_local().sum(), row.full_tensor()

    got = vmap(local, 1)(rows)
    assert_close(got, (xs.chunk(2)[rank].sum(0), xs.T))
    jacobian = lambda w, x: ls.jacrev(lambda w: (x @ w).sin())(w)  # noqa: E731
    assert_close(whole(jacobian(columns, shared)), jacobian(w, xs))
    jacobian = lambda w, x: ls.jacfwd(lambda w: (x @ w).sin())(w)  # noqa: E731
    assert_close(whole(jacobian(columns, shared)), jacobian(w, xs))


@check
def a_mesh_replays_under_jit(mesh, rank):
    model = sharded(reference := mlp(3, 5, 2), mesh)

    def noisy_sum(params, x):
        total = psum(clipped(grad(loss_of(model))(params, x)), "batch")
        noise = torch.randn((), dtype=x.dtype)
        return {name: g + noise for name, g in total.items()}, ls.pmean(x, "batch"), noise

    def inside(params, xs):
        return vmap(noisy_sum, (None, 0), None, "same", axis_name="batch", mesh=mesh)(params, xs)

    def outside(params, xs):
        each = vmap(grad(loss_of(model)), (None, 0), mesh=mesh)(params, xs)
        return {name: g.square().sum() for name, g in each.items()}

    for step in (inside, outside):
        fast = jit(step)
        # One rank meets a new size while the other replays.
        for count in (3, 3, 0 if rank else 3, 3):
            xs, seed = rand(2, 4, 3)[rank, :count], int(torch.randint(99, ()))
            params = {name: rand(*p.shape) for name, p in weights(reference).items()}
            torch.manual_seed(seed)
            want = step(params, xs)
            torch.manual_seed(seed)
            assert_close(fast(params, xs), want)
        # No kernel makes a gradient for each example of the 50 x 40 weight.
        fast = jit(lambda *args, step=step: step(*args))
        params["0.weight"], params["0.bias"], params["2.weight"] = (
            rand(50, 40),
            rand(50),
            rand(2, 50),
        )
        xs = rand(7, 40)
        for _ in range(2):
            fast(params, xs)
        misses = ls.replay_stats().misses
        with torch.profiler.profile(profile_memory=True) as profile:
            fast(params, xs)
        largest = max(event.self_cpu_memory_usage for event in profile.events())
        assert ls.replay_stats().misses == misses, ls.replay_stats()
        assert 0 < largest < 7 * 50 * 40 * 8


def run_rank(rank, folder):
    wait = datetime.timedelta(seconds=20)
    dist.init_process_group("gloo", f"file://{folder}/store", wait, world_size=2, rank=rank)
    mesh, outcomes = init_device_mesh("cpu", (2,)), {}
    for name, fn in CHECKS.items():
        torch.manual_seed(0)
        try:
            outcomes[name] = fn(mesh, rank)
        except (Exception, pytest.fail.Exception):
            outcomes[name] = traceback.format_exc()
        Path(folder, f"{rank}.json").write_text(json.dumps(outcomes))
    dist.destroy_process_group()


@pytest.fixture(scope="module")
def outcomes(tmp_path_factory):
    folder = tmp_path_factory.mktemp("distributed")
    commands = [[sys.executable, __file__, str(rank), str(folder)] for rank in range(2)]
    processes = [subprocess.Popen(command, env=ENVIRONMENT) for command in commands]
    try:
        for process in processes:
            process.wait(timeout=300)
    finally:
        for process in processes:
            process.kill()
    return [json.loads((folder / f"{rank}.json").read_text()) for rank in range(2)]


@pytest.mark.parametrize("name", CHECKS)
def test_two_ranks_give_what_one_process_does(outcomes, name):
    for each in outcomes:
        assert each[name] is None, each[name]


if __name__ == "__main__":
    run_rank(int(sys.argv[1]), sys.argv[2])
