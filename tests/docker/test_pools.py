import pytest

from tests.support.images import BUSYBOX
from tests.support.pools import PoolScenarios


class TestPoolsOnDocker(PoolScenarios):
    @pytest.fixture
    def spec(self, dockerd, monkeypatch):
        for name, value in (dockerd.environment() | {"SANDLEASE_PROVIDER": "docker"}).items():
            monkeypatch.setenv(name, value)
        return {"provider": "docker", "image": BUSYBOX}

    @pytest.fixture
    def inventory(self, dockerd):
        others = dockerd.containers()
        return lambda: dockerd.containers() - others
