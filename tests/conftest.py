import os

import pytest
import servers
from hypothesis import HealthCheck, settings

settings.register_profile("seeded", derandomize=True, deadline=None, database=None, suppress_health_check=HealthCheck)
settings.load_profile("seeded")


@pytest.fixture(scope="session", autouse=True)
def isolated(tmp_path_factory):
    """A cache of the tests' own, and no ranks or credentials from the shell that runs them."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("TARRED_CACHE_DIR", str(tmp_path_factory.mktemp("cache")))
        patch.setenv("PYTHONPATH", os.path.dirname(__file__), prepend=os.pathsep)
        for name in [name for name in os.environ if name.startswith("AWS_")] + [
            "RANK",
            "WORLD_SIZE",
            "TARRED_CACHE_SIZE",
        ]:
            patch.delenv(name, raising=False)
        patch.setenv("AWS_EC2_METADATA_DISABLED", "true")
        patch.setenv("no_proxy", ",".join(filter(None, [os.environ.get("no_proxy"), "127.0.0.1"])))
        yield


@pytest.fixture(scope="session")
def s3(isolated, tmp_path_factory):
    with servers.s3(tmp_path_factory.mktemp("s3")) as options:
        yield options
