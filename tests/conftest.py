import pytest
from hypothesis import settings
from hypothesis.internal.conjecture import providers

from support.origin import Origin

# Hypothesis also draws on the literals of whatever modules are loaded, so its examples would depend on earlier tests.
providers._get_local_constants = lambda: providers._local_constants

settings.register_profile("repeatable", derandomize=True, deadline=None, database=None)
settings.register_profile("thorough", deadline=None, database=None, max_examples=3000)  # --hypothesis-profile
settings.load_profile("repeatable")


@pytest.fixture(scope="session")
def origin(tmp_path_factory):
    with Origin(tmp_path_factory.mktemp("origin")) as running:
        yield running


@pytest.fixture(autouse=True)
def _reset_origin_release(request):
    """All tests of a worker share the origin, and an earlier test may have released its held calls."""
    if "origin" in request.fixturenames and isinstance(origin := request.getfixturevalue("origin"), Origin):
        origin.release.clear()
