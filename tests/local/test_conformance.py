import pytest

from sandlease.providers.local import LocalProvider
from sandlease.testing import ProviderConformance
from tests.local.conftest import refusal
from tests.local.kernel import init_of, kill_and_wait
from tests.support.images import busybox_archive
from tests.support.requirements import require


class TestHostTools(ProviderConformance):
    """What this account may not do is refused, which test_hosts.py checks."""

    @pytest.fixture(scope="class")
    @classmethod
    def provider(cls):
        return LocalProvider()

    @pytest.fixture(autouse=True)
    def _within_this_accounts_rights(self, request, has_several_users):
        name = request.node.name
        if "memory_limit" in name or "cpu_limit" in name:
            require(refusal(memory="64MiB", cpus=1) is None, "needs a cgroup of its own")
        if "user" in name:
            require(has_several_users, "needs subordinate ids")

    def crash(self, provider, ref, box):
        kill_and_wait(init_of(box.id))


class TestImage(TestHostTools):
    @pytest.fixture(scope="class")
    @classmethod
    def spec(cls):
        return {"image": str(busybox_archive())}

    # Bulk goes through the same pipes and sockets whatever the root is made of.
    test_large_input_reaches_a_hasher_and_cat_and_spares_a_non_reader = None
    test_a_flood_of_output_is_truncated_and_keeps_its_exit_code = None
    test_a_slow_reader_gets_everything_in_flat_memory = None
    test_a_large_file_is_copied_in_flat_memory = None
