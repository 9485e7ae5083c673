"""What differs between hosts. A guest always has its host's architecture."""

import platform

from msgspec import Struct

from sandlease.errors import Unsupported


class Architecture(Struct, frozen=True, kw_only=True):
    debian: str
    qemu: str
    qemu_package: str
    machine: str
    console: str
    emulated_cpu: str


# Not the `microvm` machine: with no reference timer, its kernel often hangs under emulation.
_X86 = Architecture(
    debian="amd64",
    qemu="qemu-system-x86_64",
    qemu_package="qemu-system-x86",
    machine="q35,sata=off,smbus=off,smm=off,vmport=off,i8042=off",
    console="ttyS0",
    emulated_cpu="Nehalem",
)
_ARM = Architecture(
    debian="arm64",
    qemu="qemu-system-aarch64",
    qemu_package="qemu-system-arm",
    machine="virt,gic-version=max",
    console="ttyAMA0",
    emulated_cpu="cortex-a72",
)


def architecture() -> Architecture:
    name = platform.machine()
    if found := {"x86_64": _X86, "aarch64": _ARM, "arm64": _ARM}.get(name):
        return found
    raise Unsupported(f"the vm provider runs on x86-64 and arm64, not on {name}")
