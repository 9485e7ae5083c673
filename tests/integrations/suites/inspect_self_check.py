"""Inspect's self-check, unchanged."""

import os

import pytest
from inspect_ai.util._sandbox.self_check import *  # noqa: F403

from sandlease.integrations.inspect import SandleaseConfig, SandleaseEnvironment

pytestmark = pytest.mark.anyio


@pytest.fixture
def anyio_backend():
    return "asyncio"


@pytest.fixture
async def sandbox_env():
    config = SandleaseConfig(image=os.environ["DEBIAN"], user="app")
    environments = await SandleaseEnvironment.sample_init("self_check", config, {})
    yield environments["default"]
    await SandleaseEnvironment.sample_cleanup("self_check", config, environments, False)
