from pathlib import Path
from runpy import run_path

EXAMPLES = Path(__file__).parents[2] / "docs" / "examples"


def result_of(name):
    return run_path(str(EXAMPLES / f"{name}.py"))["main"]()


def test_the_beam_bends_as_it_should():
    assert result_of("beam_pinn") < 0.05


def test_levenberg_marquardt_converges():
    assert result_of("levenberg_marquardt") < 1e-6


def test_the_equilibrium_layer_learns():
    assert result_of("deep_equilibrium") > 0.9
