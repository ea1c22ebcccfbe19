"""Files of every earlier format must still open. Never write a fixture again: add one."""

import json
import zipfile
from pathlib import Path

import pytest
import torch
from torch.testing import assert_close

import layerstack
from layerstack.inspecting import metadata

FIXTURES = Path(__file__).parent / "fixtures"
# It is vmap(grad(lambda batch: (weight * weight_scale @ batch["pos"]).sin().sum())).
FORMAT_1 = FIXTURES / "format_1.pt2"


def test_the_current_format_has_a_fixture():
    assert (FIXTURES / f"format_{metadata.FORMAT_VERSION}.pt2").exists()


def test_format_1_loads():
    with torch.device("cpu"):
        pos, matrix = torch.randn(7, 3), torch.tensor([[0.5, -1, 1.5], [1, 1.25, -1.5]])
        found = layerstack.load(FORMAT_1)({"pos": pos})
    assert_close(found, {"pos": (pos @ matrix.T).cos() @ matrix})


def test_format_1_can_be_inspected():
    found = layerstack.inspect(FORMAT_1)
    assert found.format_version == 1
    assert [port.name for port in found.inputs + found.outputs] == ['batch["pos"]', 'output["pos"]']
    assert found.values("weight").tolist() == [[1, -2, 3], [4, 5, -6]]
    assert found.weights[0].quantization.scale == "weight_scale"
    with zipfile.ZipFile(FORMAT_1) as file:
        assert file.read(f"archive/{metadata.TABLE}").startswith(b"format\t1\n")


@pytest.mark.parametrize("opener", [layerstack.load, layerstack.inspect])
def test_a_later_format_is_refused(opener, tmp_path):
    with zipfile.ZipFile(FORMAT_1) as old, zipfile.ZipFile(tmp_path / "f.pt2", "w") as new:
        later = json.dumps({"format_version": metadata.FORMAT_VERSION + 1})
        for name in old.namelist():
            new.writestr(name, later if name.endswith(metadata.ENTRY) else old.read(name))
    with pytest.raises(layerstack.ArgumentError, match="upgrade"):
        opener(tmp_path / "f.pt2")
