import os

import pytest
from hypothesis import HealthCheck, settings

settings.register_profile("seeded", derandomize=True, deadline=None, database=None, suppress_health_check=HealthCheck)
settings.load_profile("seeded")


@pytest.fixture(scope="session", autouse=True)
def isolated(tmp_path_factory):
    """A cache of the tests' own, and no ranks from the shell that runs them."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("TARRED_CACHE_DIR", str(tmp_path_factory.mktemp("cache")))
        patch.setenv("PYTHONPATH", os.path.dirname(__file__), prepend=os.pathsep)
        for name in ("RANK", "WORLD_SIZE"):
            patch.delenv(name, raising=False)
        yield
