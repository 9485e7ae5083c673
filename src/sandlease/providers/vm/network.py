"""Attaches a guest to the network proxy."""

import contextlib
import posixpath
import shlex

from anyio.to_thread import run_sync

from sandlease.errors import ProviderUnavailable
from sandlease.host import gateways
from sandlease.host.locks import locked
from sandlease.model.spec import Network
from sandlease.network import Proxies, guest_files
from sandlease.providers.vm.commands import control
from sandlease.providers.vm.link import GATEWAY_LINE, Link, claim_line, release_line
from sandlease.providers.vm.machine import Machine

PROXY_SOCKET = "egress"


async def set_rules(proxies: Proxies, link: Link, network: Network) -> None:
    """Enforce these rules, starting whatever that takes and isn't running."""
    machine, folder = link.machine, link.machine.folder.parent
    async with locked(machine.folder / "egress.lock"):
        running = await proxies.set_rules(folder, network)
        if network == "none":
            return
        if not running:
            await _write_guest_files(link)
            path = machine.folder / PROXY_SOCKET
            with contextlib.ExitStack() as stack:
                listener = stack.enter_context(await run_sync(gateways.listen, path))
                lifeline = await run_sync(stack.enter_context, machine.lifeline())
                await proxies.start(folder, network, listener.fileno(), lifeline)
        await run_sync(_ensure_gateway, machine)


async def _write_guest_files(link: Link) -> None:
    for path, content in (await run_sync(guest_files)).items():
        write = f"umask 022; mkdir -p {posixpath.dirname(path)} && cat >{path}"
        inside = f"nsenter -m/run/ns/mnt -p/run/ns/pid sh -c {shlex.quote(write)}"
        if (result := await control(link, inside, content)).exit_code:
            raise ProviderUnavailable(f"the guest couldn't write {path}: {result.stdout[-200:]}")


def _ensure_gateway(machine: Machine) -> None:
    if (lock := claim_line(machine, GATEWAY_LINE)) is None:
        return
    release_line(lock)
    gateways.launch("sandlease.providers.vm.gateway", machine.folder)
