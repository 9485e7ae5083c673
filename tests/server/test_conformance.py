import pytest

from sandlease.testing import ProviderConformance
from tests.local.conftest import has_several_users, refusal  # noqa: F401
from tests.local.kernel import init_of, kill_and_wait
from tests.support.requirements import require


class TestRemoteOverLocal(ProviderConformance):
    @pytest.fixture(scope="class")
    @classmethod
    def provider(cls, server, remote):
        cls.server_home = server.home
        return remote

    @pytest.fixture(autouse=True)
    def _within_this_accounts_rights(self, request, has_several_users):  # noqa: F811
        name = request.node.name
        if "memory_limit" in name or "cpu_limit" in name:
            require(refusal(memory="64MiB", cpus=1) is None, "needs a cgroup of its own")
        if "user" in name:
            require(has_several_users, "needs subordinate ids")

    def crash(self, provider, ref, box):
        kill_and_wait(init_of(ref.native, self.server_home))
