"""Compiled packages, from Python and from the C++ program of the manual."""

import contextlib
import json
import os
import re
import shutil
import subprocess
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from torch.export import Dim
from torch.testing import assert_close

import layerstack
from tests.tracing.edges import EDGES, at_the_edges

DOCS = Path(__file__).parents[2] / "docs"
pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(not shutil.which("g++"), reason="needs a C++ compiler"),
]
WEIGHT = torch.arange(-6, 6, dtype=torch.int8, device="cpu").reshape(4, 3)
WEIGHT_SCALE = torch.tensor([[0.1], [0.05], [0.2], [0.025]], device="cpu")


def energy(batch):
    atom = batch["atom"]
    return (WEIGHT * WEIGHT_SCALE @ atom["pos"]).tanh().sum() * atom["charge"] * batch["gain"].exp()


def gradients(batch):
    if batch["gain"].max() > 50:
        return None
    return {"none": None, "count": 3, "grads": layerstack.vmap(layerstack.grad(energy))(batch)}


def make(n):
    with torch.device("cpu"):
        return {"atom": {"pos": torch.randn(n, 3), "charge": torch.randn(n)}, "gain": torch.rand(n)}


def named(batch, root):
    atom = {f'{root}["atom"]["{key}"]': x for key, x in batch["atom"].items()}
    return {**atom, f'{root}["gain"]': batch["gain"]}


def by_autograd(batch):
    leaves = [x.clone().requires_grad_() for x in named(batch, "").values()]
    rows = zip(*leaves, strict=True)
    total = sum(energy({"atom": {"pos": p, "charge": c}, "gain": g}) for p, c, g in rows)
    pos, charge, gain = torch.autograd.grad(total, leaves)
    return {"atom": {"pos": pos, "charge": charge}, "gain": gain}


@pytest.fixture(scope="module")
def package(tmp_path_factory):
    path, n = tmp_path_factory.mktemp("native") / "forces.pt2", Dim("n", max=100)
    shapes = [{"atom": {"pos": {0: n}, "charge": {0: n}}, "gain": {0: n}}]
    with pytest.warns(UserWarning, match="Python reads a value"):
        layerstack.export(gradients, (make(5),), path, dynamic_shapes=shapes, native=True)
    return path


@pytest.fixture(scope="module")
def binary(tmp_path_factory):
    if not shutil.which("cmake"):
        pytest.skip("needs cmake")
    build = tmp_path_factory.mktemp("build")
    options = ["-S", DOCS / "examples" / "cpp", "-B", build, f"-DTORCH_ROOT={torch.__path__[0]}"]
    subprocess.run(["cmake", *options], check=True)
    subprocess.run(["cmake", "--build", build], check=True)
    return build / "run_package"


def parsed(text):
    tensors = {}
    for name, dtype, shape, values in re.findall(r"^(.+) (\w+) (\[[\d, ]*\])(.*)$", text, re.M):
        numbers = torch.tensor([float(each) for each in values.split()], device="cpu")
        tensors[name] = numbers.to(getattr(torch, dtype)).reshape(json.loads(shape))
    return tensors


def call(*command):
    return subprocess.run(command, capture_output=True, text=True, env={}, check=False)


def run(binary, package, inputs):
    lines = [
        f"{name} {str(x.dtype)[6:]} {list(x.shape)} {' '.join(map(str, x.flatten().tolist()))}\n"
        for name, x in inputs.items()
    ]
    (file := package.with_suffix(".txt")).write_text("".join(lines))
    return call(binary, package, file)


# One test, so that parallel workers do not each compile the package and the program.
def test_a_package_from_python_and_from_cpp(package, binary, tmp_path, monkeypatch):
    python_loads_it(package)
    cpp_gives_the_same_numbers(package, binary)
    cpp_rejects_what_does_not_fit(package, binary)
    cpp_lists_and_reads_weights(package, binary)
    libraries = subprocess.run(["ldd", binary], capture_output=True, text=True, check=True).stdout
    assert "libtorch_cpu" in libraries
    assert not re.search(r"lib(torch_)?python", libraries)
    monkeypatch.chdir(tmp_path)
    the_manual_leads_to_the_same_numbers(binary)


def python_loads_it(package):
    loaded, batch = layerstack.load(package), make(7)
    batch["atom"]["pos"] = batch["atom"]["pos"].T.contiguous().T
    result = loaded(batch)
    assert (result["none"], result["count"]) == (None, 3)
    assert_close(result["grads"], by_autograd(batch))
    with pytest.raises(RuntimeError, match=r"test_native.py, line \d+: if batch"):
        loaded({**batch, "gain": batch["gain"] + 60})
    with pytest.raises(layerstack.ArgumentError, match="float64"):
        loaded({**batch, "gain": batch["gain"].double()})
    found = layerstack.inspect(package)
    assert found.native
    assert "aten.tanh_backward.default" in {op.name for op in found.ops}


def cpp_gives_the_same_numbers(package, binary):
    for size in (1, 2, 9):
        batch = make(size)
        done = run(binary, package, named(batch, "batch"))
        assert done.returncode == 0, done.stderr
        assert_close(parsed(done.stdout), named(by_autograd(batch), 'output["grads"]'))


def cpp_rejects_what_does_not_fit(package, binary):
    good, gain, pos = named(make(3), "batch"), 'batch["gain"]', 'batch["atom"]["pos"]'
    for inputs, message in [
        ({pos: good[pos]}, 'missing input batch["atom"]["charge"]; the inputs are'),
        ({**good, "gian": good[gain]}, "unknown input gian"),
        ({**good, gain: good[gain].double()}, f"{gain} has dtype float64, but must be float32"),
        ({**good, pos: good[pos][:, :2]}, f"{pos} has shape [3, 2], but must be"),
        ({**good, gain: good[gain][:2]}, "an earlier size makes"),
        (named(make(101), "batch"), "<= 100"),
        ({**good, gain: good[gain] + 60}, "if batch['gain'].max() > 50:"),
    ]:
        done = run(binary, package, inputs)
        assert (done.returncode, done.stdout) == (1, "")
        assert message in done.stderr


def cpp_lists_and_reads_weights(package, binary):
    assert "weight WEIGHT int8 [4, 3]\n" in call(binary, package).stdout
    weight = parsed(call(binary, package, "--weight", "WEIGHT").stdout)
    assert_close((weight["values"], weight["scale"]), (WEIGHT, WEIGHT_SCALE))
    assert weight["zero_point"] == 0
    assert "no weight is named bias" in call(binary, package, "--weight", "bias").stderr


def the_manual_leads_to_the_same_numbers(binary):
    page, names = (DOCS / "export.md").read_text().partition("## Converting to ONNX")[0], {}
    with torch.device("cpu"):
        for block in re.findall(r"^```py(?:thon)?\n(.*?)^```", page, re.S | re.M):
            exec(block, names)
    Path("inputs.txt").write_text(re.search(r"<<'END'\n(.*?)END", page, re.S)[1])
    wanted = {f'output["{key}"]': x for key, x in names["gradients"](names["batch"]).items()}
    assert_close(parsed(call(binary, "forces.pt2", "inputs.txt").stdout), wanted)


def test_a_package_keeps_its_meaning_and_its_checks_with_any_number_of_threads(tmp_path):
    def loss(table, tokens, label):
        return F.cross_entropy(F.embedding(tokens, table).sum(0), label)

    def f(table, tokens, labels, chance, x):
        each = layerstack.vmap(layerstack.grad(loss), in_dims=(None, 0, 0))(table, tokens, labels)
        F.binary_cross_entropy(chance, chance)
        torch.linalg.eig(table[-2:, -2:])
        picked = layerstack.cond(chance[0] > 0, lambda: table[labels * 2], lambda: table[labels])
        return each.square().mean(), picked, at_the_edges(x)

    before, n = torch.get_num_threads(), Dim("n", max=100)
    path, shapes = tmp_path / "f.pt2", [None, {0: n}, {0: n}, None, None]
    with torch.device("cpu"), contextlib.ExitStack() as stack:
        stack.callback(torch.set_num_threads, before)
        tokens, labels = torch.randint(38, (64, 3)), torch.randint(9, (64,))
        good = torch.randn(40, 32), tokens, labels, torch.rand(2), torch.tensor(EDGES)
        torch.set_num_threads(os.cpu_count())
        layerstack.export(f, good, path, dynamic_shapes=shapes, native=True)
        loaded = layerstack.load(path)
        torch.set_num_threads(4 * os.cpu_count())
        assert_close(loaded(*good), f(*good), equal_nan=True)
        for place, bad in [(0, torch.nan), (1, -1), (1, 1 << 40), (2, -1), (2, 25), (3, 2)]:
            args = [x.clone() for x in good]
            args[place][-1] = bad
            message = r"out of range for .* test_native.py, line" if place else "infs or NaNs"
            with pytest.raises(RuntimeError, match=message):
                loaded(*args)


def test_inspecting_a_package_that_has_only_compiled_code(tmp_path):
    model = torch.nn.Linear(3, 20, device="cpu")
    program = torch.export.export(model, (torch.ones(4, 3, device="cpu"),))
    path = torch._inductor.aoti_compile_and_package(program, package_path=str(tmp_path / "f.pt2"))
    found = layerstack.inspect(path)
    assert found.native
    assert [(p.name, p.dtype, p.shape) for p in found.inputs] == [("arg0", "float32", (4, 3))]
    assert "aten.addmm" in {op.name for op in found.ops}
    assert_close({w.name: found.values(w.name) for w in found.weights}, dict(model.state_dict()))
