"""Finds out whether hardware virtualization works by booting a guest with it.

Nothing less tells: inside some VMs, /dev/kvm opens and QEMU accepts it, but no guest ever starts.
"""

import contextlib
import os
import sys
from pathlib import Path

import anyio
import msgspec
from anyio.to_thread import run_sync

from sandlease.errors import SandboxGone
from sandlease.host.files import write_atomically
from sandlease.host.locks import locked
from sandlease.providers.vm.qemu import Accelerator, Hardware

NATIVE: Accelerator = "hvf" if sys.platform == "darwin" else "kvm"

_DEADLINE = 12
_ANSWER = "probe.v1"


class _Answer(msgspec.Struct, frozen=True):
    fingerprint: str
    problem: str | None


async def problem_with(hardware: Hardware, cache: Path, *, afresh: bool = False) -> str | None:
    """Say why the native accelerator doesn't work. The answer lasts until this machine reboots."""
    if problem := await run_sync(_problem_with_device):
        return problem
    fingerprint = await run_sync(hardware.fingerprint)
    if not afresh and (answer := await run_sync(_recall, cache, fingerprint)):
        return answer.problem
    async with locked(cache / "probe.lock"):
        if afresh or not (answer := await run_sync(_recall, cache, fingerprint)):
            answer = _Answer(fingerprint, await _boot(hardware, cache / "probing"))
            await run_sync(write_atomically, cache / _ANSWER, msgspec.json.encode(answer))
    return answer.problem


def _problem_with_device() -> str | None:
    if NATIVE != "kvm" or os.access("/dev/kvm", os.R_OK | os.W_OK):
        return None
    if os.path.exists("/dev/kvm"):
        return "this user may not open /dev/kvm (join the group that owns it)"
    return "this machine has no /dev/kvm"


def _recall(cache: Path, fingerprint: str) -> _Answer | None:
    with contextlib.suppress(FileNotFoundError, msgspec.DecodeError):
        answer = msgspec.json.decode((cache / _ANSWER).read_bytes(), type=_Answer)
        if answer.fingerprint == fingerprint:
            return answer
    return None


async def _boot(hardware: Hardware, folder: Path) -> str | None:
    from sandlease.providers.vm.templates import tethered, wait_until_booted

    name = hardware.accelerator.upper()
    async with tethered(folder, hardware.arguments(folder)) as machine:
        try:
            with anyio.move_on_after(_DEADLINE):
                await wait_until_booted(machine)
                return None
        except SandboxGone as error:
            return f"{name} didn't boot a guest: {error}"
    return f"{name} didn't boot a guest within {_DEADLINE} s"
