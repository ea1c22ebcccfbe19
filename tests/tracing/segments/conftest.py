import pytest

from tests.tracing.counting import forget_steps


@pytest.fixture(autouse=True)
def no_known_steps():
    """These tests count misses."""
    forget_steps()
