import functools

import pytest

from sandlease import NoProviderAvailable, Sandbox, Unsupported
from tests.support.requirements import require


@functools.cache
def refusal(**spec):
    try:
        Sandbox.create(**spec).destroy()
    except (NoProviderAvailable, Unsupported) as error:
        return error
    return None


@pytest.fixture(scope="package", autouse=True)
def _local_works(_away_from_the_users_own):
    require(refusal() is None, f"needs local sandboxes: {refusal()}")


@pytest.fixture(scope="module")
def box():
    with Sandbox.ephemeral() as box:
        yield box


@pytest.fixture(scope="package")
def has_several_users():
    return refusal(user="1000") is None


@pytest.fixture(scope="package")
def _cgroups():
    require(refusal(memory="64MiB", cpus=1) is None, "needs a cgroup of its own")
