"""Looking into files: ours, torch's own, and damaged or hostile ones."""

import json
import pickle
import random
import warnings
import zipfile
from typing import NamedTuple

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.export import Dim
from torch.testing import assert_close

import layerstack
from layerstack import ArgumentError, inspect
from layerstack.cli import main
from layerstack.inspecting import archive
from layerstack.inspecting.contents import Quantization


class Int8Linear(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("packed", torch.randint(-9, 9, (4, 3), dtype=torch.int8))
        self.register_buffer("step", torch.rand(4, 1))
        self.register_buffer("shift", torch.randint(3, (4, 1)))

    def forward(self, x):
        return F.linear(x, (self.packed.float() - self.shift) * self.step)


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.second = Int8Linear(), nn.Linear(4, 2)

    def forward(self, batch, power, *, mask):
        return {"y": [self.second(self.first(batch["pos"])) ** power * mask], "none": None}


@pytest.fixture(scope="module")
def foreign(tmp_path_factory):
    path, model = tmp_path_factory.mktemp("foreign") / "model.pt2", Model()
    shapes = {"batch": {"pos": {0: 2 * Dim("n", max=8)}}, "power": None, "mask": None}
    args, kwargs = ({"pos": torch.ones(6, 3)}, 2), {"mask": torch.ones(2, dtype=torch.bool)}
    torch.export.save(torch.export.export(model, args, kwargs, dynamic_shapes=shapes), path)
    return path, model


def rewritten(source, target, change, compression=zipfile.ZIP_STORED):
    with zipfile.ZipFile(source) as old:
        root = old.namelist()[0].partition("/")[0] + "/"
        entries = {name.removeprefix(root): old.read(name) for name in old.namelist()}
    change(entries)
    with zipfile.ZipFile(target, "w", compression) as new:
        for name, data in entries.items():
            new.writestr(root + name, data)
    return target


def refused(capsys, path, *options):
    assert main(["inspect", str(path), *options]) == 1
    out, err = capsys.readouterr()
    assert (out, err.count("\n")) == ("", 1)
    return err


def test_a_file_that_torch_wrote(foreign):
    path, model = foreign
    found = inspect(path)
    (symbol,) = found.ranges
    assert [(p.index, p.name, p.dtype, p.shape, p.value) for p in found.inputs] == [
        (0, 'batch["pos"]', "float32", (f"2*{symbol}", 3), None),
        (None, "power", "int", (), 2),
        (1, "mask", "bool", (2,), None),
    ]
    assert [(p.index, p.name) for p in found.outputs] == [
        (0, 'output["y"][0]'),
        (None, 'output["none"]'),
    ]
    assert {w.name: (w.shape, f"torch.{w.dtype}", w.nbytes) for w in found.weights} == {
        name: (x.shape, str(x.dtype), x.nbytes) for name, x in model.state_dict().items()
    }
    for name, x in model.state_dict().items():
        assert_close(found.values(name), x.cpu())
    quantized = {w.name: w.quantization for w in found.weights if w.quantization}
    assert quantized == {"first.packed": Quantization("first.step", "first.shift", 0)}
    linear = [op for op in found.ops if op.name == "aten.linear.default"]
    assert [op.module for op in linear] == ["first", "second"]
    assert (linear[0].file, linear[0].source[:15]) == (__file__, "return F.linear")
    assert found.guards[0].text.endswith(f"{symbol} <= 8")
    assert (found.format_version, found.native) == (None, False)
    with pytest.raises(ArgumentError, match=r"torch\.export\.load"):
        layerstack.load(path)


class Pair(NamedTuple):
    left: torch.Tensor
    right: torch.Tensor


def test_our_file_has_names_modules_and_the_lines_of_backward_ops(tmp_path):
    net = nn.Sequential(Int8Linear(), nn.Tanh())

    def energy(pair):
        hidden = net(pair.left)
        return hidden.sum() * pair.right

    example = Pair(torch.ones(5, 3), torch.ones(5))
    layerstack.export(layerstack.vmap(layerstack.grad(energy)), (example,), tmp_path / "f.pt2")
    found = inspect(tmp_path / "f.pt2")
    assert [port.name for port in found.inputs] == ["pair.left", "pair.right"]
    assert [port.name for port in found.outputs] == ["output.left", "output.right"]
    weights = {w.name: w.quantization for w in found.weights}
    assert weights["net.0.packed"] == Quantization("net.0.step", "net.0.shift", 0)
    (backward,) = (op for op in found.ops if "tanh_backward" in op.name)
    assert (backward.module, backward.source) == ("net.1", "hidden = net(pair.left)")
    assert "  net.1\n    test_inspect.py:" in str(found)


def test_the_scales_of_dequantize_ops(tmp_path):
    pytest.importorskip("torch.ao.quantization.fx._decomposed")
    ops, a = torch.ops.quantized_decomposed, torch.ones(2, 2, dtype=torch.int8)
    b, steps, shifts = a + 1, torch.rand(2), torch.arange(2)

    def fn(x):
        whole = ops.dequantize_per_tensor(a, 0.5, 3, -128, 127, torch.int8)
        return x @ whole @ ops.dequantize_per_channel(b, steps, shifts, 1, -128, 127, torch.int8)

    layerstack.export(fn, (torch.ones(2),), tmp_path / "f.pt2")
    found = {w.name: w.quantization for w in inspect(tmp_path / "f.pt2").weights}
    assert (found["a"], found["b"]) == (Quantization(0.5, 3), Quantization("steps", "shifts", 1))


@pytest.mark.filterwarnings("ignore:.*deprecated")
def test_a_quantized_tensor_is_saved_as_integers_and_scales(tmp_path):
    steps, shifts = torch.tensor([0.1, 0.2]), torch.tensor([0, 3])
    w = torch.quantize_per_channel(torch.randn(2, 3), steps, shifts, 0, torch.qint8)
    layerstack.export(lambda x: w.dequantize() @ x, (torch.ones(3),), tmp_path / "f.pt2")
    found = inspect(tmp_path / "f.pt2")
    assert found.weights[0].quantization == Quantization("w_scale", "w_zero_point", 0)
    assert_close(found.values("w"), w.int_repr().cpu())
    assert_close(found.values("w_scale").flatten(), steps.cpu())


def test_the_command(foreign, capsys):
    path, model = foreign

    def printed(*options):
        assert main(["inspect", str(path), *options]) == 0
        return capsys.readouterr().out

    assert "quantized: scale first.step, zero point first.shift, axis 0" in printed()
    assert json.loads(printed("--json"))["inputs"][0]["name"] == 'batch["pos"]'
    assert json.loads(printed("--json", "--weight", "first.packed")) == {
        "values": model.first.packed.tolist(),
        "scale": model.first.step.tolist(),
        "zero_point": model.first.shift.tolist(),
        "axis": 0,
    }
    assert "dtype=torch.int8" in printed("--weight", "first.packed")
    assert "no weight named" in refused(capsys, path, "--weight", "third")
    assert "no program named" in refused(capsys, path, "--model", "third")


def test_other_files_get_one_line(foreign, tmp_path, capsys):
    path, whole = tmp_path / "f.pt2", foreign[0].read_bytes()
    assert "cannot be read" in refused(capsys, path)
    assert "not a regular file" in refused(capsys, tmp_path)
    for data, message in [(b"", "no zip"), (b"text", "no zip"), (whole[:-30], "truncated")]:
        path.write_bytes(data)
        assert message in refused(capsys, path)
    torch.save(torch.ones(2), path)
    assert "torch.save" in refused(capsys, path)
    if hasattr(torch.jit, "save"):
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            torch.jit.save(torch.jit.script(nn.ReLU()), path)
        assert "TorchScript" in refused(capsys, path)
    for graph in (b"{", b"[]", b'{"graph_module": 1}', b"[" * 100_000):
        rewritten(foreign[0], path, lambda e, graph=graph: e.update({"models/model.json": graph}))
        assert "damaged" in refused(capsys, path)


def test_a_damaged_file_is_described_or_refused(foreign, tmp_path, capsys):
    whole, path, chance = foreign[0].read_bytes(), tmp_path / "f.pt2", random.Random(0)
    statuses = set()
    for _ in range(150):
        data = bytearray(whole)
        data[-chance.randrange(1, chance.choice([1500, len(data)]))] = chance.randrange(256)
        path.write_bytes(data)
        statuses.add(status := main(["inspect", str(path)]))
        assert capsys.readouterr().err.count("\n") == status
    assert statuses == {0, 1}


def test_an_archive_past_a_limit_is_refused(foreign, tmp_path, capsys, monkeypatch):
    path = tmp_path / "f.pt2"
    rewritten(foreign[0], path, lambda e: e.update(big=bytes(64 << 20)), zipfile.ZIP_DEFLATED)
    assert "bytes when unpacked, and the limit is" in refused(capsys, path)
    monkeypatch.setattr(archive, "MAX_TEXT_BYTES", 100)
    assert "bytes in models/model.json" in refused(capsys, foreign[0])
    monkeypatch.setattr(archive, "MAX_ENTRIES", 5)
    monkeypatch.delattr(zipfile, "ZipFile")  # The list of entries is not even read.
    assert "entries, and the limit is 5" in refused(capsys, foreign[0])


def test_nothing_in_the_file_is_run(foreign, tmp_path, capsys):
    marker = tmp_path / "marker"

    class Marking:
        def __reduce__(self):
            return open, (str(marker), "w")

    def change(entries):
        table = "data/weights/model_weights_config.json"
        config = json.loads(entries[table])
        payload = config["config"]["second.bias"]
        payload["use_pickle"] = True
        entries[table] = json.dumps(config)
        for name in (f"data/weights/{payload['path_name']}", "data/sample_inputs/model.pt"):
            entries[name] = pickle.dumps(Marking())
        call = f"open('{marker.as_posix()}', 'w')".encode()
        entries["models/model.json"] = entries["models/model.json"].replace(b"Integer(2)", call)

    path = rewritten(foreign[0], tmp_path / "f.pt2", change)
    assert "pickled parameter" in str(inspect(path))
    assert "as a pickle" in refused(capsys, path, "--weight", "second.bias")
    assert not marker.exists()


def test_control_characters_are_escaped(foreign, tmp_path, capsys):
    def change(entries):
        for name in ("data/weights/model_weights_config.json", "models/model.json"):
            entries[name] = entries[name].replace(b"second", rb"a\u001b[2J\n\u202e\u009b")

    path = rewritten(foreign[0], tmp_path / "f.pt2", change)
    for options in ([], ["--json"]):
        assert main(["inspect", str(path), *options]) == 0
        assert capsys.readouterr().out.replace("\n", "").isprintable()
    assert r"a\x1b[2J\n\u202e\x9b.bias" in str(inspect(path))
    assert r"\x1b" in refused(capsys, path, "--weight", "\x1b")
