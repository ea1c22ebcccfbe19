"""Two gloo processes on loopback, against one process. Run as a script, this file is one rank."""

import contextlib
import datetime
import os
import re
import socket
import subprocess
import sys
import time
from collections import OrderedDict
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.testing import assert_close

import layerstack
from layerstack import all_gather, axis_index, cond, grad, jvp, pmean, psum, vmap

pytestmark = pytest.mark.slow
ROOT = Path(__file__).parents[2]
ENVIRONMENT = {
    **os.environ,
    "PYTHONPATH": str(Path(layerstack.__file__).parents[1]),
    "GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo",
    "OMP_NUM_THREADS": "1",
}
# How many of the five examples rank 0 has.
SHARES = (2, 5, 0)
TIMEOUT = 3


def examples():
    generator = torch.Generator().manual_seed(0)
    return torch.randn(5, 2, 3, generator=generator, dtype=torch.float64, device="cpu")


def mixed(x):
    everyone = all_gather(x.sin(), "i")
    return (everyone @ x).softmax(0) @ everyone * (axis_index("i") + 1) + pmean(x**2, "i") * x


def mixed_batch(xs):
    weighted = (xs @ xs.sin().T).softmax(1) @ xs.sin()
    return weighted * torch.arange(1, 6, device="cpu")[:, None] + xs.square().mean(0) * xs


def run_computations(mesh, pairs):
    def over(f, **options):
        return vmap(f, axis_name="i", mesh=mesh, **options)

    xs, vs = pairs.unbind(1)
    total = lambda x: mixed(x).cos().sum()  # noqa: E731
    leaf = xs.clone().requires_grad_()
    over(total)(leaf).sum().backward()
    return {
        "value": over(mixed)(xs),
        "backward": leaf.grad,
        "grad inside": over(grad(total))(xs),
        "grad outside": grad(lambda xs: over(total)(xs).sum())(xs),
        "jvp outside": jvp(over(mixed), (xs,), (vs,))[1],
        "hvp": jvp(over(grad(total)), (xs,), (vs,))[1],
        "vmap outside": vmap(over(mixed), 1, 1)(pairs),
        "vmap outside, under jit": layerstack.jit(vmap(over(mixed), 1, 1))(pairs),
        "signs": over(lambda x: all_gather(x > 0, "i"))(xs),
        "index in chunks": over(lambda x: axis_index("i"), chunk_size=2)(xs),
        "jit": [layerstack.jit(over(mixed))(xs) for _ in range(2)][1],
    }


def run_draws(mesh, rank, seed):
    xs = torch.zeros(2 + rank)
    torch.manual_seed(seed)
    generator = torch.Generator().manual_seed(seed)

    def draw(x):
        return torch.cat([torch.randn(2), torch.rand(2, generator=generator)])

    modes = ("same", "different", "same", "different")
    return [vmap(draw, randomness=mode, mesh=mesh)(xs) for mode in modes]


NARROW = {torch.float16: [4e4, 4e4, -4e4, -3e4], torch.bfloat16: [1024, 2, -1024, 3]}
ZEROS = [-0.0, 1.0, 0.0, -0.0]
GATHERED = (torch.float32, torch.bfloat16, torch.complex64, torch.int16)


def run_exact(mesh, rank):
    def once(f, xs):
        return vmap(f, out_dims=None, axis_name="i", mesh=mesh)(xs.chunk(2)[rank])

    def metrics(x):
        items = sorted({"loss": x, "count": 10 * x}.items(), reverse=bool(rank))
        return psum(dict(items), "i"), pmean(OrderedDict(items), "i"), all_gather(dict(items), "i")

    def gather(x):
        return all_gather(x, "i")

    out = {"dicts": once(metrics, torch.arange(4.0))}
    for dtype, values in NARROW.items():
        xs = torch.tensor(values, dtype=dtype)
        slope = grad(lambda x, weight: psum(x, "i") * weight)
        out["narrow", dtype] = [
            once(lambda x: psum(x, "i"), xs),
            once(lambda x: jvp(lambda y: psum(y, "i"), (x,), (x,))[1], xs),
            vmap(slope, axis_name="i", mesh=mesh)(*[xs.chunk(2)[rank]] * 2)[0],
            jvp(lambda xs: once(lambda x: psum(x, "i"), xs), (xs,), (xs,))[1],
        ]
    zeros = torch.tensor(ZEROS)
    out["gathered"] = [once(gather, zeros.to(dtype)) for dtype in GATHERED]
    out["tangent"] = jvp(lambda xs: once(gather, xs), (zeros,), (zeros,))[1]
    cube = torch.arange(16.0).view(2, 4, 2)
    for name, f in {"sum": lambda x: psum(x, "i"), "gather": gather}.items():
        lanes_of_mine = vmap(lambda xs, f=f: once(f, xs), in_dims=2 * rank)
        out["other dims", name] = lanes_of_mine(cube.movedim(0, 2 * rank))
    return out


def total_of(x):
    return psum(x, "i")


def two_lines(x, rank):
    if rank:
        return psum(2 * x, "i")
    return psum(x, "i")


def two_callers(x, rank):
    if rank:
        return total_of(2 * x)
    return total_of(x)


def one_raises(x, rank):
    if rank:
        raise KeyError("only here")
    return psum(x, "i")


def swallowed(x, rank):
    for _ in range(3 * rank):
        with contextlib.suppress(RuntimeError):
            x = psum(x, "i")
    return x


def other_gradient(x, rank):
    return grad(lambda x: [psum(x * k, "i") for k in (1, 2)][rank])(x)


APART = {
    "two lines": two_lines,
    "two callers": two_callers,
    "two collectives": lambda x, rank: (psum, all_gather)[rank](x, "i"),
    "one returns early": lambda x, rank: psum(x, "i") if rank else x,
    "one more turn": lambda x, rank: sum(psum(x, "i") for _ in range(1 + rank)),
    "other keys": lambda x, rank: psum({"ab"[rank]: x}, "i"),
    "other dtypes": lambda x, rank: psum(x.half() if rank else x, "i"),
    "swallowed": swallowed,
    "other gradient": other_gradient,
    "one raises": one_raises,
}


def run_apart(mesh, rank):
    """Return each program's error, and a sum that shows the mesh still works after it."""

    def over(f):
        return vmap(f, (0, None), axis_name="i", mesh=mesh)(torch.ones(2), rank)

    out = {}
    for name, f in APART.items():
        try:
            message = f"no error: {over(f)}"
        except (layerstack.TransformError, KeyError) as error:
            message = str(error)
        out[name] = message, over(lambda x, _: psum(x, "i"))
    return out


def error_of(fn):
    start = time.monotonic()
    try:
        fn()
    except layerstack.LayerstackError as error:
        return str(error), time.monotonic() - start
    return "", 0


def run_rank(rank, folder):
    store = f"file://{folder}/store"
    wait = datetime.timedelta(seconds=60)
    dist.init_process_group("gloo", store, wait, world_size=2, rank=rank)
    mesh, out = init_device_mesh("cpu", (2,)), {}
    for share in SHARES:
        out[share] = run_computations(mesh, examples().tensor_split([share])[rank])
    out["alike"], out["unlike"] = run_draws(mesh, rank, 0), run_draws(mesh, rank, rank)
    out["exact"], out["apart"] = run_exact(mesh, rank), run_apart(mesh, rank)

    def add(xs, mesh=mesh):
        return vmap(lambda x: psum(x, "i"), axis_name="i", mesh=mesh)(xs)

    coin = vmap(lambda x: cond(x > 0, lambda: torch.rand(()), x.clone), 0, 0, "same", mesh=mesh)
    out["branch"] = error_of(lambda: coin(torch.ones(2)))
    out["shapes"] = error_of(lambda: add(torch.ones(2, 3 + rank)))
    impatient = dist.new_group(timeout=datetime.timedelta(seconds=TIMEOUT))
    if rank == 0:
        stuck = dist.DeviceMesh.from_group(impatient, "cpu")
        out["stuck"] = error_of(lambda: add(torch.ones(2), stuck))
    dist.barrier()

    def die_midway(x):
        if rank == 1:
            torch.save(out, f"{folder}/1.pt")
            os._exit(0)
        return psum(x, "i")

    out["dead"] = error_of(lambda: vmap(die_midway, axis_name="i", mesh=mesh)(torch.ones(2)))
    torch.save(out, f"{folder}/0.pt")
    os._exit(0)


@pytest.fixture(scope="module")
def ranks(tmp_path_factory):
    folder = tmp_path_factory.mktemp("mesh")
    commands = [[sys.executable, __file__, str(rank), str(folder)] for rank in range(2)]
    processes = [subprocess.Popen(command, env=ENVIRONMENT) for command in commands]
    try:
        assert [process.wait(timeout=150) for process in processes] == [0, 0]
    finally:
        for process in processes:
            process.kill()
    return [torch.load(folder / f"{rank}.pt") for rank in range(2)]


@pytest.mark.parametrize("share", SHARES)
def test_two_processes_give_what_one_does(ranks, share):
    xs, vs = examples().unbind(1)
    total = lambda xs: mixed_batch(xs).cos().sum()  # noqa: E731
    gradient = torch.autograd.functional.jacobian(total, xs)
    wanted = {
        **dict.fromkeys(["value", "jit"], mixed_batch(xs)),
        **dict.fromkeys(["backward", "grad inside", "grad outside"], gradient),
        "jvp outside": torch.autograd.functional.jvp(mixed_batch, xs, vs)[1],
        "hvp": torch.autograd.functional.hvp(total, xs, vs)[1],
        **dict.fromkeys(
            ["vmap outside", "vmap outside, under jit"],
            torch.stack([mixed_batch(xs), mixed_batch(vs)], 1),
        ),
        "signs": (xs > 0).expand(5, 5, 3),
        "index in chunks": torch.arange(5, device="cpu"),
    }
    joined = {name: torch.cat([out[share][name] for out in ranks]) for name in ranks[0][share]}
    assert_close(joined, wanted)


@pytest.mark.parametrize("seeds", ["alike", "unlike"])
def test_the_randomness_modes_hold_however_the_ranks_are_seeded(ranks, seeds):
    calls = [torch.cat(pair) for pair in zip(ranks[0][seeds], ranks[1][seeds], strict=True)]
    for same in calls[::2]:
        assert_close(same, same[0].expand(5, 4), rtol=0, atol=0)
    drawn = torch.cat([calls[0][:1], calls[1], calls[2][:1], calls[3]])
    assert drawn.unique().numel() == drawn.numel()
    assert_close(ranks[1][seeds], ranks[1]["alike"])  # Only rank 0's seed counts.


def test_ranks_that_would_fall_out_of_step_get_an_error(ranks):
    for out in ranks:
        assert "out of step" in out["shapes"][0]
        assert "must make this draw together" in out["branch"][0]


@pytest.mark.parametrize("name", APART)
def test_ranks_on_different_paths_are_each_told(ranks, name):
    (first, after_first), (second, after_second) = (out["apart"][name] for out in ranks)
    assert "out of step" in first
    if name == "one raises":
        assert "Rank 1 has reached an exception (KeyError)" in first and "only here" in second
    else:
        assert "out of step" in second
    assert after_first.tolist() == after_second.tolist() == [4, 4]


def test_dicts_are_paired_by_key(ranks):
    values = {"loss": torch.arange(4.0), "count": 10 * torch.arange(4.0)}
    want = [{k: f(v) for k, v in values.items()} for f in (torch.sum, torch.mean, torch.clone)]
    for out in ranks:
        assert_close(list(out["exact"]["dicts"]), want)


@pytest.mark.parametrize("dtype", NARROW)
def test_a_narrow_sum_is_rounded_once(ranks, dtype):
    want = torch.tensor(NARROW[dtype], dtype=dtype).double().sum().to(dtype)
    for out in ranks:
        assert_close(out["exact"]["narrow", dtype], [want] * 4, rtol=0, atol=0)


def test_a_gather_keeps_every_bit(ranks):
    want = [torch.tensor(ZEROS).to(dtype).view(torch.uint8) for dtype in (*GATHERED, torch.float32)]
    for out in ranks:
        got = [*out["exact"]["gathered"], out["exact"]["tangent"]]
        assert_close([x.view(torch.uint8) for x in got], want)


def test_the_ranks_may_hold_an_outer_vmaps_lanes_in_different_dims(ranks):
    cube = torch.arange(16.0).view(2, 4, 2)
    for out in ranks:
        assert_close(out["exact"]["other dims", "sum"], cube.sum(1))
        assert_close(out["exact"]["other dims", "gather"], cube)


@pytest.mark.parametrize("fate", ["stuck", "dead"])
def test_a_lost_rank_gives_the_other_an_error_in_time(ranks, fate):
    message, seconds = ranks[0][fate]
    assert "could not complete" in message and seconds < TIMEOUT + 10


def test_the_dp_sgd_example_learns_and_keeps_the_ranks_equal():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    launch = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2"]
    address = ["--master-addr=127.0.0.1", f"--master-port={port}"]
    command = [*launch, *address, ROOT / "docs/examples/dp_sgd.py", "--steps=30"]
    done = subprocess.run(command, env=ENVIRONMENT, capture_output=True, text=True, timeout=150)
    assert done.returncode == 0, done.stderr
    first, second = re.findall(r"accuracy (\S+), weights (\S+)", done.stdout)
    assert first == second and float(first[0]) > 0.85
    assert min(map(int, re.findall(r"(\d+) replays", done.stdout))) >= 24


if __name__ == "__main__":
    run_rank(int(sys.argv[1]), sys.argv[2])
