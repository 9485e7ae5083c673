import pytest

from sandlease.testing import ProviderConformance
from tests.support.images import busybox_archive
from tests.vm.host import qemu_of


@pytest.fixture(scope="module")
def provider(vm_provider):
    return vm_provider


class TestVm(ProviderConformance):
    # An emulated guest moves a few MiB a second.
    bulk_bytes = 2 << 20
    many_files = 100
    memory_limit = 8 << 20
    cpu_limit = 1

    @pytest.fixture(scope="class")
    @classmethod
    def spec(cls):
        return {"image": busybox_archive()}

    def crash(self, provider, ref, box):
        qemu_of(box).kill()
