"""A container's way out. It has no network, and a gateway carries its connections to the proxy."""

import os
import socket
import subprocess
import sys
from collections.abc import AsyncIterator
from pathlib import Path

import msgspec
from anyio.to_thread import run_sync

from sandlease.contract import Network
from sandlease.errors import ProviderUnavailable, Unsupported
from sandlease.host.locks import locked
from sandlease.host.sockets import socket_address
from sandlease.model.records import NetworkRefusal
from sandlease.network import Proxies, guest_environment, guest_files
from sandlease.providers.docker.container import ROOT, Container

PROXY_SOCKET = "guest.sock"
READY = "ready"
NO_LISTENER = "no listener"

_RULES = "network.v1.json"


class Networks:
    def __init__(self) -> None:
        self._proxies = Proxies()

    async def set_rules(self, container: Container, network: Network) -> None:
        folder = await container.make_folder()
        async with locked(folder / "network.lock"):
            if network != "none":
                await self._connect(container, network)
            await run_sync(_write_rules, folder, network)
            await self._proxies.set_rules(folder, network)

    async def environment(self, container: Container) -> dict[str, str]:
        """The variables for a command. A gateway that was lost, as in a restart, is replaced."""
        folder = container.folder
        network, connected = await run_sync(lambda: (_read_rules(folder), _proxy_answers(folder)))
        if network != "none" and not connected:
            async with locked(folder / "network.lock"):
                if (network := await run_sync(_read_rules, folder)) != "none":
                    await self._connect(container, network)
        return guest_environment(network)

    async def refusals(self, folder: Path) -> list[NetworkRefusal]:
        return await self._proxies.refusals(folder)

    async def stop(self, folder: Path) -> None:
        await self._proxies.stop(folder)

    def close(self) -> None:
        self._proxies.close()

    async def _connect(self, container: Container, network: Network) -> None:
        if await run_sync(_proxy_answers, container.folder):
            return
        files = container.shell.files(ROOT)
        for path, content in (await run_sync(guest_files)).items():
            await files.write(path, _once(content), 0o644)
        # The proxy and the gateway each end when the other's end of this pair closes.
        proxys_end, gateways_end = socket.socketpair()
        with proxys_end, gateways_end, await run_sync(_listen, container.folder) as listener:
            await self._proxies.start(
                container.folder, network, listener.fileno(), proxys_end.fileno()
            )
            await run_sync(_launch_gateway, container, gateways_end)


async def _once(content: bytes) -> AsyncIterator[bytes]:
    yield content


def _read_rules(folder: Path) -> Network:
    try:
        rules = msgspec.json.decode((folder / _RULES).read_bytes())
    except FileNotFoundError:
        return "none"
    return msgspec.convert(rules, Network)  # type: ignore[no-any-return]


def _write_rules(folder: Path, network: Network) -> None:
    draft = folder / f"{_RULES}.new"
    draft.write_bytes(msgspec.json.encode(network))
    draft.replace(folder / _RULES)


def _listen(folder: Path) -> socket.socket:
    (folder / PROXY_SOCKET).unlink(missing_ok=True)
    with socket_address(folder / PROXY_SOCKET) as address:
        return socket.create_server(address, family=socket.AF_UNIX, backlog=1024)


def _proxy_answers(folder: Path) -> bool:
    try:
        with (
            socket.socket(socket.AF_UNIX) as probe,
            socket_address(folder / PROXY_SOCKET) as address,
        ):
            probe.connect(address)
    except (FileNotFoundError, ConnectionRefusedError):
        return False
    return True


def _launch_gateway(container: Container, lifeline: socket.socket) -> None:
    endpoint = msgspec.json.encode(container.engine.endpoint).decode()
    module = "sandlease.providers.docker.gateway"
    inherited = {name: os.environ[name] for name in ("LD_LIBRARY_PATH",) if name in os.environ}
    said = subprocess.run(
        [sys.executable, "-P", "-m", module, endpoint, container.id, container.folder],
        stdin=lifeline.fileno(),
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        cwd="/",
        env=inherited | {"PYTHONPATH": os.pathsep.join(filter(os.path.isabs, sys.path))},
        start_new_session=True,
    ).stdout.decode(errors="replace")
    last_line = said.strip().rpartition("\n")[2]
    if last_line == NO_LISTENER:
        raise Unsupported(
            "for a filtered network, the image needs mkfifo and one of perl, python3 and BusyBox's "
            "nc. Add one, or accept an unfiltered network with the setting unfiltered_network"
        )
    if last_line != READY:
        raise ProviderUnavailable(f"the sandbox's network gateway didn't start: {last_line}")
