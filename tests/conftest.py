import signal

import pytest
from hypothesis import HealthCheck, settings

import lshdb
from tools.small_segments import small_segments

settings.register_profile(
    "seeded",
    derandomize=True,
    deadline=None,
    database=None,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("seeded")
# A shell starts background jobs with SIGINT ignored, which the tests of Ctrl-C would inherit.
signal.signal(signal.SIGINT, signal.default_int_handler)


@pytest.fixture
def path(tmp_path):
    return tmp_path / "test.lsh"


@pytest.fixture
def db(path):
    with lshdb.open(path, create=True) as database:
        yield database


@pytest.fixture
def small():
    """Lower the size thresholds, so that a few items cause flushes and multi-commit merges."""
    with small_segments():
        yield
