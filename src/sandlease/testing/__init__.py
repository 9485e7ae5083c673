"""The conformance suite, which every provider passes. It needs pytest."""

import pytest

pytest.register_assert_rewrite("sandlease.testing.checks", "sandlease.testing.harness")

from sandlease.testing.checks import ProviderConformance  # noqa: E402

__all__ = ["ProviderConformance"]
