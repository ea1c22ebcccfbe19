import os

import pytest
import torch
from hypothesis import HealthCheck, settings

from layerstack.tracing import plain_calls
from tests.oracles import thread_state

os.environ.setdefault("KINETO_LOG_LEVEL", "6")
torch.set_num_threads(1)
settings.register_profile(
    "quick",
    max_examples=30,
    deadline=None,
    derandomize=True,
    database=None,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("quick")


def pytest_addoption(parser):
    parser.addoption("--device", default="cpu", help="the default device of every test")


@pytest.fixture(autouse=True)
def seeded_and_clean(request):
    """Seed each test, and fail any that leaves thread state behind."""
    device = request.config.getoption("--device")
    if device != "cpu":
        torch.set_default_device(device)
    torch.manual_seed(0)
    plain_calls._sites.clear()  # Or an earlier test could decide which calls replay.
    before = thread_state()
    yield
    assert thread_state() == before
