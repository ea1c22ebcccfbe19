"""Each program of the catalogue gives its answer, or is refused if it has none."""

import pytest
import torch
from torch.testing import assert_close
from torch.utils._pytree import keystr, tree_flatten_with_path

import layerstack as ls
from tests.ordinary import catalogue

TOLERANCE = {torch.float32: 1e-4, torch.float16: 1e-2, torch.bfloat16: 3e-2}
pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")


def named(prefix):
    return [name for name in vars(catalogue) if name.startswith(prefix)]


def leaves(tree):
    return {keystr(path): leaf for path, leaf in tree_flatten_with_path(tree)[0]}


@pytest.mark.parametrize("name", named("case_"))
def test_a_program_gives_the_answer_of_loops_and_autograd(name):
    if torch.__version__ < "2.12" and name == "case_jacfwd_through_image_warp":
        pytest.skip("the backward of grid_sample has no derivative yet")
    got, want = map(leaves, getattr(catalogue, name)(ls))
    assert got.keys() == want.keys()
    for path, expected in want.items():
        if isinstance(expected, torch.Tensor):
            assert type(got[path]) in (torch.Tensor, torch.nn.Parameter), path
            tolerance = TOLERANCE.get(expected.dtype, 1e-6)
            assert_close(got[path], expected, rtol=tolerance, atol=tolerance)
        else:
            assert (type(got[path]), got[path]) == (type(expected), expected), path


@pytest.mark.parametrize("name", named("refusal_"))
def test_a_program_with_no_answer_is_refused(name):
    with pytest.raises(ls.TransformError):
        getattr(catalogue, name)(ls)
