import pytest

from sandlease.testing import ProviderConformance
from tests.support.images import BUSYBOX


class TestEngine(ProviderConformance):
    bulk_bytes = 8 << 20

    @pytest.fixture(scope="class")
    @classmethod
    def provider(cls, engine):
        cls.engine = engine
        return engine.provider()

    @pytest.fixture(scope="class")
    @classmethod
    def spec(cls):
        return {"image": BUSYBOX}

    def crash(self, provider, ref, box):
        self.engine.api.post(f"/containers/sandlease-{ref.key}/kill").raise_for_status()
