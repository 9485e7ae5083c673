import os

import pytest

from tests.network.world import World
from tests.support.requirements import require_programs, require_root
from tests.support.servers import Site


@pytest.fixture(scope="module", autouse=True)
def _no_proxy_of_the_machines_own():
    with pytest.MonkeyPatch.context() as patch:
        for name in list(os.environ):
            if name.lower().endswith("_proxy"):
                patch.delenv(name)
        yield


@pytest.fixture(scope="module")
def site(tmp_path_factory):
    """A server on this machine's loopback."""
    require_programs("curl")
    with Site(tmp_path_factory.mktemp("site")) as site:
        site.rule = f"127.0.0.1:{site.port}"
        site.url = f"http://{site.rule}"
        yield site


@pytest.fixture(scope="module")
def world(tmp_path_factory):
    require_root()
    require_programs("curl", "openssl")
    folder = tmp_path_factory.mktemp("world")
    with pytest.MonkeyPatch.context() as patch, World(folder) as world:
        # A warden that starts on the made-up host must not serve the other tests.
        patch.setenv("SANDLEASE_HOME", str(folder / "home"))
        world.start()
        yield world
