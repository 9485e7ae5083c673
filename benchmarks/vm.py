"""A `vm` sandbox restored from the template, beside the same one booted cold.

It needs what .ci/install/vm.sh and .ci/install/images.sh provide.
"""

import contextlib
import sys
from pathlib import Path
from unittest import mock

import anyio
from measure import medians, report, scratch_home

from sandlease import Sandbox
from sandlease.providers.vm import VmProvider

sys.path.insert(0, str(Path(__file__).parents[1]))
from tests.support.images import busybox_archive
from tests.support.vm import PACKAGES


async def boot_cold(cache, hardware, machine):
    await anyio.to_thread.run_sync(machine.launch, hardware.arguments(machine.folder))


def main():
    with scratch_home(), contextlib.ExitStack() as boxes:
        provider = VmProvider(emulation="allowed", image=str(busybox_archive()))
        provider.host.install_guest(PACKAGES)

        def create():
            return boxes.enter_context(Sandbox.create(provider=provider))

        def create_cold():
            with mock.patch("sandlease.providers.vm.templates.boot", boot_cold):
                create()

        box = create()  # this pays for the probe, the template and the image's disk
        print(f"accelerator: {anyio.run(provider.host.hardware).accelerator}")
        taken = medians(5, warm_up=0, restored=create, cold=create_cold)
        report("vm: create", taken["restored"], "a cold boot", taken["cold"], "at most 0.20x")
        taken = medians(10, true=lambda: box.run(["true"], check=True))
        print(f"vm: run(['true']) takes {taken['true']:.0f} ms")


if __name__ == "__main__":
    main()
