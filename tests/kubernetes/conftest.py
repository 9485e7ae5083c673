import pytest

from tests.support.kubernetes import Cluster


@pytest.fixture(scope="package")
def cluster():
    """It is heavy, so it stops with this folder's last test."""
    with Cluster() as running:
        yield running


@pytest.fixture(scope="package")
def provider(cluster):
    return cluster.provider()
