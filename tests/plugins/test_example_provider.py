"""The provider of docs/writing-a-provider.md passes the conformance suite."""

from importlib.metadata import entry_points

import pytest

from sandlease.testing import ProviderConformance


class TestBubblewrap(ProviderConformance):
    bulk_bytes = 4 << 20

    @pytest.fixture(scope="class")
    @classmethod
    def provider(cls, site_packages):
        return entry_points(group="sandlease.providers")["bubblewrap"].load()()
