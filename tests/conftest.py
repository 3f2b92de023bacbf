import os
from pathlib import Path

import pytest
from hypothesis import HealthCheck, settings

settings.register_profile(
    "quick",
    derandomize=True,
    max_examples=30,
    deadline=None,
    database=None,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("quick")


@pytest.fixture(scope="session")
def real_data():
    """The folder of real data sets, which the repository does not hold."""
    folder = Path(os.environ.get("SLABWISE_TEST_DATA", "absent"))
    if not folder.is_dir():
        pytest.skip("SLABWISE_TEST_DATA does not name a folder of real data")
    return folder.resolve()
