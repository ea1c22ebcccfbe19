import pytest
import torch

from tests.benchmarks.derivatives import WORKLOADS


@pytest.mark.parametrize("build", WORKLOADS)
def test_both_spellings_of_a_workload_agree(build):
    ours, plain, x = build(4)
    torch.testing.assert_close(ours(x).to_dense(), plain(x))
