"""Pauses, beside those who look at a sandbox or use it meanwhile."""

import asyncio
import contextlib
from concurrent.futures import ThreadPoolExecutor

import pytest

from sandlease import Sandbox
from sandlease.errors import ProviderUnavailable, SandboxPaused
from sandlease.providers.docker import pauses
from sandlease.testing.guest import sh
from sandlease.testing.inventory import Inventory


def pause_often(box):
    for _ in range(12):
        box.pause()
        box.resume()
        assert sh(box, "echo resumed") == "resumed"


def test_a_paused_sandbox_is_paused_to_all_who_look_at_once(on_docker):
    with (
        Sandbox.ephemeral(**on_docker) as box,
        Inventory.open(on_docker["provider"], patience=60) as inventory,
    ):
        [ref] = [ref for key, ref in inventory.listing().items() if box.id[3:] in key]
        box.pause()

        async def look_together(provider):
            return await asyncio.gather(*(provider.inspect(ref) for _ in range(8)))

        assert [state.phase for state in inventory.ask(look_together)] == ["paused"] * 8


def test_a_pause_never_catches_a_command_half_started(engine, on_engine):
    def run_until(pausing):
        while not pausing.done():
            with contextlib.suppress(SandboxPaused):
                assert box.run(["true"]).exit_code == 0

    with ThreadPoolExecutor() as threads, Sandbox.ephemeral(**on_engine) as box:
        container = engine.container_of(box)
        pausing = threads.submit(pause_often, box)
        for work in [pausing, *(threads.submit(run_until, pausing) for _ in range(2))]:
            work.result()
    assert container not in engine.containers()


def test_a_pause_never_catches_a_connection_half_started(on_docker):
    """Each connection to the proxy is an exec, which another process starts."""
    knock = "while :; do nc 127.0.0.1 ${http_proxy##*:} </dev/null && echo >>knocks; done"
    with Sandbox.ephemeral(**on_docker, network=["example.com"]) as box:
        sh(box, f"for _ in 1 2 3 4 5 6; do {{ {knock}; }} >/dev/null 2>&1 & done")
        pause_often(box)
        assert box.files.read_text("knocks")


def test_a_pause_gives_way_to_a_command_that_is_stuck_starting(on_docker, monkeypatch):
    """The runtime reads /etc/passwd halfway through a start, so a FIFO there holds it up."""
    stall = "rm -f /etc/passwd; mkfifo /etc/passwd; echo laid; exec 3>/etc/passwd; echo met; cat"
    monkeypatch.setattr(pauses, "_START_SECONDS", 2)
    with ThreadPoolExecutor() as threads, Sandbox.ephemeral(**on_docker) as box:
        with box.spawn(f"{stall}; rm /etc/passwd", stdin=True) as staller:
            said = staller.stdout.lines()
            assert next(said) == "laid"
            command = threads.submit(sh, box, "echo started")
            assert next(said) == "met"
            with pytest.raises(ProviderUnavailable, match="a command has been starting"):
                box.pause()
            staller.close_stdin()
            assert command.result() == "started"
        box.pause()
        assert box.status == "paused"


def test_an_exec_that_was_never_started_does_not_prevent_a_pause(dockerd, on_docker):
    with Sandbox.ephemeral(**on_docker) as box:
        container = dockerd.container_of(box)
        dockerd.api.post(f"/containers/{container}/exec", json={"Cmd": ["true"]}).raise_for_status()
        box.pause()
        assert dockerd.details(container)["State"]["Paused"]
