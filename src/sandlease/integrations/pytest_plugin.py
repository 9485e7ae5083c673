"""The `sandbox` fixture. pytest loads this for every suite, so it imports nothing until used."""

from __future__ import annotations

from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

import pytest

if TYPE_CHECKING:
    from sandlease import Sandbox


def pytest_configure(config: pytest.Config) -> None:
    config.addinivalue_line(
        "markers", "sandbox(**options): options for the `sandbox` fixture, as for Sandbox.ephemeral"
    )


@pytest.fixture
def sandbox_options() -> dict[str, Any]:
    """Override this to give every `sandbox` of a folder, module or class the same options."""
    return {}


@pytest.fixture
def sandbox(request: pytest.FixtureRequest, sandbox_options: dict[str, Any]) -> Iterator[Sandbox]:
    """A Sandlease sandbox for one test. `@pytest.mark.sandbox(image=...)` gives it options."""
    from sandlease import Sandbox

    options = dict(sandbox_options)
    for marker in reversed(list(request.node.iter_markers("sandbox"))):  # the closest wins
        if marker.args:
            pytest.fail("the sandbox marker takes keywords only, such as image=...", pytrace=False)
        options |= marker.kwargs
    with Sandbox.ephemeral(**options) as box:
        yield box
