import pytest

from tests.support.docker import dockerd, podman  # noqa: F401
from tests.support.images import BUSYBOX


@pytest.fixture(scope="session", params=["dockerd", "podman"])
def engine(request):
    return request.getfixturevalue(request.param)


@pytest.fixture(scope="session")
def on_engine(engine):
    """The options of a BusyBox sandbox, on each engine in turn."""
    return {"provider": engine.provider(), "image": BUSYBOX}


@pytest.fixture(scope="session")
def on_docker(dockerd):  # noqa: F811
    return {"provider": dockerd.provider(), "image": BUSYBOX}
