"""The example of the provider's page. It is here to share this suite's guest and image disk."""

import os

from tests.docs.reader import Reader
from tests.support.vm import vm_environment


def test_the_page_runs_a_sandbox_on_the_guests_own_kernel(vm_provider, tmp_path):
    reader = Reader(tmp_path)
    reader.env |= vm_environment(vm_provider) | {"SANDLEASE_VM_EMULATION": "trusted"}
    reader.env["SANDLEASE_HOME"] = os.environ["SANDLEASE_HOME"]
    printed = reader.follow("docs/providers/vm.md", {"python:3.13-slim": vm_provider.image})
    assert "-cloud-" in printed
