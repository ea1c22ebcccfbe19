"""A jitted module that an earlier release pickled still opens."""

import pickle
from pathlib import Path

import torch


def test_a_pickle_from_commit_ec5407f():
    linear = pickle.loads((Path(__file__).parent / "fixtures/jitted_ec5407f.pickle").read_bytes())
    with torch.no_grad():
        results = [linear(torch.tensor(x)).item() for x in ([1.0, 1.0], [2.0, 0.0])]
    assert results == [6, 5]
