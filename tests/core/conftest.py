import contextlib

import pytest

from sandlease import Pool, Sandbox, SandleaseError
from tests.support.faulty import Vendor
from tests.support.machine import kill_wardens


@pytest.fixture
def home(home):
    """Also destroys what the test left."""
    yield home
    with contextlib.suppress(SandleaseError):
        for pool in Pool.list():
            Pool.get(pool.name).delete(force=True)
        for box in Sandbox.list():
            Sandbox.delete(box.id)
    kill_wardens(home)


@pytest.fixture
def vendor(home, tmp_path, monkeypatch):
    """Makes the fault-injecting provider the default, as `faulty`, for child processes too."""
    vendor = Vendor(tmp_path / "vendor")
    settings = tmp_path / "sandlease.toml"
    settings.write_text(
        f"""
        [providers.faulty]
        type = "tests.support.faulty:FaultyProvider"
        root = "{vendor.root}"
        """
    )
    monkeypatch.setenv("SANDLEASE_CONFIG", str(settings))
    monkeypatch.setenv("SANDLEASE_PROVIDER", "faulty")
    yield vendor
    vendor.heal()
