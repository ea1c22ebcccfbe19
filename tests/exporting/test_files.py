"""What a file gives away, and what happens when it cannot be written or has been damaged."""

import os
import resource
import shutil
import stat
import sys
import tempfile
import zipfile

import pytest
import torch
from torch.testing import assert_close

import layerstack
from layerstack import ArgumentError, export, grad, load, vmap
from layerstack.inspecting import archive

NATIVE = [pytest.mark.slow, pytest.mark.skipif(not shutil.which("g++"), reason="needs a compiler")]
pytestmark = pytest.mark.filterwarnings("ignore:No complete tensor")


@pytest.fixture
def path(tmp_path):
    return tmp_path / "f.pt2"


def raw(x):
    return x.cpu().contiguous().numpy().tobytes()


def entries(path):
    with zipfile.ZipFile(path) as file:
        return {name: file.read(name) for name in file.namelist()}


def rezip(path, contents):
    with zipfile.ZipFile(path, "w") as file:
        for name, data in contents.items():
            file.writestr(name, data)


@pytest.mark.parametrize("native", [False, pytest.param(True, marks=NATIVE)])
def test_the_file_holds_neither_the_example_nor_a_folder(native, path):
    data = torch.randn(6, 8)
    column = data[:, 0]  # Captured, and in one memory with the example.

    def loss(row):
        scaled = layerstack.cond(row[1] > 0, torch.sin, torch.cos, (row,))
        return (scaled[:6] * column).sum()

    fn, shapes = vmap(grad(loss)), [{0: torch.export.Dim("n")}]
    export(fn, (data[:4],), path, dynamic_shapes=shapes, native=native)
    everything = b"".join(entries(path).values())
    assert not any(raw(row[1:3]) in everything for row in data)
    folders = os.path.dirname(__file__), torch.__path__[0], layerstack.__path__[0], sys.prefix
    for folder in (*folders, os.path.join(tempfile.gettempdir(), "torchinductor")):
        assert len(folder) < 8 or os.fsencode(folder) not in everything
    assert os.path.basename(__file__) in {op.file for op in layerstack.inspect(path).ops}
    assert_close(load(path)(data), fn(data))


def test_any_flipped_bit_in_an_entry_is_refused(path):
    w = torch.randn(5)
    export(lambda x: x * w + 12345, (torch.ones(5),), path)
    good = path.read_bytes()
    for part in (raw(w), b"12345"):
        at = good.index(part)
        path.write_bytes(good[:at] + bytes([good[at] ^ 2]) + good[at + 1 :])
        with pytest.raises(ArgumentError, match="damaged"):
            load(path)


@pytest.mark.parametrize("length", [0, 16, None])
def test_a_short_or_missing_weight_is_refused(length, path):
    w = torch.randn(5)
    export(lambda x: x * w, (torch.ones(5),), path)
    contents = entries(path)
    name = next(name for name, data in contents.items() if data == raw(w))
    contents[name] = contents[name][:length]
    rezip(path, {k: v for k, v in contents.items() if k != name or length is not None})
    with pytest.raises(ArgumentError, match="damaged"):
        load(path)


@pytest.mark.parametrize("opener", [load, layerstack.inspect])
def test_a_graph_of_too_many_values_is_not_parsed(opener, path, monkeypatch):
    export(torch.sin, (torch.ones(2),), path)
    contents = entries(path)
    name = next(name for name in contents if name.endswith("models/model.json"))
    rezip(path, {**contents, name: b"[" + b"[]," * 600})
    monkeypatch.setattr(archive, "MAX_VALUES", 1000)
    with pytest.raises(ArgumentError, match=r"1,201 values in models/model\.json, and the limit"):
        opener(path)


@pytest.mark.parametrize("missing", [0.99, 0.5, 0.03, 0.001])
def test_a_full_disk_raises_and_leaves_the_old_file(missing, path):
    w, limits = torch.randn(100, 100), resource.getrlimit(resource.RLIMIT_FSIZE)
    export(lambda x: x @ w, (w[0],), path)
    old = path.read_bytes()
    resource.setrlimit(resource.RLIMIT_FSIZE, (int(len(old) * (1 - missing)), limits[1]))
    try:
        with pytest.raises(OSError, match="too large"):
            export(lambda x: x @ w, (w[0],), path)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert (path.read_bytes(), os.listdir(path.parent)) == (old, [path.name])


def test_a_target_that_is_read_only_or_no_file_stays(path):
    path.write_bytes(b"old")
    path.chmod(0o444)
    with pytest.raises(PermissionError):
        export(torch.sin, (torch.ones(2),), path)
    assert (path.read_bytes(), os.listdir(path.parent)) == (b"old", [path.name])
    os.mkfifo(pipe := path.with_name("pipe"))
    with pytest.raises(ArgumentError, match="regular file"):
        export(torch.sin, (torch.ones(2),), pipe)


def test_the_draft_is_as_private_as_the_target(path):
    path.write_bytes(b"old")
    path.chmod(0o640)
    modes = set()

    def fn(x):
        modes.update(stat.S_IMODE(p.stat().st_mode) for p in path.parent.iterdir() if p != path)
        return x.sin()

    export(fn, (torch.ones(2),), path)
    assert (modes, stat.S_IMODE(path.stat().st_mode)) == ({0o600}, 0o640)
