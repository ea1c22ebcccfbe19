import pytest

from layerstack.tracing.segments import course


@pytest.fixture(autouse=True)
def no_known_steps():
    """All jitted functions share their steps, and these tests count misses."""
    course._idle.clear()
