"""The `vm` provider: one QEMU virtual machine, with a kernel of its own, for each sandbox."""

from sandlease.providers.vm.provider import VmProvider

__all__ = ["VmProvider"]
