import re
from pathlib import Path

import pytest
import torch

from layerstack.cli import main, tour


def test_the_tour_passes_its_checks(capsys):
    assert main([]) == 0
    assert capsys.readouterr().out.count("  ok ") == 8


def test_the_tour_fails_on_a_wrong_result(capsys, monkeypatch):
    monkeypatch.setattr(tour, "hessian", lambda f: lambda x: torch.outer(x, x))
    assert main([]) == 1
    assert "FAILED" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("pattern", "row"),
    [
        ("bmm", ["aten.bmm", "rule"]),
        ("einsu*", ["aten.einsum", "decomposition"]),
        (r"\._?to_mkldnn$", ["aten.to_mkldnn", "loop"]),
    ],
)
def test_ops_tells_how_an_op_is_batched(capsys, pattern, row):
    assert main(["ops", pattern]) == 0
    assert row in [line.split()[:2] for line in capsys.readouterr().out.splitlines()]


def test_a_glob_is_not_also_read_as_a_regular_expression(capsys):
    assert main(["ops", "aten.a*mm"]) == 0
    names = [line.split()[0] for line in capsys.readouterr().out.splitlines()[:-1]]
    assert names == ["aten.addbmm", "aten.addmm"]


def test_the_manual_shows_what_ops_prints(capsys):
    page = (Path(__file__).parents[2] / "docs" / "batching-rules.md").read_text()
    pattern, shown = re.search(r"\$ python -m layerstack ops '(.*)'\n([^`]*)", page).groups()
    assert main(["ops", pattern]) == 0
    assert capsys.readouterr().out == shown


def test_ops_says_when_nothing_matches(capsys):
    assert main(["ops", "no such (op"]) == 1
    assert "No op matches" in capsys.readouterr().err
